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


def watch(signals: Sequence[int]) -> None:
    """Starts the watch on the calling thread. `signals` is the list that its handlers append to."""
    global _signals, _watching
    _signals, is_over = signals, sync.Flag()
    run = functools.partial(_run, is_over, threads.cpu_clock())
    on_error = threads.warn("the watch on the launcher", "it may ignore a signal while it is stuck")
    with contextlib.suppress(threads.ThreadStartError):  # a job can do without the watch
        _watching = is_over, threads.background(run, on_error)


def stop_watching() -> None:
    """Ends the watch's thread, if there is one, so that the launcher can fork."""
    if _watching:
        _watching[0].set()
        _watching[1].wait(1.0)


def stop_signal() -> int | None:
    """Returns the SIGTERM or SIGINT that the launcher has got, if it has got one."""
    # A thread that waits for NFS takes no signal that has a handler, so that one stays pending.
    received = {*_signals, *signal.sigpending()}
    return next((n for n in (signal.SIGTERM, signal.SIGINT) if n in received), None)


def _run(is_over: sync.Flag, cpu_time: Callable[[], float]) -> None:
    while not is_over.wait(_LOOK_SECONDS):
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
