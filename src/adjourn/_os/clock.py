"""The one clock for every wait and deadline in the launcher and in a rank's guard.

It stands still while this process is suspended, by Ctrl-Z, by a scheduler or with its machine. On
`time.monotonic()`, every deadline would have passed when the job resumes, and healthy ranks would
be killed. A process cannot observe its own suspension, so any long gap between two readings counts
as one. Whoever waits must therefore read the clock often, as `threads.poll` and the waits in `sync`
do.

To measure how long something has really taken, use `time.perf_counter()`.
"""

import time

READ_SECONDS = 0.5  # the longest that a wait may sleep between two readings
_LONGEST_STEP_SECONDS = 1.0

# The last real reading, and ours. The pair is replaced whole, since a signal handler cannot lock.
_state = (time.monotonic(),) * 2


def now() -> float:
    """Returns the seconds that have passed. A gap between readings counts as a second at most."""
    global _state
    (last, elapsed), real = _state, time.monotonic()
    elapsed += min(real - last, _LONGEST_STEP_SECONDS)
    _state = real, elapsed
    return elapsed
