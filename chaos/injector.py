"""This fault injector has the faults that a rank of chaos/ or benchmarks/ inflicts on itself.

It runs in the ranks; `runner.py` signals and kills them from outside. It imports only the standard
library, because the benchmarks time the start-up of ranks that import it.
"""

import os
import random
import signal
import threading


def draw_victim(seed, attempt):
    """Returns an attempt's random generator, and whether this rank is the one to fail.

    Every rank gets the same generator, so they agree on the victim without communicating. A draw
    that is added or moved, here or in a caller, changes the faults of the seeds in docs/storm.md.
    """
    rng = random.Random(f"{seed} {attempt}")
    return rng, rng.randrange(int(os.environ["WORLD_SIZE"])) == int(os.environ["RANK"])


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_timer(seconds):
    """Returns a timer that kills this rank `seconds` after its `start()`, even in native code."""
    return threading.Timer(seconds, kill_self)


def raise_after(seconds, error_type):
    """The main thread raises after `seconds`, at whatever instruction it has reached."""

    def raise_error(*_):
        raise error_type("a seeded fault")

    signal.signal(signal.SIGALRM, raise_error)
    signal.setitimer(signal.ITIMER_REAL, seconds, 2.0)  # it repeats, as a destructor swallows it
