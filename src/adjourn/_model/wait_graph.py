"""Works out which ranks wait for which, and which of those waits can never end.

It is pure, and `deadlock.py` and `blame.py` use it. All members of a process group must issue the
same collectives in the same order. A slot is one position in that order, such as the fifth
collective of group 0. A wait cannot end if its slot can never complete (`impossible_wait`), or if
the waiting ranks hold each other up (`circle`).
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from adjourn._model import rank_sets, render
from adjourn._model.rank_status import FINISHED, WAITING, Op, RankStatus, Transfer

RankStatuses = Mapping[int, RankStatus]

# These can complete on one rank before every member has issued them.
_ROOTED = frozenset({"broadcast", "reduce", "gather", "scatter"})
_REASONS = "operations", "tensors", "groups", "left"  # the most telling first


@dataclass(frozen=True)
class CollectiveId:
    """A slot: one position in a group's sequence of collectives, the same on every member."""

    group: str
    members: str
    on_device: bool
    number: int

    @property
    def sequence(self) -> tuple[str, str, bool]:
        return self.group, self.members, self.on_device


@dataclass(frozen=True)
class Conflict:
    """The reason why a wait cannot end, and the ranks to blame for it."""

    reason: str  # one of `_REASONS`, or "circle" or "transfers"
    blamed: tuple[int, ...]
    slot: CollectiveId | None = None


def minority(sides: Iterable[list[int]]) -> tuple[int, ...]:
    """Returns the ranks outside the largest side, or all ranks if no side is the largest."""
    ordered = sorted(sides, key=len)
    if len(ordered) > 1 and len(ordered[-1]) > len(ordered[-2]):
        ordered.pop()
    return tuple(sorted(rank for side in ordered for rank in side))


def _serial(group: str) -> int | None:
    """Returns a group's place in the order of creation, which torch uses as its name.

    A group with `use_local_synchronization` has a hash as its name, so the result is None.
    """
    return int(group) if group.isascii() and group.isdigit() and len(group) < 10 else None


