"""Divides a run's time into starting, training, hanging and recovering, for `adjourn report`."""

from collections.abc import Iterable, Iterator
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


class Phases:
    """Follows one run from event to event, and yields each span once it has ended."""

    def __init__(self, start: datetime) -> None:
        self._phase, self._since = STARTING, start

    def ended_by(self, event: LoggedEvent) -> Iterator[Span]:
        """Takes the run's next event.

        A hang is logged only once it is noticed, so its start is moved back to the last progress.
        """
        if (hung := _seconds_hung(event)) and self._phase != HANGING:
            hung = min(hung, (event.at - self._since).total_seconds())
            yield from self._begin(HANGING, event.at - timedelta(seconds=hung))
        if _BEGUN_BY.get(event.event, self._phase) != self._phase:
            yield from self._begin(_BEGUN_BY[event.event], event.at)

    def _begin(self, phase: str, at: datetime) -> Iterator[Span]:
        yield from self.end(at)
        self._phase, self._since = phase, at

    def end(self, at: datetime) -> Iterator[Span]:
        """Yields the present span as ending at that time, unless it would be empty."""
        if at > self._since:
            yield Span(self._phase, self._since, at)


class Axis:
    """The timeline's axis, which leaves out the time between runs. The spans last `seconds`."""

    def __init__(self, spans: Iterable[Span], seconds: float) -> None:
        self._spans, self._seconds, self._passed = iter(spans), seconds, 0.0
        self._span = next(self._spans, None)

    def position(self, at: datetime) -> float:
        """Returns where `at` lies from 0 to 1. The calls must come in the order of their times."""
        while self._span and self._span.end <= at:
            self._passed += self._span.seconds
            self._span = next(self._spans, None)
        within = (at - self._span.start).total_seconds() if self._span else 0.0
        return (self._passed + max(within, 0.0)) / self._seconds
