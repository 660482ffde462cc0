"""Membership on many machines.

A round is one rendezvous. Node 0 serves a store for the round, which also serves its first
attempt, and a fresh one for each later attempt, on a port that standbys know in advance. While the
nodes stay the same, restarts are agreed there, and elastic with its one-second polls is not asked.
"""

import contextlib
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue
from adjourn._launch.nodes import assignment
from adjourn._launch.nodes.assignment import Assignment, NoAssignment, Node
from adjourn._launch.nodes.rendezvous import ElasticRendezvous
from adjourn._model import cause as causes
from adjourn._model import codec, next_attempt
from adjourn._model.cause import Cause
from adjourn._model.next_attempt import Facts
from adjourn._model.restart_policy import History
from adjourn._os import console
from adjourn._os.threads import Task, bounded, poll

_FAREWELL_SECONDS = 3.0


@dataclass(frozen=True)
class _Address:
    host: str
    port: int


@dataclass(frozen=True)
class _Parting:
    """What a node tells the others between two attempts."""

    signal: int  # that has asked it to stop, or 0
    seconds: float  # for which the attempt has worked
    joining: bool  # another node waits to join


def _address(record: bytes) -> _Address:
    address = codec.decode(_Address, record)
    if address is None or not 0 < address.port < 1 << 16:
        raise RuntimeError("node 0 sent an address that makes no sense.")
    return address


