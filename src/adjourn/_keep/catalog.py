"""Defines the headers of kept notes and copies, and decides from them which state a restart takes.

These are pure functions, so every rank reaches the same choice from the same headers. The ranks and
the launcher call them, and this module imports no torch.

A copy is made at the failure, so its header says at which places after the commit the tensors were
as it has them. A restart takes the last such turn that all ranks have noted, or else the commit.

The last part counts an error that comes again. A state can be spoiled in a way that only the
script's own check shows. So each repeat sends the next attempt to an older state, and in the end to
the script's own.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

# Copies hold the parameters and the optimizers' state.
WEIGHTS = "weights"  # equal on all ranks, so it is filed under rank 0
SHARD = "shard"  # one rank's, or that of all its replicas, filed under the first of them
BASE = "base"  # the frozen parameters, which later copies leave out and refer to
# Notes hold all the rest of one rank's state.
BACKWARD = "backward"  # made before the step's last gradient left the rank
COMMIT = "commit"
TURN, LATER = "turn", "later"  # made at the first turn after the commit, and at the last
PINNED = "pinned"  # the note of a place that has a copy, which later ones do not overwrite
# Records are facts about a state. Only the last two are sent to other nodes.
FAILURE = "failure"  # the last exception, as a `RepeatedFailure`
CHECK = "check"  # samples of the step that was in flight, to compare with when it runs again
UNDO = "undo"  # the files that a repeated step has overwritten
FINISHED = "finished"  # the script has gone on to another `keep()`
CLAIM = "claim"  # what this job has found in `folder=`, for a restart that cannot reach it
PLAN = "plan"  # rank 0 has chosen this step for the next snapshot
VOID = "void"  # some rank has not taken this step's snapshot, so the rest of it is useless

COPIES, NOTES = (WEIGHTS, SHARD), (BACKWARD, COMMIT, TURN, LATER, PINNED)
RECORDS = FAILURE, CHECK, UNDO, FINISHED, CLAIM, PLAN, VOID
MOST_TURNS = 0xFFFF

_HEADER = struct.Struct("<8s6qd?2H2?2id2q25x")
HEADER_BYTES = _HEADER.size

FOLDER = -1  # stands in place of a leader, for an entry that is in `folder=`
# GPUs may round a sum differently, so replicas can drift apart in their last bits.
_TOLERANCE = 1e-6
_SOON_STEPS = 100  # an error that takes longer to come again is a new one


class Version(NamedTuple):
    """The label of one state of the job. A later run is newer, even at an earlier step."""

    run: int  # one call of `keep()`, on all ranks
    step: int


class Header(NamedTuple):
    """Describes a note, a copy or a record, at the start of its slot or in its file's index.

    A variable that holds a header is often called `entry`.
    """

    kind: str
    rank: int
    size: int  # of the world
    run: int
    step: int
    length: int = 0
    checked_at: int = -1  # the step at which the rank took its fingerprint
    fingerprint: float = 0.0  # of the parameters that should be equal on all ranks
    is_suspect: bool = False  # it was saved by the rank that had failed
    # The places after a commit are numbered: 0 is the commit, and each turn of a loop adds one.
    turn: int = 0  # of a note; for a copy, the last at which the tensors were as it has them
    since: int = 0  # for a copy, the first such turn
    # A slot with one of these two flags is overwritten only if there is no other.
    is_aside: bool = False  # a restart has gone back to an older state, and this is the furthest
    is_held: bool = False  # it is on its way to the folder
    # These three are set if several replicas have each shard, as under HSDP.
    shards: int = 0  # how many different ones there are
    shard: int = -1  # the rank under which this rank's is filed
    shard_fingerprint: float = 0.0  # of that shard, at `checked_at`
    # The label of a copy's base, if it has one. Its second part is a hash, and no step.
    base_run: int = 0
    base_key: int = 0

    @property
    def label(self) -> Version:
        return Version(self.run, self.step)

    @property
    def base(self) -> "Header | None":
        """A header by which to look for this copy's base, or None if it has none."""
        if not self.base_key:
            return None
        return Header(BASE, self.rank, self.size, self.base_run, self.base_key)

    @property
    def identity(self) -> tuple[str, int, Version]:
        """What tells it from all other entries, in memory and in the folder."""
        return self.kind, self.rank, self.label

    def pack(self) -> bytes:
        return _HEADER.pack(self.kind.encode(), *self[1:])


def unpack(data: bytes) -> list[Header]:
    """Returns the headers in `data`, without those of empty slots and of unknown kinds."""
    whole = data[: len(data) - len(data) % HEADER_BYTES]
    found = (
        Header(kind.rstrip(b"\0").decode("latin-1"), *rest)
        for kind, *rest in _HEADER.iter_unpack(whole)
    )
    return [entry for entry in found if entry.kind in (*COPIES, BASE, *NOTES, *RECORDS)]


