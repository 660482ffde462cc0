"""A round is the series of attempts that one set of nodes makes. This runs in each launcher.

Node 0 serves one store for the whole round, which the job's first attempt uses too. For each later
attempt it serves a fresh store, on a port that standbys know in advance. While the nodes stay the
same, they agree on restarts in the round's store, and so avoid elastic with its one-second polls.
"""

import math
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from adjourn._control.connections import StoreError, StoreGone
from adjourn._control.store_client import StoreClient
from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue, NodeWaiting
from adjourn._launch.nodes import liveness
from adjourn._launch.nodes.admission import Admission
from adjourn._launch.nodes.assignment import Address, Assignment, Node, Roster
from adjourn._launch.nodes.liveness import LEFT, Heartbeat
from adjourn._launch.nodes.rendezvous import ElasticRendezvous
from adjourn._model import codec
from adjourn._model.restarts import FailureHistory
from adjourn._os import clock, debug, threads
from adjourn._os.threads import poll

T = TypeVar("T")

_LEAVE_SECONDS = 3.0


class _NodeIsLost(Exception):
    """Ends the work that `Round.run` was given."""


@dataclass(frozen=True)
class _Addresses:
    """Where node 0 serves the round's store, and where it serves the stores of later attempts."""

    round: Address | None = None
    restarts: Address | None = None


class ServedStores:
    """The stores that node 0 serves. The port for restarts stays the same from round to round."""

    def __init__(self, rendezvous: ElasticRendezvous, static_port: int) -> None:
        self._rendezvous, self._static_port = rendezvous, static_port
        self._servers: dict[str, Any] = {}
        self._restarts: tuple[socket.socket, Address] | None = None

    def close(self) -> None:
        self._servers.clear()

    def serve_round(self) -> _Addresses:
        """Starts the store of a new round. A static rendezvous uses the endpoint's instead."""
        from adjourn._torch import stores

        self._restarts = self._restarts or self._rendezvous.open_port()
        if self._rendezvous.is_static:  # so MASTER_PORT is the one that was given
            return _Addresses(Address(None, self._static_port), self._restarts[1])
        listener, address = self._rendezvous.open_port()
        with listener:
            self._servers["round"] = stores.serve(listener)
        return _Addresses(address, self._restarts[1])

    def serve_attempt(self) -> None:
        """Replaces the last attempt's store with an empty one, on the same port."""
        from adjourn._torch import stores

        assert self._restarts
        self._servers.pop("attempt", None)  # gone before the next one takes its port
        self._servers["attempt"] = stores.serve(self._restarts[0])


