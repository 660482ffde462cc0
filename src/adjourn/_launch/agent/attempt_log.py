"""The events of one set of processes: its attempts, their progress and their failures."""

import time
from dataclasses import asdict

from adjourn._launch.agent.ranks import Ranks
from adjourn._launch.nodes.assignment import Assignment
from adjourn._launch.reporting.event_log import EventLog
from adjourn._model import events, render, timeouts
from adjourn._model.cause import Cause
from adjourn._model.log_entries import NO_GENERATION
from adjourn._os import clock

# A killed launcher's log ends at its last `progress` event, so those come ever more rarely.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10.0, 600.0
_PAUSE_SHARE = 0.1
_TEXT_LIMIT = 500


def add_attempt(log: EventLog, assignment: Assignment, last: Assignment | None) -> None:
    before, now = (
        {n.id: n.host for n in (each or assignment).nodes} for each in (last, assignment)
    )
    for host in (before[node] for node in before if node not in now):
        log.add(events.NODE_LEFT, f"the node on {host} has left", host=host)
    for host in (now[node] for node in now if node not in before):
        log.add(events.NODE_JOINED, f"a node on {host} has joined", host=host)
    _begin(log, assignment, assignment.attempts, in_process=False)


def _begin(log: EventLog, assignment: Assignment, number: int, in_process: bool) -> None:
    log.attempt = number
    size = {"world_size": assignment.size, "nodes": len(assignment.nodes)}
    log.add(events.ATTEMPT, f"attempt {number} begins", None, in_process=in_process, **size)


def add_cause(
    log: EventLog, cause: Cause, assignment: Assignment | None, idle: float | None = None
) -> float:
    """Gives its time. Without an `assignment`, the cause is known to this launcher alone."""
    at, text = time.time(), render.first_line(cause, _TEXT_LIMIT)
    if cause.kind == "interrupt":
        log.add(events.INTERRUPT, text, at)
        return at
    hosts = assignment.hosts_of(cause.ranks) if assignment else []
    record = log.add(
        events.FAILURE,
        text,
        at,
        cause=asdict(cause),
        ranks=cause.ranks,
        hosts=hosts or [*filter(None, [cause.host])],
        restarts_left=max(assignment.restarts_left, 0) if assignment else 0,
        idle=idle and round(idle, 1),
    )
    if assignment is None or assignment.is_ours_to_alert(cause):
        log.alerts.send(record)
    return at


class AttemptLog:
    def __init__(self, log: EventLog, assignment: Assignment, ranks: Ranks) -> None:
        self._log, self._assignment, self._ranks, self.add = log, assignment, ranks, log.add
        self._failed = NO_GENERATION  # the last group that has
        self._is_between_attempts = self._is_hanging = False
        self._stepped_at: float | None = None
        self._progress_at = 0.0

    @property
    def has_stepped(self) -> bool:
        return self._stepped_at is not None

    def add_cause(self, cause: Cause, generation: int) -> float:
        self._begin_retry(generation)
        at = add_cause(self._log, cause, self._assignment, self._ranks.idle(grace=0))
        self._failed, self._is_between_attempts = max(generation, self._failed), True
        self._stepped_at, self._is_hanging = None, False
        return at

    def _begin_retry(self, generation: int) -> None:
        if self._is_between_attempts and generation > self._failed:
            self._is_between_attempts = False
            _begin(self._log, self._assignment, (self._log.attempt or 0) + 1, in_process=True)

    def look(self) -> None:
        """Call this often, until the attempt has an outcome."""
        self._begin_retry(max(rank.generation for rank in self._ranks))
        if self._stepped_at is not None:
            self._note_progress(clock.now() - self._stepped_at)
        elif any(
            each.has_stepped and each.generation > self._failed
            for each in (rank.activity.last for rank in self._ranks)
        ):
            self._stepped_at, self._progress_at = clock.now(), _SHORTEST_PAUSE_SECONDS
            self.add(events.FIRST_STEP, "the first step is done")

    def _note_progress(self, age: float) -> None:
        idle, was_hanging = self._ranks.idle(), self._is_hanging
        self._is_hanging = idle is not None and idle >= timeouts.NOTICE_SECONDS
        if age >= self._progress_at or was_hanging != self._is_hanging:
            pause = min(max(_PAUSE_SHARE * age, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            self._progress_at = age + pause
            event = events.HANG if self._is_hanging else events.PROGRESS
            text = (
                "no group is open" if idle is None else f"the last collective was {idle:.0f} s ago"
            )
            self.add(event, text, idle=idle and round(idle, 1))

    def measure(self) -> None:
        shares = {rank.number: rank.activity.wait_share for rank in self._ranks}
        known = {rank: share for rank, share in shares.items() if share is not None}
        self._log.measure(self._ranks.idle(), known)
