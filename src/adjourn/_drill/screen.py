"""Renders the result of `adjourn drill` as one screen of text, or as JSON. This is pure."""

import os
import textwrap
from dataclasses import asdict
from typing import Any

from adjourn._drill import compare, verdict
from adjourn._drill.compare import Difference
from adjourn._drill.rehearsal import SNAPSHOT_STEPS, DrillResult
from adjourn._drill.verdict import Cost, FaultOutcome
from adjourn._keep import budget
from adjourn._model import rank_sets, render
from adjourn._probe import records
from adjourn._report import words

FORMAT = 1
_WIDTH = 100
_DIFFERENCES_SHOWN = 3
_NOT_OF_A_STEP = verdict.FAILS, verdict.HANGS, verdict.ANEW, verdict.END


def _step(outcome: FaultOutcome) -> int:
    """Returns the step to show for a fault. A kill after an update belongs to that update."""
    return outcome.fault.done - (outcome.fault.kind == records.AFTER_UPDATE)


def describe(difference: Difference) -> str:
    """Returns one sentence that says what differs, and where."""
    things, detail = difference.things, difference.detail
    if things[0] in _NOT_OF_A_STEP:
        text = {verdict.END: "the job ends elsewhere"}.get(things[0], things[0])
        text += f"{', ' if things[0] == verdict.ANEW else ': '}{detail}" if detail else ""
    elif things[0] == compare.PLACE:
        text = detail
    else:
        named = [*things, *(each for each in difference.generators if records.DRAWS not in things)]
        where = f"step {difference.done} on {rank_sets.name(difference.ranks)}"
        text = f"{where} differs in {render.listed(named)}" + (f": {detail}" if detail else "")
    return words.one_line(text if text.endswith(".") else f"{text}.", 600)


def _verdict(outcome: FaultOutcome, is_deterministic: bool) -> str:
    """Returns the last cell of a fault's row, which says whether its recovery was exact."""
    if difference := outcome.difference:
        thing = difference.things[0]
        step = "" if thing in _NOT_OF_A_STEP else f" at step {difference.done}"
        return f"NOT EXACT: {'the ranks differ' if thing == compare.PLACE else thing}{step}"
    if not outcome.is_compared:
        return "not compared" if outcome.repeated is None else "no further difference"
    return "exact" if is_deterministic else "exact, as far as tested"


def _table(result: DrillResult) -> list[str]:
    rows = [("Fault", "Rank", "Step", "Repeated", "Lost", "Result")]
    for each in result.outcomes:
        rank = "all" if each.fault.kind == records.PREEMPTION else str(each.fault.rank)
        repeated = "-" if each.repeated is None else words.count(each.repeated, "step")
        seconds = "-" if each.seconds is None else words.duration(each.seconds)
        said = _verdict(each, result.is_deterministic)
        rows.append((each.fault.kind, rank, str(_step(each)), repeated, seconds, said))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), said])
        for name, *numbers, said in rows
    ]


def _short(seconds: float) -> str:
    """Formats a duration, in milliseconds if it is under half a second."""
    return f"{seconds * 1000:.3g} ms" if seconds < 0.5 else words.duration(seconds)


def _cost(cost: Cost) -> str:
    """Returns the sentences on how much time `keep()` takes."""
    share = f"{cost.keeping / max(cost.step, cost.keeping, 1e-9):.1%}"
    text = f"keep() takes {_short(cost.keeping)} of a step's {_short(cost.step)} here ({share})."
    if cost.snapshot:
        text += (
            f" A snapshot takes {_short(cost.snapshot)}. Without an interval of yours, a real job "
            f"takes one about every {_short(cost.snapshot / budget.SHARE)}, and the drill "
            f"one every {SNAPSHOT_STEPS} steps."
        )
    return text


def _wrapped(text: str, first: str = "", rest: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def text(result: DrillResult, program: str) -> str:
    wrong = [each for each in result.outcomes if each.difference]
    recovery = "keep()" if result.is_kept else "its own checkpoints"
    title = (
        f"{words.one_line(os.path.basename(program), 60)}: {words.count(result.steps, 'step')} on "
        f"{words.count(result.ranks, 'rank')}, with {recovery}. "
        f"The job is {'' if result.is_deterministic else 'not '}deterministic."
    )
    lines = [*_wrapped(title), "", *_table(result), ""]
    by_thing = {each.difference.things[0]: each for each in reversed(wrong) if each.difference}
    firsts = sorted(by_thing.values(), key=result.outcomes.index)
    for each in firsts[:_DIFFERENCES_SHOWN]:
        assert each.difference
        lines += _wrapped(f"After {each.fault.kind}, {describe(each.difference)}")
        lines += [*_wrapped(each.fix, "  Likely fix: ", "  "), ""]
    for note in [*map(_cost, filter(None, [result.cost])), *result.notes]:
        lines += _wrapped(note)
    lines.append("Not tested:")
    for thing in result.not_tested:
        lines += _wrapped(thing, "  - ", "    ")
    count = len(result.outcomes)
    last = f"{len(wrong)} of {count} recoveries {'was' if len(wrong) == 1 else 'were'} not exact."
    return "\n".join([*lines, "", last if wrong else f"All {count} recoveries were exact."])


def _fault_as_json(outcome: FaultOutcome) -> dict[str, Any]:
    difference = None
    if found := outcome.difference:
        difference = {
            "step": None if found.things[0] in _NOT_OF_A_STEP else found.done,
            "ranks": found.ranks,
            "things": [*found.things, *found.generators],
            "text": describe(found),
            "fix": outcome.fix,
        }
    return {
        "fault": outcome.fault.kind,
        "rank": None if outcome.fault.kind == records.PREEMPTION else outcome.fault.rank,
        "step": _step(outcome),
        "steps_repeated": outcome.repeated,
        "seconds_lost": outcome.seconds and round(outcome.seconds, 3),
        "exact": not difference if outcome.is_compared else None,
        "difference": difference,
    }


def as_json(result: DrillResult) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "exact": result.is_exact,
        "steps": result.steps,
        "ranks": result.ranks,
        "recovery": "keep" if result.is_kept else "checkpoints",
        "deterministic": result.is_deterministic,
        "faults": list(map(_fault_as_json, result.outcomes)),
        "keep_seconds": result.cost and asdict(result.cost),
        "notes": result.notes,
        "not_tested": result.not_tested,
    }
