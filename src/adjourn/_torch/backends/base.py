"""What adjourn needs to know of a kind of backend. A `native` is one of torch's backend objects."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from adjourn._os.threads import Task


class Backend:
    """The defaults are right for a backend whose own `abort()` and `shutdown()` do all the work."""

    # Collectives are queued on a device, so the host runs ahead of them, and a wait that an abort
    # has ended returns without raising.
    runs_on_device = False
    # An abort does not end a transfer that is under way, so all ranks must be quiet first.
    aborts_only_when_quiet = False

    def includes(self, native: Any) -> bool:
        raise NotImplementedError

    def drain(self, device: torch.device | None) -> None:
        """Wait for the queued work, in a way that an abort can end."""

    def is_quiet(self) -> bool:
        """Whether this process moves no data just now."""
        return True

    def wake(self, natives: Sequence[Any]) -> None:
        """Make the calls that are blocked in these fail, if `abort()` would not."""

    def aborting(self, natives: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        """Around the `abort()` calls of several groups."""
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

    def enforces_timeout(self) -> bool:
        """Whether a collective still fails after the group's own timeout."""
        return True
