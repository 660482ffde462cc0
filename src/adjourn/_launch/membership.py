"""Who takes part in an attempt. One machine needs no rendezvous; `nodes.py` serves many."""

import errno
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from adjourn._launch.hub import Hub
from adjourn._launch.job import Job
from adjourn._model import ranks, succession
from adjourn._model.cause import Cause, UsageError
from adjourn._os import console, network


@dataclass(frozen=True)
class Node:
    host: str
    processes: int
    role: str
    max_restarts: int
    restarts: int = 0  # what this node knows of the job's past, for those that join late
    attempts: int = 0


class NoSeat(Exception):
    """No further attempt can be formed. With no cause, the job was finished without this node."""

    def __init__(self, cause: Cause | None) -> None:
        self.cause = cause


@dataclass(frozen=True)
class Seat:
    """This node's place in one attempt, and that attempt's fresh store."""

    nodes: tuple[Node, ...]
    node_rank: int
    restarts: int
    attempts: int  # those before this one, in processes or not
    host: str
    port: int
    store: Any
    round: int = 0

    @property
    def max_restarts(self) -> int:
        return self.nodes[0].max_restarts

    @property
    def restarts_left(self) -> int:
        return self.max_restarts - self.restarts

    def loss(self, nodes: Sequence[int], why: str) -> Cause:
        blamed = tuple(rank for node in nodes for rank in self.ranks_of(node))
        names = ", ".join(f"{node} on {self.nodes[node].host}" for node in nodes[:4])
        more = f" and {len(nodes) - 4} more" if len(nodes) > 4 else ""
        message = f"lost node {names}{more} ({ranks.name(blamed)}): {why}"
        return Cause("lost", blamed, message, host=self.nodes[nodes[0]].host)

    def with_hosts(self, cause: Cause) -> Cause:
        """Ranks can only say which of them have gone silent. We know their machines."""
        if cause.kind != "lost" or cause.host or len(self.nodes) == 1:
            return cause
        nodes = [
            n for n in range(len(self.nodes)) if any(r in self.ranks_of(n) for r in cause.ranks)
        ]
        return self.loss(nodes, cause.message.partition(": ")[2]) if nodes else cause

    @property
    def own_host(self) -> str:
        return self.nodes[self.node_rank].host

    @property
    def processes(self) -> int:
        return self.nodes[self.node_rank].processes

    @property
    def size(self) -> int:
        return sum(node.processes for node in self.nodes)

    @property
    def first_rank(self) -> int:
        return self.ranks_of(self.node_rank).start

    def ranks_of(self, node_rank: int) -> range:
        first = sum(node.processes for node in self.nodes[:node_rank])
        return range(first, first + self.nodes[node_rank].processes)

    def _in_role(self, nodes: tuple[Node, ...]) -> int:
        return sum(node.processes for node in nodes if node.role == self.nodes[self.node_rank].role)

    @property
    def first_role_rank(self) -> int:
        return self._in_role(self.nodes[: self.node_rank])

    @property
    def role_size(self) -> int:
        return self._in_role(self.nodes)


def listen(host: str, port: int, for_other_nodes: bool = False) -> socket.socket:
    try:
        return network.listen(host, port, for_other_nodes)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            advice = "Choose another." if for_other_nodes else "Leave it out to get a free one."
            raise UsageError(f"port {port} on {host} is in use. {advice}") from None
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise UsageError(
            f"cannot listen on {host}: {reason}. Give an address of this machine."
        ) from None


class OneMachine:
    def __init__(self, job: Job, hub: Hub) -> None:
        self._job, self._hub = job, hub
        self._host = job.rendezvous.host or network.LOOPBACK
        self.sockets = [listen(self._host, job.rendezvous.port)]
        self._server: Any = None

    def first(self, processes: int) -> Seat:
        node = Node(socket.gethostname(), processes, self._job.role, self._job.max_restarts)
        port = self.sockets[0].getsockname()[1]
        return Seat((node,), 0, 0, 0, self._host, port, self._fresh_store(port))

    def next(self, seat: Seat, cause: Cause | None, attempts: int) -> Seat | None:
        facts = succession.Facts(cause, seat.restarts_left, leaving=bool(self._hub.signals))
        if succession.after(facts) == succession.STOP:
            return None
        console.say(f"restarting ({seat.restarts + 1} of {seat.max_restarts})")
        return replace(
            seat, restarts=seat.restarts + 1, attempts=attempts, store=self._fresh_store(seat.port)
        )

    def _fresh_store(self, port: int) -> Any:
        from adjourn._torch import stores

        # Only we hold the server, so that it is surely gone before the next one takes its port.
        self._server = None
        self._server = stores.serve(self.sockets[0])
        return stores.connect(self._host, port)
