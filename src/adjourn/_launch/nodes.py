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

from adjourn._launch import membership
from adjourn._launch.gathering import Gathering
from adjourn._launch.hub import Hub
from adjourn._launch.job import Job
from adjourn._launch.membership import Node, NoSeat, Seat
from adjourn._model import cause as causes
from adjourn._model import codec, succession
from adjourn._model.cause import Cause
from adjourn._model.restart_policy import History
from adjourn._model.succession import Facts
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


class ManyMachines:
    def __init__(self, job: Job, hub: Hub) -> None:
        self._job, self._hub = job, hub
        self._gathering = Gathering(job.rendezvous, hub)
        self.sockets = [self._gathering.listener] if self._gathering.listener else []
        self._servers: dict[str, Any] = {}
        self._listener: socket.socket | None = None
        self._for_restarts = _Address("", 0)
        self._round: Any = None
        self._rounds = 0
        self._heartbeat: Any = None

    def first(self, processes: int) -> Seat:
        return self._form(membership.own_node(self._job, processes))

    def with_store(self, seat: Seat) -> Seat:
        return seat  # the nodes could not have agreed on it without one

    def following(self, seat: Seat) -> Seat | None:
        return seat.following(self._for_restarts.host, self._for_restarts.port)

    def _form(self, me: Node) -> Seat:
        from adjourn._group.board import Board
        from adjourn._launch.heartbeat import Heartbeat

        def meet() -> Seat:
            commons, number, nodes = self._gathering.meet(me)
            self._servers.clear()
            if number == 0:
                commons.set("adjourn/store", codec.encode(self._serve_round()))
                commons.set("adjourn/restarts", codec.encode(self._listen_for_restarts()))
            restarts, attempts = max(n.restarts for n in nodes), max(n.attempts for n in nodes)
            self._rounds += 1
            history = History(refunded=max(node.refunded for node in nodes))
            seat = Seat(nodes, number, restarts, attempts, "", 0, None, self._rounds, history)
            seat = self._at(seat, _address(commons.get("adjourn/store")))
            self._for_restarts = _address(commons.get("adjourn/restarts"))
            self._round = Board(seat.store, "round", len(nodes))
            self._heartbeat = Heartbeat(seat, self._job.rendezvous.node_timeout, self._on_loss)
            return seat

        seat = self._gathering.wait(meet)
        if seat.node_rank == 0 and len(seat.nodes) < self._job.rendezvous.max_nodes:
            Task(self._watch_for_newcomers)
        return seat

    def _on_loss(self, cause: Cause, of_store: bool) -> None:
        self._hub.put("lost", cause=cause, of_store=of_store, round=self._rounds)

    def _serve_round(self) -> _Address:
        from adjourn._torch import stores

        options = self._job.rendezvous
        if self._gathering.is_static and options.host:
            return _Address(options.host, options.port)  # so MASTER_PORT is the one that was given
        host = self._gathering.own_address
        with membership.listen(host, 0, for_other_nodes=True) as listener:
            self._servers["round"] = stores.serve(listener)
            return _Address(host, listener.getsockname()[1])

    def _listen_for_restarts(self) -> _Address:
        if self._listener:
            self._listener.close()
        host = self._gathering.own_address
        self._listener = membership.listen(host, 0, for_other_nodes=True)
        return _Address(host, self._listener.getsockname()[1])

    @staticmethod
    def _at(seat: Seat, address: _Address) -> Seat:
        from adjourn._torch import stores

        store = stores.connect(address.host, address.port)
        return replace(seat, host=address.host, port=address.port, store=store)

    def _watch_for_newcomers(self) -> None:
        board = self._round
        while not poll(lambda: board is not self._round, 1.0, 0.25):
            if self._gathering.handler.num_nodes_waiting() and board is self._round:
                board.store.set("joining", "yes")
                self._hub.put("joining", round=self._rounds)

    def _until(self, ready: Callable[[], object]) -> bool:
        """Wait on the round's store until a node is lost. The store itself may be that node."""

        def wait() -> None:
            with contextlib.suppress(RuntimeError):
                poll(lambda: heartbeat.lost or ready(), float("inf"), 0.01)
                return
            poll(lambda: heartbeat.lost, self._job.rendezvous.node_timeout)

        heartbeat, signals = self._heartbeat, len(self._hub.signals)
        task = Task(wait)
        while not task.wait(0.05) and not heartbeat.lost and len(self._hub.signals) == signals:
            pass
        return task.wait(0) and not heartbeat.lost

    def _exchange(self, key: str, seconds: float) -> list[_Parting] | None:
        """Every node's word, once all have come here. None if one has been lost instead."""
        board = self._round
        found: list[_Parting] = []
        signal = self._hub.signals[0] if self._hub.signals else 0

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
        self._until(lambda: self._hub.signals or time.monotonic() >= due or board.peek(key))
        if self._hub.signals:
            self._until(lambda: board.settle(key, "interrupted"))

    def _facts(self, seat: Seat, cause: Cause | None, words: list[_Parting] | None) -> Facts:
        facts = Facts(
            cause,
            seat.restarts_left,
            len(seat.nodes),
            self._job.rendezvous.min_nodes,
            not self._gathering.is_static,
        )
        if words is None:
            leaving = 1 if self._hub.signals else 0
            return replace(facts, leaving=leaving, lost=len(self._heartbeat.lost) or 1)
        leaving = sum(word.signal != 0 for word in words)
        return replace(facts, leaving=leaving, joining=any(word.joining for word in words))

    def next(self, seat: Seat, cause: Cause | None, attempts: int, seconds: float) -> Seat | None:
        """`seconds` is for how long the attempt has worked on this node."""
        worst = succession.after(self._facts(seat.after(cause, seconds), cause, None))
        hopeless = cause and cause.kind == "lost" and cause.ranks and worst == succession.STOP
        # No node starts again while a process of the last attempt is left on any other.
        words = None if hopeless else self._exchange(f"parted/{attempts}", seconds)
        seat = seat.after(cause, min(word.seconds for word in words) if words else seconds)
        facts = self._facts(seat, cause, words)
        if would_restart := succession.after(facts) == succession.RESTART:
            seat.say_restarting()
        if would_restart and seat.history.wait:
            self._wait_together(f"waiting/{attempts}", seat.history.wait)
            words = self._exchange(f"waited/{attempts}", seconds)
            facts = self._facts(seat, cause, words)
        step = succession.after(facts)
        if step == succession.RESTART:
            return self._restart(replace(seat, restarts=seat.restarts + 1, attempts=attempts))
        loss = self._heartbeat.cause
        self._part(seat, job_is_over=step == succession.STOP)
        if step == succession.STOP:
            if loss and succession.after(replace(facts, lost=0)) != step and cause != loss:
                raise NoSeat(loss)
            if would_restart and words and facts.leaving:  # so that all exit with one status
                raise NoSeat(causes.interrupted(max(word.signal for word in words)))
            if not facts.leaving:
                seat.say_why_no_restart(cause)
            return None
        if self._hub.signals or not self._gathering.answers():
            return None
        seat = replace(seat, restarts=seat.restarts + (step == succession.REPLACE))
        used = f"{seat.restarts_used} of {seat.max_restarts} restarts used"
        console.say(f"meeting the other nodes again ({used})")
        past = {"restarts": seat.restarts, "attempts": attempts, "refunded": seat.history.refunded}
        seat = self._form(replace(seat.nodes[seat.node_rank], **past))  # type: ignore[arg-type]
        console.say(f"going on with {seat.size} ranks on {len(seat.nodes)} node(s)")
        return seat

    def _restart(self, seat: Seat) -> Seat:
        from adjourn._torch import stores

        board, key = self._round, f"store/{seat.attempts}"
        seats: list[Seat] = []

        def seated() -> bool:
            if seat.node_rank == 0 and self._listener:
                self._servers.pop("attempt", None)  # gone before the next one takes its port
                self._servers["attempt"] = stores.serve(self._listener)
                board.store.set(key, "served")
            if board.peek(key):
                seats.append(self._at(seat, self._for_restarts))
            return bool(seats)

        if not self._until(seated) or not seats:
            raise NoSeat(self._heartbeat.cause or seat.loss((0,), "its store has gone"))
        return seats[0]

    def _part(self, seat: Seat, job_is_over: bool) -> None:
        """Whoever serves a store stays until the others have read what they need."""
        board, lost = self._round, self._heartbeat.lost
        self._heartbeat.stop()
        self._round = None

        def part() -> None:
            if job_is_over and seat.node_rank == 0:
                self._gathering.handler.shutdown()  # sends waiting spare nodes home
            board.store.add("farewell", 1)
            if seat.node_rank == 0 or self._gathering.server:
                poll(
                    lambda: board.store.add("farewell", 0) >= board.size - len(lost),
                    _FAREWELL_SECONDS,
                )

        if 0 not in lost:
            with contextlib.suppress(Exception):
                bounded(part, _FAREWELL_SECONDS + 1)
