"""What adjourn needs to know of a kind of backend. A `native` is one of torch's backend objects."""

import contextlib
from collections.abc import Sequence
from typing import Any

from adjourn._os.threads import Task

TIMEOUT, BROKEN = "timeout", "broken"


class Backend:
    """The defaults are right for a backend whose own `abort()` and `shutdown()` do all the work."""

    # Collectives are queued on a device, so the host runs ahead of them, and a wait that an abort
    # has ended returns without raising.
    runs_on_device = False
    # An abort does not end a transfer that is under way, so all ranks must be quiet first.
    aborts_only_when_quiet = False

    def includes(self, native: Any) -> bool:
        raise NotImplementedError

    def recorder(self, native: Any) -> str | None:
        """The name of the flight recorder that follows its collectives, if any does."""
        return None

    def failure(self, native: Any) -> str | None:
        """TIMEOUT or BROKEN, if torch has seen that and will not raise it in the script."""
        return None

    def is_quiet(self) -> bool:
        """Whether this process moves no data just now."""
        return True

    def may_move_data(self, store_port: int | None) -> bool:
        """False only if it is certain that nothing of this process is on its way to a peer."""
        return True

    def wake(self, natives: Sequence[Any]) -> None:
        """Make the calls that are blocked in these fail, if `abort()` would not."""

    def aborts_together(self, native: Any) -> bool:
        """Whether it must be aborted on one thread with its like, inside `aborting`."""
        return False

    def aborting(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def around_creation(self, backend_argument: str) -> contextlib.AbstractContextManager[None]:
        """Around the making of a group that was asked for with this backend."""
        return contextlib.nullcontext()

    def can_release_creation(self, backend_argument: str) -> bool:
        """Whether `release_creation` works for a group that was asked for with this backend."""
        return False

    def release_creation(self, store: Any, group: str, size: int) -> list[Task[Any]]:
        """Make a blocked constructor return. Keep the tasks until it has."""
        return []

    def retry_settings(self) -> contextlib.AbstractContextManager[None]:
        """Around a retry loop: keeps torch from ending the process after a failure."""
        return contextlib.nullcontext()