class Refused(Exception):
    """A copy or a note cannot be made or used. The text says why."""


class Obstructed(Refused):
    """A copy is sound, but this node's memory cannot take it now."""


class Located(NamedTuple):
    """A header, and where its data is."""

    entry: Header
    leader: int  # the first of the ranks that can read its memory, or FOLDER


# The choice of a state.

_Bases = dict[tuple[str, int, Version], list[Located]]  # by identity


@dataclass(frozen=True)
class Candidate:
    """A state that a restart could take: all its tensors have a copy, and some rank has a note."""

    label: Version
    size: int
    is_replicated: bool
    found: dict[tuple[str, int], list[Located]]  # by kind and rank
    turn: int = 0

    def committed(self, rank: int) -> list[Located]:
        """Returns where the rank's notes of this place are. The list is empty if it has none."""
        kinds = PINNED, COMMIT, TURN, LATER
        return [each for kind in kinds for each in self.found.get((kind, rank), [])]

    @property
    def shard_ranks(self) -> list[int]:
        """The ranks under which its copies are filed, in order."""
        return [0] if self.is_replicated else sorted(r for kind, r in self.found if kind == SHARD)

    @property
    def has_replicas(self) -> bool:
        """Whether some ranks take their tensors from another rank's copy."""
        return self.is_replicated or len(self.shard_ranks) < self.size

    @property
    def has_all_notes(self) -> bool:
        return all(map(self.committed, range(self.size)))

    @property
    def serves_all_ranks(self) -> bool:
        """Whether every rank has a note of this place, or can make one.

        A rank that was stopped after its backward can finish that step from a peer's notes.
        """
        ranks = range(self.size)
        can_finish = any(self.committed(r) and (BACKWARD, r) in self.found for r in ranks)
        return all(self.committed(r) or (can_finish and (BACKWARD, r) in self.found) for r in ranks)

    @property
    def replicas_agree(self) -> bool:
        """Whether the ranks' fingerprints are equal at each step at which several were taken."""
        return self._agree(lambda entry: (entry.checked_at, entry.fingerprint))

    @property
    def shards_agree(self) -> bool:
        """Whether that holds for the fingerprints of the replicas of each shard."""
        return self._agree(
            lambda e: ((e.checked_at, e.shard), e.shard_fingerprint if e.shards else 0)
        )

    def _agree(self, key_and_fingerprint: Callable[[Header], tuple[object, float]]) -> bool:
        groups = defaultdict(list)
        for (kind, _), some in self.found.items():
            for key, fingerprint in (key_and_fingerprint(e.entry) for e in some if kind != BASE):
                groups[key].append(fingerprint)
        return all(map(fingerprints_agree, groups.values()))


def fingerprints_agree(fingerprints: list[float]) -> bool:
    """Whether all fingerprints are equal but for rounding, or all are NaN."""
    first = fingerprints[0]
    return all(
        math.isclose(each, first, rel_tol=_TOLERANCE) or (math.isnan(each) and math.isnan(first))
        for each in fingerprints
    )


def candidates(found: Iterable[Located]) -> list[Candidate]:
    """Returns the states that these headers make up, newest first, and each at its best place."""
    groups: dict[tuple[Version, int], list[Located]] = defaultdict(list)
    bases: _Bases = defaultdict(list)
    void = set()
    for each in found:
        if each.entry.kind == VOID:
            void.add(each.entry.label)
        elif each.entry.kind == BASE:
            bases[each.entry.identity].append(each)
        elif each.entry.kind not in RECORDS:
            groups[each.entry.label, each.entry.size].append(each)
    whole = []
    for (label, size), parts in sorted(groups.items(), reverse=True):
        usable = [e for e in parts if not (base := e.entry.base) or base.identity in bases]
        turns = {each.entry.turn for each in usable} | {0}
        places = (_at_turn(label, size, usable, turn, bases) for turn in turns)
        whole += sorted(filter(None, places), key=_preference)[-1:]
    return [each for each in whole if each.has_all_notes or not _is_partial(each, void)]


def _is_partial(state: Candidate, void: set[Version]) -> bool:
    """Whether it is a snapshot that some rank has not taken, or has not yet put in the folder."""
    parts = (each for some in state.found.values() for each in some)
    is_on_its_way = all(at == FOLDER and e.kind in (*COPIES, BASE, PINNED) for e, at in parts)
    return is_on_its_way or state.label in void


def exact_first(states: list[Candidate], size: int) -> list[Candidate]:
    """Moves the states that lack some rank's notes to the end, and drops those that are at a turn.

    To repeat steps is better than to go on without a rank's generators and data position. At a turn
    that a rank never reached, the state lacks a whole stretch of that rank's code.
    """
    lacking = [each for each in states if each.size == size and not each.serves_all_ranks]
    return [e for e in states if e not in lacking] + [e for e in lacking if not e.turn]


