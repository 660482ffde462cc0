"""Ends a launcher that has been asked to stop, but whose main thread is blocked and cannot obey.

The launcher's signal handlers only queue an event. Its waits all wake twice a second, and what it
writes for the user is written by other threads. But the main thread still imports modules and looks
at files, and on a hung file system such a call never returns. So a thread of the launcher watches
for that. The keeper then ends the job's processes, as it does for a launcher that was killed.
"""

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Sequence

from adjourn._model.cause import signal_name
from adjourn._os import console, frames, sync, threads

_STUCK_SECONDS = 10.0
_LOOK_SECONDS = 0.5

_signals: Sequence[int] = ()
_watching: tuple[sync.Flag, threads.Task[None]] | None = None
# A handler runs only when the main thread does. Python writes each signal's number here at once.
_wakeup: tuple[int, ...] = ()
_arrived: set[int] = set()


def watch(signals: Sequence[int]) -> None:
    """Starts the watch on the calling thread. `signals` is the list that its handlers append to."""
    global _signals, _watching, _wakeup
    _signals, is_over = signals, sync.Flag()
    run = functools.partial(_run, is_over, threads.cpu_clock())
    on_error = threads.warn("the watch on the launcher", "it may ignore a signal while it is stuck")
    with contextlib.suppress(threads.ThreadStartError):  # a job can do without the watch
        _watching = is_over, threads.background(run, on_error)
        for end in (ends := os.pipe()):
            os.set_blocking(end, False)
        signal.set_wakeup_fd(ends[1], warn_on_full_buffer=False)
        _wakeup = ends


def stop_watching() -> None:
    """Ends the watch's thread, if there is one, so that the launcher can fork."""
    global _wakeup
    if _watching:
        _watching[0].set()
        _watching[1].wait(1.0)
    ends, _wakeup = _wakeup, ()
    if ends:
        signal.set_wakeup_fd(-1)
    for end in ends:
        os.close(end)


def stop_signal() -> int | None:
    """Returns the SIGTERM or SIGINT that the launcher has got, if it has got one."""
    # A thread that waits for NFS takes no signal that has a handler, so that one stays pending.
    received = {*_signals, *_arrived, *signal.sigpending()}
    return next((n for n in (signal.SIGTERM, signal.SIGINT) if n in received), None)


def _run(is_over: sync.Flag, cpu_time: Callable[[], float]) -> None:
    while not is_over.wait(_LOOK_SECONDS):
        for end in _wakeup[:1]:
            with contextlib.suppress(BlockingIOError):  # no signal has come
                _arrived.update(os.read(end, 256))
        if (number := stop_signal()) and _stands_still(cpu_time):
            where = "".join(f", at {each}" for each in frames.of_thread(threads.main_id())[-1:])
            text = (
                f"cannot act on {signal_name(number)}: the launcher has been blocked for "
                f"{_STUCK_SECONDS:g} s{where}. A file system may be hung. It exits with no report."
            )
            threads.Task(functools.partial(console.say, text), or_inline=True).wait(1.0)
            os._exit(128 + number)


def _stands_still(cpu_time: Callable[[], float]) -> bool:
    """Waits, and returns True if the thread with this clock has not run at all in that time."""
    before = cpu_time()
    return not threads.poll(lambda: cpu_time() != before, _STUCK_SECONDS)
