"""The one-line phrases that the report's text and HTML page share.

`adjourn drill` uses some of them too.
"""

import shlex
from collections.abc import Iterable
from datetime import datetime

from adjourn._model import rank_sets, render
from adjourn._report.failures import StoryFailure
from adjourn._report.story import Story, few

_OUTCOMES = {"ok": "succeeded", "interrupted": "was interrupted", None: "has not ended"}
_HOSTS_NAMED = 3


def one_line(text: str, limit: int = 400) -> str:
    """Returns the text as one printable line, shortened to `limit`."""
    return render.shorten(render.printable(" ".join(text.split())), limit)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def moment(story: Story, at: datetime | None) -> str:
    """Formats a time of day, with its date unless the job began and ended on the same day."""
    if at is None:
        return ""
    is_one_day = story.started and story.ended and story.started.date() == story.ended.date()
    return f"{at:%H:%M:%S}" if is_one_day else f"{at:%m-%d %H:%M:%S}"


def title(story: Story) -> str:
    """Returns the headline: the command, its outcome, and the numbers of attempts and failures."""
    outcome = _OUTCOMES.get(story.outcome, f"failed with status {story.exit_code}")
    counts = f"{count(story.attempts, 'attempt')}, {count(len(story.failures), 'failure')}"
    if story.repeated_steps:
        counts += f", {count(story.repeated_steps, 'step')} repeated"
    name = one_line(shlex.join(story.command), 60) or "The job"
    return f"{name} {outcome}: {counts}"


def period(story: Story) -> str:
    """Returns when the job ran, for how long and on how many ranks, or "" if that is unknown."""
    if not (story.started and story.ended):
        return ""
    whole = (story.ended - story.started).total_seconds()
    parts = [f"From {story.started:%Y-%m-%d %H:%M:%S %z}", f"for {duration(whole)}"]
    if story.world_size:
        parts.append(f"on {count(story.world_size, 'rank')}")
    if len(story.run_starts) > 1:
        between = duration(max(whole - story.seconds, 0))
        parts.append(f"in {len(story.run_starts)} runs with {between} between them")
    return ", ".join(parts)


def shares(story: Story) -> list[tuple[str, str, str]]:
    """Returns the name, the duration and the percentage of each phase, as text."""
    whole, by_phase = story.seconds, story.seconds_by_phase.items()
    return [(phase, duration(seconds), f"{seconds / whole:.1%}") for phase, seconds in by_phase]


def ranks(failures: Iterable[StoryFailure]) -> str:
    """Names the ranks that these failures are blamed on."""
    blamed = {rank for each in failures for rank in each.cause.ranks}
    return rank_sets.name(blamed) if blamed else ""


def few_names(names: Iterable[str]) -> str:
    """Lists the first few names, and says how many more there are."""
    return few((one_line(name, 80) for name in names), _HOSTS_NAMED)


def repeated_hosts(story: Story) -> str:
    found = few_names(f"{host} ({times} times)" for host, times in story.failures.repeated_hosts())
    return found and f"Hosts that failed more than once: {found}"
