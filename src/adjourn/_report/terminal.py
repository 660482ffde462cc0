"""Renders a `Story` as one screen of text, for `adjourn report`."""

import collections
import textwrap
from collections.abc import Iterator

from adjourn._model import render
from adjourn._report import timeline, words
from adjourn._report.failures import Repeats
from adjourn._report.story import Story

_MARKS = dict(zip(timeline.PHASES, ".=!~", strict=True))
_FAILURES_SHOWN = 6
_STRAGGLERS_SHOWN = 2
_CAUSE_LIMIT = 160


def _bar(story: Story, width: int) -> str:
    """Returns the timeline as characters. Each column shows the phase that fills most of it."""
    columns: list[dict[str, float]] = [collections.defaultdict(float) for _ in range(width)]
    left = 0.0
    for span in story.spans:
        right = left + span.seconds / story.seconds * width
        for number in range(int(left), min(int(right) + 1, width)):
            columns[number][span.phase] += min(right, number + 1) - max(left, number)
        left = right
    return "".join(_MARKS[max(column, key=column.__getitem__)] for column in columns)


def _timeline(story: Story, width: int) -> Iterator[str]:
    """Yields the marks for failures and new runs, the bar, its times, and the legend."""
    above = [" "] * width
    for times, mark in (story.new_runs(), "|"), ((each.at for each in story.failures), "x"):
        axis = timeline.Axis(story.spans, story.seconds)
        for at in filter(None, times):
            above[min(int(axis.position(at) * width), width - 1)] = mark
    if {*above} != {" "}:
        yield "".join(above).rstrip()
    yield _bar(story, width)
    first, last = (words.moment(story, at) for at in (story.started, story.ended))
    yield first + last.rjust(width - len(first))
    failure = "x failure" if story.failures else ""
    new_run = "| new run" if len(story.run_starts) > 1 else ""
    others = [failure, new_run, "", ""]
    for (phase, time, share), other in zip(words.shares(story), others, strict=True):
        yield f"{_MARKS[phase]} {phase:11}{time:>12}{share:>8}      {other}".rstrip()


def _row(story: Story, alike: Repeats) -> list[str]:
    """Returns the cells for a group of repeated failures: time, ranks, hosts and message."""
    what = words.one_line(alike.first.what, _CAUSE_LIMIT)
    if alike.count > 1:
        last = alike.last.at and f", last at {words.moment(story, alike.last.at)}"
        what += f" ({alike.count} times{last or ''})"
    when = words.moment(story, alike.first.at) or f"attempt {alike.first.attempt}"
    return [when, words.ranks(alike.every), words.few_names(alike.hosts), what]


def _failures(story: Story) -> Iterator[str]:
    """Yields the table of failures, with repeats on one row and only the newest rows shown."""
    newest = story.failures.newest_repeats(_FAILURES_SHOWN)
    rows = [_row(story, alike) for alike in newest]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if hidden := len(story.failures) - sum(alike.count for alike in newest):
        yield f"{words.count(hidden, 'earlier failure')}, which --json and --html list"
    for row in rows:
        yield "  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True) if n).rstrip()
    yield from filter(None, [words.repeated_hosts(story)])


def _changes(story: Story) -> Iterator[str]:
    """Yields a line for the last event of each kind in `story.changes`."""
    newest, counts = {}, collections.Counter[str]()
    for event in story.changes:
        newest[event.event] = event
        counts[event.event] += 1
    for last in sorted(newest.values(), key=lambda event: event.at):
        more = f" (and {earlier} earlier)" if (earlier := counts[last.event] - 1) else ""
        text = words.one_line(last.text.partition("\n")[0], _CAUSE_LIMIT)
        yield f"{words.moment(story, last.at)}  {text}{more}"


def _stragglers(story: Story, width: int) -> Iterator[str]:
    for event in collections.deque(story.stragglers, _STRAGGLERS_SHOWN):
        first, _, rest = event.text.partition("\n")
        yield f"{words.moment(story, event.at)}  {words.one_line(first)}"
        yield from render.indent(textwrap.wrap(words.one_line(rest), width - 2))


def text(story: Story, width: int) -> str:
    """Returns the whole report, for a terminal of `width` columns."""
    parts = (
        [words.title(story), *filter(None, [words.period(story)])],
        [*_timeline(story, width)] if story.spans else [],
        [*_failures(story)],
        [*_changes(story), *_stragglers(story, width)],
        story.notes,
    )
    return "\n\n".join("\n".join(lines) for lines in parts if lines)
