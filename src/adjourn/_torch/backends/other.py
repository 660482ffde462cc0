"""XCCL, HCCL and the like, which queue their collectives on a device and have no diagnosis."""

from typing import Any

from adjourn._torch import devices
from adjourn._torch.backends.base import Backend


class OtherAccelerator(Backend):
    runs_on_device = True

    def includes(self, native: Any) -> bool:
        kind = type(native).__name__.lower()
        name = kind.removeprefix("processgroup")
        return "nccl" not in kind and devices.type_for(name) is not None
