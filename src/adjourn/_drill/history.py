"""The records of one run, sorted into its lives. This is pure."""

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
    """What the job did from one start to its fault or its end, or in a whole undisturbed run."""

    def __init__(self, records: Iterable[DrillRecord]) -> None:
        self.records = sorted(records, key=lambda each: each.time)
        self.strike = next(self._all(Strike), None)

    def _all(self, kind: type[R]) -> Iterator[R]:
        return (each for each in self.records if isinstance(each, kind))

    def _is_before_fault(self, each: DrillRecord) -> bool:
        """After the fault, a rank may compute with tensors that were never reduced."""
        return self.strike is None or each.time < self.strike.time

    @functools.cached_property
    def all_updates(self) -> dict[Key, Update]:
        return {key_of(each): each for each in self._all(Update)}

    @functools.cached_property
    def updates(self) -> list[Update]:
        """Those that can be compared, step by step."""
        return sorted(
            filter(self._is_before_fault, self._all(Update)), key=lambda e: (e.done, e.rank)
        )

    @functools.cached_property
    def evaluations(self) -> list[Evaluation]:
        """Without those before the first update, when the script may not have loaded its state."""
        return [e for e in self._all(Evaluation) if self._is_before_fault(e) and e.done is not None]

    @functools.cached_property
    def all_saves(self) -> list[Save]:
        """Each under its last name."""
        saves: dict[tuple[int, int | None, str], Save] = {}
        for each in self._all(Save):
            saves.pop((each.rank, each.done, each.renamed_from), None)
            saves[each.rank, each.done, each.path] = each
        return list(saves.values())

    @functools.cached_property
    def saves(self) -> list[Save]:
        """Without an emergency save after the fault. One before the first update gets its step."""
        first = self.resumed
        return [
            replace(each, done=first.get(each.rank)) if each.done is None else each
            for each in filter(self._is_before_fault, self.all_saves)
        ]

    @functools.cached_property
    def resumed(self) -> dict[int, int]:
        """By rank, the steps that were complete before its first update."""
        return {each.rank: each.done for each in reversed([*self._all(Update)])}

    @functools.cached_property
    def finished(self) -> dict[int, float]:
        """When the job had completed each number of steps, on all the ranks that did."""
        times: dict[int, float] = collections.defaultdict(float)
        for each in self._all(Update):
            times[each.done + 1] = max(times[each.done + 1], each.time)
        return dict(times)

    @property
    def steps(self) -> int:
        return max(self.finished, default=0)


def by_life(records: Iterable[DrillRecord]) -> list[Stretch]:
    lives = collections.defaultdict(list)
    for each in records:
        lives[each.life].append(each)
    return [Stretch(lives[name]) for name in sorted(lives)]


def by_fault(records: Iterable[DrillRecord]) -> list[Stretch]:
    """One more than there were faults. A healthy script may open several groups, and so lives."""
    stretches: list[list[DrillRecord]] = [[]]
    for life in by_life(records):
        stretches[-1] += life.records
        if life.strike:
            stretches.append([])
    return list(map(Stretch, stretches))
