"""A round: the attempts of one set of nodes.

Node 0 serves a store for the round, which also serves the job's first attempt, and a fresh one for
each later attempt, on a port that standbys know in advance. While the nodes stay the same, restarts
are agreed in the round's store, and elastic with its one-second polls is not asked.
"""

import functools
import math
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from adjourn._control.connections import StoreError, StoreGone
from adjourn._control.store_client import StoreClient
from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue, NodeWaiting
from adjourn._launch.nodes import liveness
from adjourn._launch.nodes.assignment import Address, Assignment, Node, Roster
from adjourn._launch.nodes.heartbeat import LEFT, Heartbeat
from adjourn._launch.nodes.rendezvous import ElasticRendezvous
from adjourn._model import codec
from adjourn._model.restarts import FailureHistory
from adjourn._os import debug, threads
from adjourn._os.threads import poll

_LEAVE_SECONDS = 3.0


@dataclass(frozen=True)
class NodeStatus:
    """What a node tells the others between two attempts."""

    signal: int  # that has asked it to stop, or 0
    seconds: float  # for which the attempt has worked
    problem: str | None  # that its health checks have found; None while they run
    may_leave: bool = False  # because of that problem, as far as this node can tell
    joining: bool = False  # another node waits to join


@dataclass(frozen=True)
class _Addresses:
    round: Address | None = None
    restarts: Address | None = None


class Stores:
    """Those that node 0 serves. The port for restarts stays the same from round to round."""

    def __init__(self, rendezvous: ElasticRendezvous, static_port: int) -> None:
        self._rendezvous, self._static_port = rendezvous, static_port
        self._servers: dict[str, Any] = {}
        self._restarts: tuple[socket.socket, Address] | None = None

    def close(self) -> None:
        self._servers.clear()

    def serve_round(self) -> _Addresses:
        from adjourn._torch import stores

        self._restarts = self._restarts or self._rendezvous.open_port()
        if self._rendezvous.is_static:  # so MASTER_PORT is the one that was given
            return _Addresses(Address(None, self._static_port), self._restarts[1])
        listener, address = self._rendezvous.open_port()
        with listener:
            self._servers["round"] = stores.serve(listener)
        return _Addresses(address, self._restarts[1])

    def serve_attempt(self) -> None:
        from adjourn._torch import stores

        assert self._restarts
        self._servers.pop("attempt", None)  # gone before the next one takes its port
        self._servers["attempt"] = stores.serve(self._restarts[0])


class Round:
    def __init__(
        self, job: Job, events: EventQueue, rendezvous: ElasticRendezvous, stores: Stores
    ) -> None:
        self._job, self._events, self._rendezvous, self._stores = job, events, rendezvous, stores
        self.is_over = False
        self._used: list[str] = []  # keys and lists in the round's store, since the last exchange

    def open(self, roster: Roster, me: Node, number: int, keys: StoreClient) -> bool:
        """`keys` is a store that the nodes share already. False if node 0 has gone."""
        nodes, node_rank, locate = roster.nodes, me.node_rank or 0, self._rendezvous.locate
        self._stores.close()
        if node_rank == 0:
            keys.set({"stores": codec.encode(self._stores.serve_round())})
        # Node 0 watches all, and the others watch node 0.
        responders = [locate(node.responder) for node in (nodes if node_rank == 0 else nodes[:1])]

        def wait(ready: Callable[[], object]) -> bool:
            if node_rank == 0 or self._rendezvous.is_static:  # which needs no port but its own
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
        )
        connecting = threads.Task(lambda: (assignment.connected(), assignment.connected().store))
        if not wait(lambda: connecting.wait(0)):
            return False
        self.first, store = connecting.result(0)
        self.heartbeat = Heartbeat(self.first, store, self._job.timeouts, self._events, responders)
        self._store = self.first.store.within("round")
        if node_rank == 0 and len(nodes) < self._job.rendezvous.max_nodes:
            on_error = threads.warn("the watch for new nodes", "they wait for the next rendezvous")
            threads.background(self._watch_for_new_nodes, on_error)
        return True

    def _watch_for_new_nodes(self) -> None:
        try:
            while not poll(lambda: self.is_over, 1.0, 0.25):
                if self._rendezvous.handler.num_nodes_waiting() and not self.is_over:
                    self._store.set({"joining": "yes"})
                    self._events.put(NodeWaiting(self.first.round))
        except Exception:
            if not self.is_over:  # or the rendezvous has been closed under us
                raise

    def _until(self, ready: Callable[[], object]) -> bool:
        """Wait on the round's store. False if a node is lost, or a signal comes, first."""
        heartbeat, signals = self.heartbeat, len(self._events.signals)

        def wait() -> bool:
            try:
                return poll(lambda: heartbeat.look_now() or ready(), math.inf, 0.01)
            except StoreGone:
                heartbeat.record_store_gone()
            except StoreError:  # the heartbeat is about to name the loss
                poll(lambda: heartbeat.lost, self._job.timeouts.node)
            return False

        task = threads.Task(wait)
        while not task.wait(0.05):
            if heartbeat.lost or len(self._events.signals) > signals:
                return False
        return task.result(0) and not heartbeat.lost

    def exchange(self, name: str, ours: NodeStatus) -> dict[int, NodeStatus] | None:
        """Every node's status, once all have given theirs. None if one has been lost instead."""
        store, first = self._store, self.first
        found: dict[int, NodeStatus] = {}

        def give_ours() -> bool:
            status = replace(ours, joining=store.get("joining") is not None)
            store.join(name, {first.node_rank: codec.encode(status)})
            return True

        def has_all() -> bool:
            if store.is_complete(name, len(first.nodes)):
                for node, text in sorted(store.members(name).items()):
                    if node < len(first.nodes) and (status := codec.decode(NodeStatus, text)):
                        found[node] = status
            return bool(found)

        if not (self._until(give_ours) and self._until(has_all)):
            return None
        # Every node has read the earlier keys, or it would not have given its status.
        earlier, self._used = self._used, [name]
        if earlier and first.node_rank == 0:
            self._until(functools.partial(self._delete, earlier))
        return found

    def _delete(self, names: list[str]) -> bool:
        for name in names:
            self._store.delete_list(name)
        return True

    def wait_together(self, name: str, seconds: float, is_ready: Callable[[], bool]) -> None:
        """For that long, and until this node is ready. A signal to any launcher ends all waits."""
        store, due, signals = self._store, time.monotonic() + seconds, self._events.signals
        self._until(lambda: signals or (time.monotonic() >= due and is_ready()) or store.get(name))
        if signals:
            self._until(lambda: store.set_once(name, "interrupted"))

    def with_fresh_store(self, assignment: Assignment) -> Assignment | None:
        """None if a node is lost, or a signal comes, first."""
        host, port = self.for_restarts
        assignment, name = replace(assignment, host=host, port=port), f"store/{assignment.attempts}"

        def connect() -> bool:
            nonlocal assignment
            if assignment.node_rank == 0:
                self._stores.serve_attempt()
                self._store.set({name: "served"})
                self._used.append(name)
            elif not self._store.get(name):
                return False
            assignment = assignment.connected()
            return True

        return assignment if self._until(connect) else None

    def leave(self, last_act: Callable[[], object] = threads.never) -> None:
        """Whoever serves a store stays until the others have read what they need."""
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
