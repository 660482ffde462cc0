"""Telling the system's errors from those that a script's signal handler raises."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def suppress_system_errors() -> Iterator[None]:
    """As `suppress(OSError)`, but a TimeoutError from the script's SIGALRM handler gets through."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
