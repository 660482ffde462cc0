"""A signal for our own use. It does nothing by default, so one that comes late is harmless."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from types import FrameType

from adjourn._os import threads

_CANDIDATES = signal.SIGURG, signal.SIGWINCH

_handler: object = None


def current() -> int | None:
    """The signal that runs our handler, unless the program has since taken it for itself."""
    return next((n for n in _CANDIDATES if _handler and signal.getsignal(n) is _handler), None)


@contextlib.contextmanager
def handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Takes only a signal that the program does not handle."""
    global _handler
    _handler = handler
    before = {number: signal.getsignal(number) for number in _CANDIDATES}
    free = [number for number, old in before.items() if isinstance(old, signal.Handlers)]
    if current() or not free or not threads.in_main_thread():
        yield
        return
    signal.signal(free[0], handler)
    try:
        yield
    finally:
        if threads.in_main_thread() and signal.getsignal(free[0]) is handler:
            signal.signal(free[0], before[free[0]])
