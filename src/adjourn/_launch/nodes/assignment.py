"""The records that say which nodes take part in an attempt, and which ranks each of them holds.

The launcher gets an `Assignment` for each attempt from its `Membership`, which is a `SingleNode` or
a `MultiNode`. Launchers send each other the `Node` and `Roster` records through a store.
"""

import bisect
import errno
import itertools
import math
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from adjourn._control.store_client import StoreClient
from adjourn._launch.config import Job
from adjourn._launch.reporting import EventLog
from adjourn._model import events, rank_sets, render, restarts
from adjourn._model.cause import Cause, UsageError
from adjourn._model.restarts import FailureHistory, RestartPolicy
from adjourn._os import network
from adjourn._os.seal import Seal


@dataclass(frozen=True)
class Address:
    """A port on which one node listens, as that node tells it to the others."""

    host: str | None  # None: the endpoint's, which each node may know by another name
    port: int
    fallback: str | None = None  # tried next, since a service forwards only the endpoint's port
    name: str = ""  # which a responder answers with, since another may get its port later


@dataclass(frozen=True)
class Node:
    """What one launcher tells the others about itself and its machine."""

    host: str
    processes: int
    role: str
    max_restarts: int
    restarts: int = 0  # what this node knows of the job's past, for those that join late
    attempts: int = 0
    refunded: int = 0
    policy: RestartPolicy = field(default_factory=RestartPolicy)
    has_alerts: bool = False  # it was given `--on-failure`
    id: str = ""  # of its launcher
    elastic_name: str = ""
    responder: Address | None = None
    node_rank: int | None = None  # once it has had one

    def say_unfit(self, number: int, problem: str, is_excluded: bool, log: EventLog) -> None:
        """Tells the user that this node, whose node rank is `number`, has failed a health check."""
        text = f"node {number} on {self.host} is left out: {problem}"
        if not is_excluded:
            text = f"warning: node {number} on {self.host} is needed, so it stays, though {problem}"
        log.say(events.NODE_UNFIT, text, host=self.host, reason=problem, excluded=is_excluded)

    @property
    def shape(self) -> tuple[str, int]:
        """The node's role and its number of ranks. A spare can replace a node of the same shape."""
        return self.role, self.processes


@dataclass(frozen=True)
class Roster:
    """The nodes of one round, by node rank."""

    token: str  # no other round has it
    nodes: tuple[Node, ...]

    def rank_of(self, node: Node) -> int | None:
        """Returns the node rank of that node, or None if it is not in this round."""
        return next((rank for rank, each in enumerate(self.nodes) if each.id == node.id), None)


class NoAssignment(Exception):
    """Raised when this node gets no place in a further attempt."""

    def __init__(self, cause: Cause | None, goes_on: bool = False) -> None:
        self.cause = cause
        self.goes_on = goes_on  # the job goes on without this node


class EndedWithoutUs(NoAssignment):
    """The job has ended while this node was waiting to take part. `cause` is None for success."""


