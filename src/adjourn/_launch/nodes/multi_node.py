"""Membership on many machines.

A round is one rendezvous. Node 0 serves a store for the round, which also serves its first
attempt, and a fresh one for each later attempt, on a port that standbys know in advance. While the
nodes stay the same, restarts are agreed there, and elastic with its one-second polls is not asked.
"""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from adjourn._control.connections import StoreError
from adjourn._control.store_client import StoreClient
from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue, NodeWaiting
from adjourn._launch.nodes.assignment import Assignment, NoAssignment, Node, own_node
from adjourn._launch.nodes.heartbeat import Heartbeat
from adjourn._launch.nodes.rendezvous import Address, ElasticRendezvous
from adjourn._launch.nodes.witness import Witness
from adjourn._launch.reporting.event_log import EventLog
from adjourn._model import cause as causes
from adjourn._model import codec, next_attempt
from adjourn._model.cause import Cause
from adjourn._model.events import NOTICE, RESTART
from adjourn._model.next_attempt import Facts
from adjourn._model.restart_policy import History
from adjourn._os import debug, threads
from adjourn._os.threads import poll

_LEAVE_SECONDS = 3.0


@dataclass(frozen=True)
class _NodeStatus:
    """What a node tells the others between two attempts."""

    signal: int  # that has asked it to stop, or 0
    seconds: float  # for which the attempt has worked
    joining: bool  # another node waits to join


@dataclass(frozen=True, eq=False)
class _Round:
    first: Assignment  # its store is the round's
    heartbeat: Heartbeat
    for_restarts: tuple[str, int]

    @property
    def store(self) -> StoreClient:
        return self.first.store.within("round")


