"""Delaying signals that the program handles itself. Imports no torch."""

import contextlib
import signal
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from adjourn._os import internals, sync, threads

STOPPING = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP


@contextlib.contextmanager
def held_back(numbers: Iterable[int], seconds: float) -> Iterator[None]:
    """To the block's end, or by `seconds`. Only the main thread can do this."""
    found = {n: internals.get_handler(n) for n in numbers} if threads.in_main_thread() else {}
    handlers: dict[int, Any] = {n: h for n, h in found.items() if h not in (None, signal.SIG_IGN)}
    delayed: dict[int, bool] = {}  # whoever pops a number delivers it, so that happens once
    overdue: set[int] = set()
    ended, main_thread = sync.Flag(), threads.own_id()

    def deliver_late(number: int) -> None:
        if not ended.wait(seconds) and delayed.pop(number, False):
            overdue.add(number)
            signal.pthread_kill(main_thread, number)

    def delay(number: int, frame: FrameType | None) -> None:
        if ended.is_set() and callable(handler := found[number]):
            handler(number, frame)  # a handler that was installed in the block has called ours
        elif number in overdue:
            internals.set_handler(number, handlers.pop(number))
            signal.raise_signal(number)
        elif number not in delayed:
            delayed[number] = True
            on_error = threads.warn("delaying a signal", "it waits for the end of the block")
            with contextlib.suppress(threads.ThreadStartError):  # so it waits for the end
                threads.background(lambda: deliver_late(number), on_error)

    for number in list(handlers):
        internals.set_handler(number, delay)
    try:
        yield
    finally:
        ended.set()
        for number, handler in list(handlers.items()):
            if internals.get_handler(number) is delay and threads.in_main_thread():
                internals.set_handler(number, handler)
        for number in list(delayed):
            if delayed.pop(number, False):
                signal.raise_signal(number)
