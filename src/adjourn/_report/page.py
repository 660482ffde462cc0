"""Renders a `Story` as one HTML page, for `adjourn report --html`.

The page loads no other file and runs no script.
"""

import html
from collections.abc import Iterable, Iterator

from adjourn._model import render
from adjourn._report import timeline, words
from adjourn._report.story import Story

# Okabe and Ito's colours, which people who are colour-blind can tell apart.
_COLOURS = dict(zip(timeline.PHASES, ["#999999", "#009e73", "#d55e00", "#e69f00"], strict=True))
_MARGIN, _WIDTH = 10, 880

# How every page of ours begins, so that `--html` can tell it from a file of the user's.
SIGNATURE = rb"""(?s)\A<!doctype html>.{,200}"default-src 'none'; style-src 'unsafe-inline'">"""

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.4em; } h2 { font-size: 1.1em; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: 4px 12px 4px 0; }
td { border-top: 1px solid #ddd; }
td:not(:last-child) { white-space: nowrap; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; }
</style>"""


def _escaped(text: str) -> str:
    return html.escape(render.printable(text))


def _shapes(story: Story) -> Iterator[str]:
    """Yields the timeline's SVG: a bar per span, a line per new run, and a triangle per failure."""
    left = float(_MARGIN)
    for span in story.spans:
        width = _WIDTH * span.seconds / story.seconds
        label = f"{span.phase} from {words.moment(story, span.start)}"
        yield (
            f'<rect x="{left:.2f}" y="24" width="{max(width, 1):.2f}" height="36" '
            f'fill="{_COLOURS[span.phase]}"><title>{label}, for {words.duration(span.seconds)}'
            "</title></rect>"
        )
        left += width
    axis = timeline.Axis(story.spans, story.seconds)
    for at in story.new_runs():
        x = _MARGIN + _WIDTH * axis.position(at)
        label = f"a new run at {words.moment(story, at)}"
        yield f'<path d="M{x:.2f} 18v48" stroke="black"><title>{label}</title></path>'
    axis = timeline.Axis(story.spans, story.seconds)
    for each in story.failures:
        if each.at:
            x = _MARGIN + _WIDTH * axis.position(each.at)
            label = _escaped(words.one_line(f"{words.moment(story, each.at)} {each.cause}"))
            yield f'<path d="M{x:.2f} 22l-6 -12h12z"><title>{label}</title></path>'


def _labels(story: Story) -> Iterator[str]:
    """Yields the SVG below the timeline: its start and end times, and the legend."""
    yield f'<text x="{_MARGIN}" y="80">{words.moment(story, story.started)}</text>'
    end = words.moment(story, story.ended)
    yield f'<text x="{_MARGIN + _WIDTH}" y="80" text-anchor="end">{end}</text>'
    for number, (phase, time, share) in enumerate(words.shares(story)):
        x = _MARGIN + 200 * number
        yield f'<rect x="{x}" y="98" width="12" height="12" fill="{_COLOURS[phase]}"/>'
        yield f'<text x="{x + 18}" y="109">{phase} {share} ({time})</text>'
    yield '<path d="M836 110l-6 -12h12z"/><text x="848" y="109">failure</text>'


def _picture(story: Story) -> Iterator[str]:
    """Yields the timeline as an SVG element."""
    yield (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 120" role="img" '
        'font-family="sans-serif" font-size="12"><title>Timeline</title>'
    )
    yield '<rect width="900" height="120" fill="white"/>'
    yield from _shapes(story)
    yield from _labels(story)
    yield "</svg>"


def _table(heading: str, names: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    """Yields a heading and a table, or nothing without rows. The cells must be HTML already."""
    lines = (f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    if first := next(lines, None):
        yield f"<h2>{heading}</h2><table><tr>{''.join(f'<th>{name}</th>' for name in names)}</tr>"
        yield first
        yield from lines
        yield "</table>"


def _failure_rows(story: Story) -> Iterator[list[str]]:
    for each, number, alike in story.failures.numbered():
        what = _escaped(words.one_line(each.what))
        if each.cause.detail:
            detail = f"<pre>{_escaped(each.cause.detail)}</pre>"
            what = f"<details><summary>{what}</summary>{detail}</details>"
        where = words.ranks([each]), _escaped(words.few_names(dict.fromkeys(each.hosts)))
        repeat = f"{number} of {alike}" if alike > 1 else ""
        yield [words.moment(story, each.at), *where, repeat, what]


def lines(story: Story) -> Iterator[str]:
    """Yields the whole page, without the line breaks."""
    title = _escaped(words.title(story))
    yield _HEAD
    yield f"<title>{title}</title><h1>{title}</h1>"
    for line in filter(None, [words.period(story), words.repeated_hosts(story), *story.notes]):
        yield f"<p>{_escaped(line)}</p>"
    yield from _picture(story) if story.spans else [""]
    yield from _table("Failures", ["Time", "Rank", "Host", "Repeat", "Cause"], _failure_rows(story))
    others = (
        [words.moment(story, event.at), _escaped(event.text).replace("\n", "<br>")]
        for event in story.other_events()
    )
    yield from _table("Other events", ["Time", "Event"], others)
    yield "</html>"
