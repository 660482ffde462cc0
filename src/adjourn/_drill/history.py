"""Sorts the ranks' records of one run into stretches, for `adjourn drill`. This is pure.

A *life* is one start of the script's training, as `_probe/records.py` defines it. A *strike* is the
record of a fault that the drill has injected.
"""

import collections
import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from adjourn._probe.records import DrillRecord, Evaluation, Save, Strike, Update

R = TypeVar("R", bound=DrillRecord)
Key = tuple[int, str, int]  # of an update: its rank, its optimizer and the steps before it


def key_of(update: Update) -> Key:
    return update.rank, update.optimizer, update.done


class Stretch:
    """The records from a start of the job to its fault or end, or of a whole undisturbed run."""

    def __init__(self, records: Iterable[DrillRecord]) -> None:
        self.records = sorted(records, key=lambda each: each.time)
        self.strike = next(self._all(Strike), None)

    def _all(self, kind: type[R]) -> Iterator[R]:
        return (each for each in self.records if isinstance(each, kind))

    def _is_before_fault(self, each: DrillRecord) -> bool:
        """True if a record precedes the fault. Later ones may come from unreduced tensors."""
        return self.strike is None or each.time < self.strike.time

    @functools.cached_property
    def all_updates(self) -> dict[Key, Update]:
        """Every update by its key, including those after the fault."""
        return {key_of(each): each for each in self._all(Update)}

    @functools.cached_property
    def updates(self) -> list[Update]:
        """The updates before the fault, which can be compared, in the order of step and rank."""
        return sorted(
            filter(self._is_before_fault, self._all(Update)), key=lambda e: (e.done, e.rank)
        )

    @functools.cached_property
    def evaluations(self) -> list[Evaluation]:
        """The evaluations between the first update and the fault.

        Before the first update, the script may not have loaded its state.
        """
        return [e for e in self._all(Evaluation) if self._is_before_fault(e) and e.done is not None]

    @functools.cached_property
    def all_saves(self) -> list[Save]:
        """Every save, including those after the fault. A renamed file has only its last name."""
        saves: dict[tuple[int, int | None, str], Save] = {}
        for each in self._all(Save):
            saves.pop((each.rank, each.done, each.renamed_from), None)
            saves[each.rank, each.done, each.path] = each
        return list(saves.values())

    @functools.cached_property
    def saves(self) -> list[Save]:
        """The saves before the fault, and so without an emergency save.

        One that came before the first update is given the step at which its rank resumed.
        """
        first = self.resumed
        return [
            replace(each, done=first.get(each.rank)) if each.done is None else each
            for each in filter(self._is_before_fault, self.all_saves)
        ]

    @functools.cached_property
    def resumed(self) -> dict[int, int]:
        """The step at which each rank began: the steps complete before its first update."""
        return {each.rank: each.done for each in reversed([*self._all(Update)])}

    @functools.cached_property
    def finished(self) -> dict[int, float]:
        """For each number of steps, when the last rank to get that far completed them."""
        times: dict[int, float] = collections.defaultdict(float)
        for each in self._all(Update):
            times[each.done + 1] = max(times[each.done + 1], each.time)
        return dict(times)

    @property
    def steps(self) -> int:
        """The highest number of steps that any rank has completed."""
        return max(self.finished, default=0)


def by_life(records: Iterable[DrillRecord]) -> list[Stretch]:
    """Returns one stretch for each life, in order."""
    lives = collections.defaultdict(list)
    for each in records:
        lives[each.life].append(each)
    return [Stretch(lives[name]) for name in sorted(lives)]


def by_fault(records: Iterable[DrillRecord]) -> list[Stretch]:
    """Splits the records after each life with a fault, into one stretch more than there are faults.

    A stretch may have several lives, since a healthy script may open several groups.
    """
    stretches: list[list[DrillRecord]] = [[]]
    for life in by_life(records):
        stretches[-1] += life.records
        if life.strike:
            stretches.append([])
    return list(map(Stretch, stretches))
