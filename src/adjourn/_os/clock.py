"""The one clock for waits, in the launcher and in a rank's guard.

It stands still while this process is suspended, by Ctrl-Z, by a scheduler or with its machine. On a
real clock, every wait would have timed out when the job resumes, and healthy ranks would be killed.
A process cannot observe its own suspension, so any long gap between two readings counts as one.
Whoever waits must therefore read the clock often, as `threads.poll` and the waits in `sync` do.

To measure how long something has really taken, use `time.perf_counter()`. That includes how long a
rank's main thread has had since a failure or a signal. A call that holds the GIL leaves a gap in
this clock too, while the launcher goes on counting towards its SIGKILL.
"""

import functools
import time

READ_SECONDS = 0.5  # the longest that a wait may sleep between two readings
_LONGEST_STEP_SECONDS = 1.0

# A user's tests may freeze `time.monotonic`, as freezegun does, and then no wait would end.
_real = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)

# The last real reading, and ours. The pair is replaced whole, since a signal handler cannot lock.
_state = (_real(),) * 2


def now() -> float:
    """Returns the seconds that have passed. A gap between readings counts as a second at most."""
    global _state
    (last, elapsed), real = _state, _real()
    elapsed += min(real - last, _LONGEST_STEP_SECONDS)
    _state = real, elapsed
    return elapsed
