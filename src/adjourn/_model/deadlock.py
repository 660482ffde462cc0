"""Proof of a deadlock, from the snapshots of the ranks.

The snapshots were taken at different moments, so only facts that stay true count: what a rank
has issued, that it has finished, and that it cannot move before an operation completes. A rank
with no snapshot, and a number that the recorder no longer knows, prove nothing.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from adjourn._model import rank_sets, render
from adjourn._model.cause import Cause
from adjourn._model.snapshot import FINISHED, WAITING, Op, Snapshot

Snapshots = Mapping[int, Snapshot]

# These can complete on one rank before every member has issued them.
_ROOTED = frozenset({"broadcast", "reduce", "gather", "scatter"})

ADVICE = {
    "operations": "Likely cause: a collective under a rank condition, or uneven inputs. Every "
    "rank must make the same calls in the same order (see torch.distributed.algorithms.Join).",
    "tensors": "Likely cause: a size or dtype that depends on the rank's data. Pad or cast to "
    "one that all ranks share.",
    "groups": "Likely cause: new_group under a rank condition. Every rank must make every "
    "new_group call, in the same order, even for a group that it is not in.",
    "circle": "Likely cause: groups are used in different orders. Use one order on every rank.",
    "left": "Likely cause: uneven inputs, or a stop that each rank decides alone. Give all ranks "
    "the same number of steps, or all_reduce the decision to stop.",
    "handler": "Likely cause: a collective in a finally or except block, which only the failing "
    "rank reaches. Move it to the end of the try block.",
}


@dataclass(frozen=True)
class _Slot:
    """One position in one group's sequence, which every member must fill alike."""

    group: str
    members: str
    on_device: bool
    number: int

    @property
    def sequence(self) -> tuple[str, str, bool]:
        return self.group, self.members, self.on_device


@dataclass(frozen=True)
class _Conflict:
    reason: str  # a key of ADVICE
    blamed: tuple[int, ...]
    slot: _Slot | None = None


@dataclass(frozen=True)
class Proof:
    cause: Cause
    complete: bool  # false while members that could tip the blame are still on their way


def diagnose(snapshots: Snapshots) -> Proof | None:
    """The deadlock that the snapshots prove, if any."""
    graph = WaitGraph(snapshots)
    conflict = graph.impossible_wait() or graph.circle()
    if conflict is None:
        return None
    coming = graph.absent(conflict.slot) if conflict.slot else ()
    complete = all(snapshots[rank].state in (WAITING, FINISHED) for rank in coming)
    if not complete and conflict.slot and conflict.slot.on_device:
        # Numbers on a device can be offset, and then a late member would end the wait.
        if conflict.reason in ("operations", "tensors"):
            return None
    return Proof(_cause(conflict, graph), complete)


def _minority(sides: Iterable[list[int]]) -> tuple[int, ...]:
    """Everyone outside the largest side, or everyone in a tie."""
    ordered = sorted(sides, key=len)
    if len(ordered) > 1 and len(ordered[-1]) > len(ordered[-2]):
        ordered.pop()
    return tuple(sorted(rank for side in ordered for rank in side))


def _serial(group: str) -> int | None:
    """A group's place in the order of creation. Locally synchronised ones have a hash instead."""
    return int(group) if group.isascii() and group.isdigit() and len(group) < 10 else None


