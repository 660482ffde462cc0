"""Finding the rank that the others keep waiting for. It is the one that waits least."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from adjourn._model import activity, rank_sets
from adjourn._model.activity import NodeSummary, RankShares, StepsReply, Tally
from adjourn._model.entries import Straggler

_FEWEST_REPORTS = 10
_LEAST_GAP = 0.12  # between two shares of waiting; it makes a step 14% longer
_MORE_WORK = 1.15  # times the usual time on a core
# In a long step, samples that follow each other say the same.
_SAMPLES_FOR_A_COLLECTIVE = 8
# Chance alone gets past this about once in ten million looks at a job of any size.
_SQUARED_DEVIATIONS = 26.0
_DEVIATIONS_FOR_MEDIAN = 1.48  # a standard deviation, in median absolute deviations

_WHERE = {activity.IN_LOADER: "in its DataLoader", activity.ON_DEVICE: "on its device"}


@dataclass(frozen=True)
class Suspect:
    worst: int
    ranks: tuple[int, ...]  # with those that are about as slow
    own_share: float  # of waiting
    usual_share: float
    place: str  # where the extra time goes; empty if that is spread over the program's code

    @property
    def gap(self) -> float:
        return self.usual_share - self.own_share


def newer_half(tallies: Sequence[Tally]) -> Tally:
    return activity.total(tallies[len(tallies) // 2 :])


def _shares(rank: int, tallies: Sequence[Tally]) -> RankShares:
    whole, halves = activity.total(tallies), (tallies[: len(tallies) // 2], [newer_half(tallies)])
    older, newer = (
        half.share(half.waiting + half.places.get(activity.SAVING, 0))
        for half in map(activity.total, halves)
    )
    samples = min(whole.samples, _SAMPLES_FOR_A_COLLECTIVE * whole.collectives)
    shares = older, newer, whole.on_core / whole.seconds, whole.without_core / whole.seconds
    return RankShares(rank, samples, *(round(share, 3) for share in shares))


def summarize(idle: float | None, by_rank: Mapping[int, Sequence[Tally]]) -> NodeSummary:
    """For one node. Ranks that have not trained for long enough are left out."""
    ranks = [_shares(n, each) for n, each in by_rank.items() if len(each) >= _FEWEST_REPORTS]
    if not ranks:
        return NodeSummary(idle)
    ranks.sort(key=lambda each: each.waiting)
    slowest, usual = (activity.total(by_rank[ranks[n].rank]) for n in (0, len(ranks) // 2))
    return NodeSummary(idle, tuple(ranks), slowest.place_shares(), usual.place_shares())


def find(nodes: Sequence[NodeSummary], ignored: Collection[int] = ()) -> Suspect | None:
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
    if usual.newer - worst.newer > 2 * (usual.older - worst.older):  # it has begun in the window
        return Suspect(worst.rank, tuple(alike), worst.newer, usual.newer, place)
    return Suspect(worst.rank, tuple(alike), worst.waiting, usual.waiting, place)


def _stands_out(worst: RankShares, usual: RankShares, ranks: Sequence[RankShares]) -> bool:
    """From the noise of the samples, and from how much the ranks differ anyway."""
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
    extra = {
        place: share - usual.get(place, 0)
        for place, share in own.items()
        if place not in (activity.ON_DEVICE, activity.SAVING)
    }
    most = max(extra, key=extra.__getitem__, default="")
    if most and extra[most] >= gap / 3:
        return most
    # Behind a slow device, every host waits for its own device alike.
    shortfall = usual.get(activity.ON_DEVICE, 0) - own.get(activity.ON_DEVICE, 0)
    return activity.ON_DEVICE if activity.ON_DEVICE in own and shortfall < gap / 2 else ""


def is_late_in_most_steps(suspect: Suspect, steps: StepsReply, recent: Tally) -> bool:
    """`steps` and `recent` are of one rank, which may be any, and of the same seconds."""
    if steps.is_pipeline or steps.usual_seconds is None or not recent.collectives:
        return False
    now_and_then = 1 - steps.usual_seconds * recent.collectives / recent.seconds
    # A DataLoader's workers deliver together, so a slow one is late every few steps.
    return now_and_then < suspect.gap / 2 or suspect.place == activity.IN_LOADER


def describe(suspect: Suspect, hosts: Sequence[str]) -> Straggler:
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
