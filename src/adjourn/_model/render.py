"""The text of failure messages: the cause, and where the ranks were."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from adjourn._model import rank_sets
from adjourn._model.cause import Cause
from adjourn._model.rank_status import FINISHED, LOADER, RUNNING, RankStatus

_MAX_LINES = 8
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a rank stays text: its control characters are spelled out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [... {len(text) - limit} characters ...] {text[-limit // 2 :]}"


def first_line(thing: object, limit: int = 300) -> str:
    return shorten(str(thing).partition("\n")[0], limit)


def listed(things: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(things[:-1]), things[-1]]))


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def grouped(
    statuses: Iterable[RankStatus], key: Callable[[RankStatus], str]
) -> dict[str, list[int]]:
    """The ranks that share each key, in the order of their lowest rank."""
    groups = defaultdict(list)
    for status in sorted(statuses, key=lambda status: status.rank):
        groups[key(status)].append(status.rank)
    return groups


def _lines(groups: dict[str, list[int]], line: Callable[[list[int], str], str]) -> list[str]:
    # The odd ones out and the crowd explain most, so the middle is what gets cut.
    by_size = sorted(groups, key=lambda key: len(groups[key]))
    hidden = set(by_size[_MAX_LINES - 1 : -1])
    lines = [line(members, key) for key, members in groups.items() if key not in hidden]
    if hidden:
        count = sum(len(groups[key]) for key in hidden)
        lines.append(f"{count} more ranks are in {len(hidden)} other places")
    return lines


def position(status: RankStatus) -> str:
    if status.call == LOADER:
        return f"waiting for its {status.place}"
    if status.state in (RUNNING, FINISHED):
        return f"{status.state} {status.place}".strip()
    return status.place or status.state


def positions(
    statuses: Iterable[RankStatus], key: Callable[[RankStatus], str] = position
) -> list[str]:
    """A line for each place: `ranks 0-6: all_reduce at train.py:58`."""
    return _lines(
        grouped(statuses, key), lambda members, text: f"{rank_sets.name(members)}: {text}"
    )


def stopped(cause: Cause, statuses: Iterable[RankStatus]) -> list[str]:
    """Where the cause found the other ranks. Their own errors are only counted."""
    if cause.kind in ("mismatch", "stall"):
        return []  # its detail says that already

    def key(status: RankStatus) -> str:
        if status.error:
            return (
                f"also failed at {status.error.location}"
                if status.error.location
                else "also failed"
            )
        if status.state == FINISHED:
            return "had finished"
        return f"stopped {'in ' if status.call else ''}{status.place}".strip()

    def line(members: list[int], text: str) -> str:
        if text.startswith("stopped"):
            text = f"{'was' if len(members) == 1 else 'were'} {text}"
        return f"{rank_sets.name(members)} {text}"

    blamed = set(cause.ranks if cause.kind != "interrupt" else ())
    return _lines(grouped((s for s in statuses if s.rank not in blamed), key), line)


def more_time(flag: str, files: list[str]) -> str:
    """What follows the news that a rank was ended before it had stopped by itself."""
    more = f" and {len(files) - _MAX_LINES} more" if len(files) > _MAX_LINES else ""
    cut = f"It was writing {', '.join(files[:_MAX_LINES])}{more}, which may be incomplete. "
    return f"{cut if files else ''}{flag} sets this time."


def failure(cause: Cause, after: Iterable[str] = ()) -> str:
    return "\n".join([cause.headline, *indent([*cause.detail.splitlines(), *after])])
