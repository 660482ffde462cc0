"""Gives the launcher one attempt after another in a job on one machine, with no rendezvous.

The launcher listens on one port for the whole job, and serves a fresh store there for each attempt.
This runs on its main thread.
"""

import math
from dataclasses import replace
from typing import Any

from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue
from adjourn._launch.nodes.assignment import Assignment, NoAssignment, listen, own_node
from adjourn._launch.nodes.health import Health, left_out
from adjourn._launch.reporting import EventLog
from adjourn._model import restarts
from adjourn._model.cause import Cause, interrupted
from adjourn._os import console, network
from adjourn._os.threads import poll


class SingleNode:
    """The `Membership` of a job that has only one node."""

    def __init__(self, job: Job, events: EventQueue, log: EventLog, health: Health) -> None:
        self._job, self._events, self._log, self._health = job, events, log, health
        host, port = job.rendezvous.host or network.LOOPBACK, job.rendezvous.port
        is_ours = network.is_loopback(host) or network.is_ours(host)
        # A pod's name may resolve later, and a service's address leads here. The job needs neither,
        # but a script may connect to MASTER_ADDR itself, as it can under torchrun.
        self._host = host if is_ours else network.LOOPBACK
        is_open = bool(port) and not is_ours
        self.sockets = [listen(host if port else self._host, port, is_open, job.ports)]
        if not is_ours:
            where = "every interface" if port else "loopback"
            console.say(
                f"note: {host} does not resolve to this machine, so the store listens on {where}"
            )
        self._server: Any = None
        self._current: Assignment | None = None

    def first(self, processes: int) -> Assignment:
        self.close()
        if self._health.command:
            if not self._wait(0):
                raise NoAssignment(interrupted(self._events.signals[0]))
            if self._health.command_has_failed:
                raise NoAssignment(left_out(self._health.problem))
        port = self.sockets[0].getsockname()[1]
        return Assignment((own_node(self._job, processes),), 0, 0, 0, self._host, port)

    def _wait(self, seconds: float) -> bool:
        """Waits for `seconds`, and then for the health checks. Returns False if a signal comes."""
        poll(lambda: self._events.signals, seconds)
        poll(lambda: self._events.signals or self._health.is_done(), math.inf, 0.005)
        return not self._events.signals

    def spares(self) -> list[str]:
        return []

    def with_store(self, assignment: Assignment) -> Assignment:
        """Starts the attempt's store. Ranks that have connected earlier wait in the backlog."""
        from adjourn._torch import stores

        self._server = stores.serve(self.sockets[0])
        self._current = assignment.connected()
        return self._current

    def close(self) -> None:
        """Ends the attempt's store, so that no rank of the next attempt can connect to it.

        Torch stops a server when its last reference goes, and this object holds the only one.
        """
        if self._current:
            self._current.store.close()
        self._server = self._current = None

    def following(self, assignment: Assignment) -> Assignment | None:
        return assignment.following(assignment.host, assignment.port)

    def next(
        self, assignment: Assignment, cause: Cause | None, attempts: int, seconds: float
    ) -> Assignment | None:
        assignment = assignment.after(cause, seconds)
        leaving = 1 if self._events.signals else 0
        facts = restarts.AttemptFacts(cause, assignment.restarts_left, leaving=leaving)
        if restarts.next_step(facts) == restarts.STOP:
            if not leaving:
                assignment.say_why_no_restart(cause, self._log)
            return None
        assignment.say_restarting(self._log)
        if not self._wait(assignment.history.wait):
            return None
        if problem := self._health.problem:
            assignment.nodes[0].say_unfit(0, problem, False, self._log)
        self.close()
        return replace(assignment, restarts=assignment.restarts + 1, attempts=attempts, client=None)
