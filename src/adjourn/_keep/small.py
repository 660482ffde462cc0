"""The small part of the script's objects, which a rank notes twice a step."""

import copy
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from adjourn._keep import large, loaders, pickling
from adjourn._keep.generators import Generators
from adjourn._keep.part import Part
from adjourn._torch import sharding

RANDOM = "the random generators"


def part_of(thing: Any) -> Part:
    if isinstance(thing, Part):
        return thing
    if isinstance(thing, torch.nn.Module):
        buffers = _Buffers(large.unwrapped(thing))
        return Part(buffers.get, buffers.set, is_shared=True)
    if isinstance(thing, torch.optim.Optimizer):
        return Part(lambda: hyperparameters(thing), lambda new: _set_groups(thing, new), True)
    if isinstance(thing, torch.Generator):
        return Part(thing.get_state, thing.set_state, is_shared=False)
    if isinstance(thing, DataLoader):
        return loaders.part_of(thing)
    inner = thing.scheduler if type(thing).__name__ == "AcceleratedScheduler" else thing
    is_torchs = isinstance(inner, torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler)
    return Part(thing.state_dict, thing.load_state_dict, is_shared=is_torchs or None)


def hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def _set_groups(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    for group, kept in zip(optimizer.param_groups, groups, strict=True):
        for key, value in kept.items():
            if all(isinstance(each, torch.Tensor) for each in (value, group.get(key))):
                group[key].copy_(value)
            else:
                group[key] = value


def setting_again(objects: dict[str, Any], devices: Iterable[Any]) -> Callable[[], None]:
    """Gives what sets the generators, learning rates and schedules back to how they are now."""
    things = (each for each in objects.values() if not isinstance(each, Part | torch.nn.Module))
    generators = Generators(each for each in devices if each.type != "cpu")
    parts = [part_of(each) for each in things if each is not None]
    parts.append(Part(generators.get, generators.set))
    states = [copy.deepcopy(part.get()) for part in parts]

    def set_all() -> None:
        for part, state in zip(parts, states, strict=True):
            part.set(state)

    return set_all


class _Packed(NamedTuple):
    """Loads as a dict of tensors."""

    data: bytes
    layout: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.tensors_from, tuple(self)


class _Buffers:
    """A module's persistent buffers and extra state. A few calls gather all buffers."""

    def __init__(self, module: Any) -> None:
        self._places: dict[str, tuple[Any, str]] = {}
        self._extras: dict[str, Any] = {}
        for prefix, owner in module.named_modules():
            prefix = large.plain_name(f"{prefix}." if prefix else "")
            for name in owner._buffers:
                if name not in owner._non_persistent_buffers_set:
                    self._places[prefix + name] = owner, name
            if type(owner).get_extra_state is not torch.nn.Module.get_extra_state:
                self._extras[f"{prefix}_extra_state"] = owner
        self._live: list[Any] = []
        self._groups: list[tuple[Callable[[Any], Any], list[Any]]] = []
        self._layout, self._length = pickling.dumps([]), 0

    def get(self) -> dict[str, Any]:
        live = [owner._buffers[name] for owner, name in self._places.values()]
        is_same = len(live) == len(self._live) and all(map(operator.is_, live, self._live))
        data = self._gather() if is_same else None
        if data is None or len(data) != self._length:  # one was replaced, or resized
            self._lay_out(live)
            data = self._gather()
        extras = {name: owner.get_extra_state() for name, owner in self._extras.items()}
        return {"buffers": _Packed(data, self._layout), "extras": extras}

    def _gather(self) -> bytes:
        joined = [join(buffers).cpu() for join, buffers in self._groups]
        return b"".join(map(pickling.bytes_of, joined))

    def _lay_out(self, live: list[Any]) -> None:
        groups: dict[tuple[Any, Any, int], dict[str, Any]] = {}
        for name, each in zip(self._places, live, strict=True):
            if each is not None:
                key = each.device, each.dtype, min(each.dim(), 2)
                groups.setdefault(key, {})[name] = sharding.local(each)
        joins = torch.stack, torch.cat, lambda some: torch.cat([each.flatten() for each in some])
        self._groups = [(joins[key[2]], list(group.values())) for key, group in groups.items()]
        layout, end = [], 0
        for name, each in (item for group in groups.values() for item in group.items()):
            layout.append((name, end, end + each.nbytes, str(each.dtype), tuple(each.shape)))
            end += each.nbytes
        self._live, self._layout, self._length = live, pickling.dumps(layout), end

    def set(self, state: dict[str, Any]) -> None:
        for key in self._places.keys() & state["buffers"].keys():
            (owner, name), kept = self._places[key], state["buffers"][key]
            live = owner._buffers[name]
            if live is not None and sharding.local(live).shape == kept.shape:
                sharding.local(live).detach().copy_(kept)
            else:
                owner._buffers[name] = kept if live is None else kept.to(live.device)
        for key in self._extras.keys() & state["extras"].keys():
            self._extras[key].set_extra_state(state["extras"][key])


def settings(objects: dict[str, Any], is_fresh: bool) -> dict[str, str]:
    """What the script has chosen, and a restore overrides. Only a fresh run shows all of it."""
    found: dict[str, Any] = {}
    for name, thing in objects.items():
        if isinstance(thing, torch.optim.Optimizer):
            found |= {f"{name}'s {key}": value for key, value in thing.defaults.items()}
            for index, group in enumerate(hyperparameters(thing) if is_fresh else ()):
                own = {**group, "lr": group.get("initial_lr", group.get("lr"))}
                own.pop("initial_lr", None)
                if len(thing.param_groups) > 1:
                    found |= {f"{name}'s {key} in group {index}": v for key, v in own.items()}
        elif isinstance(thing, torch.optim.lr_scheduler.LRScheduler) and is_fresh:
            public = {k: v for k, v in vars(thing).items() if k[0] != "_" and k != "base_lrs"}
            found |= {f"{name}'s {key}": value for key, value in public.items()}
        elif isinstance(thing, DataLoader):
            found[f"{name}'s batch_size"] = thing.batch_size
        elif isinstance(thing, torch.nn.Module):
            buffers = large.unwrapped(thing).named_buffers()
            found[f"the size of {name}'s buffers"] = sum(each.numel() for _, each in buffers)
    return {key: repr(v) for key, v in found.items() if isinstance(v, int | float | str | tuple)}
