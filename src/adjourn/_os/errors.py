"""Tells the system's errors from those that a script's signal handler raises.

On a rank's main thread, the script's handlers run between any two of our instructions and may raise
anything. Such an exception is meant for the script, so our code must not swallow it.
"""

import contextlib
import inspect
import signal
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def suppress_system_errors() -> Iterator[None]:
    """Suppresses an OSError with an errno. A TimeoutError from a SIGALRM handler gets through."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether `error` was raised inside one of the signal handlers that are installed."""
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    functions = (each if inspect.isroutine(each) else type(each).__call__ for each in handlers)
    codes = {getattr(function, "__code__", None) for function in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def reason_of(error: Exception) -> str:
    """Returns the error's text for a message, without an OSError's number and path."""
    return getattr(error, "strerror", None) or str(error)
