"""How the ranks tell the storm where they are: one line in a shared file for each phase."""

import os
import random
import time

from adjourn._control.variables import inherited_config

_reached = 0


def retries_before(group):
    """A script cannot count these, since a rank that is still opening the group skips the block."""
    return group.attempt - inherited_config().attempt


def at(phase, retries=0, step=0):
    """`retries` counts the attempts that have failed in this process."""
    global _reached
    config = inherited_config()
    with open("phases", "a") as file:
        file.write(f"{config.attempt} {retries} {config.rank} {os.getpid()} {phase} {step}\n")
    _reached += 1
    # In a healthy run, one rank is late once. Its peers then wait long enough to look for a cause.
    if seed := os.environ.get("STORM_LATE"):
        rng = random.Random(seed)
        if (config.rank, _reached) == (rng.randrange(config.size), rng.randint(1, 12)):
            time.sleep(rng.uniform(0, 2.5))