class WaitGraph:
    """The waits in one set of statuses.

    `filled` has each slot's ops by rank, and `awaited` has the slots that each rank waits for. What
    is known of a slot is cached, since thousands of ranks may wait in it.
    """

    def __init__(self, statuses: RankStatuses) -> None:
        self.statuses = statuses
        self.filled: dict[CollectiveId, dict[int, Op]] = defaultdict(dict)
        self.awaited: dict[int, list[CollectiveId]] = defaultdict(list)
        self._absent: dict[CollectiveId, frozenset[int]] = {}
        self._conflicts: dict[CollectiveId, Conflict | None] = {}
        self.transfers = {
            rank: status.transfer
            for rank, status in statuses.items()
            if status.transfer and status.state == WAITING
        }
        for rank, status in sorted(statuses.items()):
            for op in status.ops:
                known = status.groups.get(op.group)
                slot = CollectiveId(
                    op.group, known.members if known else "", op.on_device, op.number
                )
                self.filled[slot][rank] = op
                if op.awaited and status.state == WAITING:
                    self.awaited[rank].append(slot)
        self._mismatches: dict[tuple[str, str, bool], Conflict] = {}
        for slot in sorted(self.filled, key=lambda slot: slot.number):
            if conflict := self._mismatch(slot):
                self._mismatches.setdefault(slot.sequence, conflict)

    def _members(self, slot: CollectiveId) -> list[RankStatus]:
        return [self.statuses[r] for r in rank_sets.unpack(slot.members) if r in self.statuses]

    def absent(self, slot: CollectiveId) -> frozenset[int]:
        """Returns the members that are known not to have reached the slot."""
        if slot not in self._absent:
            members = self._members(slot)
            self._absent[slot] = frozenset(m.rank for m in members if _lacks(m, slot))
        return self._absent[slot]

    def _mismatch(self, slot: CollectiveId) -> Conflict | None:
        """Returns a conflict if the members have issued different ops or tensors in the slot."""
        ops = self.filled[slot]
        for reason, key in ("operations", "name"), ("tensors", "payload"):
            sides = defaultdict(list)
            for rank, op in ops.items():
                if getattr(op, key):
                    sides[getattr(op, key)].append(rank)
            if len(sides) > 1:
                return Conflict(reason, minority(sides.values()), slot)
        return None

    def _other_group(self, slot: CollectiveId) -> Conflict | None:
        """Returns a conflict if the members disagree on which ranks the slot's group has."""
        serial = _serial(slot.group)
        sides = defaultdict(list)
        for member in self._members(slot):
            if known := member.groups.get(slot.group):
                sides[known.members].append(member.rank)
            elif slot.number == 0 and serial is not None:
                if member.known_from <= serial < member.known_until:
                    sides[""].append(member.rank)
        return Conflict("groups", minority(sides.values()), slot) if len(sides) > 1 else None

    def _left_by_member(self, slot: CollectiveId) -> Conflict | None:
        """Returns a conflict if a member has left the group without reaching the slot."""
        gone = [rank for rank in self.absent(slot) if _has_left(self.statuses[rank], slot.group)]
        return Conflict("left", tuple(sorted(gone)), slot) if gone else None

    def conflict(self, slot: CollectiveId) -> Conflict | None:
        """Returns why the slot can never complete, whatever the ranks do next, or None."""
        if slot not in self._conflicts:
            mismatch = self._mismatches.get(slot.sequence)
            if mismatch and mismatch.slot and mismatch.slot.number > slot.number:
                mismatch = None
            self._conflicts[slot] = (
                self._other_group(slot) or mismatch or self._left_by_member(slot)
            )
        return self._conflicts[slot]

    def _final_conflict(self, rank: int, slot: CollectiveId) -> Conflict | None:
        """Returns the slot's conflict, unless torch will raise here and the rank may catch that."""
        waiter, conflict = self.statuses[rank], self.conflict(slot)
        is_left = conflict is not None and conflict.reason == "left"
        goes_on = waiter.survives_timeout or (is_left and waiter.survives_departure)
        return None if goes_on else conflict

    def impossible_wait(self) -> Conflict | None:
        """Returns the most telling conflict among the ranks that wait for what cannot complete."""
        found = []
        for rank, slots in self.awaited.items():
            conflicts = [self._final_conflict(rank, slot) for slot in slots]
            # The CPU thread waits for just one of these slots, and we cannot see which, so all must
            # be impossible. A device has to run every one of its own, so there one is enough.
            if all(conflicts):
                found += conflicts
            else:
                found += [self.conflict(slot) for slot in slots if slot.on_device]
        return min(
            filter(None, found), key=lambda conflict: _REASONS.index(conflict.reason), default=None
        )

    def _held_by(self, slot: CollectiveId, stuck: set[int]) -> bool:
        """Returns whether the slot cannot complete for its waiters while the `stuck` ranks stay."""
        absent = self.absent(slot)
        if any(op.name in _ROOTED or not op.name for op in self.filled[slot].values()):
            return len(absent) == len(rank_sets.unpack(slot.members)) - 1 and absent <= stuck
        return not absent.isdisjoint(stuck)

    def circle(self) -> Conflict | None:
        """Returns a conflict if some ranks wait for each other in a circle.

        It starts with all blocked ranks, and removes each whose wait could end without help from
        the rest, until that removes no more.
        """
        waiters = (self.statuses[rank] for rank in [*self.awaited, *self.transfers])
        stuck = {each.rank for each in waiters if each.is_blocked and not each.survives_timeout}
        while True:
            slots = {slot for rank in stuck for slot in self.awaited.get(rank, ())}
            held = {slot for slot in slots if self._held_by(slot, stuck)}
            remaining = {
                rank
                for rank in stuck
                if held.issuperset(self.awaited.get(rank, ()))
                and (rank not in self.transfers or self._has_no_partner(rank, stuck))
            }
            if remaining == stuck:
                break
            stuck = remaining
        # Ranks for which nobody waits only queue behind the circle.
        while (needed := stuck & self.needed_by(stuck)) != stuck:
            stuck = needed
        if not stuck:
            return None
        reason = "circle" if stuck.isdisjoint(self.transfers) else "transfers"
        if any(slot.number == 0 for rank in stuck for slot in self.awaited.get(rank, ())):
            reason = "groups"
        sides = render.grouped((self.statuses[rank] for rank in stuck), render.position)
        return Conflict(reason, minority(sides.values()))

    def _partners(self, rank: int) -> list[int]:
        """Returns the ranks of which one must do its part for this rank's send or receive."""
        transfer = self.transfers[rank]
        if transfer.peer is not None:
            return [transfer.peer]
        known = self.statuses[rank].groups.get(transfer.group)
        return [each for each in rank_sets.unpack(known.members if known else "") if each != rank]

    def _has_no_partner(self, rank: int, stuck: set[int]) -> bool:
        """Returns whether every partner of this rank's transfer is stuck without a matching call.

        A partner may have posted its half with `isend` or `irecv`, which we cannot see. So there is
        no proof while any of these ranks may be moving data.
        """
        mine, partners = self.transfers[rank], self._partners(rank)

        def fits(theirs: Transfer) -> bool:
            is_opposite = theirs.call != mine.call and theirs.peer in (rank, None)
            return is_opposite and (theirs.group, theirs.tag) == (mine.group, mine.tag)

        return (
            mine.is_blocking
            and bool(partners)
            and stuck.issuperset(partners)
            and not any(self.statuses[each].moves_data for each in (rank, *partners))
            and not any(fits(self.transfers[each]) for each in partners if each in self.transfers)
        )

    def needed_by(self, waiters: Collection[int]) -> set[int]:
        """Returns the ranks that the `waiters` are directly waiting for."""
        slots = {slot for rank in waiters for slot in self.awaited.get(rank, ())}
        partners = (self._partners(rank) for rank in waiters if rank in self.transfers)
        return set().union(*map(self.absent, slots), *partners)

    def unseen_by(self, waiters: Collection[int]) -> set[int]:
        """Returns the ranks without a status that the `waiters` may be waiting for."""
        groups = {slot.members for rank in waiters for slot in self.awaited.get(rank, ())}
        return self.needed_by(waiters).union(*map(rank_sets.unpack, groups)) - set(self.statuses)


def _lacks(member: RankStatus, slot: CollectiveId) -> bool:
    """Returns whether the member is known not to have issued the slot's collective."""
    if known := member.groups.get(slot.group):
        count = known.count(slot.on_device)
        return count is not None and count < slot.number
    # Gloo creates no group without all members. A member that we never saw in it had no guard.
    if slot.number and member.state == FINISHED and (member.is_unseen or not slot.on_device):
        return False
    serial = _serial(slot.group)
    if serial is None:
        return member.known_from == 0
    return serial >= member.known_until


def _has_left(member: RankStatus, group: str) -> bool:
    """Returns whether the member will never issue anything more in that group."""
    known = member.groups.get(group)
    # A later group can get the same hashed name, so such a group's destruction proves nothing.
    destroyed = known is not None and known.destroyed and _serial(group) is not None
    return member.state == FINISHED or destroyed
