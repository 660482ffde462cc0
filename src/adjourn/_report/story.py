"""Summarises an event log or a report as a `Story`, for `adjourn report`."""

import contextlib
import heapq
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

from adjourn._model import events
from adjourn._report import database, reading, runs, timeline
from adjourn._report.database import DiskList
from adjourn._report.failures import FailureList, StoryFailure
from adjourn._report.reading import Log, LoggedEvent, StoredReport, parse_time
from adjourn._report.timeline import Span

if TYPE_CHECKING:
    from sqlite3 import Connection

_NODE_CHANGES = events.NODE_JOINED, events.NODE_LEFT, events.NODE_UNFIT
_CHANGES = events.RESTORE, events.SECOND_COPY, events.INTERRUPT, events.GIVE_UP, *_NODE_CHANGES
_KILLED_RUNS_NAMED = 30


@dataclass
class Story:
    """What happened to a job. The text, the JSON and the HTML page are all made from this."""

    failures: FailureList
    run_starts: DiskList[datetime]
    unended_runs: DiskList[int]  # counted from 1
    spans: DiskList[Span]
    stragglers: DiskList[LoggedEvent]
    changes: DiskList[LoggedEvent]  # restores, nodes, signals, giving up
    outcome: str | None = None  # None if the log has no end
    exit_code: int | None = None
    attempts: int = 0
    started: datetime | None = None
    ended: datetime | None = None
    command: tuple[str, ...] = ()
    world_size: int | None = None
    notes: list[str] = field(default_factory=list)  # about the file itself, such as lost lines
    repeated_steps: int = 0  # committed steps that ran again, summed over all restores
    has_trained: bool = False
    seconds: float = 0.0  # of all spans
    seconds_by_phase: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(timeline.PHASES, 0)
    )

    def other_events(self) -> Iterator[LoggedEvent]:
        """Yields the stragglers and the changes, by time."""
        return heapq.merge(self.stragglers, self.changes, key=lambda event: event.at)

    def new_runs(self) -> Iterator[datetime]:
        """Yields the start of each run but the first."""
        return itertools.islice(self.run_starts, 1, None)


def few(names: Iterable[str], count: int) -> str:
    """Does what `render.first_few` does, for more names than memory holds."""
    rest = iter(names)
    shown = ", ".join(itertools.islice(rest, count))
    return f"{shown} and {more} more" if (more := sum(1 for _ in rest)) else shown


def _add_report(story: Story, report: StoredReport) -> None:
    for number, each in enumerate(report.attempts):
        if (cause := each.cause) and cause.kind != "interrupt":
            hosts = (cause.host,) if cause.host else ()
            story.failures.append(StoryFailure(parse_time(each.ended), number, cause, hosts))
    story.outcome, story.exit_code = report.outcome, report.exit_code
    story.attempts = len(report.attempts)
    story.started, story.ended = parse_time(report.started), parse_time(report.ended)
    story.notes = ["A report does not say where the time went. The log of --events does."]


def _add_event(story: Story, event: LoggedEvent) -> None:
    if event.event == events.ATTEMPT:
        story.attempts += 1
        story.world_size = event.world_size
    elif event.event == events.FIRST_STEP:
        story.has_trained = True
    elif event.event == events.FAILURE and event.cause:
        story.failures.append(StoryFailure(event.at, event.attempt, event.cause, event.hosts))
    elif event.event == events.STRAGGLER:
        story.stragglers.append(event)
    elif event.event in _CHANGES:
        story.changes.append(event)
    if event.event == events.RESTORE:
        story.repeated_steps += max(event.repeated, 0)


def _add_run(story: Story, run: Iterator[LoggedEvent]) -> bool:
    """Adds a run's events and its spans, and returns whether it has an end."""
    first = last = next(run)
    phases = timeline.Phases(first.at)

    def add_spans(spans: Iterable[Span]) -> None:
        for span in spans:
            story.spans.append(span)
            story.seconds += span.seconds
            story.seconds_by_phase[span.phase] += span.seconds

    for last in itertools.chain([first], run):
        _add_event(story, last)
        add_spans(phases.ended_by(last))
    add_spans(phases.end(last.at))
    story.run_starts.append(first.at)
    story.started, story.ended, story.command = story.started or first.at, last.at, first.command
    has_ended = last.event == events.END
    story.outcome, story.exit_code = (last.outcome, last.exit_code) if has_ended else (None, None)
    return has_ended


def _add_log(story: Story, db: "Connection", log: Log) -> None:
    found, left_out = runs.split(db, log)
    for count, run in enumerate(found, 1):
        if not (has_ended := _add_run(story, run)):
            story.unended_runs.append(count)
    killed = few((f"{n}" for n in story.unended_runs if n < count), _KILLED_RUNS_NAMED)
    notes = {
        f"Run(s) {killed} of {count} had no end: the launcher was killed.": killed,
        "The log has no end: the job is still running, or its launcher was killed.": not has_ended,
        "No step was seen, so no time counts as training.": not story.has_trained,
        f"{log.skipped} line(s) could not be read, and are left out.": log.skipped,
        f"{left_out} run(s) of other jobs at the same time are left out.": left_out,
    }
    story.notes = [text for text, holds in notes.items() if holds]


@contextlib.contextmanager
def of_file(path: str) -> Iterator[Story]:
    """Yields the story of a log or a report, whose lists can be read until the block ends.

    That of a report has no timeline.
    """
    with database.temporary() as db:
        names = "run_starts", "unended_runs", "spans", "stragglers", "changes"
        lists: list[Any] = [DiskList(db, name) for name in names]
        story = Story(FailureList(db), *lists)
        if isinstance(stored := reading.read(path), Log):
            _add_log(story, db, stored)
        else:
            _add_report(story, stored)
        yield story
