"""Tracks which of torch's groups a guard may destroy or abort.

Those are the default group, the *world*, if the guard has made it, and all groups that came after
the guard. The owner changes this record, and the abort thread reads it.
"""

from typing import Any

import torch

from adjourn._group import exceptions
from adjourn._torch import devices, world


class OwnedGroups:
    """The groups of one guard, and their device. It must be made before torch's init."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self._older = set(world.groups())
        self._world = world.default()
        self._is_disowned = False

    def borrow_world(self) -> None:
        self.device = devices.of_world()

    def bind_device(self, arguments: dict[str, Any], local_rank: int) -> dict[str, Any]:
        """Makes this rank's device current, and returns the arguments for init.

        The backend and the device are filled in.
        """
        backend = arguments.get("backend") or devices.default_backend(arguments.get("device_id"))
        self.device = devices.bind(backend, arguments.get("device_id"), local_rank)
        is_lazy = self.device.type == "cpu" or arguments.get("device_id", self.device) is None
        device_id = None if is_lazy else self.device
        return {**arguments, "backend": backend, "device_id": device_id}

    def create_world(self, arguments: dict[str, Any]) -> None:
        world.init(arguments)
        self._world = world.default()
        world.keep_backends([self._world])
        exceptions.destroyed_at = ""

    @property
    def world_is_gone(self) -> bool:
        """Whether somebody else, such as a framework, has destroyed the default group."""
        return self._world is not None and self._world is not world.default()

    def all(self) -> list[Any]:
        if self._is_disowned or self.world_is_gone:  # a later world is not ours
            return []
        return [group for group in world.groups() if group not in self._older]

    def subgroups(self) -> list[Any]:
        return [group for group in self.all() if group is not self._world]

    def disown(self) -> None:
        """Gives up all groups, so that none is destroyed or aborted from here on."""
        self._is_disowned = True

    def drop_references(self) -> None:
        """Gives up all groups, and lets go of them so that they can be freed."""
        self.disown()
        self._world, self._older = None, set()
