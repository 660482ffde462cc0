"""Follows each pass over a plain `DataLoader`, so that a restart can go on inside that pass.

A pass is decided by the random generators when it begins, and by those in the loader's workers. A
restarted script begins it again with those. In place of the batches that it has had, it gets one
batch over and over, which costs no reading. So the script may skip them itself, or leave that to
`catch_up`.

`Passes` runs in the rank, in wrappers around `DataLoader.__iter__` and its iterators' `__next__`.
`_WorkerHooks` runs in the loader's workers, and sends their generators along with each batch.
"""

import collections
import contextlib
import gc
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType, GeneratorType
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader

from adjourn._keep import loaders
from adjourn._keep.stateful import Generators
from adjourn._os import frames
from adjourn._torch import patch

_ATTRIBUTE = "_adjourn_pass"  # the attribute in which an iterator holds its `_Pass`
# A restart reads up to so many batches again. They cost little, and a wrapper or a dataset may
# depend on them.
_ALL_READ_AGAIN = 64
_LAST_READ_AGAIN = 4  # further into a pass it reads only these, for a wrapper that reads ahead

Random = dict[str, bytes]


class _WorkerGenerators:
    """The random generators of one iterator's workers, as they were after each recent batch."""

    def __init__(self, count: int, at_start: list[Random], skipped: int, ahead: int) -> None:
        self.token = next(_tokens)
        _by_token[self.token] = self
        starts = at_start or [{}] * count
        self.recent = [
            collections.deque([(0, each)], ahead + _LAST_READ_AGAIN + 4) for each in starts
        ]
        self.before_pass = [-(skipped // count)] * count  # how many batches each had made

    def after_rounds(self, rounds: int) -> list[Random] | None:
        """Returns each worker's generators after that many batches of this pass, or None."""
        pairs = zip(self.recent, self.before_pass, strict=True)
        found = [dict(recent.copy()).get(before + rounds) for recent, before in pairs]
        return None if None in found else found  # type: ignore[return-value]

    def latest(self) -> list[Random]:
        return [each[-1][1] for each in self.recent]


_by_token: weakref.WeakValueDictionary[int, _WorkerGenerators] = weakref.WeakValueDictionary()
_tokens = itertools.count()


def _deliver(batch: Any, token: int, worker: int, count: int, states: Random) -> Any:
    """Records a worker's generators and returns its batch, as the rank unpickles a `_Parcel`."""
    if workers := _by_token.get(token):
        workers.recent[worker].append((count, states))
    return batch


class _Parcel(tuple[Any, ...]):
    """A batch on its way from a worker, together with that worker's generators.

    It unpickles as the batch alone, so the loader works whether or not we still follow it.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, tuple(self)


@dataclass
class _WorkerHooks:
    """Wraps a loader's `worker_init_fn` and `collate_fn`, to set and report the generators."""

    script_init: Callable[[int], object] | None
    script_collate: Callable[[Any], Any]
    token: int
    at_start: list[Random]
    is_pooled: bool = False  # all workers report as the first
    count: int = 0

    @property
    def attributes(self) -> dict[str, Any]:
        return {"worker_init_fn": self.init, "collate_fn": self.collate}

    def init(self, worker: int) -> None:
        if self.script_init:
            self.script_init(worker)
        self._worker, self._generators = 0 if self.is_pooled else worker, Generators([])
        self._unused = self._generators.get()
        if self.at_start:
            self._generators.set(self.at_start[worker])

    def collate(self, samples: Any) -> _Parcel:
        batch, now = self.script_collate(samples), self._generators.get()
        used = {name: each for name, each in now.items() if each != self._unused.get(name)}
        self.count += 1
        return _Parcel((batch, self.token, self._worker, self.count, used))


@dataclass(eq=False)
class _Pass:
    """One pass over one loader: how it began, and how far it has come."""

    name: str
    loader: Callable[[], Any]  # weak references, since we must not keep workers alive
    iterator: Callable[[], Any]
    start: dict[str, Any] | None  # None if it began above `keep()`
    workers: _WorkerGenerators | None = None
    workers_at_start: list[Random] = field(default_factory=list)
    calls: int = 0  # how often `next` has been called
    is_over: bool = False
    first: Random = field(default_factory=dict)  # the generators before the first call
    last: Random = field(default_factory=dict)  # and before the last
    own: dict[str, Any] = field(default_factory=dict)  # the states of the loader's generators
    # After a restart:
    replayed: dict[int, Random] = field(default_factory=dict)  # by the number of the call
    skipped: int = 0
    stand_in: list[Any] = field(default_factory=list)  # the batch given for the skipped ones


class Passes:
    """Tracks the latest pass over each loader, and repeats it after a restart."""

    def __init__(self, named: dict[str, Any], kept: list[Any]) -> None:
        """`named` has the plain loaders that the search has found, and `kept` the kept objects.

        A loader that is one of those objects, or draws on one, has its position kept there.
        """
        positioned = [each for each in kept if isinstance(each, DataLoader)]
        self._kept_ids = set(map(id, kept))
        self._names = weakref.WeakKeyDictionary({each: name for name, each in named.items()})
        self._positioned = [getattr(each, "base_dataloader", each) for each in positioned]
        self._stateful = [each for each in positioned if not loaders.is_accelerate_loader(each)]
        self._passes: dict[str, _Pass] = {}
        self._kept: dict[str, dict[str, Any]] = {}  # restored passes that have yet to begin here
        self._generators, self._pid = Generators([]), os.getpid()
        self._patches = contextlib.ExitStack()
        self._of_stateful = _WorkerGenerators(1, [], 0, 0)  # only to see whether they draw numbers
        self._unseen_workers: list[str] = []  # the names of loaders
        self.is_on_way_back = False
        self.batches_to_drop = 0  # how many `resume()` has yet to drop, perhaps of earlier passes
        self.fetches = self.positioned_fetches = 0
        self.on_begin: Callable[[], None] = lambda: None
        self.on_batch: Callable[[str, Any], None] = lambda key, batch: None

    def watch(self, iterators: list[Any], warn: Callable[[str], None]) -> None:
        """Wraps the loaders' methods, and adopts the `iterators` that were made above `keep()`."""
        wrap = self._patches.enter_context
        wrap(patch.wrapped(DataLoader, "__iter__", self._iterate))
        wrap(patch.wrapped(dataloader._BaseDataLoaderIter, "__next__", self._fetch))
        self._warn = warn
        for kind in set(map(type, self._stateful)):
            wrap(patch.wrapped(kind, "__iter__", self._iterate_stateful))
        for iterator, (loader, name) in itertools.product(iterators, self._names.items()):
            if iterator._index_sampler is loader._index_sampler and not self._draws_on_kept(loader):
                self._follow(name, loader, iterator, None).calls = iterator._num_yielded
                if loader.persistent_workers:
                    self._unseen_workers.append(name)
                    warn(
                        f"the random generators in the workers of {name} are not kept, since those "
                        "were started above keep(). Call iter() on it below keep()."
                    )

    def close(self) -> None:
        self._patches.close()

    def _draws_on_kept(self, loader: Any) -> bool:
        return not self._kept_ids.isdisjoint(map(id, loaders.sources_of(loader)))

    def _name_of(self, loader: Any) -> str:
        """Returns the loader's name in the script, or a description that holds in any process."""
        if name := self._names.get(loader):
            return name
        dataset = loader.dataset
        has_size = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
        size = f"{len(dataset)} items of " if has_size else ""
        return f"the loader of {size}{type(dataset).__name__} in batches of {loader.batch_size}"

    def _follow(self, name: str, loader: Any, iterator: Any, start: Any) -> _Pass:
        """Begins to track a new pass, in place of the last one over that loader."""
        earlier = vars(iterator).get(_ATTRIBUTE)
        new = _Pass(name, weakref.ref(loader), weakref.ref(iterator), start)
        new.workers = earlier and earlier.workers
        self._passes[name] = vars(iterator)[_ATTRIBUTE] = new
        return new

    def _iterate_stateful(self, iterate: Callable[[Any], Any], loader: Any) -> Any:
        """Wraps a stateful loader's `__iter__`, to see passes begin and workers draw numbers."""
        if os.getpid() != self._pid or not any(loader is each for each in self._stateful):
            return iterate(loader)
        hooks = _WorkerHooks(
            loader.worker_init_fn, loader.collate_fn, self._of_stateful.token, [], True
        )
        with loaders.swapped(loader, hooks.attributes if loader.num_workers else {}):
            iterator = iterate(loader)
        loaders.correct_count(loader)
        self.on_begin()
        return iterator

    def _iterate(self, iterate: Callable[[Any], Any], loader: Any) -> Any:
        """Wraps `DataLoader.__iter__`: records how a pass begins, or begins the kept pass again."""
        if os.getpid() != self._pid or any(loader is each for each in self._positioned):
            return iterate(loader)
        if self._draws_on_kept(loader):
            iterator = iterate(loader)
            self.on_begin()
            return iterator
        name = self._name_of(loader)
        if self.is_on_way_back and (kept := self._kept.get(name)) and kept["start"]:
            return self._begin_again(iterate, loader, name, kept)
        # Persistent workers go on where they were, and only a pass that starts them draws a seed.
        kept = {} if self.is_on_way_back else self._kept.pop(name, {})
        had_workers = bool(kept) and loader.persistent_workers
        if had_workers:
            loader._iterator = None
        start = {
            "random": self._generators.get(),
            "own": loaders.generator_states([loader]),
            "epochs": [each.epoch for each in loaders.with_epochs(loader)],
            "had_workers": had_workers or getattr(loader, "_iterator", None) is not None,
        }
        states = kept["workers_now"] if had_workers else []
        iterator = self._begin(iterate, loader, name, start, states, 0)
        self.on_begin()
        return iterator

    def _begin_again(
        self, iterate: Callable[[Any], Any], loader: Any, name: str, kept: dict[str, Any]
    ) -> Any:
        """Returns an iterator for the kept pass, with its first generators and epochs."""
        start, skipped, states = kept["start"], kept["skipped"], kept["workers"]
        if _can_skip(loader) and self.batches_to_drop > kept["calls"] + _LAST_READ_AGAIN:
            if self.batches_to_drop >= len(loader):  # an earlier pass, of which nothing is used
                skipped = len(loader) - 1
        self._generators.set(start["random"])
        loaders.set_generators([loader], start["own"])
        for sampler, epoch in zip(loaders.with_epochs(loader), start["epochs"], strict=False):
            sampler.epoch = epoch
        loader._iterator = None
        iterator = self._begin(iterate, loader, name, start, states, skipped)
        self._passes[name].replayed = {kept["calls"] - 1: kept["last"], 0: kept["first"]}
        return iterator

    def _begin(
        self,
        iterate: Callable[[Any], Any],
        loader: Any,
        name: str,
        start: dict[str, Any],
        states: list[Random],
        skipped: int,
    ) -> Any:
        """Returns a tracked iterator that leaves out `skipped` batches, with workers' `states`."""
        reused, workers, swapped = getattr(loader, "_iterator", None), None, {}
        if reused is None and start["had_workers"]:
            swapped["generator"] = torch.Generator()
        if (
            reused is None
            and loader.num_workers
            and (_can_skip(loader) or loader.persistent_workers)
        ):
            workers = _WorkerGenerators(loader.num_workers, states, skipped, loader.prefetch_factor)
            hooks = _WorkerHooks(loader.worker_init_fn, loader.collate_fn, workers.token, states)
            swapped |= hooks.attributes
        if skipped:
            swapped |= loaders.skipping(loader, skipped)
        with loaders.swapped(loader, swapped):
            sent = getattr(reused, "_send_idx", 0)
            iterator = iterate(loader)
        earlier = vars(iterator).get(_ATTRIBUTE)
        new = self._follow(name, loader, iterator, start)
        new.skipped, new.workers = skipped, workers or new.workers
        if earlier and new.workers:
            _count_pass(new.workers, sent + earlier.skipped if _can_skip(loader) else None)
        if new.workers and not skipped:
            new.workers_at_start = new.workers.after_rounds(0) or []
        return iterator

    def _fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        """Wraps an iterator's `__next__`: counts the batch, and records or replays generators."""
        current = vars(iterator).get(_ATTRIBUTE)
        if not isinstance(current, _Pass) or current not in self._passes.values():
            self.positioned_fetches += any(iterator._dataset is e.dataset for e in self._positioned)
            return fetch(iterator)
        index, self.fetches = current.calls, self.fetches + 1
        current.calls += 1
        if 0 < index < current.skipped:
            return current.stand_in[0]
        if states := current.replayed.pop(index, None):
            self._generators.set(states)
        current.last = self._generators.get()
        current.first = current.first or current.last
        try:
            batch = current.stand_in.pop() if current.stand_in else fetch(iterator)
        except StopIteration:
            current.is_over = True
            raise
        if index < current.skipped:
            current.stand_in.append(batch)
        self.on_batch(f"{current.name} {index}", batch)
        return batch

    def get(self) -> dict[str, Any]:
        """Returns the loaders' part of a note, which describes the last pass over each."""
        if any(self._of_stateful.latest()):
            self._warn(
                "the workers of a StatefulDataLoader draw random numbers, which will be others "
                "after a restart. Those of a plain DataLoader are kept."
            )
        states = dict(self._kept)
        for name, each in list(self._passes.items()):
            loader = each.loader()
            if loader is None and each.iterator() is None:
                del self._passes[name]
                continue
            if loader is not None:
                each.own = loaders.generator_states([loader])
            skipped, workers = self._shortcut(each, loader)
            is_persistent = each.workers and getattr(loader, "persistent_workers", False)
            states[name] = {
                "start": each.start,
                "calls": each.calls,
                "is_open": not each.is_over and each.iterator() is not None and not is_persistent,
                "first": each.first,
                "last": each.last,
                "own": each.own,
                "skipped": skipped,
                "workers": workers,
                "workers_now": each.workers.latest() if each.workers and is_persistent else [],
            }
        return states

    def _shortcut(self, current: _Pass, loader: Any) -> tuple[int, list[Random]]:
        """Returns how many batches a restart need not read, and the workers' generators then."""
        from_start = 0, current.workers_at_start
        is_short = current.calls <= _ALL_READ_AGAIN and not current.skipped
        if is_short or loader is None or current.start is None or not _can_skip(loader):
            return from_start
        count = max(loader.num_workers, 1)
        rounds = (current.calls - _LAST_READ_AGAIN) // count
        states = current.workers.after_rounds(rounds) if current.workers else []
        return from_start if states is None else (rounds * count, states)

    def expect(self, kept: dict[str, Any]) -> None:
        """Begins the way back: from now on, a pass that the script begins is the kept one."""
        self._kept, self.is_on_way_back = kept, True
        for name, current in list(self._passes.items()):
            if not (state := kept.get(name)):
                continue
            if state["start"] is None:
                current.replayed = {
                    state["calls"] - 1: state["last"],
                    current.calls: state["first"],
                }
                continue
            self._begin_in_place(current)  # the script has replaced it since its set-up

    def _begin_in_place(self, current: _Pass) -> None:
        """Makes an iterator that the script holds begin the kept pass."""
        if (old := current.iterator()) is not None and (loader := current.loader()) is not None:
            loaders.transplant(iter(loader), old, loader)
            self._passes[current.name].iterator = weakref.ref(old)

    def catch_up(
        self, kept: dict[str, Any], indices: set[Any], unstarted_over: Callable[[Any], Any]
    ) -> list[str]:
        """Moves each pass on to where it was, and returns what is not exact.

        `indices` has the values that the variables of the script's loops had there. One is removed
        when an `enumerate` has been brought to it.
        """
        self._kept, self.is_on_way_back = kept, True
        for name, ahead in list(self._passes.items()):
            # In the first run, the repeated step took its first batches from the pass before.
            if name in kept and kept[name]["start"] and ahead.calls > kept[name]["calls"]:
                self._begin_in_place(ahead)
        for loader, name in list(self._names.items()):
            # A generator asks for its loader's iterator only when it is first read.
            if name in kept and name not in self._passes and (feed := unstarted_over(loader)):
                next(feed, None)
        self._kept, self.is_on_way_back = {}, False
        inexact = [f"the workers of {name} have new generators" for name in self._unseen_workers]
        for name, state in kept.items():
            current = self._passes.get(name)
            if current and (iterator := current.iterator()) and current.calls < state["calls"]:
                outermost = _outermost(iterator, state["calls"] - current.calls, indices)
                while current.calls < state["calls"] and not current.is_over:
                    if next(outermost, self) is self:
                        break
            if current is None:
                self._kept[name] = state
            if state["is_open"] and (current is None or current.calls != state["calls"]):
                inexact.append(f"{name} is not where it was")
        for loader, name in self._names.items():
            loaders.set_generators([loader], kept.get(name, {}).get("own", {}))
        for name, current in self._passes.items():
            current.replayed = {}
            if (loader := current.loader()) is not None and name in kept:
                loaders.set_generators([loader], kept[name]["own"])
        return inexact


def _can_skip(loader: Any) -> bool:
    """Whether batches can be left out unread: they come in order, and from their indices alone."""
    is_ordered = getattr(loader, "in_order", True) and not isinstance(
        loader.dataset, IterableDataset
    )
    return is_ordered and type(loader).__iter__ is DataLoader.__iter__


def _count_pass(workers: _WorkerGenerators, tasks: int | None) -> None:
    """Updates how many batches each persistent worker had made, as they begin another pass.

    They have done all `tasks` of the last pass. If that number is None, their last reports count.
    """
    count = len(workers.recent)
    for worker, recent in enumerate(workers.recent):
        if tasks is None:
            workers.before_pass[worker] = recent[-1][0]
        else:
            workers.before_pass[worker] += len(range(worker, tasks, count))


def _outermost(iterator: Any, lag: int, indices: set[int]) -> Iterator[Any]:
    """Returns the iterator that the script's loop reads, such as tqdm's generator or `enumerate`.

    Python shows nobody the iterator of a running `for`, so we ask the garbage collector who refers
    to the loader's. An `enumerate` is taken only if `lag` more items bring it to one of the
    `indices`.
    """
    outer: Any
    for outer in gc.get_referrers(iterator):
        if type(outer) is FrameType:  # Python 3.10 has one between a generator and its iterator
            holders = gc.get_referrers(outer)
            outer = next((each for each in holders if type(each) is GeneratorType), None)
        if type(outer) is GeneratorType and not outer.gi_running:
            if frames.owner_of(outer.gi_code.co_filename) != frames.OURS:
                return _outermost(outer, lag, indices)
        elif (
            type(outer) is enumerate and (index := loaders.numbered(outer)[1] - 1 + lag) in indices
        ):
            indices.remove(index)
            return _outermost(outer, lag, indices)
    return iterator
