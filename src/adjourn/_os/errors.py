"""Telling the system's errors from those that a script's signal handler raises."""

import contextlib
import inspect
import signal
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def suppress_system_errors() -> Iterator[None]:
    """As `suppress(OSError)`, but a TimeoutError from the script's SIGALRM handler gets through."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise


def is_from_signal_handler(error: BaseException) -> bool:
    """The script's handlers run between any two of our instructions, and may raise anything."""
    handlers = filter(inspect.isroutine, map(signal.getsignal, signal.valid_signals()))
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def reason_of(error: Exception) -> str:
    """For a message: the system's words without their number and path, or the error's own."""
    return getattr(error, "strerror", None) or str(error)
