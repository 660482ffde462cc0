"""Reads the input of `adjourn report`: an event log, or a file that `--report` has written.

An event log may be damaged or still growing, so lines that cannot be decoded are counted and
skipped.
"""

import json
from dataclasses import dataclass, field
from datetime import datetime

from adjourn._model import codec, events, report
from adjourn._model.cause import Cause, UsageError


@dataclass(frozen=True)
class LoggedEvent:
    """One line of an event log. It has the fields that the report uses, of all kinds of event."""

    time: str
    event: str
    text: str = ""
    attempt: int | None = None
    run_id: str = ""
    aside: bool = False
    launcher: str = ""
    command: tuple[str, ...] = ()
    world_size: int | None = None
    cause: Cause | None = None
    hosts: tuple[str, ...] = ()
    idle: float | None = None
    repeated: int = 0
    outcome: str | None = None
    exit_code: int | None = None

    @property
    def at(self) -> datetime:
        return datetime.fromisoformat(self.time)


@dataclass(frozen=True)
class Log:
    """The readable events of an event log, in the order of the file."""

    events: list[LoggedEvent] = field(default_factory=list)
    skipped: int = 0  # lines that are no event


@dataclass(frozen=True)
class ReportedAttempt:
    """One attempt in a `--report` file."""

    cause: Cause | None
    ended: str | None = None


@dataclass(frozen=True)
class StoredReport:
    """The fields of a `--report` file that `adjourn report` uses."""

    outcome: str
    exit_code: int
    attempts: tuple[ReportedAttempt, ...]
    started: str | None = None
    ended: str | None = None


@dataclass(frozen=True)
class _Version:
    """Only the `format` field of a record, which can be decoded even if the rest has changed."""

    format: int


def parse_time(text: str | None) -> datetime | None:
    """Parses an ISO time, or returns None.

    The time must have a UTC offset, and a year far enough from the limits of `datetime` that
    arithmetic cannot overflow.
    """
    try:
        at = datetime.fromisoformat(text or "")
    except ValueError:
        return None
    return at if at.tzinfo and 1970 <= at.year < 9000 else None


def _check_version(path: str, text: str, known: int) -> None:
    """Raises `UsageError` if the JSON `text` has a newer format than `known`."""
    if (found := codec.decode(_Version, text, len(text))) and found.format > known:
        raise UsageError(
            f"{path} has format {found.format}, which is newer than this adjourn. Upgrade it."
        )


def read(path: str) -> Log | StoredReport:
    """Reads a file of either kind. Raises `UsageError` if it is unreadable, too new, or neither."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the name.") from None
    # After a crash of its machine, a file may have zeros where its last lines were.
    text = data.decode(json.detect_encoding(data), "replace").replace("\0", "\n")
    if stored := codec.decode(StoredReport, text, len(text)):
        _check_version(path, text, report.FORMAT)
        return stored
    lines = [line for line in text.split("\n") if line.strip()]
    decoded = [codec.decode(LoggedEvent, line, len(line)) for line in lines]
    found = [event for event in decoded if event and parse_time(event.time)]
    for line, event in zip(lines, decoded, strict=True):
        if event is None or event.event == events.START:
            _check_version(path, line, events.FORMAT)
    if not found:
        problem = "is neither an event log nor a report" if lines else "is empty"
        raise UsageError(f"{path} {problem}. Name a file that --events or --report has written.")
    return Log(found, len(lines) - len(found))
