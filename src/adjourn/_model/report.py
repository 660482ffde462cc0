"""The outcome of a job, as `--report` stores it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from adjourn._model.cause import Cause

FORMAT = 1


@dataclass(frozen=True)
class AttemptResult:
    """How one attempt ended."""

    cause: Cause | None
    in_process: bool = False  # the processes outlived it


def results(
    handled: Sequence[Cause], last: Cause | None, interrupt: Cause | None, interrupt_first: bool
) -> list[AttemptResult]:
    """The attempts of one set of processes: their groups' failures, and then their own end."""
    # If the processes ended of their group's last failure, the two are one attempt.
    earlier = handled[:-1] if handled and handled[-1] == last else handled
    found = [AttemptResult(each, in_process=True) for each in earlier if each.kind != "interrupt"]
    if interrupt is None or (last and last.kind != "interrupt" and not interrupt_first):
        found.append(AttemptResult(last))
    return [*found, AttemptResult(interrupt)] if interrupt else found


def exit_code(results: Sequence[AttemptResult]) -> int:
    cause = results[-1].cause
    return (cause.status % 256 or 1) if cause else 0


def report(results: Sequence[AttemptResult]) -> dict[str, Any]:
    cause = results[-1].cause
    outcome = "ok" if not cause else "interrupted" if cause.kind == "interrupt" else "failed"
    return {
        "format": FORMAT,
        "outcome": outcome,
        "exit_code": exit_code(results),
        "attempts": [
            {"cause": ending.cause and asdict(ending.cause)}
            | ({"in_process": True} if ending.in_process else {})
            for ending in results
        ],
    }
