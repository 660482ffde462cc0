"""Records which process groups a rank has made, at which line, and which it is making now.

Torch keeps no such record, so while a guard is open we wrap the two functions that build groups,
and the start of a CUDA graph's capture. Collectives are never wrapped. The wrappers run on the
script's threads, and the guard's threads read the record.
"""

import contextlib
import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from adjourn._model import rank_sets, timeouts
from adjourn._model.rank_status import GroupInfo
from adjourn._os import console, frames, terminate, threads
from adjourn._torch import backends, contract, host_reads, patch, world

_HELPER = "_new_process_group_helper"
_REMEMBERED = 64  # how many destroyed groups stay in the record
_LEAK_COUNT = 20  # live groups with the same members, from the same line


@dataclass(frozen=True)
class Creation:
    """A group whose constructor has not returned yet."""

    name: str
    size: int
    store: Any  # None for a split
    backend: str  # as it was passed to torch
    times_out: bool = False  # its timeout is short


class GroupTracker:
    """The record of one guard, whose wrappers are in place until `close()`.

    `before_creation` is called before each new group, and may raise. `before_abort` is called if an
    uncaught C++ exception is about to abort a process that has no group on a device. Torch numbers
    its groups, and the record is complete from `known_from` to just below `known_until`.
    """

    warned = False

    def __init__(
        self, rank: int, before_creation: Callable[[], None], before_abort: Callable[[str], None]
    ) -> None:
        contract.check(contract.REGISTRY, contract.NEW_GROUPS)
        if dist.is_gloo_available():
            contract.check(contract.GLOO_DEVICES)
        if "ADJOURN_RANK" in os.environ:
            contract.check(contract.STANDBYS)
        self._rank = rank
        self._before_creation = before_creation
        self._made: dict[str, GroupInfo] = {}
        self._alike: dict[tuple[Any, ...], set[str]] = defaultdict(set)
        self.creating: dict[int, Creation] = {}  # by thread
        self.known_from = self.known_until = world.count()
        self.has_captured = False  # a CUDA graph, which may hold collectives
        self._has_device_group = False
        self._wrappers = contextlib.ExitStack()
        # The first group on a device removes this handler of C++ exceptions. NCCL's watchdog ends
        # the process by one, and must never wait for a GIL that a hung call holds.
        self._without_device = self._wrappers.enter_context(contextlib.ExitStack())
        self._without_device.enter_context(terminate.before_terminate(before_abort))
        for group in world.groups():
            self._on_made(group)
        self.close = self._wrappers.close
        for wrapper in (
            (contract.NEW_GROUPS, dist.ProcessGroup, "split_group", self._split),
            (contract.RECORDER, torch.cuda.CUDAGraph, "capture_begin", self._capture),
        ):
            self._wrappers.enter_context(contract.wrapped(*wrapper))
        if helper := getattr(world.c10d, _HELPER, None):
            self._signature = inspect.signature(helper)
            self._wrappers.enter_context(patch.wrapped(world.c10d, _HELPER, self._create))
        else:
            contract.warn(contract.NEW_GROUPS)

    def _capture(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.has_captured = True
        return original(*args, **kwargs)

    def _create(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps torch's `_new_process_group_helper`, which builds all groups but splits."""
        given = self._signature.bind(*args, **kwargs).arguments
        try:
            name, size, store = str(given["group_name"]), given["group_size"], given["store"]
            members = given["global_ranks_in_group"] or range(size)
            is_short = timeouts.is_short(given.get("timeout"))
            creation = Creation(name, size, store, str(given["backend"]), is_short)
        except KeyError:  # an argument was renamed, so this group goes unrecorded
            self._before_creation()
            return original(*args, **kwargs)
        with self._making(creation, members):
            made = original(*args, **kwargs)
        self._on_made(made[0])
        return made

    def _split(self, original: Callable[..., Any], parent: Any, *args: Any, **options: Any) -> Any:
        """Wraps `ProcessGroup.split_group`, whose first argument has ranks within the parent."""
        in_parent, name = list(world.members(parent)), options.get("group_name")
        ranks = args[0] if args else ()
        if not (name and ranks and all(rank in range(len(in_parent)) for rank in ranks)):
            return original(parent, *args, **options)
        creation = Creation(str(name), len(ranks), None, str(dist.get_backend(parent)))
        with self._making(creation, [in_parent[rank] for rank in ranks]):
            return original(parent, *args, **options)

    @contextlib.contextmanager
    def _making(self, creation: Creation, members: Collection[int]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self.creating.pop, threads.own_id(), None)
            self._record(creation, members)
            self._before_creation()
            for backend in backends.KNOWN:
                stack.enter_context(backend.around_creation(creation.backend))
            yield

    def _on_made(self, group: Any) -> None:
        """Prepares the rank for its first group on a device, and warns if it has no recorder."""
        for backend, native in world.on_device([group]):
            if backend.recorder(native) is None:
                contract.warn_of_backend(type(native).__name__)
            if not self._has_device_group:
                self._has_device_group = True
                self._without_device.close()
                contract.check(contract.HOST_READS)
                self._wrappers.enter_context(host_reads.without_the_gil())

    def _record(self, creation: Creation, members: Collection[int]) -> None:
        name = creation.name
        if self._rank in members:
            stack = frames.here()
            self._made[name] = GroupInfo(rank_sets.pack(members), location=frames.location(stack))
            self.creating[threads.own_id()] = creation
            live = {*world.groups().values(), name}
            self._forget_old(live)
            self._check_for_leak(name, stack, live, should_warn=self._rank == min(members))
        if name.isdigit() and len(name) < 10:
            self.known_until = int(name) + 1

    def _forget_old(self, live: set[str]) -> None:
        for old in [old for old in self._made if old not in live][:-_REMEMBERED]:
            self.known_from = max(self.known_from, int(old) + 1 if old.isdigit() else 1)
            del self._made[old]

    def _check_for_leak(
        self, name: str, stack: frames.Stack, live: set[str], should_warn: bool
    ) -> None:
        """Warns once if one call site has made many live groups of the same ranks."""
        alike = self._alike[self._made[name].members, tuple(stack)]
        alike &= live
        alike.add(name)
        if len(alike) >= _LEAK_COUNT and should_warn and not GroupTracker.warned:
            GroupTracker.warned = True
            console.say(
                f"warning: {len(alike)} groups made at {frames.location(stack)} are still alive, "
                "each with its own connections and threads. Make the group once, or call "
                "destroy_process_group(group) when you are done with it."
            )

    def table(self, live: dict[Any, str]) -> dict[str, GroupInfo]:
        """Returns the recorded groups by name, and the live ones made before the guard."""
        table = self._made.copy()
        for group, name in live.items():
            if name not in table and (members := world.members(group)):
                table[name] = GroupInfo(rank_sets.pack(members))
        return table
