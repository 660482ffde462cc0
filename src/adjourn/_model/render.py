"""Words failure messages: the cause, and where the other ranks were.

The functions are pure. The launcher prints their text, or a rank does if it has no launcher.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from adjourn._model import rank_sets
from adjourn._model.cause import Cause
from adjourn._model.rank_status import FINISHED, LOADER, RUNNING, RankStatus

_MAX_LINES = 8
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, so that text from a rank cannot control the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shorten(text: str, limit: int) -> str:
    """Cuts the middle out of text that is longer than `limit`, and says how much is missing."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [... {len(text) - limit} characters ...] {text[-limit // 2 :]}"


def first_line(thing: object, limit: int = 300) -> str:
    return shorten(str(thing).partition("\n")[0], limit)


def listed(things: Sequence[str]) -> str:
    """Joins words as in `a, b and c`."""
    return " and ".join(filter(None, [", ".join(things[:-1]), things[-1]]))


def first_few(names: Sequence[str], count: int) -> str:
    """Joins the first `count` names and counts the rest, as in `a, b and 5 more`."""
    more = f" and {len(names) - count} more" if len(names) > count else ""
    return ", ".join(names[:count]) + more


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def grouped(
    statuses: Iterable[RankStatus], key: Callable[[RankStatus], str]
) -> dict[str, list[int]]:
    """Returns the ranks that share each key. The keys are in the order of their lowest rank."""
    groups = defaultdict(list)
    for status in sorted(statuses, key=lambda status: status.rank):
        groups[key(status)].append(status.rank)
    return groups


def _lines(groups: dict[str, list[int]], line: Callable[[list[int], str], str]) -> list[str]:
    """Returns a line for each set of ranks. With too many sets, some are only counted."""
    # The smallest sets and the largest one explain most, so those in between are cut.
    by_size = sorted(groups, key=lambda key: len(groups[key]))
    hidden = set(by_size[_MAX_LINES - 1 : -1])
    lines = [line(members, key) for key, members in groups.items() if key not in hidden]
    if hidden:
        count = sum(len(groups[key]) for key in hidden)
        lines.append(f"{count} more ranks are in {len(hidden)} other places")
    return lines


def position(status: RankStatus) -> str:
    """Says where a rank is, as in `running at train.py:12` or `all_reduce at train.py:58`."""
    if status.call == LOADER:
        return f"waiting for its {status.place}"
    if status.state in (RUNNING, FINISHED):
        return f"{status.state} {status.place}".strip()
    return status.place or status.state


def positions(
    statuses: Iterable[RankStatus], key: Callable[[RankStatus], str] = position
) -> list[str]:
    """Returns a line for each place, such as `ranks 0-6: all_reduce at train.py:58`."""
    return _lines(
        grouped(statuses, key), lambda members, text: f"{rank_sets.name(members)}: {text}"
    )


def stopped(cause: Cause, statuses: Iterable[RankStatus]) -> list[str]:
    """Returns lines that say where the ranks that are not to blame were stopped.

    Of a rank that has failed too, only the location of its error is shown.
    """
    if cause.kind in ("mismatch", "stall"):
        return []  # the detail of these causes lists the positions already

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


def timeout_advice(flag: str, files: list[str]) -> str:
    """Returns the end of the message about a rank that was ended before it had stopped by itself.

    It names the `files` that the rank was writing, and the `flag` that allows it more time.
    """
    cut = f"It was writing {first_few(files, _MAX_LINES)}, which may be incomplete. "
    return f"{cut if files else ''}{flag} sets this time."


def failure(cause: Cause, after: Iterable[str] = ()) -> str:
    """Returns the whole failure message: the headline, and below it the detail and `after`."""
    return "\n".join([cause.headline, *indent([*cause.detail.splitlines(), *after])])
