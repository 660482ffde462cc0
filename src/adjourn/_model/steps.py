"""Finding a program's steps in the sequence of its collectives."""

import itertools
import math
import operator
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# Fewer collectives than this may be a part of a step whose collectives are all alike.
_FEWEST_IN_STEP = 4
_FEWEST_STEPS = 3
_TOLERANCE = 0.01


class Call(NamedTuple):
    name: str
    details: str  # its group and its sizes
    time: float


def _period(kinds: Sequence[int]) -> int:
    """The shortest shift at which the sequence repeats about as well as at any."""
    shifts = range(1, len(kinds) // _FEWEST_STEPS + 1)
    matches = [sum(map(operator.eq, kinds, kinds[n:])) / (len(kinds) - n) for n in shifts]
    enough = max(matches) - _TOLERANCE
    return next(n for n, match in zip(shifts, matches, strict=True) if match >= enough)


def usual_seconds(calls: Sequence[Call], seconds: float) -> float | None:
    """The time for each collective in the median step of the last `seconds`.

    What happens only now and then raises the mean above this. None if there are too few calls.
    """
    # A barrier after each save would make the time between two saves look like one step.
    marks = [n for n, call in enumerate(calls) if call.name != "barrier"] or [*range(len(calls))]
    if len(marks) <= _FEWEST_IN_STEP * _FEWEST_STEPS:
        return None
    numbers: dict[tuple[str, str], int] = {}
    period = _period([numbers.setdefault(calls[n][:2], len(numbers)) for n in marks])
    newest_first = marks[:: -period * math.ceil(_FEWEST_IN_STEP / period)]
    return statistics.median_high(
        (calls[end].time - calls[start].time) / (end - start)
        for count, (end, start) in enumerate(itertools.pairwise(newest_first))
        if count < _FEWEST_STEPS or calls[start].time > calls[-1].time - seconds
    )
