"""`adjourn report`: shows what happened to a job, as text, as JSON or as an HTML page.

This file has the command's flags and its JSON format. The rest is in `adjourn._report`.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from adjourn._cli.parser import Parser
from adjourn._model import events
from adjourn._model.cause import UsageError
from adjourn._os import files
from adjourn._report import page, story, terminal
from adjourn._report.story import Story

_NARROWEST, _WIDEST = 40, 100

_encode = json.JSONEncoder(default=lambda at: at.isoformat("T", "milliseconds")).encode


class _Members:
    """The names and values of a JSON object, which need not all be in memory."""

    def __init__(self, pairs: Iterable[tuple[str, Any]]) -> None:
        self.pairs = pairs


def _encoded(value: Any) -> Iterator[str]:
    """Yields what `json.dumps` returns, in pieces. An iterator becomes an array."""
    if isinstance(value, _Members):
        yield "{"
        for number, (name, member) in enumerate(value.pairs):
            yield f"{', ' if number else ''}{_encode(name)}: "
            yield from _encoded(member)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        yield from (f"{', ' if n else ''}{_encode(item)}" for n, item in enumerate(value))
        yield "]"
    else:
        yield _encode(value)


def _as_json(told: Story) -> dict[str, Any]:
    seconds, whole = told.seconds_by_phase, told.seconds
    return {
        "outcome": told.outcome,
        "exit_code": told.exit_code,
        "started": told.started,
        "ended": told.ended,
        "runs": len(told.run_starts) or 1,
        "runs_without_end": iter(told.unended_runs),
        "attempts": told.attempts,
        "repeated_steps": told.repeated_steps,
        "seconds": {phase: round(each, 3) for phase, each in seconds.items() if whole},
        "shares": {phase: round(each / whole, 4) for phase, each in seconds.items() if whole},
        "failures": (
            {
                "time": each.at,
                "attempt": each.attempt,
                "hosts": each.hosts,
                "alike": alike,
                "cause": vars(each.cause),
            }
            for each, _, alike in told.failures.numbered()
        ),
        "repeated_hosts": _Members(told.failures.repeated_hosts()),
        "other_events": (
            {"time": each.at, "event": each.event, "text": each.text}
            for each in told.other_events()
        ),
        "timeline": map(vars, told.spans),
        "notes": told.notes,
    }


def _write_page(told: Story, source: str, path: str) -> None:
    if os.path.exists(path) and os.path.samefile(source, path):
        raise UsageError(f"--html: {path} is the file that is being read. Name another.")
    try:
        files.write_output(path, (f"{line}\n" for line in page.lines(told)), page.SIGNATURE)
    except OSError as error:
        raise UsageError(
            f"--html: cannot write to {path} ({error.strerror}). Choose another place."
        ) from None


def main(arguments: list[str]) -> int:
    parser = Parser(prog="adjourn report")
    parser.add_argument("file", metavar="FILE", help="of --events or --report, or a --log-dir")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="PAGE", help="also write one HTML page to this file")
    given = parser.parse_args(arguments)
    source = given.file
    if os.path.isdir(source):
        source = os.path.join(source, events.FILE_NAME)
    with story.of_file(source) as told:
        if given.html:
            _write_page(told, source, given.html)
        if given.json:
            sys.stdout.writelines(_encoded(_Members(_as_json(told).items())))
            print()
        else:
            width = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST)
            sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
            print(terminal.text(told, width))
    return 0