class Round:
    """This launcher's part in one round: its clients of node 0's store, and its heartbeat.

    Once `open` has succeeded, `first` is the assignment with which the round begins.
    """

    def __init__(
        self,
        job: Job,
        events: EventQueue,
        rendezvous: ElasticRendezvous,
        admission: Admission,
        stores: ServedStores,
    ) -> None:
        self._admission = admission
        self._job, self._events, self._rendezvous, self._stores = job, events, rendezvous, stores
        self.is_over = False
        self.has_joiner = False  # node 0 has seen that another node waits to join

    def open(self, roster: Roster, me: Node, number: int, keys: StoreClient) -> bool:
        """Connects to the round's store and starts the heartbeat. Returns False if node 0 has gone.

        Node 0 publishes its addresses in `keys`, a store that the nodes share already.
        """
        nodes, node_rank, locate = roster.nodes, me.node_rank or 0, self._rendezvous.locate
        seal = self._admission.seal.derive(f"round {roster.token}")
        keys = keys.with_seal(seal)
        self._stores.close()
        if node_rank == 0:
            keys.set({"stores": codec.encode(self._stores.serve_round())})
        # Node 0 watches all, and the others watch node 0.
        watched = nodes if node_rank == 0 else nodes[:1]
        responders = [self._rendezvous.responder_at(node.responder) for node in watched]

        def wait(ready: Callable[[], object]) -> bool:
            if node_rank == 0 or self._rendezvous.is_static:  # static needs no responder's port
                return poll(ready, keys.timeout, 0.01)
            return liveness.wait_while_alive(ready, responders[0], self._job.timeouts.node)

        if not wait(lambda: keys.get("stores")):
            return False
        addresses = codec.decode(_Addresses, keys.get("stores") or b"") or _Addresses()
        self.for_restarts = locate(addresses.restarts)
        assignment = Assignment(
            nodes,
            node_rank,
            me.restarts,
            me.attempts,
            *locate(addresses.round),
            round=number,
            history=FailureHistory(refunded=me.refunded),
            seal=seal,
        )
        connecting = threads.Task(lambda: (assignment.connected(), assignment.connected().store))
        if not wait(lambda: connecting.wait(0)):
            return False
        self.first, store = connecting.result(0)
        self.heartbeat = Heartbeat(self.first, store, self._job.timeouts, self._events, responders)
        self.store = self.first.store.within("round")
        if node_rank == 0 and len(nodes) < self._job.rendezvous.max_nodes:
            on_error = threads.warn("the watch for new nodes", "they wait for the next rendezvous")
            threads.background(self._watch_for_new_nodes, on_error)
        return True

    def _watch_for_new_nodes(self) -> None:
        """Tells the event loop when a node waits to join. Node 0 runs this if the job has room."""
        try:
            while not poll(lambda: self.is_over, 1.0, 0.25):
                if self._admission.has_newcomer() and not self.is_over:
                    self.has_joiner = True
                    self._events.put(NodeWaiting(self.first.round))
        except Exception:
            if not self.is_over:  # or the rendezvous has been closed under us
                raise

    def run(self, work: Callable[[], T]) -> T | None:
        """Does `work` with the round's store. Returns None if a node is lost or a signal comes.

        The work runs on another thread, because a request to a frozen node 0 never returns.
        """
        heartbeat, signals = self.heartbeat, len(self._events.signals)

        def work_unless_lost() -> T | None:
            try:
                return None if heartbeat.poll_loss() else work()
            except _NodeIsLost:
                pass
            except StoreGone:
                heartbeat.record_store_gone()
            except StoreError:  # the heartbeat is about to name the loss
                poll(lambda: heartbeat.lost, self._job.timeouts.node)
            return None

        task = threads.Task(work_unless_lost)
        while not task.wait(0.05):
            if heartbeat.lost or len(self._events.signals) > signals:
                return None
        result = task.result(0)
        return None if heartbeat.lost else result

    def wait_for(self, is_ready: Callable[[], object]) -> None:
        """Waits, inside `run`, until `is_ready()` holds. Raises if a node is lost first."""
        # Each hop of a meeting adds a pause to the restart, and each node adds load to the store.
        pause = 0.003 + len(self.first.nodes) / 10_000
        poll(lambda: is_ready() or self.heartbeat.poll_loss(), math.inf, pause)
        if self.heartbeat.lost:
            raise _NodeIsLost

    def wait_together(self, name: str, seconds: float, is_ready: Callable[[], bool]) -> None:
        """Waits for `seconds`, and until `is_ready()`. A signal to any launcher ends all waits."""
        store, due, signals = self.store, clock.now() + seconds, self._events.signals

        def is_over() -> object:
            return signals or (clock.now() >= due and is_ready()) or store.get(name)

        self.run(lambda: self.wait_for(is_over))
        if signals:
            self.run(lambda: store.set_once(name, "interrupted"))

    def with_fresh_store(self, assignment: Assignment) -> Assignment | None:
        """Connects to a new store for that attempt. Returns None as `run` does."""
        host, port = self.for_restarts
        number = str(assignment.attempts)

        def connect() -> Assignment:
            if assignment.node_rank == 0:
                self._stores.serve_attempt()
                self.store.set({"served": number})
            else:  # until then, the last attempt's store has that port
                self.wait_for(lambda: self.store.get("served") == number.encode())
            return replace(assignment, host=host, port=port).connected()

        return self.run(connect)

    def leave(self, last_act: Callable[[], object] = threads.never) -> None:
        """Stops the heartbeat, calls `last_act`, and tells node 0 that this node is done.

        A launcher that serves a store waits a few seconds for the others, which may still have to
        read from it.
        """
        first, heartbeat = self.first, self.heartbeat
        heartbeat.stop()
        self.is_over = True
        seconds = _LEAVE_SECONDS if first.node_rank == 0 or self._rendezvous.server else 0

        def leave() -> None:
            last_act()
            if 0 not in heartbeat.lost:
                remaining = len(first.nodes) - len(heartbeat.lost)
                first.store.barrier(LEFT, first.node_rank, remaining, seconds)

        try:
            threads.bounded(leave, _LEAVE_SECONDS + 1)
        except (TimeoutError, StoreError) as error:
            debug.log("left the round without the other nodes: %s", error)
        first.store.close()
