"""Writes sets of ranks as short text, for records and for messages. The functions are pure."""

import functools
import re
from collections.abc import Iterable

MAX_RANKS = 1 << 20
_SHOWN_RUNS = 8


def _runs(ranks: Iterable[int]) -> list[str]:
    """Returns each run of consecutive ranks as text, such as `2-7`."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return [str(first) if first == last else f"{first}-{last}" for first, last in runs]


def pack(ranks: Iterable[int]) -> str:
    """Returns text such as `0,2-7`. Equal sets have equal text."""
    return ",".join(_runs(ranks))


@functools.lru_cache(maxsize=1024)
def unpack(text: str) -> tuple[int, ...]:
    """Returns the ranks in text from `pack`. Malformed or oversized text has none."""
    ranks: list[int] = []
    for run in text.split(","):
        match = re.fullmatch(r"([0-9]{1,7})(?:-([0-9]{1,7}))?", run)
        if not match:
            return ()
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(ranks) + len(span) > MAX_RANKS:
            return ()
        ranks.extend(span)
    return tuple(ranks)


def name(ranks: Iterable[int]) -> str:
    """Returns `rank 1` or `ranks 0, 2-7`, cut short if it would not fit on a line."""
    ranks = set(ranks)
    runs = _runs(ranks)
    if len(runs) > _SHOWN_RUNS:
        runs[_SHOWN_RUNS:] = [f"... ({len(ranks)} in all)"]
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(runs)}"
