"""Builds the JSON report that `--report` stores, from the results of a job's attempts.

The functions are pure, and the launcher calls them.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from adjourn._model import events
from adjourn._model.cause import Cause

FORMAT = 1
SIGNATURE = rb'\A\s*\{\s*"format": ?\d+,\s*"outcome":'  # how every report begins


@dataclass(frozen=True)
class AttemptResult:
    """How one attempt ended."""

    cause: Cause | None
    in_process: bool = False  # the processes outlived it
    hook_failures: tuple[Cause, ...] = ()  # only the last result of the processes has them
    started: float | None = None
    ended: float | None = None


def results(
    handled: Sequence[Cause],
    last: Cause | None,
    interrupt: Cause | None,
    interrupt_first: bool,
    hook_failures: Sequence[Cause] = (),
) -> list[AttemptResult]:
    """Returns the results of the attempts that one set of processes has made.

    `handled` are the failures of their process groups, each of which ends an attempt within the
    processes. `last` is what ended the processes, or None for success. `interrupt` is a signal that
    stopped the job. If `interrupt_first` says that it came before `last`, it takes the place of
    `last`.
    """
    # If the group's last failure also ended the processes, the two are one attempt.
    earlier = handled[:-1] if handled and handled[-1] == last else handled
    found = [AttemptResult(each, in_process=True) for each in earlier if each.kind != "interrupt"]
    if interrupt is None or (last and last.kind != "interrupt" and not interrupt_first):
        found.append(AttemptResult(last))
    if interrupt:
        found.append(AttemptResult(interrupt))
    found[-1] = replace(found[-1], hook_failures=tuple(hook_failures))
    return found


def with_times(
    results: Sequence[AttemptResult], started: float, ends: Sequence[float]
) -> list[AttemptResult]:
    """Adds start and end times to the results. Each attempt began when the one before it ended.

    If there are more results than `ends`, the last of `ends` serves for the rest.
    """
    times = [started, *ends, *[ends[-1]] * len(results)]
    return [replace(each, started=times[n], ended=times[n + 1]) for n, each in enumerate(results)]


def outcome(cause: Cause | None) -> str:
    return "ok" if not cause else "interrupted" if cause.kind == "interrupt" else "failed"


def _times(started: float | None, ended: float | None) -> dict[str, str]:
    known = {"started": started, "ended": ended}
    return {name: events.iso_time(at) for name, at in known.items() if at is not None}


def cause_to_blame(results: Sequence[AttemptResult]) -> Cause | None:
    """Returns the last cause or, if that is a failed save after another failure, that failure."""
    *earlier, last = (each.cause for each in results)
    before = next((each for each in reversed(earlier) if each and each.kind != "unsaved"), None)
    is_secondary = last and last.kind == "unsaved" and before and before.kind != "interrupt"
    return before if is_secondary else last


def exit_code(results: Sequence[AttemptResult]) -> int:
    cause = results[-1].cause
    return cause.exit_code if cause else 0


def report(
    results: Sequence[AttemptResult], started: float | None = None, ended: float | None = None
) -> dict[str, Any]:
    """Returns the report as a dictionary that is ready for `json.dumps`."""
    hook_errors = [asdict(each) for result in results for each in result.hook_failures]
    return {
        "format": FORMAT,
        "outcome": outcome(results[-1].cause),
        "exit_code": exit_code(results),
        **_times(started, ended),
        "attempts": [
            {"cause": result.cause and asdict(result.cause)}
            | ({"in_process": True} if result.in_process else {})
            | _times(result.started, result.ended)
            for result in results
        ],
    } | ({"hook_errors": hook_errors} if hook_errors else {})
