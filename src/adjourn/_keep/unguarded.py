"""Learning of a failure where `adjourn run` is not beneath the script, and no guard closes."""

import atexit
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType

from adjourn._group import events, exceptions
from adjourn._os import console, threads


@contextlib.contextmanager
def watching(is_stopping: Callable[[], bool], takes_sigterm: bool) -> Iterator[None]:
    """With `takes_sigterm`, that signal still ends the process, but only after the save."""
    before, pid = sys.excepthook, os.getpid()

    def on_uncaught(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        before(kind, error, trace)
        if not console.is_interactive():
            events.ending(events.Ending(None, error=error))

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        if os.getpid() == pid:
            events.ending(events.Ending(None, error=exceptions.Terminated(number)))
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def at_exit() -> None:
        if is_stopping():
            events.ending(events.Ending(None, may_call_device=False))

    sys.excepthook = on_uncaught
    atexit.register(at_exit)
    if takes_sigterm and threads.in_main_thread():
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    finally:
        atexit.unregister(at_exit)
        if sys.excepthook is on_uncaught:
            sys.excepthook = before
        if threads.in_main_thread() and signal.getsignal(signal.SIGTERM) is on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