def furthest(states: Iterable[Candidate]) -> Version | None:
    """Returns the label of the state with the most steps.

    That state is never erased, even if a later run has refused it.
    """
    return max((each.label for each in states), key=lambda label: label[::-1], default=None)


def slot_to_overwrite(
    held: list[Header | None],
    label: Version,
    void: Collection[Version],
    spared: Version | None = None,
) -> int:
    """Returns the index of the slot to write `label` into, among those of one kind and rank.

    A slot with that label is reused. Otherwise it takes a void entry, then an older one, then an
    empty slot, and last the newest whole entry. So the third slot gets memory only while another is
    protected, as the entry with the label `spared` is too.
    """
    labels = {index: each.label for index, each in enumerate(held) if each}
    if label in labels.values():
        return next(index for index in labels if labels[index] == label)
    usable = [i for i, each in enumerate(held) if not (each and (each.is_aside or each.is_held))]
    whole = [e.label for e in held if e and not e.is_aside and e.label not in void]

    def worth(index: int) -> tuple[int, Version | int]:
        if index not in labels:
            return 2, index
        if labels[index] in void:
            return 0, index
        if labels[index] == spared:
            return 4, index
        return 3 if labels[index] == max(whole) else 1, labels[index]

    return min(usable or [i for i, e in enumerate(held) if e and e.is_held] or [0], key=worth)


def base_slot_to_overwrite(held: list[Header | None], label: Version, copies: list[Header]) -> int:
    """Returns the index of the slot for a base, given the `copies` that may refer to the others.

    It takes a base that no copy needs, then an empty slot, and last the base of the oldest copy.
    """

    def worth(index: int) -> tuple[int, list[Version]]:
        if (entry := held[index]) is None:
            return 2, []
        users = [e.label for e in copies if e.base and e.base.label == entry.label]
        return 0 if entry.label == label else 3 if users else 1, sorted(users, reverse=True)

    return min(range(len(held)), key=worth)


def _at_turn(
    label: Version, size: int, parts: list[Located], turn: int, bases: _Bases
) -> Candidate | None:
    """Returns the state at that turn, or None if it lacks a copy there or no rank has a note."""
    found: dict[tuple[str, int], list[Located]] = defaultdict(list)
    for each in parts:
        entry = each.entry
        if (entry.since if entry.kind in COPIES else entry.turn) <= turn <= entry.turn:
            found[entry.kind, entry.rank].append(each)
    is_replicated = (WEIGHTS, 0) in found
    # Some replicas may have stopped sharing their shards before the others. One kind must do.
    by_count: dict[int, dict[tuple[str, int], list[Located]]] = defaultdict(dict)
    for key in [key for key in found if key[0] == SHARD]:
        for each in found.pop(key):
            by_count[each.entry.shards or size].setdefault(key, []).append(each)
    whole = max((count for count, shards in by_count.items() if len(shards) == count), default=0)
    if not (is_replicated or whole):
        return None
    found |= {} if is_replicated else by_count[whole]
    copies = (each.entry for (kind, _), some in found.items() if kind in COPIES for each in some)
    for identity in sorted({each.base.identity for each in copies if each.base}):
        found[identity[:2]] += bases[identity]
    state = Candidate(label, size, is_replicated, dict(found), turn)
    return state if any(map(state.committed, range(size))) else None


def _preference(state: Candidate) -> tuple[int, int]:
    """Returns a key by which the best of a state's places sorts last.

    That is the last turn that all ranks have reached, or else the commit, since one rank may be
    behind.
    """
    if not state.turn:
        return 1, 0
    return 2 if state.has_all_notes else 0, state.turn


def by_preference(found: list[Located], leader: int, rank: int) -> list[Located]:
    """Sorts the sources of one entry: first those not saved by a failed rank, then the nearest.

    Equal sources are rotated by `rank`, so that ranks which have to fetch a copy ask different
    nodes.
    """
    turn = rank % max(len(found), 1)
    return sorted(
        found[turn:] + found[:turn],
        key=lambda each: (each.entry.is_suspect, each.leader == FOLDER, each.leader != leader),
    )


def places(hosts: list[str], leaders: list[int]) -> list[str]:
    """Returns what each rank would be lost with: its machine or, on one machine, its memory."""
    return hosts if len(set(hosts)) > 1 else list(map(str, leaders))


