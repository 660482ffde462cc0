"""Sorts the events of a log into runs, for `adjourn report`. This is pure.

A run is one start of the job, with a launcher on each node. A job that a scheduler requeues has
several runs in one log, and all the launchers may write to that log.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from adjourn._model import events
from adjourn._report.reading import LoggedEvent


@dataclass
class _Run:
    """The events of each launcher of one run, and the latest of them all."""

    launchers: list[list[LoggedEvent]]
    last: LoggedEvent


def _by_launcher(log: Iterable[LoggedEvent]) -> list[list[LoggedEvent]]:
    """Returns the events of each launcher process, in the order in which the launchers started.

    A start event always begins a new list, because in a container every start has the same pid.
    """
    found: list[list[LoggedEvent]] = []
    latest: dict[str, list[LoggedEvent]] = {}
    for event in log:
        if event.event == events.START or event.launcher not in latest:
            latest[event.launcher] = []
            found.append(latest[event.launcher])
        own = latest[event.launcher]
        if not (own and own[-1].event == events.END):  # a warning about its last alert may follow
            own.append(event)
    return sorted(found, key=lambda own: own[0].at)


def _told_once(run: _Run) -> list[LoggedEvent]:
    """Merges the events of a run's launchers by time, without duplicates.

    Every launcher logs the same failure, so only the first launcher to log something is kept for
    it. The result has an end event only if that is the run's last event.
    """
    tellers: dict[object, str] = {}
    kept = []
    every = sorted((event for own in run.launchers for event in own), key=lambda event: event.at)
    if len(run.launchers) > 1 and any(event.event == events.ATTEMPT for event in every):
        every = [event for event in every if not event.aside]  # a spare's end is not the job's
    for event in every:
        is_periodic = event.event in (events.PROGRESS, events.HANG)
        thing = event.attempt, "" if is_periodic else (event.event, event.text)
        if tellers.setdefault(thing, event.launcher) == event.launcher:
            kept.append(event)
    # Only the last end counts: the launcher of a node that has left ends long before the job does.
    last = every[-1] if every[-1].event == events.END else None
    return [*(event for event in kept if event.event != events.END), *filter(None, [last])]


def split(log: Iterable[LoggedEvent]) -> tuple[list[list[LoggedEvent]], int]:
    """Returns the runs in order, and the number left out because they overlap a later run.

    A launcher belongs to a run if it has the same run id and starts before that run's last event.
    """
    runs: list[_Run] = []
    latest: dict[str, _Run] = {}  # by the job's id
    for own in _by_launcher(log):
        run = latest.get(own[0].run_id)
        if run is None or run.last.at < own[0].at:
            run = latest[own[0].run_id] = _Run([], own[-1])
            runs.append(run)
        run.launchers.append(own)
        run.last = max(run.last, own[-1], key=lambda event: event.at)
    apart: list[list[LoggedEvent]] = []
    for run in reversed(runs):
        if not apart or run.last.at <= apart[-1][0].at:
            apart.append(_told_once(run))
    return apart[::-1], len(runs) - len(apart)
