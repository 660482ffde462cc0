"""Summarises an event log or a report as a `Story`, for `adjourn report`. This is pure."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from adjourn._model import events, restarts
from adjourn._model.cause import Cause
from adjourn._report import runs, timeline
from adjourn._report.reading import Log, LoggedEvent, StoredReport, parse_time
from adjourn._report.timeline import Span

_NODE_CHANGES = events.NODE_JOINED, events.NODE_LEFT, events.NODE_UNFIT
_CHANGES = events.RESTORE, events.SECOND_COPY, events.INTERRUPT, events.GIVE_UP, *_NODE_CHANGES


@dataclass(frozen=True)
class StoryFailure:
    """One failure of the job, with the hosts that it is blamed on."""

    at: datetime | None
    attempt: int | None
    cause: Cause
    hosts: tuple[str, ...]

    @property
    def what(self) -> str:
        """The failure's message and location on one line, without the rank and the host."""
        first_line = self.cause.message.partition("\n")[0]
        return f"{first_line} at {self.cause.location}" if self.cause.location else first_line


@dataclass(frozen=True)
class Story:
    """What happened to a job. The text, the JSON and the HTML page are all made from this."""

    outcome: str | None  # None if the log has no end
    exit_code: int | None
    attempts: int
    failures: list[StoryFailure]
    started: datetime | None = None
    ended: datetime | None = None
    command: tuple[str, ...] = ()
    world_size: int | None = None
    run_starts: list[datetime] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    stragglers: list[LoggedEvent] = field(default_factory=list)
    changes: list[LoggedEvent] = field(default_factory=list)  # restores, nodes, signals, giving up
    notes: list[str] = field(default_factory=list)  # about the file itself, such as lost lines
    repeated_steps: int = 0  # committed steps that ran again, summed over all restores
    unended_runs: list[int] = field(default_factory=list)  # counted from 1

    def repeats(self, by_rank: bool = True) -> list[list[StoryFailure]]:
        """Groups the failures whose messages differ only in numbers, in order of first occurrence.

        With `by_rank`, the failures of a group must also have the same ranks and hosts.
        """
        groups = collections.defaultdict(list)
        for each in self.failures:
            what = restarts.signature(replace(each.cause, detail=""))
            groups[what, by_rank and (each.cause.ranks, each.hosts)].append(each)
        return list(groups.values())

    def repeated_hosts(self) -> dict[str, int]:
        """Returns the number of failures of each host that has failed more than once.

        A failure of several hosts at once is not counted, since it points to none of them.
        """
        counts = collections.Counter(f.hosts[0] for f in self.failures if len(f.hosts) == 1)
        return {host: count for host, count in counts.most_common() if count > 1}


def _of_report(report: StoredReport) -> Story:
    failures = [
        StoryFailure(parse_time(each.ended), number, cause, (cause.host,) if cause.host else ())
        for number, each in enumerate(report.attempts)
        if (cause := each.cause) and cause.kind != "interrupt"
    ]
    return Story(
        report.outcome,
        report.exit_code,
        len(report.attempts),
        failures,
        parse_time(report.started),
        parse_time(report.ended),
        notes=["A report does not say where the time went. The log of --events does."],
    )


def _of_log(log: Log) -> Story:
    found, left_out = runs.split(log.events)
    every = [event for run in found for event in run]

    def named(*names: str) -> Sequence[LoggedEvent]:
        return [event for event in every if event.event in names]

    last, attempts = every[-1], named(events.ATTEMPT)
    has_ended = last.event == events.END
    unended = [number for number, run in enumerate(found, 1) if run[-1].event != events.END]
    killed = [f"{n}" for n in unended if n < len(found)]
    notes = {
        f"Run(s) {', '.join(killed)} of {len(found)} had no end: the launcher was killed.": killed,
        "The log has no end: the job is still running, or its launcher was killed.": not has_ended,
        "No step was seen, so no time counts as training.": not named(events.FIRST_STEP),
        f"{log.skipped} line(s) could not be read, and are left out.": log.skipped,
        f"{left_out} run(s) of other jobs at the same time are left out.": left_out,
    }
    return Story(
        last.outcome if has_ended else None,
        last.exit_code if has_ended else None,
        len(attempts),
        [StoryFailure(e.at, e.attempt, e.cause, e.hosts) for e in named(events.FAILURE) if e.cause],
        every[0].at,
        last.at,
        found[-1][0].command,
        attempts[-1].world_size if attempts else None,
        [run[0].at for run in found],
        [span for run in found for span in timeline.spans(run)],
        [*named(events.STRAGGLER)],
        [*named(*_CHANGES)],
        [text for text, holds in notes.items() if holds],
        sum(max(event.repeated, 0) for event in named(events.RESTORE)),
        unended,
    )


def tell(stored: Log | StoredReport) -> Story:
    """Returns the story of a log or a report. That of a report has no timeline."""
    return _of_log(stored) if isinstance(stored, Log) else _of_report(stored)
