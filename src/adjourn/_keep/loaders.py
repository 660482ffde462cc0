"""Keeps the position of a loader that has a state of its own, or that a framework drives.

`stateful` serves torchdata's `StatefulDataLoader` and the loaders that Accelerate has prepared.
`LoaderPosition` repeats an epoch up to a batch, for Accelerate's loaders and for the adapters.
`passes.py` follows all other loaders, with the helpers that are here. This runs in a rank.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader

from adjourn._keep import serialize
from adjourn._keep.context import RankContext
from adjourn._keep.stateful import Generators, Stateful

_MOST_REREAD = 1000  # batches, for the sake of the random numbers in a loader's workers
_INSIDE_LOADERS = "base_dataloader", "generator", "sampler", "batch_sampler", "dataset", "_sampler"


def is_accelerate_loader(loader: Any) -> bool:
    return type(loader).__module__.startswith("accelerate.") and hasattr(type(loader), "set_epoch")


def is_iterator(thing: object) -> bool:
    return issubclass(type(thing), dataloader._BaseDataLoaderIter)


def numbered(numbering: Any) -> tuple[Any, int]:
    """Returns the iterator inside an `enumerate`, and the number that its next item gets."""
    inner, number = numbering.__reduce__()[1]
    return inner, number


def stateful(loader: Any) -> Stateful:
    """Returns the functions that read and set the position of a loader that is a kept object."""
    if "synchronized_generator" in vars(loader):
        prepared = _PreparedLoader(loader)
        return Stateful(prepared.get, prepared.load, is_shared=False)

    def get() -> dict[str, Any]:
        # Asked for its state before its first pass, it would start workers and draw a seed.
        inner = getattr(loader, "base_dataloader", loader)
        is_unread = hasattr(inner, "next_iter_state") and inner._iterator is None
        return {
            "position": inner.next_iter_state if is_unread else loader.state_dict(),
            "generator": loader.generator and loader.generator.get_state(),
        }

    return Stateful(get, lambda state: _set_position(loader, state), is_shared=False)


def _set_position(loader: Any, state: Any) -> None:
    """Loads a stateful loader's position, so that its next iterator leaves the generators alone.

    A new iterator draws a seed, which the run that we resume drew before the note was made. The
    iterator cannot be made now, since the script may yet call its sampler's `set_epoch`.
    """
    if state["position"] is None:
        return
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


def head_for(loader: Any, state: Any) -> None:
    """Tells a loader of Accelerate's at which state the way back will end."""
    if prepared := _PreparedLoader.of(loader):
        prepared.target = state


def move_to(loader: Any, state: Any) -> None:
    """Makes a loader go on from that state, even if the script is reading it already."""
    if prepared := _PreparedLoader.of(loader):
        return prepared.move_to(state)
    old = None if is_accelerate_loader(loader) else getattr(loader, "_iterator", None)
    if old is not None and state["position"] and not old._finished:
        if old._num_yielded != _yielded(state["position"]):
            _set_position(loader, state)
            transplant(loader._get_iterator(), old, loader)
            loader._iterator = old


def _yielded(position: dict[str, Any]) -> int:
    """Returns how many batches a `StatefulDataLoader` had yielded at that position."""
    if snapshot := position.get("_snapshot"):
        return int(snapshot["_snapshot_step"] + position["_steps_since_snapshot"])
    return int(position["_num_yielded"])


def transplant(new: Any, old: Any, loader: Any) -> None:
    """Swaps the insides of two iterators, so that `old`, which the script holds, goes on as `new`.

    `new` gets the old workers, which end with it.
    """
    new.__dict__, old.__dict__ = vars(old), vars(new)
    if loader._iterator is new:
        loader._iterator = old


def correct_count(loader: Any) -> None:
    """Resets the count in a stateful loader's distributed sampler, as an epoch begins.

    In torchdata 0.11, that sampler has the last epoch's count until it is first read.
    """
    sampler = _sampler_of(loader)
    if hasattr(sampler, "next_yielded") and not loader.num_workers:
        sampler.yielded = sampler.next_yielded or 0


