"""Output that the console has yet to take. A slow reader holds up the exit, and not a restart."""

import math
import signal

from adjourn._os import clock
from adjourn._os.threads import Task, poll

_STALL_SECONDS = 30.0

_writers: list[Task[None]] = []
_progress_at = 0.0


def add(writer: Task[None]) -> None:
    _writers[:] = [*(each for each in _writers if not each.wait(0)), writer]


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
        return all(each.wait(0) for each in _writers) or is_stalled or bool(signals)

    poll(is_over, math.inf)
