"""What we say when this torch lacks something private that we use."""

import contextlib
import functools
import os
from collections.abc import Iterator

from adjourn._os import console, debug


@functools.cache
def warn(what: str, consequence: str) -> None:
    """Once for each machine. The job goes on without the feature."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        console.say(f"warning: this torch's {what} cannot be used, so {consequence}")


@functools.cache
def warn_of_backend(name: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        console.say(
            f"warning: no flight recorder follows {name} as it is set up here, so deadlocks and "
            "long waits on the device go undiagnosed. Failures are still named."
        )


@contextlib.contextmanager
def tolerated(what: str, consequence: str) -> Iterator[None]:
    """Around torch's private interfaces. If one has changed, the job runs on with a warning."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        debug.log("torch's %s cannot be used", what, exc_info=True)
        warn(what, consequence)
