"""Who takes part in an attempt. One machine needs no rendezvous; `nodes.py` serves many."""

import errno
import socket
from dataclasses import dataclass
from typing import Any

from adjourn._launch.job import Job
from adjourn._model.cause import UsageError
from adjourn._os import network


@dataclass(frozen=True)
class Node:
    host: str
    processes: int
    role: str


@dataclass(frozen=True)
class Seat:
    """This node's place in one attempt, and that attempt's fresh store."""

    nodes: tuple[Node, ...]
    node_rank: int
    restarts: int
    host: str
    port: int
    store: Any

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
    def __init__(self, job: Job) -> None:
        self._role = job.role
        self._host = job.rendezvous.host or network.LOOPBACK
        self.listener = listen(self._host, job.rendezvous.port)
        self._server: Any = None

    def form(self, processes: int, restarts: int) -> Seat:
        from adjourn._torch import stores

        node = Node(socket.gethostname(), processes, self._role)
        port = self.listener.getsockname()[1]
        # Only we hold the server, so that it is surely gone before the next one takes its port.
        self._server = stores.serve(self.listener)
        return Seat((node,), 0, restarts, self._host, port, stores.connect(self._host, port))

    def dissolve(self) -> None:
        self._server = None
