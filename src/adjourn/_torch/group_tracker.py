"""Which groups a rank has made, where, and which it is making now.

Torch keeps no such record, so while a guard is open we wrap the one private function that
builds groups. Collectives are never wrapped.
"""

import functools
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from adjourn._model import rank_sets
from adjourn._model.snapshot import Membership
from adjourn._os import console, frames
from adjourn._torch import missing, world

_HELPER = "_new_process_group_helper"
_REMEMBERED = 64  # destroyed groups
_LEAK_COUNT = 20  # live groups with the same members, from the same line


@dataclass(frozen=True)
class Creation:
    name: str
    size: int
    store: Any
    backend: str  # as it was passed to torch


class GroupTracker:
    warned = False

    def __init__(self, rank: int, before_creation: Callable[[], None]) -> None:
        self._rank = rank
        self._before_creation = before_creation
        self._made: dict[str, Membership] = {}
        self._alike: dict[tuple[Any, ...], set[str]] = defaultdict(set)
        self.creating: dict[int, Creation] = {}  # by thread
        self.known_from = self.known_until = world.count()
        self._helper: Any = getattr(world.c10d, _HELPER, None)
        self._wrapper = self._helper and self._wrap()
        self._open = True
        if self._helper:
            setattr(world.c10d, _HELPER, self._wrapper)
        else:
            missing.warn(_HELPER, "ranks that wait in new_group are neither named nor woken")

    def close(self) -> None:
        self._open = False
        self._before_creation = lambda: None
        if self._helper and getattr(world.c10d, _HELPER) is self._wrapper:
            setattr(world.c10d, _HELPER, self._helper)

    def _wrap(self) -> Callable[..., Any]:
        signature = inspect.signature(self._helper)

        @functools.wraps(self._helper)
        def create(*args: Any, **kwargs: Any) -> Any:
            try:
                if self._open:
                    self._enter(signature.bind(*args, **kwargs).arguments)
                    self._before_creation()
                return self._helper(*args, **kwargs)
            finally:
                self.creating.pop(threading.get_ident(), None)

        return create

    def _enter(self, given: dict[str, Any]) -> None:
        try:
            name, size, store = str(given["group_name"]), given["group_size"], given["store"]
            members = given["global_ranks_in_group"] or range(size)
            backend = str(given["backend"])
        except KeyError:
            return  # another version of torch: we learn nothing, and so prove nothing
        if self._rank in members:
            stack = frames.here()
            self._made[name] = Membership(rank_sets.pack(members), location=frames.location(stack))
            self.creating[threading.get_ident()] = Creation(name, size, store, backend)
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

    def table(self, live: dict[Any, str]) -> dict[str, Membership]:
        """Every group that we know of, with those that were made out of our sight."""
        table = self._made.copy()
        for group, name in live.items():
            if name not in table and (members := world.members(group)):
                table[name] = Membership(rank_sets.pack(members))
        return table