def _parts_of(loaders: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yields the loaders and their samplers, datasets and generators, each with a path."""
    queue, seen = [(str(index), each) for index, each in enumerate(loaders)], set()
    for path, thing in queue:
        if id(thing) not in seen:
            seen.add(id(thing))
            yield path, thing
            inside = getattr(thing, "__dict__", {})
            queue += [
                (f"{path}.{n}", inside[n]) for n in _INSIDE_LOADERS if inside.get(n) is not None
            ]


def sources_of(loader: Any) -> list[Any]:
    """Returns the loader's samplers and datasets, and any loader that it wraps."""
    parts = (each for _, each in _parts_of([loader]))
    return [each for each in parts if each is not loader and type(each) is not torch.Generator]


def generator_states(loaders: list[Any]) -> dict[str, Any]:
    """Returns the state of each `torch.Generator` inside the loaders, by its path."""
    return {
        path: each.get_state() for path, each in _parts_of(loaders) if type(each) is torch.Generator
    }


def set_generators(loaders: list[Any], states: dict[str, Any]) -> None:
    for path, each in _parts_of(loaders):
        if path in states and type(each) is torch.Generator:
            each.set_state(states[path])


def with_epochs(loader: Any) -> list[Any]:
    """Returns the samplers and datasets that shuffle by the number that `set_epoch` was given."""
    parts = (each for _, each in _parts_of([loader]))
    return [each for each in parts if type(getattr(each, "__dict__", {}).get("epoch")) is int]


def skipping(loader: Any, count: int) -> dict[str, Any]:
    """Returns the attribute, for `swapped`, with which the next pass leaves out `count` batches."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return {name: _SkippingSampler(vars(loader)[name], count)}


@contextlib.contextmanager
def swapped(loader: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Replaces some of the loader's attributes for the length of the block."""
    before = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)
    try:
        yield
    finally:
        vars(loader).update(before)