class WaitGraph:
    """Who waits for whom. Each slot is worked out once, however many ranks wait in it."""

    def __init__(self, snapshots: Snapshots) -> None:
        self.snapshots = snapshots
        self.filled: dict[_Slot, dict[int, Op]] = defaultdict(dict)
        self.awaited: dict[int, list[_Slot]] = defaultdict(list)
        self._absent: dict[_Slot, frozenset[int]] = {}
        self._conflicts: dict[_Slot, _Conflict | None] = {}
        for rank, snapshot in sorted(snapshots.items()):
            for op in snapshot.ops:
                known = snapshot.groups.get(op.group)
                slot = _Slot(op.group, known.members if known else "", op.on_device, op.number)
                self.filled[slot][rank] = op
                if op.awaited and snapshot.state == WAITING:
                    self.awaited[rank].append(slot)
        self._mismatches: dict[tuple[str, str, bool], _Conflict] = {}
        for slot in sorted(self.filled, key=lambda slot: slot.number):
            if conflict := self._mismatch(slot):
                self._mismatches.setdefault(slot.sequence, conflict)

    def _members(self, slot: _Slot) -> list[Snapshot]:
        return [self.snapshots[r] for r in rank_sets.unpack(slot.members) if r in self.snapshots]

    def absent(self, slot: _Slot) -> frozenset[int]:
        """The members that are known not to have reached the slot."""
        if slot not in self._absent:
            members = self._members(slot)
            self._absent[slot] = frozenset(m.rank for m in members if _lacks(m, slot))
        return self._absent[slot]

    def _mismatch(self, slot: _Slot) -> _Conflict | None:
        ops = self.filled[slot]
        for reason, key in ("operations", "name"), ("tensors", "payload"):
            sides = defaultdict(list)
            for rank, op in ops.items():
                if getattr(op, key):
                    sides[getattr(op, key)].append(rank)
            if len(sides) > 1:
                return _Conflict(reason, _minority(sides.values()), slot)
        return None

    def _other_group(self, slot: _Slot) -> _Conflict | None:
        """Members for whom this name means another group."""
        serial = _serial(slot.group)
        sides = defaultdict(list)
        for member in self._members(slot):
            if known := member.groups.get(slot.group):
                sides[known.members].append(member.rank)
            elif slot.number == 0 and serial is not None:
                if member.known_from <= serial < member.known_until:
                    sides[""].append(member.rank)
        return _Conflict("groups", _minority(sides.values()), slot) if len(sides) > 1 else None

    def _left_by_member(self, slot: _Slot) -> _Conflict | None:
        gone = [rank for rank in self.absent(slot) if _has_left(self.snapshots[rank], slot.group)]
        return _Conflict("left", tuple(sorted(gone)), slot) if gone else None

    def conflict(self, slot: _Slot) -> _Conflict | None:
        """Why the slot can never complete, whatever the ranks do next."""
        if slot not in self._conflicts:
            mismatch = self._mismatches.get(slot.sequence)
            if mismatch and mismatch.slot and mismatch.slot.number > slot.number:
                mismatch = None
            self._conflicts[slot] = (
                self._other_group(slot) or mismatch or self._left_by_member(slot)
            )
        return self._conflicts[slot]

    def impossible_wait(self) -> _Conflict | None:
        found = []
        for slots in self.awaited.values():
            conflicts = [self.conflict(slot) for slot in slots]
            # A host waits for just one of these, and we cannot see which. A device runs them all.
            if all(conflicts):
                found += conflicts
            else:
                found += [self.conflict(slot) for slot in slots if slot.on_device]
        order = list(ADVICE)
        return min(
            filter(None, found), key=lambda conflict: order.index(conflict.reason), default=None
        )

    def _held_by(self, slot: _Slot, stuck: set[int]) -> bool:
        absent = self.absent(slot)
        if any(op.name in _ROOTED or not op.name for op in self.filled[slot].values()):
            return len(absent) == len(rank_sets.unpack(slot.members)) - 1 and absent <= stuck
        return not absent.isdisjoint(stuck)

    def circle(self) -> _Conflict | None:
        stuck = {rank for rank in self.awaited if self.snapshots[rank].pinned}
        while True:
            slots = {slot for rank in stuck for slot in self.awaited[rank]}
            held = {slot for slot in slots if self._held_by(slot, stuck)}
            remaining = {rank for rank in stuck if held.issuperset(self.awaited[rank])}
            if remaining == stuck:
                break
            stuck = remaining
        # Ranks for which nobody waits only queue behind the circle.
        while (needed := stuck & self.needed_by(stuck)) != stuck:
            stuck = needed
        if not stuck:
            return None
        creating = any(slot.number == 0 for rank in stuck for slot in self.awaited[rank])
        sides = render.grouped((self.snapshots[rank] for rank in stuck), render.position)
        return _Conflict("groups" if creating else "circle", _minority(sides.values()))

    def needed_by(self, waiters: Iterable[int]) -> set[int]:
        slots = {slot for rank in waiters for slot in self.awaited.get(rank, ())}
        return {rank for slot in slots for rank in self.absent(slot)}


def _lacks(member: Snapshot, slot: _Slot) -> bool:
    if known := member.groups.get(slot.group):
        count = known.count(slot.on_device)
        return count is not None and count < slot.number
    serial = _serial(slot.group)
    if serial is None:
        return member.known_from == 0
    return serial >= member.known_until


def _has_left(member: Snapshot, group: str) -> bool:
    known = member.groups.get(group)
    # A hashed name can come back for a later group.
    destroyed = known is not None and known.destroyed and _serial(group) is not None
    return member.state == FINISHED or destroyed


def left(leavers: list[Snapshot], after: Iterable[str] = ()) -> Cause:
    first = leavers[0]
    message = f"while others still needed {'it' if len(leavers) == 1 else 'them'}"
    blamed = tuple(sorted(snapshot.rank for snapshot in leavers))
    detail = "\n".join([*after, ADVICE["left"]])
    location = first.location or None
    return Cause("left", blamed, message, location, first.host, first.pid, detail=detail)


def _cause(conflict: _Conflict, graph: WaitGraph) -> Cause:
    snapshots = graph.snapshots
    blamed = [snapshots[rank] for rank in conflict.blamed]
    stuck = [snapshots[rank] for rank in graph.awaited]
    suspects = blamed + stuck
    failed = [snapshot for snapshot in suspects if snapshot.error]
    # When every rank is inside the same handler, the exception is no difference between them.
    if failed and len({s.error and s.error.location for s in suspects}) > 1:
        first = failed[0]
        assert first.error
        if first.state != WAITING:
            return first.error
        lines = [first.error.detail, f"It then waited in {first.place}.", ADVICE["handler"]]
        return replace(first.error, detail="\n".join(filter(None, lines)))
    if conflict.reason == "left":
        return left(blamed)

    def position(snapshot: Snapshot) -> str:
        op = graph.filled[conflict.slot].get(snapshot.rank) if conflict.slot else None
        known = snapshot.groups.get(conflict.slot.group) if conflict.slot else None
        text = render.position(snapshot)
        if op and conflict.reason == "tensors":
            return f"{text} with {op.shape}"
        if known and conflict.reason == "groups":
            members = rank_sets.name(rank_sets.unpack(known.members))
            return f"{text}; its new_group at {known.location} asked for {members}"
        if op and op.name and op.name not in snapshot.call:
            return f"{text}, waiting for {op.name}"
        return text

    message = {
        "operations": "deadlock: the ranks are in different collectives",
        "tensors": "deadlock: the ranks passed different tensors to one collective",
        "groups": "deadlock: the ranks made different new_group calls",
        "circle": "deadlock: the ranks wait for each other in a circle",
    }[conflict.reason]
    first = blamed[0]
    detail = "\n".join([*render.positions(snapshots.values(), position), ADVICE[conflict.reason]])
    location = first.location or None
    return Cause(
        "mismatch", conflict.blamed, message, location, first.host, first.pid, detail=detail
    )
