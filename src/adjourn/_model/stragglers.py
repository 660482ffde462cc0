"""Finds a straggler: a rank that the others keep waiting for. The functions are pure.

Each rank samples its training thread, and sends its launcher a `Tally` every few seconds. Each
launcher condenses its ranks' tallies with `summarize`. Node 0 compares the summaries with `find`:
the rank that waits least is the one that the others wait for.

A rank that is slow only now and then, as when it writes a checkpoint, is no straggler. So node 0
then asks one rank for its median step time (`usual_seconds`), checks the suspect with
`is_late_in_most_steps`, and words the report with `describe`.
"""

import collections
import itertools
import math
import operator
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from adjourn._model import rank_sets
from adjourn._model.codec import Message
from adjourn._model.log_entries import Straggler

REPORT_SECONDS = 2.0  # from one `Activity` of a rank to the next
WINDOW_SECONDS = 44.0  # over which ranks are compared

# Places that are no line of the program.
IN_LOADER, ON_DEVICE, SAVING = "DataLoader", "device", "saving"

_PLACES_KEPT = 8


@dataclass(frozen=True)
class Tally:
    """The samples that were taken of one rank's training thread over some seconds."""

    seconds: float = 0.0
    samples: int = 0
    waiting: int = 0  # samples in which it waited for other ranks
    collectives: int = 0
    on_core: float = 0.0  # seconds
    without_core: float = 0.0  # seconds in which it could run, and had no core
    places: dict[str, int] = field(default_factory=dict)  # counts of samples, by `file.py:LINE`

    def share(self, samples: int) -> float:
        """Returns that many samples as a fraction of all samples."""
        return samples / max(self.samples, 1)

    def place_shares(self) -> dict[str, float]:
        """Returns the fraction of the samples at each of the most frequent places."""
        common = collections.Counter(self.places).most_common(_PLACES_KEPT)
        return {place: round(self.share(count), 3) for place, count in common}


def total(tallies: Sequence[Tally]) -> Tally:
    places: collections.Counter[str] = collections.Counter()
    for each in tallies:
        places.update(each.places)
    return Tally(
        sum(each.seconds for each in tallies),
        sum(each.samples for each in tallies),
        sum(each.waiting for each in tallies),
        sum(each.collectives for each in tallies),
        sum(each.on_core for each in tallies),
        sum(each.without_core for each in tallies),
        dict(places),
    )


@dataclass(frozen=True)
class Activity(Message):
    """A rank's periodic report to its launcher, for the watches on progress and on stragglers."""

    generation: int
    idle: float | None  # seconds since its last collective; None once the group is closing
    has_stepped: bool = False
    is_uncounted: bool = False  # it may make collectives that we cannot see
    tally: Tally = Tally()  # since its last message; empty before the first step


@dataclass(frozen=True)
class StepsRequest(Message):
    """Asks a rank what its flight recorder shows of its steps."""

    seconds: float  # how far to look back


@dataclass(frozen=True)
class StepsReply(Message):
    """A rank's answer to a `StepsRequest`."""

    is_pipeline: bool = False  # it sends or receives
    usual_seconds: float | None = None  # for each collective, in the median step


@dataclass(frozen=True)
class RankShares:
    """The fractions of the window that one rank has spent waiting, on a core, and without one."""

    rank: int
    samples: int  # how many count as independent
    older: float  # spent waiting or saving, in the first half of the window
    newer: float  # the same, in the second half
    on_core: float
    without_core: float

    @property
    def waiting(self) -> float:
        return (self.older + self.newer) / 2


@dataclass(frozen=True)
class NodeSummary:
    """What one launcher tells node 0 about how its ranks have spent the window."""

    idle: float | None = None  # seconds since any of its ranks completed a collective
    ranks: tuple[RankShares, ...] = ()
    # `Tally.place_shares` of its rank that waits least, and of its median rank.
    slowest_places: dict[str, float] = field(default_factory=dict)
    usual_places: dict[str, float] = field(default_factory=dict)


# Fewer collectives than this may be a part of a step whose collectives are all alike.
_FEWEST_IN_STEP = 4
_FEWEST_STEPS = 3
_TOLERANCE = 0.01


class Collective(NamedTuple):
    """One entry of the flight recorder, as far as `usual_seconds` needs it."""

    name: str
    details: str  # its group and its sizes
    time: float