def mirrors(hosts: list[str], leaders: list[int]) -> list[int] | None:
    """Returns each rank's mirror, which is on another machine if there is one.

    On one machine it is a rank with another memory. Returns None if all ranks share one memory.
    """
    groups = defaultdict(list)
    for rank, place in enumerate(places(hosts, leaders)):
        groups[place].append(rank)
    nodes = list(groups.values())
    if len(nodes) == 1:
        return None
    chosen = {
        rank: following[index % len(following)]
        for node, following in zip(nodes, nodes[1:] + nodes[:1], strict=True)
        for index, rank in enumerate(node)
    }
    return [chosen[rank] for rank in range(len(hosts))]


def to_hand_over(own: list[Header], theirs: list[Header], ranks: Collection[int]) -> list[Header]:
    """Returns what a node that leaves offers to one that stays, in the order of sending.

    That is all that it has of its newest state, which may include what another node has just handed
    to it, and the notes of its own `ranks`. `own` is all that it holds, and `theirs` are copies
    that make older ones needless.
    """
    usable = sorted((each for each in own if not each.is_aside), key=lambda each: each.label)
    newest = max((each.label for each in usable if each.kind in COPIES), default=None)
    copies = [
        each
        for each in usable
        if each.kind in COPIES and each.label == newest
        if not any(other.kind == each.kind and other.label > each.label for other in theirs)
    ]
    bases = {each.base.identity for each in copies if each.base}
    notes = [
        each
        for each in usable
        if each.kind in NOTES and (each.rank in ranks or (newest and each.label >= newest))
    ]
    return [*(each for each in own if each.identity in bases), *copies, *notes]


# An error that comes again.


@dataclass(frozen=True)
class RepeatedFailure:
    """The last exception, with the history of its repeats."""

    run: int
    step: int  # the furthest at which it has come
    error: str  # its type and line
    restored: int | None  # the step of the kept state that the run began from
    count: int = 1
    interval: int | None = None  # the steps since the repeat before
    barred_from: int | None = None  # the states from this step on are under suspicion
    is_innocent: bool = False  # no kept state is at fault, so the furthest is the best
    is_hopeless: bool = False  # the same step has failed from the script's own state too
    sources: dict[str, int] = field(default_factory=dict)  # the CRC-32 of each file on its stack


def latest_failure(failures: Iterable[RepeatedFailure | None]) -> RepeatedFailure | None:
    return max(filter(None, failures), key=lambda each: (each.run, each.step), default=None)


def after_failure(last: RepeatedFailure | None, new: RepeatedFailure) -> RepeatedFailure:
    """Returns the record of the exception `new`, given the record `last` from before it.

    If it repeats the last one, the result says from which step on the kept states are under
    suspicion, or that they are not at fault.
    """
    if last is None:
        return new
    is_falling_back = last.barred_from is not None
    has_gone_on = (new.restored or 0) > last.step + 1 or new.step > last.step + _SOON_STEPS
    if new.error != last.error or has_gone_on:
        return last if is_falling_back and new.step <= last.step else new
    interval = new.step - last.step
    again = replace(new, step=max(new.step, last.step), count=last.count + 1, interval=interval)
    is_same_step = interval == 0
    if last.is_innocent or (is_falling_back and new.restored is None):
        return replace(again, is_innocent=True, is_hopeless=is_same_step)
    if new.restored is None:
        return new
    # A script's own check of its state fails at fixed intervals, which a passing fault does not.
    if is_falling_back or is_same_step or interval == last.interval:
        tried = new.restored, last.barred_from, last.restored if last.count > 1 else None
        return replace(again, barred_from=min(each for each in tried if each is not None))
    return again


def failure_for_next_job(failure: RepeatedFailure, is_edited: bool) -> RepeatedFailure:
    """Returns the record as a new job takes it over from the folder.

    A new job always tries, since its user may have mended the code or the data. If a file on the
    error's stack was edited, no state is under suspicion any more.
    """
    if is_edited:
        return RepeatedFailure(failure.run, failure.step, "", None, is_innocent=True)
    return replace(failure, is_hopeless=False)


def failure_for_last_try(failure: RepeatedFailure) -> RepeatedFailure:
    """Returns the record with all kept states under suspicion, if any is.

    This is for the last attempt of a script that has a checkpoint, since that is likelier to be
    sound than a slightly older copy.
    """
    return failure if failure.barred_from is None else replace(failure, barred_from=0)


def is_under_suspicion(label: Version, failure: RepeatedFailure | None) -> bool:
    if failure is None or failure.barred_from is None:
        return False
    return label.run <= failure.run and label.step >= failure.barred_from


def in_order_to_try(
    newest_first: list[Candidate], failure: RepeatedFailure | None
) -> list[Candidate]:
    """Returns the states newest first, or the furthest first once they are known to be innocent."""
    if failure and failure.is_innocent:
        return sorted(newest_first, key=lambda state: -state.label.step)
    return newest_first
