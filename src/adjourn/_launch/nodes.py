"""Membership on many machines.

A round is one rendezvous. Node 0 serves a store for the round, which also serves its first
attempt, and a fresh one for each later attempt. While the nodes stay the same, restarts are
agreed there, and elastic with its one-second polls is not asked.
"""

import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from adjourn._launch import membership
from adjourn._launch.gathering import Gathering
from adjourn._launch.hub import Hub
from adjourn._launch.job import Job
from adjourn._launch.membership import Node, NoSeat, Seat
from adjourn._model import codec, succession
from adjourn._model.cause import Cause
from adjourn._os import console
from adjourn._os.threads import Task, bounded, poll

_FAREWELL_SECONDS = 3.0


@dataclass(frozen=True)
class _Address:
    host: str
    port: int


class ManyMachines:
    def __init__(self, job: Job, hub: Hub) -> None:
        self._job, self._hub = job, hub
        self._gathering = Gathering(job.rendezvous, hub)
        self.sockets = [self._gathering.listener] if self._gathering.listener else []
        self._servers: dict[str, Any] = {}
        self._round: Any = None
        self._rounds = 0
        self._heartbeat: Any = None

    def first(self, processes: int) -> Seat:
        return self._form(
            Node(socket.gethostname(), processes, self._job.role, self._job.max_restarts)
        )

    def _form(self, me: Node) -> Seat:
        from adjourn._group.board import Board
        from adjourn._launch.heartbeat import Heartbeat

        def meet() -> Seat:
            commons, number, nodes = self._gathering.meet(me)
            self._servers.clear()
            if number == 0:
                commons.set("adjourn/store", codec.encode(self._serve(first=True)))
            restarts, attempts = max(n.restarts for n in nodes), max(n.attempts for n in nodes)
            self._rounds += 1
            seat = Seat(nodes, number, restarts, attempts, "", 0, None, self._rounds)
            seat = self._at(seat, commons.get("adjourn/store"))
            self._round = Board(seat.store, "round", len(nodes))
            self._heartbeat = Heartbeat(seat, self._job.rendezvous.node_timeout, self._on_loss)
            return seat

        seat = self._gathering.wait(meet)
        if seat.node_rank == 0 and len(seat.nodes) < self._job.rendezvous.max_nodes:
            Task(self._watch_for_newcomers)
        return seat

    def _on_loss(self, cause: Cause, of_store: bool) -> None:
        self._hub.put("lost", cause=cause, of_store=of_store, round=self._rounds)

    def _serve(self, first: bool) -> _Address:
        from adjourn._torch import stores

        options = self._job.rendezvous
        if first and self._gathering.is_static and options.host:
            return _Address(options.host, options.port)  # so MASTER_PORT is the one that was given
        host = self._gathering.own_address
        with membership.listen(host, 0, for_other_nodes=True) as listener:
            self._servers["round" if first else "attempt"] = stores.serve(listener)
            return _Address(host, listener.getsockname()[1])

    @staticmethod
    def _at(seat: Seat, record: bytes) -> Seat:
        from adjourn._torch import stores

        address = codec.decode(_Address, record)
        if address is None or not 0 < address.port < 1 << 16:
            raise RuntimeError("node 0 sent an address that makes no sense.")
        return replace(
            seat,
            host=address.host,
            port=address.port,
            store=stores.connect(address.host, address.port),
        )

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

    def next(self, seat: Seat, cause: Cause | None, attempts: int) -> Seat | None:
        options, board, key = self._job.rendezvous, self._round, f"parted/{attempts}"
        leaves = bool(self._hub.signals)
        facts = succession.Facts(
            cause,
            seat.restarts_left,
            len(seat.nodes),
            options.min_nodes,
            not self._gathering.is_static,
        )
        worst = succession.after(replace(facts, lost=1))
        hopeless = (
            cause is not None and cause.kind == "lost" and cause.ranks and worst == succession.STOP
        )
        answers: list[Any] = []

        def all_have_parted() -> bool:
            if not answers:
                answers.append(board.enlist(key, [str(int(leaves))]))
            if board.count(key) < board.size:
                return False
            answers[:] = (
                sum(board.numbers(key)),
                board.settle(f"{key}/joining", (board.peek("joining") or b"no").decode()),
            )
            return True

        # No node starts again while a process of the last attempt is left on any other.
        if not hopeless and self._until(all_have_parted):
            facts = replace(facts, leaving=answers[0], joining=answers[1] == b"yes")
        else:
            facts = replace(facts, leaving=int(leaves), lost=len(self._heartbeat.lost) or 1)
        step = succession.after(facts)
        if step == succession.RESTART:
            return self._restart(replace(seat, restarts=seat.restarts + 1, attempts=attempts))
        loss = self._heartbeat.cause
        self._part(seat, job_is_over=step == succession.STOP)
        if (
            step == succession.STOP
            and loss
            and succession.after(replace(facts, lost=0)) != step
            and cause != loss
        ):
            raise NoSeat(loss)
        if step == succession.STOP or self._hub.signals or not self._gathering.answers():
            return None
        restarts = seat.restarts + (step == succession.REPLACE)
        console.say(
            f"meeting the other nodes again ({restarts} of {seat.max_restarts} restarts used)"
        )
        seat = self._form(replace(seat.nodes[seat.node_rank], restarts=restarts, attempts=attempts))
        console.say(f"going on with {seat.size} ranks on {len(seat.nodes)} node(s)")
        return seat

    def _restart(self, seat: Seat) -> Seat:
        board, key = self._round, f"store/{seat.attempts}"
        seats: list[Seat] = []

        def seated() -> bool:
            if seat.node_rank == 0:
                board.store.set(key, codec.encode(self._serve(first=False)))
            if record := board.peek(key):
                seats.append(self._at(seat, record))
            return bool(seats)

        if not self._until(seated) or not seats:
            raise NoSeat(self._heartbeat.cause or seat.loss((0,), "its store has gone"))
        console.say(f"restarting ({seat.restarts} of {seat.max_restarts})")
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