class _PreparedLoader:
    """Keeps the position of a loader from Accelerate, by replacing its inner `__iter__`.

    Accelerate's own state lacks the epoch, the shuffle and the batch that is read ahead.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self._inner = loader, loader.base_dataloader
        self._position, self._epoch = LoaderPosition([self._inner]), None
        self._is_read = False
        self.target: dict[str, Any] | None = None  # its state where the way back ends
        self._inner.__iter__ = self  # Accelerate calls it by name

    @staticmethod
    def of(loader: Any) -> "_PreparedLoader | None":
        found = vars(getattr(loader, "base_dataloader", loader)).get("__iter__")
        return found if isinstance(found, _PreparedLoader) else None

    def _start(self) -> Any:
        return type(self._inner).__iter__(self._inner)

    def __call__(self) -> Iterator[Any]:
        """Returns the iterator of the next epoch, or of the rest of the kept one."""
        loader, position, self._is_read = self._loader, self._position, True
        is_last_pass = self.target and self.target["epoch"] == loader.iteration
        position.target = self.target["progress"] if self.target and is_last_pass else {}
        if position.kept and self._epoch == loader.iteration:
            iterator, ahead = position.resume(self._start)
            loader.iteration += not ahead  # Accelerate does not count an epoch that is empty
            return itertools.chain(ahead, iterator)
        self._epoch = loader.iteration
        position.begin()
        return position.follow(self._start())

    def get(self) -> dict[str, Any]:
        return self._position.get() | {"epoch": self._epoch, "iteration": self._loader.iteration}

    def load(self, state: dict[str, Any]) -> None:
        self._epoch, self._loader.iteration = state["epoch"], state["iteration"]
        self._position.load(state)
        if self._epoch is not None and hasattr(self._inner, "next_iter_state"):
            # Only a first epoch gets the iterator that `prepare` made, and so draws no seed.
            self._inner.load_state_dict({})

    def move_to(self, state: dict[str, Any]) -> None:
        if not self._is_read:  # the way back has left out its pass, as it may an evaluation
            self.load(state)
        if serialize.equal(state, self.target):
            self.target, self._position.target = None, {}


class LoaderPosition:
    """Tracks where loaders are in their epoch, whether or not they have a state of their own.

    We note the random generators when the epoch begins, which decide the shuffle, and before each
    fetch, which decide a batch that is read ahead. A resumed run repeats those moments.
    """

    def __init__(self, loaders: list[Any]) -> None:
        self.loaders = loaders
        self.kept: dict[str, Any] = {}  # the epoch that is yet to be resumed
        # The epoch where the way back ends. That way may leave out code that draws numbers, and
        # still the shuffle and the batch that is read ahead must be those of the first run.
        self.target: dict[str, Any] = {}
        self._epoch: dict[str, Any] = {}
        self._random = Generators([])

    def get(self) -> dict[str, Any]:
        return {"progress": self._epoch, "generators": generator_states(self.loaders)}

    def load(self, state: dict[str, Any]) -> None:
        self.kept = self._epoch = state["progress"]
        set_generators(self.loaders, state["generators"])

    def _stateful(self) -> Any:
        """Returns the only loader if its own state can be trusted, and otherwise None.

        The state of Accelerate's wrapper is a batch off. Lightning's wrapper of a sampler shuffles
        anew when a state is loaded.
        """
        loader, *others = self.loaders
        sampled = getattr(_sampler_of(loader), "dataset", None)
        is_wrapped = hasattr(loader, "base_dataloader") or hasattr(sampled, "_sampler_list")
        return loader if hasattr(loader, "state_dict") and not (others or is_wrapped) else None

    def begin(self, skipped: int = 0) -> None:
        """Records the start of an epoch. Call it before making the iterator.

        `skipped` is the number of batches that the iterator will leave out.
        """
        self.kept = {}
        if self.target:
            self._go_to_start(self.target)
        self._epoch = {
            "start": serialize.dumps([self._random.get(), generator_states(self.loaders)]),
            "had_workers": [getattr(each, "_iterator", None) is not None for each in self.loaders],
            "skipped": skipped,
            "fetches": 0,
            "states": [],  # of a stateful loader, before the last two fetches
        }

    def _go_to_start(self, epoch: dict[str, Any]) -> None:
        at_start, own_at_start = serialize.loads(epoch["start"])
        self._random.set(at_start)
        set_generators(self.loaders, own_at_start)

    def follow(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Returns an iterator over the same batches, which records each fetch."""
        epoch, stateful = self._epoch, self._stateful()
        if stateful is not None and not epoch["fetches"]:
            correct_count(stateful)

        def fetch(_: None) -> Any:
            if (target := self.target) and epoch["fetches"] in (0, target["fetches"] - 1):
                is_last = epoch["fetches"] == target["fetches"] - 1
                self._random.set(target["last"] if is_last else serialize.loads(target["first"]))
            epoch["last"] = self._random.get()
            if not epoch["fetches"]:
                epoch["first"] = serialize.dumps(epoch["last"])
            if stateful is not None:
                epoch["states"] = [*epoch["states"][-1:], copy.deepcopy(stateful.state_dict())]
            epoch["fetches"] += 1
            return next(iterator)

        # A generator would end for good at the first exception.
        return map(fetch, itertools.repeat(None))

    def resume(self, start: Callable[[], Iterator[Any]]) -> tuple[Iterator[Any], list[Any]]:
        """Returns an iterator over the rest of the kept epoch, and the batch that was fetched last.

        That batch is in a list, which is empty if the last fetch found the end. `start` makes the
        epoch's iterator.
        """
        epoch, self.kept = self.kept, {}
        self._epoch, now, own = epoch, self._random.get(), generator_states(self.loaders)
        with contextlib.ExitStack() as stack:
            for loader, had_workers in zip(self.loaders, epoch["had_workers"], strict=True):
                inner = getattr(loader, "base_dataloader", loader)
                if getattr(inner, "persistent_workers", False) and not epoch["states"]:
                    # Only an epoch that starts the workers draws a seed for them.
                    inner._iterator = iter(inner) if had_workers else None
            self._go_to_start(epoch)
            count = self._skip(epoch, stack)
            iterator, batches = start(), []
            for index in range(count):
                if index in (0, count - 1):
                    is_last = index == count - 1
                    self._random.set(epoch["last"] if is_last else serialize.loads(epoch["first"]))
                try:
                    batches = [next(iterator)]
                except StopIteration:
                    batches = []
        self._random.set(now)
        set_generators(self.loaders, own)
        return self.follow(iterator), batches

    def _skip(self, epoch: dict[str, Any], stack: contextlib.ExitStack) -> int:
        """Has the next iterator leave out what it can, and returns how many fetches remain."""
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
            RankContext().say_once("not exact if the loader's workers draw random numbers")
        stack.enter_context(swapped(inner, skipping(inner, epoch["skipped"] + count - left)))
        if inner._iterator is not None:  # persistent workers
            inner._iterator._index_sampler = inner._index_sampler
        return left


def _sampler_of(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader if batches is None else batches, "sampler", None)


class _SkippingSampler:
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