@dataclass(frozen=True)
class Assignment:
    """This node's place in one attempt, and that attempt's fresh store."""

    nodes: tuple[Node, ...]
    node_rank: int
    restarts: int
    attempts: int  # those before this one, including retries within the processes
    host: str
    port: int
    client: StoreClient | None = None  # None until `connected` is called
    round: int = 0
    history: FailureHistory = field(default_factory=FailureHistory)
    seal: Seal = field(default_factory=Seal.random)  # the round's, or the job's on one node

    @property
    def store(self) -> StoreClient:
        assert self.client
        return self.client

    def connected(self) -> "Assignment":
        """Returns a copy with a new client of the attempt's store.

        The client has no timeout, since the heartbeat judges whether a silent node is lost.
        """
        from adjourn._torch import stores

        store = stores.connect(self.host, self.port)
        seal = self.seal.derive(f"attempt {self.attempts}")
        return replace(self, client=StoreClient.over(store, math.inf, seal))

    @property
    def max_restarts(self) -> int:
        """The job's `--max-restarts`. Node 0's value holds for all nodes, as does its policy."""
        return self.nodes[0].max_restarts

    @property
    def restarts_left(self) -> int:
        """How many restarts remain. It is 0 once one failure has been repeated too often."""
        if restarts.has_repeated_too_often(self.nodes[0].policy, self.history):
            return 0
        return self.max_restarts - self.restarts_used

    @property
    def restarts_used(self) -> int:
        return self.restarts - self.history.refunded

    def after(self, cause: Cause | None, seconds: float) -> "Assignment":
        """Returns a copy whose history includes the end of this attempt."""
        policy = self.nodes[0].policy
        history = restarts.record_failure(policy, self.history, cause, seconds, self.restarts)
        return replace(self, history=history)

    def following(self, host: str, port: int) -> "Assignment | None":
        """Returns the attempt that a restart would bring, or None if there can be no restart."""
        may_refill = self.max_restarts and self.nodes[0].policy.refill_after is not None
        if self.restarts_left <= 0 and not may_refill:
            return None
        return replace(
            self, restarts=self.restarts + 1, attempts=self.attempts + 1, host=host, port=port
        )

    def say_restarting(self, log: EventLog) -> None:
        text = f"restarting ({self.restarts_used + 1} of {self.max_restarts})"
        if self.history.wait:
            text += (
                f" after a wait of {self.history.wait:g} s: the same error has come again at once"
            )
        log.say(events.RESTART, text, wait=self.history.wait)

    def say_why_no_restart(self, cause: Cause | None, log: EventLog) -> None:
        """Tells the user if a failure ends the job because its restarts have run out."""
        if (
            not cause
            or cause.kind == "interrupt"
            or self.restarts_left > 0
            or not self.max_restarts
        ):
            return
        if self.restarts_used >= self.max_restarts:
            reason = f"the restarts are used up (--max-restarts={self.max_restarts})"
        else:
            reason = f"{self.history.repeats} equal failures in a row (--stop-after-repeats)"
        log.say(events.GIVE_UP, f"giving up: {reason}")

    def loss(self, nodes: Sequence[int], why: str) -> Cause:
        """Returns the cause for the loss of those nodes, which blames all of their ranks."""
        blamed = tuple(rank for node in nodes for rank in self.ranks_of(node))
        names = render.first_few([f"{node} on {self.nodes[node].host}" for node in nodes], 4)
        message = f"lost node {names} ({rank_sets.name(blamed)}): {why}"
        return Cause("lost", blamed, message, host=self.nodes[nodes[0]].host)

    def with_hosts(self, cause: Cause) -> Cause:
        """Rewords the loss of ranks as the loss of their nodes. Other causes stay as they are.

        Ranks can only say which of their peers have gone silent. The launcher knows the machines.
        """
        if cause.kind != "lost" or cause.host or len(self.nodes) == 1:
            return cause
        nodes = self.nodes_of(cause.ranks)
        return self.loss(nodes, cause.message.partition(": ")[2]) if nodes else cause

    def nodes_of(self, ranks: Sequence[int]) -> list[int]:
        """Returns the node ranks of the nodes that hold those ranks."""
        ends = list(itertools.accumulate(node.processes for node in self.nodes))
        return sorted({bisect.bisect(ends, rank) for rank in ranks if 0 <= rank < ends[-1]})

    def hosts_of(self, ranks: Sequence[int]) -> list[str]:
        return list(dict.fromkeys(self.nodes[n].host for n in self.nodes_of(ranks)))

    def is_ours_to_alert(self, cause: Cause) -> bool:
        """Returns whether this node runs `--on-failure` for the cause.

        That falls to the first node that has the flag and has not been lost.
        """
        able = [number for number, node in enumerate(self.nodes) if node.has_alerts]
        lost = self.nodes_of(cause.ranks) if cause.kind == "lost" else []
        return self.node_rank in ([number for number in able if number not in lost] or able)[:1]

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
        """Returns how many ranks with this node's role those nodes hold."""
        return sum(node.processes for node in nodes if node.role == self.nodes[self.node_rank].role)

    @property
    def first_role_rank(self) -> int:
        return self._in_role(self.nodes[: self.node_rank])

    @property
    def role_size(self) -> int:
        return self._in_role(self.nodes)


class Membership(Protocol):
    """Provides this node's assignment for one attempt after another."""

    sockets: list[socket.socket]  # its listening sockets, which a forked child has to close

    def first(self, processes: int) -> Assignment:
        """Returns the first attempt, with `processes` ranks here, or raises `NoAssignment`."""

    def with_store(self, assignment: Assignment) -> Assignment:
        """Returns the assignment with a client of its store.

        That needs torch, so it is called after the ranks were started, which then need not wait for
        our import.
        """

    def close(self) -> None: ...

    def spares(self) -> list[str]:
        """Returns the hosts of the job's spare nodes. Any thread may call it."""

    def following(self, assignment: Assignment) -> Assignment | None:
        """Returns the attempt that a restart would bring, so that standbys can prepare for it."""

    def next(
        self, assignment: Assignment, cause: Cause | None, attempts: int, seconds: float
    ) -> Assignment | None:
        """Returns the attempt that follows one that has worked for `seconds`, or None to end.

        `attempts` counts all attempts so far. It raises `NoAssignment` if this node has to end for
        another reason than `cause`.
        """


def own_node(job: Job, processes: int) -> Node:
    """Returns the record of this launcher, with a new random id."""
    node = Node(socket.gethostname(), processes, job.role, job.max_restarts)
    return replace(
        node,
        policy=job.restart_policy,
        has_alerts=bool(job.reporting.on_failure),
        id=os.urandom(8).hex(),
    )


def listen(
    host: str, port: int, for_other_nodes: bool = False, ports: Sequence[int] = ()
) -> socket.socket:
    """Returns a listening socket, or raises a `UsageError` that says what to change.

    Without a `port`, it takes a free one within `ports`.
    """
    try:
        return network.listen_within(host, [port] if port else ports, for_other_nodes)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and not port:
            raise UsageError(f"on {host}, {error.strerror}. Give --ports a wider range.") from None
        if error.errno == errno.EADDRINUSE:
            advice = "Choose another." if for_other_nodes else "Leave it out to get a free one."
            raise UsageError(f"port {port} on {host} is in use. {advice}") from None
        reason = (error.strerror or str(error)).partition(" (while")[0]
        wanted = "a port above 1023" if error.errno == errno.EACCES else "another address"
        raise UsageError(f"cannot listen on {host}:{port}: {reason}. Give {wanted}.") from None
