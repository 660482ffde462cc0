"""Divides a run's time into starting, training, hanging and recovering, for `adjourn report`.

This is pure.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from adjourn._model import events
from adjourn._model.stragglers import REPORT_SECONDS
from adjourn._report.reading import LoggedEvent

PHASES = STARTING, TRAINING, HANGING, RECOVERING = "starting", "training", "hanging", "recovering"

# The phase that begins with each event.
_BEGUN_BY = {
    events.FIRST_STEP: TRAINING,
    events.PROGRESS: TRAINING,
    events.FAILURE: RECOVERING,
    events.INTERRUPT: RECOVERING,
}


@dataclass(frozen=True)
class Span:
    """A period in which the job stayed in one phase."""

    phase: str
    start: datetime
    end: datetime

    @property
    def seconds(self) -> float:
        return (self.end - self.start).total_seconds()


def _seconds_hung(event: LoggedEvent) -> float:
    """Returns how long the job had been hanging before this event, or 0 if it shows no hang."""
    idle, kind = max(event.idle or 0.0, 0.0), event.cause and event.cause.kind
    # `idle` may be too high by the age of the ranks' last messages.
    is_silence = kind == "lost" and idle > REPORT_SECONDS + 1
    is_hang = event.event == events.HANG or kind in ("stall", "mismatch", "left") or is_silence
    return idle if is_hang else 0.0


def spans(run: Sequence[LoggedEvent]) -> list[Span]:
    """Returns the phases of one run in order.

    A hang is logged only once it is noticed, so its start is moved back to the last progress.
    """
    changes = [(STARTING, run[0].at)]
    for event in run:
        phase, since = changes[-1]
        if (hung := _seconds_hung(event)) and phase != HANGING:
            hung = min(hung, (event.at - since).total_seconds())
            changes.append((HANGING, event.at - timedelta(seconds=hung)))
        if _BEGUN_BY.get(event.event, changes[-1][0]) != changes[-1][0]:
            changes.append((_BEGUN_BY[event.event], event.at))
    ends = [*(since for _, since in changes[1:]), run[-1].at]
    found = [Span(phase, since, end) for (phase, since), end in zip(changes, ends, strict=True)]
    return [span for span in found if span.seconds > 0]


def total(some: Sequence[Span]) -> float:
    return sum(span.seconds for span in some)


def seconds_by_phase(some: Sequence[Span]) -> dict[str, float]:
    return {phase: total([span for span in some if span.phase == phase]) for phase in PHASES}


def position(every: Sequence[Span], at: datetime) -> float:
    """Returns where `at` lies from 0 to 1, on an axis that leaves out the time between runs."""
    before = (min((at - span.start).total_seconds(), span.seconds) for span in every)
    return sum(seconds for seconds in before if seconds > 0) / total(every)
