"""A clock that stands still while this process is suspended, by a signal or with its machine."""

import time

_LONGEST_STEP_SECONDS = 1.0

_state = time.monotonic(), 0.0  # replaced whole, since a signal handler cannot take a lock


def now() -> float:
    """Seconds that have been seen to pass. Whoever times with it reads it several times a second.

    A longer gap between two readings, on any threads, counts as one second.
    """
    global _state
    (last, elapsed), real = _state, time.monotonic()
    elapsed += min(real - last, _LONGEST_STEP_SECONDS)
    _state = real, elapsed
    return elapsed