class MultiNode:
    def __init__(self, job: Job, events: EventQueue) -> None:
        self._job, self._events = job, events
        self._rendezvous = ElasticRendezvous(job.rendezvous, events)
        self.sockets = [self._rendezvous.listener] if self._rendezvous.listener else []
        self._servers: dict[str, Any] = {}
        self._listener: socket.socket | None = None
        self._for_restarts = _Address("", 0)
        self._round: Any = None
        self._rounds = 0
        self._heartbeat: Any = None

    def first(self, processes: int) -> Assignment:
        return self._form(assignment.own_node(self._job, processes))

    def with_store(self, assignment: Assignment) -> Assignment:
        return assignment  # the nodes could not have agreed on it without one

    def following(self, assignment: Assignment) -> Assignment | None:
        return assignment.following(self._for_restarts.host, self._for_restarts.port)

    def _form(self, me: Node) -> Assignment:
        from adjourn._control.store_log import Board
        from adjourn._launch.nodes.heartbeat import Heartbeat

        def meet() -> Assignment:
            commons, number, nodes = self._rendezvous.meet(me)
            self._servers.clear()
            if number == 0:
                commons.set("adjourn/store", codec.encode(self._serve_round()))
                commons.set("adjourn/restarts", codec.encode(self._listen_for_restarts()))
            restarts, attempts = max(n.restarts for n in nodes), max(n.attempts for n in nodes)
            self._rounds += 1
            history = History(refunded=max(node.refunded for node in nodes))
            assignment = Assignment(
                nodes, number, restarts, attempts, "", 0, None, self._rounds, history
            )
            assignment = self._at(assignment, _address(commons.get("adjourn/store")))
            self._for_restarts = _address(commons.get("adjourn/restarts"))
            self._round = Board(assignment.store, "round", len(nodes))
            self._heartbeat = Heartbeat(
                assignment, self._job.rendezvous.node_timeout, self._on_loss
            )
            return assignment

        assignment = self._rendezvous.wait(meet)
        if assignment.node_rank == 0 and len(assignment.nodes) < self._job.rendezvous.max_nodes:
            Task(self._watch_for_newcomers)
        return assignment

    def _on_loss(self, cause: Cause, of_store: bool) -> None:
        self._events.put("lost", cause=cause, of_store=of_store, round=self._rounds)

    def _serve_round(self) -> _Address:
        from adjourn._torch import stores

        options = self._job.rendezvous
        if self._rendezvous.is_static and options.host:
            return _Address(options.host, options.port)  # so MASTER_PORT is the one that was given
        host = self._rendezvous.own_address
        with assignment.listen(host, 0, for_other_nodes=True) as listener:
            self._servers["round"] = stores.serve(listener)
            return _Address(host, listener.getsockname()[1])

    def _listen_for_restarts(self) -> _Address:
        if self._listener:
            self._listener.close()
        host = self._rendezvous.own_address
        self._listener = assignment.listen(host, 0, for_other_nodes=True)
        return _Address(host, self._listener.getsockname()[1])

    @staticmethod
    def _at(assignment: Assignment, address: _Address) -> Assignment:
        from adjourn._torch import stores

        store = stores.connect(address.host, address.port)
        return replace(assignment, host=address.host, port=address.port, store=store)

    def _watch_for_newcomers(self) -> None:
        board = self._round
        while not poll(lambda: board is not self._round, 1.0, 0.25):
            if self._rendezvous.handler.num_nodes_waiting() and board is self._round:
                board.store.set("joining", "yes")
                self._events.put("joining", round=self._rounds)

    def _until(self, ready: Callable[[], object]) -> bool:
        """Wait on the round's store until a node is lost. The store itself may be that node."""

        def wait() -> None:
            with contextlib.suppress(RuntimeError):
                poll(lambda: heartbeat.lost or ready(), float("inf"), 0.01)
                return
            poll(lambda: heartbeat.lost, self._job.rendezvous.node_timeout)

        heartbeat, signals = self._heartbeat, len(self._events.signals)
        task = Task(wait)
        while not task.wait(0.05) and not heartbeat.lost and len(self._events.signals) == signals:
            pass
        return task.wait(0) and not heartbeat.lost

    def _exchange(self, key: str, seconds: float) -> list[_Parting] | None:
        """Every node's word, once all have come here. None if one has been lost instead."""
        board = self._round
        found: list[_Parting] = []
        signal = self._events.signals[0] if self._events.signals else 0

        def all_have_come() -> bool:
            if not found:
                joining = board.peek("joining") is not None
                found.append(mine := _Parting(signal, seconds, joining))
                board.enlist(key, [codec.encode(mine)])
            if board.count(key) < board.size:
                return False
            found[:] = filter(None, (codec.decode(_Parting, line) for line in board.listed(key)))
            return True

        return found if self._until(all_have_come) else None

    def _wait_together(self, key: str, seconds: float) -> None:
        """A signal to any launcher ends the wait of all."""
        board, due = self._round, time.monotonic() + seconds
        self._until(lambda: self._events.signals or time.monotonic() >= due or board.peek(key))
        if self._events.signals:
            self._until(lambda: board.settle(key, "interrupted"))

    def _facts(
        self, assignment: Assignment, cause: Cause | None, words: list[_Parting] | None
    ) -> Facts:
        facts = Facts(
            cause,
            assignment.restarts_left,
            len(assignment.nodes),
            self._job.rendezvous.min_nodes,
            not self._rendezvous.is_static,
        )
        if words is None:
            leaving = 1 if self._events.signals else 0
            return replace(facts, leaving=leaving, lost=len(self._heartbeat.lost) or 1)
        leaving = sum(word.signal != 0 for word in words)
        return replace(facts, leaving=leaving, joining=any(word.joining for word in words))

    def next(
        self, assignment: Assignment, cause: Cause | None, attempts: int, seconds: float
    ) -> Assignment | None:
        """`seconds` is for how long the attempt has worked on this node."""
        worst = next_attempt.after(self._facts(assignment.after(cause, seconds), cause, None))
        hopeless = cause and cause.kind == "lost" and cause.ranks and worst == next_attempt.STOP
        # No node starts again while a process of the last attempt is left on any other.
        words = None if hopeless else self._exchange(f"parted/{attempts}", seconds)
        assignment = assignment.after(
            cause, min(word.seconds for word in words) if words else seconds
        )
        facts = self._facts(assignment, cause, words)
        if would_restart := next_attempt.after(facts) == next_attempt.RESTART:
            assignment.say_restarting()
        if would_restart and assignment.history.wait:
            self._wait_together(f"waiting/{attempts}", assignment.history.wait)
            words = self._exchange(f"waited/{attempts}", seconds)
            facts = self._facts(assignment, cause, words)
        step = next_attempt.after(facts)
        if step == next_attempt.RESTART:
            return self._restart(
                replace(assignment, restarts=assignment.restarts + 1, attempts=attempts)
            )
        loss = self._heartbeat.cause
        self._part(assignment, job_is_over=step == next_attempt.STOP)
        if step == next_attempt.STOP:
            if loss and next_attempt.after(replace(facts, lost=0)) != step and cause != loss:
                raise NoAssignment(loss)
            if would_restart and words and facts.leaving:  # so that all exit with one status
                raise NoAssignment(causes.interrupted(max(word.signal for word in words)))
            if not facts.leaving:
                assignment.say_why_no_restart(cause)
            return None
        if self._events.signals or not self._rendezvous.answers():
            return None
        assignment = replace(
            assignment, restarts=assignment.restarts + (step == next_attempt.REPLACE)
        )
        used = f"{assignment.restarts_used} of {assignment.max_restarts} restarts used"
        console.say(f"meeting the other nodes again ({used})")
        past = {
            "restarts": assignment.restarts,
            "attempts": attempts,
            "refunded": assignment.history.refunded,
        }
        assignment = self._form(replace(assignment.nodes[assignment.node_rank], **past))  # type: ignore[arg-type]
        console.say(f"going on with {assignment.size} ranks on {len(assignment.nodes)} node(s)")
        return assignment

    def _restart(self, assignment: Assignment) -> Assignment:
        from adjourn._torch import stores

        board, key = self._round, f"store/{assignment.attempts}"
        assignments: list[Assignment] = []

        def seated() -> bool:
            if assignment.node_rank == 0 and self._listener:
                self._servers.pop("attempt", None)  # gone before the next one takes its port
                self._servers["attempt"] = stores.serve(self._listener)
                board.store.set(key, "served")
            if board.peek(key):
                assignments.append(self._at(assignment, self._for_restarts))
            return bool(assignments)

        if not self._until(seated) or not assignments:
            raise NoAssignment(self._heartbeat.cause or assignment.loss((0,), "its store has gone"))
        return assignments[0]

    def _part(self, assignment: Assignment, job_is_over: bool) -> None:
        """Whoever serves a store stays until the others have read what they need."""
        board, lost = self._round, self._heartbeat.lost
        self._heartbeat.stop()
        self._round = None

        def part() -> None:
            if job_is_over and assignment.node_rank == 0:
                self._rendezvous.handler.shutdown()  # sends waiting spare nodes home
            board.store.add("farewell", 1)
            if assignment.node_rank == 0 or self._rendezvous.server:
                poll(
                    lambda: board.store.add("farewell", 0) >= board.size - len(lost),
                    _FAREWELL_SECONDS,
                )

        if 0 not in lost:
            with contextlib.suppress(Exception):
                bounded(part, _FAREWELL_SECONDS + 1)