def _period(kinds: Sequence[int]) -> int:
    """Returns the length of a step: the shortest shift at which the sequence repeats about best."""
    shifts = range(1, len(kinds) // _FEWEST_STEPS + 1)
    matches = [sum(map(operator.eq, kinds, kinds[n:])) / (len(kinds) - n) for n in shifts]
    enough = max(matches) - _TOLERANCE
    return next(n for n, match in zip(shifts, matches, strict=True) if match >= enough)


def usual_seconds(calls: Sequence[Collective], seconds: float) -> float | None:
    """Returns the time per collective in the median step of the last `seconds`.

    Work that happens only now and then raises the mean time above this. Returns None if there are
    too few calls.
    """
    # A barrier after each save would make the time between two saves look like one step.
    marks = [n for n, call in enumerate(calls) if call.name != "barrier"] or [*range(len(calls))]
    if len(marks) <= _FEWEST_IN_STEP * _FEWEST_STEPS:
        return None
    numbers: dict[tuple[str, str], int] = {}
    period = _period([numbers.setdefault(calls[n][:2], len(numbers)) for n in marks])
    newest_first = marks[:: -period * math.ceil(_FEWEST_IN_STEP / period)]
    return statistics.median_high(
        (calls[end].time - calls[start].time) / (end - start)
        for count, (end, start) in enumerate(itertools.pairwise(newest_first))
        if count < _FEWEST_STEPS or calls[start].time > calls[-1].time - seconds
    )


_FEWEST_REPORTS = 10
_LEAST_GAP = 0.12  # between two shares of waiting; it makes a step 14% longer
_MORE_WORK = 1.15  # times the usual time on a core
# In a long step, successive samples are not independent, so only this many count.
_SAMPLES_FOR_A_COLLECTIVE = 8
# Noise alone exceeds this about once in ten million comparisons, in a job of any size.
_SQUARED_DEVIATIONS = 26.0
_DEVIATIONS_FOR_MEDIAN = 1.48  # a standard deviation, in median absolute deviations

_WHERE = {IN_LOADER: "in its DataLoader", ON_DEVICE: "on its device"}


@dataclass(frozen=True)
class Suspect:
    """A rank that waits much less than the median rank does, and so may be a straggler."""

    worst: int  # the rank that waits least
    ranks: tuple[int, ...]  # that rank, and those that are about as slow
    own_share: float  # of its time that it waits
    usual_share: float  # the same for the median rank
    place: str  # where the extra time goes; empty if that is spread over the program's code

    @property
    def gap(self) -> float:
        """The fraction of the time that the other ranks lose by waiting for this one."""
        return self.usual_share - self.own_share


def newer_half(tallies: Sequence[Tally]) -> Tally:
    return total(tallies[len(tallies) // 2 :])


def _shares(rank: int, tallies: Sequence[Tally]) -> RankShares:
    whole, halves = total(tallies), (tallies[: len(tallies) // 2], [newer_half(tallies)])
    older, newer = (
        half.share(half.waiting + half.places.get(SAVING, 0)) for half in map(total, halves)
    )
    samples = min(whole.samples, _SAMPLES_FOR_A_COLLECTIVE * whole.collectives)
    shares = older, newer, whole.on_core / whole.seconds, whole.without_core / whole.seconds
    return RankShares(rank, samples, *(round(share, 3) for share in shares))


def summarize(idle: float | None, by_rank: Mapping[int, Sequence[Tally]]) -> NodeSummary:
    """Condenses the tallies of one node's ranks. Those with too few tallies are left out."""
    ranks = [_shares(n, each) for n, each in by_rank.items() if len(each) >= _FEWEST_REPORTS]
    if not ranks:
        return NodeSummary(idle)
    ranks.sort(key=lambda each: each.waiting)
    slowest, usual = (total(by_rank[ranks[n].rank]) for n in (0, len(ranks) // 2))
    return NodeSummary(idle, tuple(ranks), slowest.place_shares(), usual.place_shares())


def find(nodes: Sequence[NodeSummary], ignored: Collection[int] = ()) -> Suspect | None:
    """Returns the rank that the others wait for, if one stands out in both halves of the window.

    The ranks in `ignored` are never suspected.
    """
    ranks = sorted((each for node in nodes for each in node.ranks), key=lambda each: each.waiting)
    candidates = [each for each in ranks if each.rank not in ignored]
    if len(ranks) < 2 or not candidates:
        return None
    worst, usual = candidates[0], ranks[len(ranks) // 2]
    gap = usual.waiting - worst.waiting
    is_lasting = min(usual.older - worst.older, usual.newer - worst.newer) >= _LEAST_GAP / 2
    if gap < _LEAST_GAP or not is_lasting or not _stands_out(worst, usual, ranks):
        return None
    # A rank that has only lacked a core more often does the same work as the others.
    is_more_work = worst.on_core > _MORE_WORK * usual.on_core and worst.on_core > _LEAST_GAP
    if gap - (worst.without_core - usual.without_core) < _LEAST_GAP and not is_more_work:
        return None
    alike = sorted(each.rank for each in candidates if each.waiting < worst.waiting + gap / 3)
    own, others = (next(node for node in nodes if each in node.ranks) for each in (worst, usual))
    places = own.slowest_places if own.ranks[0] == worst else {}
    place = _place(places, others.usual_places, gap)
    if usual.newer - worst.newer > 2 * (usual.older - worst.older):  # it began within the window
        return Suspect(worst.rank, tuple(alike), worst.newer, usual.newer, place)
    return Suspect(worst.rank, tuple(alike), worst.waiting, usual.waiting, place)


def _stands_out(worst: RankShares, usual: RankShares, ranks: Sequence[RankShares]) -> bool:
    """Returns whether the gap is well above the sampling noise and the spread among the ranks."""
    if not (samples := min(worst.samples, usual.samples)):
        return False
    share = (worst.waiting + usual.waiting) / 2
    noise = math.sqrt(share * (1 - share) / samples * (1 + 1 / (len(ranks) - 1)))
    deviations = (abs(each.waiting - usual.waiting) for each in ranks)
    spread = _DEVIATIONS_FOR_MEDIAN * statistics.median_low(deviations)
    spread *= 1 - 1 / math.sqrt(len(ranks))  # among few ranks, it is often too high by chance
    enough = math.sqrt(_SQUARED_DEVIATIONS + 2 * math.log(len(ranks)))
    return usual.waiting - worst.waiting > enough * max(noise, spread)


def _place(own: Mapping[str, float], usual: Mapping[str, float], gap: float) -> str:
    """Returns where the suspect spends its extra time, or "" if no one place stands out."""
    extra = {
        place: share - usual.get(place, 0)
        for place, share in own.items()
        if place not in (ON_DEVICE, SAVING)
    }
    most = max(extra, key=extra.__getitem__, default="")
    if most and extra[most] >= gap / 3:
        return most
    # Behind a slow device, every host waits for its own device alike.
    shortfall = usual.get(ON_DEVICE, 0) - own.get(ON_DEVICE, 0)
    return ON_DEVICE if ON_DEVICE in own and shortfall < gap / 2 else ""


def is_late_in_most_steps(suspect: Suspect, steps: StepsReply, recent: Tally) -> bool:
    """Returns whether the suspect slows down most steps, and not just an occasional one.

    `steps` and `recent` must come from one rank, which may be any, and cover the same seconds. A
    pipeline never counts.
    """
    if steps.is_pipeline or steps.usual_seconds is None or not recent.collectives:
        return False
    now_and_then = 1 - steps.usual_seconds * recent.collectives / recent.seconds
    # A DataLoader's workers deliver together, so a slow one is late every few steps.
    return now_and_then < suspect.gap / 2 or suspect.place == IN_LOADER


def describe(suspect: Suspect, hosts: Sequence[str]) -> Straggler:
    """Words the report on a straggler, which runs on `hosts`."""
    slowdown = 1 / max(1 - suspect.gap, 0.01)
    if slowdown < 2:
        cost = f"about {slowdown - 1:.0%} longer"
    else:
        cost = f"about {slowdown:.0f} times as long" if slowdown < 10 else "over 10 times as long"
    line = f", at {suspect.place}" if suspect.place else ""
    where = _WHERE.get(suspect.place, f"in its own code{line}")
    on = f"{'host' if len(hosts) == 1 else 'hosts'} {', '.join(hosts)}"
    text = (
        f"straggler: the others keep waiting for {rank_sets.name(suspect.ranks)} ({on})\n"
        f"  Each step takes {cost}: they wait for {suspect.usual_share:.0%} of their time, "
        f"and rank {suspect.worst} for {suspect.own_share:.0%}.\n"
        f"  Rank {suspect.worst} spends the extra time {where}."
    )
    return Straggler(text, suspect.ranks, tuple(hosts), round(suspect.gap, 3), suspect.place)
