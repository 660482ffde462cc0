"""The global random generators of a rank."""

import random
import sys
import zlib
from collections.abc import Iterable
from typing import Any

import torch


class Generators:
    """Python's, NumPy's, torch's on the CPU, and torch's on each of the devices."""

    def __init__(self, devices: Iterable[Any]) -> None:
        self._devices = sorted(devices, key=str)

    def get(self) -> dict[str, Any]:
        numpy = sys.modules.get("numpy.random")
        return {
            "python": random.getstate(),
            "numpy": numpy and numpy.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "devices": [torch.get_device_module(d).get_rng_state(d) for d in self._devices],
        }

    def set(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        if state["numpy"]:
            import numpy

            numpy.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        for device, kept in zip(self._devices, state["devices"], strict=False):
            torch.get_device_module(device).set_rng_state(kept, device)

    def reseed(self, step: int) -> None:
        """So that the first steps' numbers do not come again. Equal seeds stay equal."""

        def seed(source: object) -> int:
            return zlib.crc32(f"{source} {step}".encode())

        random.seed(seed(random.random()))
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed(seed(numpy.random()))
        torch.default_generator.manual_seed(seed(torch.initial_seed()))
        for device in self._devices:
            module = torch.get_device_module(device)
            with module.device(device):
                module.manual_seed(seed(module.initial_seed()))