class MultiNode:
    def __init__(self, job: Job, events: EventQueue, log: EventLog) -> None:
        self._job, self._events, self._log = job, events, log
        self._rendezvous = ElasticRendezvous(job, events)
        self.sockets = [self._rendezvous.listener] if self._rendezvous.listener else []
        self._servers: dict[str, Any] = {}
        self._listener: socket.socket | None = None
        self._witness: Witness | None = None
        self._round: _Round
        self._rounds_over = 0

    def first(self, processes: int) -> Assignment:
        return self._form(own_node(self._job, processes))

    def with_store(self, assignment: Assignment) -> Assignment:
        return assignment  # the nodes could not have agreed on it without one

    def following(self, assignment: Assignment) -> Assignment | None:
        return assignment.following(*self._round.for_restarts)

    def _form(self, me: Node) -> Assignment:
        self._round = self._rendezvous.wait(lambda: self._meet(me))
        assignment = self._round.first
        if assignment.node_rank == 0 and len(assignment.nodes) < self._job.rendezvous.max_nodes:
            on_error = threads.warn("the watch for new nodes", "they wait for the next rendezvous")
            threads.background(lambda: self._watch_for_new_nodes(assignment), on_error)
        return assignment

    def _meet(self, me: Node) -> _Round:
        with self._rendezvous.meet(me) as (number, nodes, read, write):
            self._servers.clear()
            if number == 0:
                write("store", codec.encode(self._serve_round()))
                write("restarts", codec.encode(self._listen_for_restarts()))
            write(f"witness/{number}", codec.encode(self._start_witness()))
            # Node 0 watches all, and the others watch node 0.
            watched = range(len(nodes) if number == 0 else 1)
            witnesses = [self._rendezvous.locate(read(f"witness/{n}")) for n in watched]
            host, port = self._rendezvous.locate(read("store"))
            for_restarts = self._rendezvous.locate(read("restarts"))
        assignment = Assignment(
            nodes,
            number,
            restarts=max(node.restarts for node in nodes),
            attempts=max(node.attempts for node in nodes),
            host=host,
            port=port,
            round=self._rounds_over,
            history=History(refunded=max(node.refunded for node in nodes)),
        )
        first, store = assignment.connected(), assignment.connected().store
        heartbeat = Heartbeat(first, store, self._job.timeouts, self._events, witnesses)
        return _Round(first, heartbeat, for_restarts)

    def _start_witness(self) -> Address:
        self.close()
        listener, address = self._rendezvous.open_port()
        self._witness = Witness(listener)
        return address

    def close(self) -> None:
        if self._witness:
            self._witness.close()
            self._witness = None

    def _serve_round(self) -> Address:
        from adjourn._torch import stores

        if self._rendezvous.is_static:  # so MASTER_PORT is the one that was given
            return Address(None, self._job.rendezvous.port)
        listener, address = self._rendezvous.open_port()
        with listener:
            self._servers["round"] = stores.serve(listener)
        return address

    def _listen_for_restarts(self) -> Address:
        if self._listener:
            self._listener.close()
        self._listener, address = self._rendezvous.open_port()
        return address

    def _watch_for_new_nodes(self, first: Assignment) -> None:
        store = self._round.store

        def is_over() -> bool:
            return self._rounds_over > first.round

        try:
            while not poll(is_over, 1.0, 0.25):
                if self._rendezvous.handler.num_nodes_waiting() and not is_over():
                    store.set({"joining": "yes"})
                    self._events.put(NodeWaiting(first.round))
        except Exception:
            if not is_over():  # or the rendezvous has been closed under us
                raise

    def _until(self, ready: Callable[[], object]) -> bool:
        """Wait on the round's store. False if a node is lost, or a signal comes, first."""
        heartbeat, signals = self._round.heartbeat, len(self._events.signals)

        def wait() -> bool:
            try:
                return poll(lambda: heartbeat.lost or ready(), float("inf"), 0.01)
            except StoreError:  # the heartbeat is about to name the loss
                poll(lambda: heartbeat.lost, self._job.timeouts.node)
                return False

        task = threads.Task(wait)
        while not task.wait(0.05):
            if heartbeat.lost or len(self._events.signals) > signals:
                return False
        return task.result(0) and not heartbeat.lost

    def _exchange(self, name: str, seconds: float) -> list[_NodeStatus] | None:
        """Every node's status, once all have given theirs. None if one has been lost instead."""
        store, first = self._round.store, self._round.first
        signal = self._events.signals[0] if self._events.signals else 0
        found: list[_NodeStatus] = []

        def give_ours() -> bool:
            ours = _NodeStatus(signal, seconds, store.get("joining") is not None)
            store.join(name, {first.node_rank: codec.encode(ours)})
            return True

        def has_all() -> bool:
            if store.is_complete(name, len(first.nodes)):
                decoded = (codec.decode(_NodeStatus, text) for text in store.members(name).values())
                found.extend(filter(None, decoded))
            return bool(found)

        return found if self._until(give_ours) and self._until(has_all) else None

    def _wait_together(self, name: str, seconds: float) -> None:
        """A signal to any launcher ends the wait of all."""
        store, due = self._round.store, time.monotonic() + seconds
        self._until(lambda: self._events.signals or time.monotonic() >= due or store.get(name))
        if self._events.signals:
            self._until(lambda: store.set_once(name, "interrupted"))

    def _facts(
        self, assignment: Assignment, cause: Cause | None, statuses: list[_NodeStatus] | None
    ) -> Facts:
        facts = Facts(
            cause,
            assignment.restarts_left,
            len(assignment.nodes),
            self._job.rendezvous.min_nodes,
            not self._rendezvous.is_static,
        )
        if statuses is None:
            leaving = 1 if self._events.signals else 0
            return replace(facts, leaving=leaving, lost=max(len(self._round.heartbeat.lost), 1))
        leaving = sum(1 for status in statuses if status.signal)
        return replace(facts, leaving=leaving, joining=any(status.joining for status in statuses))

    def next(
        self, assignment: Assignment, cause: Cause | None, attempts: int, seconds: float
    ) -> Assignment | None:
        if assignment.client is not self._round.first.client:
            assignment.store.close()
        after_loss = next_attempt.after(self._facts(assignment.after(cause, seconds), cause, None))
        is_loss = cause is not None and cause.kind == "lost" and bool(cause.ranks)
        statuses = None
        if not (is_loss and after_loss == next_attempt.STOP):
            # No node starts again while a process of the last attempt is left on any other.
            statuses = self._exchange(f"finished/{attempts}", seconds)
        shortest = min(status.seconds for status in statuses) if statuses else seconds
        assignment = assignment.after(cause, shortest)
        facts = self._facts(assignment, cause, statuses)
        if would_restart := next_attempt.after(facts) == next_attempt.RESTART:
            assignment.say_restarting(self._log)
        if would_restart and assignment.history.wait:
            self._wait_together(f"waiting/{attempts}", assignment.history.wait)
            statuses = self._exchange(f"waited/{attempts}", seconds)
            facts = self._facts(assignment, cause, statuses)
        step = next_attempt.after(facts)
        if step == next_attempt.RESTART:
            restarts = assignment.restarts + 1
            return self._restart(replace(assignment, restarts=restarts, attempts=attempts))
        loss = self._round.heartbeat.cause
        self._leave_round(job_is_over=step == next_attempt.STOP)
        if step != next_attempt.STOP:
            return self._form_again(assignment, attempts, step == next_attempt.REPLACE)
        if loss and next_attempt.after(replace(facts, lost=0)) != step and cause != loss:
            raise NoAssignment(loss)
        if would_restart and statuses and facts.leaving:  # so that all exit with one status
            raise NoAssignment(causes.interrupted(max(status.signal for status in statuses)))
        if not facts.leaving:
            assignment.say_why_no_restart(cause, self._log)
        return None

    def _form_again(self, last: Assignment, attempts: int, is_restart: bool) -> Assignment | None:
        if self._events.signals or not self._rendezvous.answers():
            return None
        if is_restart:
            last = replace(last, restarts=last.restarts + 1)
        used = f"{last.restarts_used} of {last.max_restarts} restarts used"
        self._log.say(RESTART, f"meeting the other nodes again ({used})", wait=0.0)
        me = last.nodes[last.node_rank]
        assignment = self._form(
            replace(me, restarts=last.restarts, attempts=attempts, refunded=last.history.refunded)
        )
        size, nodes = assignment.size, len(assignment.nodes)
        self._log.say(NOTICE, f"going on with {size} ranks on {nodes} node(s)")
        return assignment

    def _restart(self, assignment: Assignment) -> Assignment:
        from adjourn._torch import stores

        store, name = self._round.store, f"store/{assignment.attempts}"
        host, port = self._round.for_restarts
        assignment = replace(assignment, host=host, port=port)

        def connect() -> bool:
            nonlocal assignment
            if assignment.node_rank == 0 and self._listener:
                self._servers.pop("attempt", None)  # gone before the next one takes its port
                self._servers["attempt"] = stores.serve(self._listener)
                store.set({name: "served"})
            elif not store.get(name):
                return False
            assignment = assignment.connected()
            return True

        if not self._until(connect):
            loss = self._round.heartbeat.cause
            raise NoAssignment(loss or assignment.loss((0,), "its store has gone"))
        return assignment

    def _leave_round(self, job_is_over: bool) -> None:
        """Whoever serves a store stays until the others have read what they need."""
        store, first, heartbeat = self._round.store, self._round.first, self._round.heartbeat
        heartbeat.stop()
        self._rounds_over += 1
        is_server = first.node_rank == 0 or self._rendezvous.server

        def leave() -> None:
            if job_is_over and first.node_rank == 0:
                self._rendezvous.close()
            remaining = len(first.nodes) - len(heartbeat.lost)
            store.barrier("left", first.node_rank, remaining, _LEAVE_SECONDS if is_server else 0)

        try:
            if 0 not in heartbeat.lost:
                threads.bounded(leave, _LEAVE_SECONDS + 1)
        except (TimeoutError, StoreError) as error:
            debug.log("left the round without the other nodes: %s", error)
        store.close()
