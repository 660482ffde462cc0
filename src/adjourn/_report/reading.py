"""Reads the input of `adjourn report`: an event log, or a file that `--report` has written.

An event log may be damaged or still growing, so lines that cannot be decoded are counted and
skipped.
"""

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from adjourn._model import codec, events, report
from adjourn._model.cause import Cause, UsageError

_CHUNK_BYTES = 1 << 20
_LONGEST_LINE = 4 * codec.MAX_RECORD_BYTES  # a longer one is no event
_FIRST_EVENT_WITHIN = 2 * _LONGEST_LINE  # characters, or the file is no log
_ZEROS = re.compile("\0\0*")  # which is searched much faster than with a `+`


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


def _chunks(path: str) -> Iterator[str]:
    """Yields the file's text in pieces. It reads only once, since the file may be a pipe."""
    try:
        with open(path, "rb") as file:
            data = file.read(_CHUNK_BYTES)
            encoding = "utf-8" if data.startswith(bytes(4)) else json.detect_encoding(data)
            decoder = codecs.getincrementaldecoder(encoding)("replace")
            while data:
                # After a crash of its machine, a file may have zeros where its last lines were.
                yield _ZEROS.sub("\n", decoder.decode(data))
                data = file.read(_CHUNK_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the name.") from None


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    """Yields the lines that are not blank. One that is too long is cut, but stays too long."""
    rest = ""
    for chunk in itertools.chain(chunks, ["\n"]):
        first, *others = chunk.split("\n")
        *lines, rest = rest if len(rest) > _LONGEST_LINE else rest + first, *others
        yield from filter(str.strip, lines)


class Log:
    """The readable events of an event log, in the order of the file. They can be read once.

    Reading raises `UsageError` if the file is too new, or is no log.
    """

    def __init__(self, path: str, chunks: Iterable[str]) -> None:
        self._path, self._chunks = path, chunks
        self.skipped = 0  # lines so far that are no event

    def __iter__(self) -> Iterator[LoggedEvent]:
        has_events, passed = False, 0
        for line in _lines(self._chunks):
            may_be_record = len(line) <= _LONGEST_LINE and ('"event"' in line or '"format"' in line)
            event = codec.decode(LoggedEvent, line, len(line)) if may_be_record else None
            if may_be_record and (event is None or event.event == events.START):
                _check_version(self._path, line, events.FORMAT)
            if event and parse_time(event.time):
                has_events = True
                yield event
                continue
            self.skipped += 1
            passed += len(line)
            if not has_events and passed > _FIRST_EVENT_WITHIN:
                break
        if not has_events:
            problem = "is neither an event log nor a report" if self.skipped else "is empty"
            raise UsageError(
                f"{self._path} {problem}. Name a file that --events or --report has written."
            )


def read(path: str) -> Log | StoredReport:
    """Opens a file of either kind. Raises `UsageError` if it is unreadable or too new."""
    chunks = _chunks(path)
    text = next(chunks, "")
    if re.match(report.SIGNATURE.decode(), text):  # one JSON object, which is parsed as a whole
        text += "".join(chunks)
    if stored := codec.decode(StoredReport, text, len(text)):
        _check_version(path, text, report.FORMAT)
        return stored
    return Log(path, itertools.chain([text], chunks))
