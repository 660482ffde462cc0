"""Defines `Stateful`, through which small state is read and set, and two kinds of such state.

Those are an optimizer's hyperparameters and the global random generators. This runs in a rank, and
`Generators` also in a loader's workers.
"""

import random
import sys
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from adjourn._keep import serialize


class Stateful(NamedTuple):
    """The pair of functions that read and set one piece of small state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    # Whether a rank without a note, as at another world size, can take another rank's state.
    # None means that it can if the ranks that are compared had the same.
    is_shared: bool | None = None

    # So that the adapters for frameworks can pass one to `keep()`.
    def state_dict(self) -> Any:
        return self.get()

    def load_state_dict(self, state: Any) -> None:
        self.set(state)


def groups_of(optimizer: Any) -> Stateful:
    """Returns the `Stateful` for the learning rates and other settings of an optimizer's groups."""
    return Stateful(
        lambda: hyperparameters(optimizer), lambda new: _set_groups(optimizer, new), True
    )


def hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def _set_groups(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    for group, kept in zip(optimizer.param_groups, groups, strict=False):
        for key, value in kept.items():
            if all(isinstance(each, torch.Tensor) for each in (value, group.get(key))):
                group[key].copy_(value)
            else:
                group[key] = value


class Generators:
    """Reads and sets the global generators: Python's, NumPy's, and torch's on each device."""

    def __init__(self, devices: Iterable[Any]) -> None:
        self._devices = sorted(devices, key=str)
        self._pickles: dict[str, tuple[Any, bytes]] = {}
        self.last: dict[str, bytes] = {}  # what `get` has returned last

    def get(self) -> dict[str, bytes]:
        """Returns a pickle of each generator's state.

        This runs several times a step and most do not change, so their last pickles are reused.
        """
        python, own = random.getstate(), torch.get_rng_state()
        states = {
            "python": self._pickled("python", python, python),
            "torch": self._pickled("torch", own, bytes(serialize.bytes_of(own))),
        }
        if numpy := sys.modules.get("numpy.random"):
            state = numpy.get_state(legacy=False)
            parts = state["has_gauss"], *state["state"].values()
            sign = [each.tobytes() if hasattr(each, "tobytes") else each for each in parts]
            states["numpy"] = self._pickled("numpy", state, sign)
        if self._devices:
            on_devices = [torch.get_device_module(d).get_rng_state(d) for d in self._devices]
            states["devices"] = serialize.dumps(on_devices)
        self.last = states
        return states

    def _pickled(self, name: str, state: Any, sign: Any) -> bytes:
        """Returns the state's pickle, which is made anew only if `sign` has changed."""
        if name not in self._pickles or self._pickles[name][0] != sign:
            self._pickles[name] = sign, serialize.dumps(state)
        return self._pickles[name][1]

    def set(self, pickles: dict[str, Any]) -> None:
        """Sets the generators that are given. A note of format 1 has states in place of pickles."""
        state = {k: serialize.loads(v) if type(v) is bytes else v for k, v in pickles.items()}
        if "python" in state:
            random.setstate(state["python"])
        if state.get("numpy"):
            import numpy

            numpy.random.set_state(state["numpy"])
        if "torch" in state:
            torch.set_rng_state(state["torch"])
        for device, kept in zip(self._devices, state.get("devices", ()), strict=False):
            torch.get_device_module(device).set_rng_state(kept, device)

    def reseed(self, step: int) -> None:
        """Seeds the generators from their present state and `step`, if none was kept for them.

        Otherwise the numbers of the first steps would come again. Ranks with equal seeds get equal
        ones.
        """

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
