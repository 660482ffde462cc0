"""The small part of the script's objects, which a rank notes twice a step."""

import contextlib
import copy
import itertools
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from adjourn._keep import large, pickling
from adjourn._keep.job import Job
from adjourn._torch import sharding

RANDOM = "the random generators"

_MOST_REREAD = 1000  # batches, for the sake of the random numbers in a loader's workers
_INSIDE_LOADERS = "base_dataloader", "generator", "sampler", "batch_sampler", "dataset", "_sampler"


class Part(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    # For another world size. True: any rank's state will do. None: if all ranks had the same.
    is_shared: bool | None = None

    # So that the adapters for frameworks can pass a part to `keep()`.
    def state_dict(self) -> Any:
        return self.get()

    def load_state_dict(self, state: Any) -> None:
        self.set(state)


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
    if isinstance(thing, DataLoader) and "synchronized_generator" in vars(thing):
        return _accelerates_loader(thing)
    if isinstance(thing, DataLoader):
        return Part(thing.state_dict, lambda state: _set_position(thing, state), is_shared=False)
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


def _accelerates_loader(loader: Any) -> Part:
    """Its own state lacks the epoch, the shuffle's generator and the batch that it reads ahead."""
    inner = loader.base_dataloader
    position, epoch = Position([inner]), None

    def start() -> Any:
        return type(inner).__iter__(inner)

    def iterate() -> Iterator[Any]:
        nonlocal epoch
        if position.kept and epoch == loader.iteration:
            iterator, ahead = position.resume(start)
            loader.iteration += not ahead  # Accelerate does not count an epoch that is empty
            return itertools.chain(ahead, iterator)
        epoch = loader.iteration
        position.begin()
        return position.follow(start())

    def load(state: dict[str, Any]) -> None:
        nonlocal epoch
        epoch, loader.iteration = state["epoch"], state["iteration"]
        position.load(state)
        if epoch is not None and hasattr(inner, "next_iter_state"):
            # Only a first epoch gets the iterator that `prepare` made, and so draws no seed.
            inner.load_state_dict({})

    inner.__iter__ = iterate  # Accelerate calls it by name
    return Part(
        lambda: position.get() | {"epoch": epoch, "iteration": loader.iteration}, load, False
    )


class Position:
    """Where loaders are in their epoch, whether or not they have a state of their own.

    We note the random generators when the epoch begins, which decide the shuffle, and before each
    fetch, which decide a batch that is read ahead. A resumed run repeats those moments.
    """

    def __init__(self, loaders: list[Any]) -> None:
        self.loaders = loaders
        self.kept: dict[str, Any] = {}  # the epoch that is yet to be resumed
        self._epoch: dict[str, Any] = {}
        self._random = Generators([])

    def get(self) -> dict[str, Any]:
        return {"progress": self._epoch, "generators": self._own_states()}

    def load(self, state: dict[str, Any]) -> None:
        self.kept = self._epoch = state["progress"]
        self._set_own(state["generators"])

    def _own(self) -> dict[str, Any]:
        """The generators of the loaders and of their samplers."""
        found, seen = {}, set()
        queue = [(str(index), each) for index, each in enumerate(self.loaders)]
        for path, thing in queue:
            if isinstance(thing, torch.Generator):
                found[path] = thing
            elif id(thing) not in seen:
                seen.add(id(thing))
                inside = getattr(thing, "__dict__", {})
                queue += [(f"{path}.{n}", inside[n]) for n in _INSIDE_LOADERS if n in inside]
        return found

    def _own_states(self) -> dict[str, Any]:
        return {path: each.get_state() for path, each in self._own().items()}

    def _set_own(self, states: dict[str, Any]) -> None:
        for path, generator in self._own().items():
            if path in states:
                generator.set_state(states[path])

    def _stateful(self) -> Any:
        """The only loader, if it has a state that is right.

        That of Accelerate's wrapper is a batch off. Lightning's wrapper of a sampler shuffles
        anew when a state is loaded.
        """
        loader, *others = self.loaders
        sampled = getattr(_sampler_of(loader), "dataset", None)
        is_wrapped = hasattr(loader, "base_dataloader") or hasattr(sampled, "_sampler_list")
        return loader if hasattr(loader, "state_dict") and not (others or is_wrapped) else None

    def begin(self, skipped: int = 0) -> None:
        """Call this before the epoch's iterator is made, which leaves out `skipped` batches."""
        self.kept = {}
        self._epoch = {
            "start": pickling.dumps([self._random.get(), self._own_states()]),
            "had_workers": [getattr(each, "_iterator", None) is not None for each in self.loaders],
            "skipped": skipped,
            "fetches": 0,
            "states": [],  # of a stateful loader, before the last two fetches
        }

    def follow(self, iterator: Iterator[Any]) -> Iterator[Any]:
        epoch, stateful = self._epoch, self._stateful()
        sampler = _sampler_of(stateful)
        is_unread = not (epoch["fetches"] or getattr(stateful, "num_workers", 0))
        if is_unread and hasattr(sampler, "next_yielded"):
            # Torchdata 0.11's distributed sampler has the last epoch's count until it is read.
            sampler.yielded = sampler.next_yielded or 0

        def fetch() -> Any:
            epoch["last"] = self._random.get()
            if not epoch["fetches"]:
                epoch["first"] = pickling.dumps(epoch["last"])
            if stateful is not None:
                epoch["states"] = [*epoch["states"][-1:], copy.deepcopy(stateful.state_dict())]
            epoch["fetches"] += 1
            return next(iterator)

        return iter(fetch, object())

    def resume(self, start: Callable[[], Iterator[Any]]) -> tuple[Iterator[Any], list[Any]]:
        """Gives the rest of the epoch, and the last fetch's batch unless that found the end."""
        epoch, self.kept = self.kept, {}
        self._epoch, now, own = epoch, self._random.get(), self._own_states()
        with contextlib.ExitStack() as stack:
            for loader, had_workers in zip(self.loaders, epoch["had_workers"], strict=True):
                inner = getattr(loader, "base_dataloader", loader)
                if getattr(inner, "persistent_workers", False) and not epoch["states"]:
                    # Only an epoch that starts the workers draws a seed for them.
                    inner._iterator = iter(inner) if had_workers else None
            at_start, own_at_start = pickling.loads(epoch["start"])
            self._random.set(at_start)
            self._set_own(own_at_start)
            count = self._skip(epoch, stack)
            iterator, batches = start(), []
            for index in range(count):
                if index in (0, count - 1):
                    is_last = index == count - 1
                    self._random.set(epoch["last"] if is_last else pickling.loads(epoch["first"]))
                try:
                    batches = [next(iterator)]
                except StopIteration:
                    batches = []
        self._random.set(now)
        self._set_own(own)
        return self.follow(iterator), batches

    def _skip(self, epoch: dict[str, Any], stack: contextlib.ExitStack) -> int:
        """Has the next iterator leave out what it can. Gives how many fetches are left."""
        if epoch["states"]:
            self._stateful().load_state_dict(copy.deepcopy(epoch["states"][0]))
            return len(epoch["states"])
        loader, *others = self.loaders
        inner, count = getattr(loader, "base_dataloader", loader), epoch["fetches"]
        is_plain = isinstance(inner, DataLoader) and type(inner).__iter__ is DataLoader.__iter__
        is_dispatched = hasattr(loader, "slice_fn")  # by Accelerate, several batches at a time
        if others or is_dispatched or not is_plain or isinstance(inner.dataset, IterableDataset):
            return count + epoch["skipped"]
        left = count if inner.num_workers and count <= _MOST_REREAD else min(count, 2)
        if inner.num_workers and left < count:
            Job().say_once("not exact if the loader's workers draw random numbers")
        name = "sampler" if inner.batch_sampler is None else "batch_sampler"
        stack.callback(vars(inner).update, {name: vars(inner)[name]})
        vars(inner)[name] = _Skipping(vars(inner)[name], epoch["skipped"] + count - left)
        if inner._iterator is not None:  # persistent workers
            inner._iterator._index_sampler = vars(inner)[name]
        return left


def _sampler_of(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader if batches is None else batches, "sampler", None)


class _Skipping:
    """A sampler that leaves out its first indices, once."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._inner, self._count = sampler, count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Any]:
        count, self._count = self._count, 0
        yield from itertools.islice(self._inner, count, None)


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
