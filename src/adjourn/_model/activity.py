"""How a rank spends its time: what it tells its launcher, and what a launcher tells node 0."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from adjourn._model.codec import Message

REPORT_SECONDS = 2.0  # from one `Activity` of a rank to the next
WINDOW_SECONDS = 44.0  # over which ranks are compared

# Places that are no line of the program.
IN_LOADER, ON_DEVICE, SAVING = "DataLoader", "device", "saving"

_PLACES_KEPT = 8


@dataclass(frozen=True)
class Tally:
    """Some seconds of one rank's training thread, with the samples that were taken in them."""

    seconds: float = 0.0
    samples: int = 0
    waiting: int = 0  # samples in which it waited for other ranks
    collectives: int = 0
    on_core: float = 0.0  # seconds
    without_core: float = 0.0  # seconds in which it could run, and had no core
    places: dict[str, int] = field(default_factory=dict)  # samples by `file.py:LINE`

    def share(self, samples: int) -> float:
        return samples / max(self.samples, 1)

    def place_shares(self) -> dict[str, float]:
        """Of the most frequent places."""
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
    is_pipeline: bool = False  # it sends or receives
    usual_seconds: float | None = None  # for each collective, in the median step


@dataclass(frozen=True)
class RankShares:
    """One rank's shares of the window's time."""

    rank: int
    samples: int  # that count as independent
    older: float  # waiting or saving, in the first half
    newer: float
    on_core: float
    without_core: float

    @property
    def waiting(self) -> float:
        return (self.older + self.newer) / 2


@dataclass(frozen=True)
class NodeSummary:
    idle: float | None = None  # the least of its ranks'
    ranks: tuple[RankShares, ...] = ()
    # The shares of the places of its rank that waits least, and of its median one.
    slowest_places: dict[str, float] = field(default_factory=dict)
    usual_places: dict[str, float] = field(default_factory=dict)
