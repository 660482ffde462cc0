"""Membership on many machines: what the launchers agree on after each attempt."""

import functools
from dataclasses import replace

from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue
from adjourn._launch.nodes.assignment import Assignment, NoAssignment, own_node
from adjourn._launch.nodes.forming import Forming
from adjourn._launch.nodes.health import Health
from adjourn._launch.nodes.round import NodeStatus
from adjourn._launch.reporting import EventLog
from adjourn._model import cause as causes
from adjourn._model import restarts
from adjourn._model.cause import Cause
from adjourn._model.events import NOTICE, RESTART
from adjourn._model.restarts import AttemptFacts

Statuses = dict[int, NodeStatus]


class MultiNode:
    def __init__(self, job: Job, events: EventQueue, log: EventLog, health: Health) -> None:
        self._job, self._events, self._log, self._health = job, events, log, health
        self.forming = Forming(job, events, log, health)
        self._rendezvous, self.close = self.forming.rendezvous, self.forming.close
        self.sockets = [self._rendezvous.listener] if self._rendezvous.listener else []

    def first(self, processes: int) -> Assignment:
        return self.forming.first(own_node(self._job, processes))

    def with_store(self, assignment: Assignment) -> Assignment:
        return assignment  # the nodes could not have agreed on it without one

    def following(self, assignment: Assignment) -> Assignment | None:
        return assignment.following(*self.forming.round.for_restarts)

    def spares(self) -> list[str]:
        return self.forming.hosts_of_spares()

    def _exchange(self, name: str, seconds: float) -> Statuses | None:
        signal = self._events.signals[0] if self._events.signals else 0
        problem = self._health.problem if self._health.is_done() else None
        # A restart on the same nodes needs no rendezvous, so it is better than one that has gone.
        may_leave = bool(problem and self.forming.spares and self._rendezvous.answers())
        return self.forming.round.exchange(name, NodeStatus(signal, seconds, problem, may_leave))

    def _facts(
        self, assignment: Assignment, cause: Cause | None, found: Statuses | None
    ) -> AttemptFacts:
        facts = AttemptFacts(
            cause,
            assignment.restarts_left,
            len(assignment.nodes),
            self._job.rendezvous.min_nodes,
            not self._rendezvous.is_static,
        )
        if found is None:
            lost = max(len(self.forming.round.heartbeat.lost), 1)
            return replace(facts, leaving=1 if self._events.signals else 0, lost=lost)
        leaving = sum(1 for status in found.values() if status.signal)
        return replace(facts, leaving=leaving, joining=any(s.joining for s in found.values()))

    def next(
        self, assignment: Assignment, cause: Cause | None, attempts: int, seconds: float
    ) -> Assignment | None:
        current = self.forming.round
        if assignment.client is not current.first.client:
            assignment.store.close()
        after_loss = restarts.next_step(self._facts(assignment.after(cause, seconds), cause, None))
        is_loss = cause is not None and cause.kind == "lost" and bool(cause.ranks)
        statuses = None
        if not (is_loss and after_loss == restarts.STOP):
            # No node starts again while a process of the last attempt is left on any other.
            statuses = self._exchange(f"finished/{attempts}", seconds)
        shortest = min(status.seconds for status in statuses.values()) if statuses else seconds
        assignment = replace(assignment.after(cause, shortest), attempts=attempts)
        facts = self._facts(assignment, cause, statuses)
        if would_restart := restarts.next_step(facts) == restarts.RESTART:
            assignment.say_restarting(self._log)
            is_checking = any(status.problem is None for status in (statuses or {}).values())
            if (wait := assignment.history.wait) or is_checking:
                current.wait_together(f"waiting/{attempts}", wait, self._health.is_done)
                statuses = self._exchange(f"waited/{attempts}", seconds)
                facts = self._facts(assignment, cause, statuses)
        step = restarts.next_step(facts)
        if step == restarts.STOP:
            self._stop(assignment, facts, statuses if would_restart else None)
            return None
        if step != restarts.RESIZE:
            assignment = replace(assignment, restarts=assignment.restarts + 1)
        if step == restarts.RESTART and (restarted := self._restart(assignment, statuses or {})):
            return restarted
        leaving = [node for node, status in (statuses or {}).items() if status.signal]
        current.leave()
        if self._events.signals or not self._rendezvous.answers():
            return None
        if not would_restart:
            used = f"{assignment.restarts_used} of {assignment.max_restarts} restarts used"
            self._log.say(RESTART, f"meeting the other nodes again ({used})", wait=0.0)
        gone = [*current.heartbeat.lost, *leaving]
        return self._form_again(assignment, gone, step == restarts.RESIZE)

    def _restart(self, assignment: Assignment, statuses: Statuses) -> Assignment | None:
        """On the same nodes. None if they may have to change."""
        if any(status.may_leave for status in statuses.values()):
            return None
        for node, status in statuses.items():
            if status.problem:
                assignment.nodes[node].say_unfit(node, status.problem, False, self._log)
        restarted = self.forming.round.with_fresh_store(assignment)
        if restarted is None and self._rendezvous.is_static:
            loss = self.forming.round.heartbeat.cause
            raise NoAssignment(loss or assignment.loss((0,), "its store has gone"))
        return restarted

    def _form_again(self, last: Assignment, gone: list[int], is_free: bool) -> Assignment:
        me = replace(
            last.nodes[last.node_rank],
            node_rank=last.node_rank,
            restarts=last.restarts,
            attempts=last.attempts,
            refunded=last.history.refunded,
        )
        new = self.forming.again(me, gone, is_free)
        if [node.id for node in new.nodes] == [node.id for node in last.nodes]:
            return replace(new, history=replace(last.history, refunded=new.history.refunded))
        self._log.say(NOTICE, f"going on with {new.size} ranks on {len(new.nodes)} node(s)")
        return new

    def _stop(self, assignment: Assignment, facts: AttemptFacts, instead: Statuses | None) -> None:
        """`instead` has the statuses if they have called off a restart."""
        heartbeat, cause, ending = self.forming.round.heartbeat, facts.cause, None
        is_for_loss = restarts.next_step(replace(facts, lost=0)) != restarts.STOP
        if heartbeat.cause and is_for_loss and cause != heartbeat.cause:
            ending = heartbeat.cause
        elif instead and facts.leaving:  # so that all exit with one status
            ending = causes.interrupted(max(status.signal for status in instead.values()))
        if all(node in heartbeat.lost for node in range(assignment.node_rank)):
            self.forming.round.leave(functools.partial(self.forming.end_job, ending or cause))
        else:
            self.forming.round.leave()
        if ending:
            raise NoAssignment(ending)
        if not facts.leaving:
            assignment.say_why_no_restart(cause, self._log)
