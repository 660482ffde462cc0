"""The position of a data loader, and the random numbers that its iterator draws."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from adjourn._keep import pickling
from adjourn._keep.generators import Generators
from adjourn._keep.job import Job
from adjourn._keep.part import Part

_MOST_REREAD = 1000  # batches, for the sake of the random numbers in a loader's workers
_INSIDE_LOADERS = "base_dataloader", "generator", "sampler", "batch_sampler", "dataset", "_sampler"


def part_of(loader: Any) -> Part:
    if "synchronized_generator" in vars(loader):
        return _accelerates_loader(loader)

    def get() -> dict[str, Any]:
        return {
            "position": loader.state_dict(),
            "generator": loader.generator and loader.generator.get_state(),
        }

    return Part(get, lambda state: _set_position(loader, state), is_shared=False)


def _set_position(loader: Any, state: Any) -> None:
    """A new iterator draws a seed. The run that we resume drew it before the note was made.

    The iterator cannot be made now, since the script may yet call its sampler's `set_epoch`.
    """
    loader.load_state_dict(state["position"])
    inner = getattr(loader, "base_dataloader", loader)  # Accelerate's wrapper

    def once() -> Any:
        del inner._get_iterator
        with torch.random.fork_rng(devices=[]):
            iterator = inner._get_iterator()
        if inner.generator is not None and state["generator"] is not None:
            inner.generator.set_state(state["generator"])
        return iterator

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

        def fetch(_: None) -> Any:
            epoch["last"] = self._random.get()
            if not epoch["fetches"]:
                epoch["first"] = pickling.dumps(epoch["last"])
            if stateful is not None:
                epoch["states"] = [*epoch["states"][-1:], copy.deepcopy(stateful.state_dict())]
            epoch["fetches"] += 1
            return next(iterator)

        # A generator would end for good at the first exception.
        return map(fetch, itertools.repeat(None))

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
