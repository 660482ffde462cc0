"""The launcher's output that the console has yet to take.

A write to a full pipe or a paused terminal blocks, so other threads make the writes. A slow reader
then holds up the launcher's exit, and never a restart or the handling of a signal.
"""

import math
import signal
from collections.abc import Callable

from adjourn._os import clock, console, sync, threads
from adjourn._os.threads import Task, poll

_IN_ORDER_SECONDS = 0.5
_STALL_SECONDS = 30.0

_unfinished: list[Task[None] | sync.Flag] = []
_lock = sync.RLock()
_worker: threads.Worker | None = None
_is_behind = False
_progress_at = 0.0


def take_over_console() -> None:
    """Send all of this process's own lines through `write`. Starts a thread, so fork first."""
    global _worker
    _worker = threads.Worker(threads.warn("writing to the console", "a line is not printed"))
    console.hand_over = write


def write(function: Callable[[], object]) -> sync.Flag:
    """Have `function` write to the console, after the earlier ones. The event says when it has.

    While the console keeps up, this waits for the write, so that the output of a rank that is
    started next comes after it.
    """
    global _is_behind
    done = sync.Flag()

    def run() -> None:
        global _is_behind
        try:
            function()
        finally:
            _is_behind = False
            note_progress()
            done.set()

    add(done)
    if _worker:
        _worker.add(run)
    else:
        run()
    if not _is_behind and not done.wait(_IN_ORDER_SECONDS):
        _is_behind = not done.is_set()
    return done


def add(writer: Task[None] | sync.Flag) -> None:
    """The launcher does not exit before this writer is done."""
    with _lock:
        _unfinished[:] = [*(each for each in _unfinished if not each.wait(0)), writer]


def note_progress() -> None:
    global _progress_at
    _progress_at = clock.now()


def catch_signals() -> list[int]:
    """Those that come from now on are added to the list."""
    signals: list[int] = []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: signals.append(number))
    return signals


def wait(signals: list[int], has_failed: bool) -> None:
    """Until a signal comes. A job that has failed gives up on a console that takes nothing."""
    note_progress()

    def is_over() -> bool:
        is_stalled = has_failed and clock.now() > _progress_at + _STALL_SECONDS
        return all(each.wait(0) for each in _unfinished) or is_stalled or bool(signals)

    poll(is_over, math.inf)
