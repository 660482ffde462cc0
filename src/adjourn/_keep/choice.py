"""Which kept state a restart takes. Every rank works this out from the same facts."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from adjourn._keep.entries import COMMIT, PINNED, SHARD, WEIGHTS, Entry, Label

FOLDER = -1
FALL_BACK_AT, STOP_AT = 2, 3  # failures of one step
# GPUs may round a sum differently, so replicas can drift apart in their last bits.
_TOLERANCE = 1e-6


class Found(NamedTuple):
    entry: Entry
    holder: int  # the first of the ranks that can read its memory, or FOLDER


@dataclass(frozen=True)
class Candidate:
    """A state of which every parameter has a copy."""

    label: Label
    size: int
    is_replicated: bool
    found: dict[tuple[str, int], list[Found]]  # by kind and rank

    def committed(self, rank: int) -> list[Found]:
        return self.found.get((PINNED, rank), []) + self.found.get((COMMIT, rank), [])

    @property
    def replicas_agree(self) -> bool:
        by_step = defaultdict(list)
        for entry, _ in (each for some in self.found.values() for each in some):
            by_step[entry.checked_at].append(entry.fingerprint)
        return all(map(agree, by_step.values()))


def agree(fingerprints: list[float]) -> bool:
    first = fingerprints[0]
    return all(
        math.isclose(each, first, rel_tol=_TOLERANCE) or (math.isnan(each) and math.isnan(first))
        for each in fingerprints
    )


def candidates(found: Iterable[Found]) -> list[Candidate]:
    """The newest first."""
    groups: dict[tuple[Label, int], dict[tuple[str, int], list[Found]]] = defaultdict(dict)
    for each in found:
        entry = each.entry
        groups[entry.label, entry.size].setdefault((entry.kind, entry.rank), []).append(each)
    whole = []
    for (label, size), parts in sorted(groups.items(), reverse=True):
        is_replicated = (WEIGHTS, 0) in parts
        has_copies = is_replicated or all((SHARD, rank) in parts for rank in range(size))
        if has_copies and any(kind in (COMMIT, PINNED) for kind, _ in parts):
            whole.append(Candidate(label, size, is_replicated, parts))
    return whole


def by_preference(found: list[Found], holder: int, rank: int) -> list[Found]:
    """A sound rank's copy, then the nearest. Ranks that have to fetch one ask different nodes."""
    turn = rank % max(len(found), 1)
    return sorted(
        found[turn:] + found[:turn],
        key=lambda each: (each.entry.is_suspect, each.holder == FOLDER, each.holder != holder),
    )


def mirrors(hosts: list[str], holders: list[int]) -> list[int] | None:
    """For each rank, the rank that holds its second copy: on another machine, if there is one."""
    groups = defaultdict(list)
    for rank, place in enumerate(hosts if len(set(hosts)) > 1 else map(str, holders)):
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


@dataclass(frozen=True)
class Failure:
    """The furthest exception so far."""

    run: int
    step: int
    error: str  # its type and line
    restored: int | None  # the step of the kept state that the run began from
    count: int = 1


def after_failure(last: Failure | None, new: Failure) -> Failure:
    if last is None or new.step > last.step:
        return new
    has_fallen_back = last.count >= FALL_BACK_AT
    if (new.step, new.error) == (last.step, last.error):
        if has_fallen_back or new.restored is not None:
            return replace(new, count=last.count + 1)
    return last if has_fallen_back else new


def is_under_suspicion(label: Label, failure: Failure | None) -> bool:
    """Whether a step has failed again after a restore of this state, or of an earlier one."""
    if failure is None or failure.count < FALL_BACK_AT or failure.restored is None:
        return False
    return label.run <= failure.run and label.step >= failure.restored
