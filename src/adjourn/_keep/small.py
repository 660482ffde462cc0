"""The small part of the script's objects, which a rank notes twice a step."""

import contextlib
import random
import sys
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from adjourn._keep import large, pickling
from adjourn._torch import sharding

RANDOM = "the random generators"


class Part(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    # For another world size. True: any rank's state will do. None: if all ranks had the same.
    is_shared: bool | None = None


def part_of(thing: Any) -> Part:
    if isinstance(thing, torch.nn.Module):
        buffers = _Buffers(large.unwrapped(thing))
        return Part(buffers.get, buffers.set, is_shared=True)
    if isinstance(thing, torch.optim.Optimizer):
        return Part(lambda: hyperparameters(thing), lambda new: _set_groups(thing, new), True)
    if isinstance(thing, torch.Generator):
        return Part(thing.get_state, thing.set_state, is_shared=False)
    if isinstance(thing, DataLoader):
        return Part(thing.state_dict, lambda state: _set_position(thing, state), is_shared=False)
    is_torchs = isinstance(thing, torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler)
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


def _set_position(loader: Any, state: Any) -> None:
    """A new iterator draws a seed. The run that we resume drew it before the note was made.

    The iterator cannot be made now, since the script may yet call its sampler's `set_epoch`.
    """
    loader.load_state_dict(state)
    inner = getattr(loader, "base_dataloader", loader)  # Accelerate's wrapper

    def once() -> Any:
        del inner._get_iterator
        with torch.random.fork_rng(devices=[]), contextlib.ExitStack() as stack:
            if inner.generator is not None:
                stack.callback(inner.generator.set_state, inner.generator.get_state())
            return inner._get_iterator()

    inner._get_iterator = once


class _Packed(NamedTuple):
    """Loads as a dict of tensors."""

    data: bytes
    layout: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.tensors_from, tuple(self)


class _Buffers:
    """A module's persistent buffers and extra state. One copy gathers the buffers of a device."""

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
        self._forms: list[Any] | None = None
        self._stages: list[tuple[Any, list[Any], list[int]]] = []
        self._layout = b""

    def get(self) -> dict[str, Any]:
        live = [owner._buffers[name] for owner, name in self._places.values()]
        forms = [each if each is None else (each.shape, each.dtype) for each in live]
        if forms != self._forms:
            with torch.inference_mode(False):
                self._lay_out(live)
            self._forms = forms
        data = []
        with torch.no_grad():
            for stage, views, indices in self._stages:
                torch._foreach_copy_(views, [sharding.local(live[index]) for index in indices])
                on_cpu = stage.cpu()
                data.append(bytes(pickling.bytes_of(on_cpu)))
        extras = {name: owner.get_extra_state() for name, owner in self._extras.items()}
        return {"buffers": _Packed(b"".join(data), self._layout), "extras": extras}

    def _lay_out(self, live: list[Any]) -> None:
        groups: dict[tuple[Any, Any], list[int]] = {}
        for index, each in enumerate(live):
            if each is not None:
                groups.setdefault((each.device, each.dtype), []).append(index)
        names, layout, start, self._stages = list(self._places), [], 0, []
        for (device, dtype), indices in groups.items():
            shapes = [sharding.local(live[index]).shape for index in indices]
            counts = [shape.numel() for shape in shapes]
            stage = torch.empty(sum(counts), dtype=dtype, device=device)
            views = [part.view(s) for part, s in zip(stage.split(counts), shapes, strict=True)]
            self._stages.append((stage, views, indices))
            for index, view in zip(indices, views, strict=True):
                layout.append(
                    (names[index], start, start + view.nbytes, str(dtype), (*view.shape,))
                )
                start += view.nbytes
        self._layout = pickling.dumps(layout)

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
