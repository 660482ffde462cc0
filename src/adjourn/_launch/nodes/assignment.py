"""Which nodes take part in an attempt, and which ranks each holds."""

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
from adjourn._model import events, rank_sets, restarts
from adjourn._model.cause import Cause, UsageError
from adjourn._model.restarts import FailureHistory, RestartPolicy
from adjourn._os import network


@dataclass(frozen=True)
class Address:
    host: str | None  # None: the endpoint's, which each node may know by another name
    port: int
    fallback: str | None = None  # a service forwards only the endpoint's own port


@dataclass(frozen=True)
class Node:
    host: str
    processes: int
    role: str
    max_restarts: int
    restarts: int = 0  # what this node knows of the job's past, for those that join late
    attempts: int = 0
    refunded: int = 0
    policy: RestartPolicy = field(default_factory=RestartPolicy)
    has_alerts: bool = False
    id: str = ""  # of its launcher
    elastic_name: str = ""
    responder: Address | None = None
    node_rank: int | None = None  # once it has had one

    def say_unfit(self, number: int, problem: str, is_excluded: bool, log: EventLog) -> None:
        """`number` is its node rank."""
        text = f"node {number} on {self.host} is left out: {problem}"
        if not is_excluded:
            text = f"warning: node {number} on {self.host} is needed, so it stays, though {problem}"
        log.say(events.NODE_UNFIT, text, host=self.host, reason=problem, excluded=is_excluded)

    @property
    def shape(self) -> tuple[str, int]:
        """A spare can take the place of a node that has the same."""
        return self.role, self.processes


@dataclass(frozen=True)
class Roster:
    """The nodes of one round, by node rank."""

    token: str  # no other round has it
    nodes: tuple[Node, ...]

    def rank_of(self, node: Node) -> int | None:
        return next((rank for rank, each in enumerate(self.nodes) if each.id == node.id), None)


class NoAssignment(Exception):
    """No further attempt can be formed."""

    def __init__(self, cause: Cause | None, goes_on: bool = False) -> None:
        self.cause = cause
        self.goes_on = goes_on  # the job does, without this node


class EndedWithoutUs(NoAssignment):
    """The job has ended, of this cause or with none, while this node was waiting to take part."""


@dataclass(frozen=True)
class Assignment:
    """This node's place in one attempt, and that attempt's fresh store."""

    nodes: tuple[Node, ...]
    node_rank: int
    restarts: int
    attempts: int  # those before this one, in processes or not
    host: str
    port: int
    client: StoreClient | None = None  # until `connected`
    round: int = 0
    history: FailureHistory = field(default_factory=FailureHistory)

    @property
    def store(self) -> StoreClient:
        assert self.client
        return self.client

    def connected(self) -> "Assignment":
        """With a new client of the store. Whether its silence is a loss is for the heartbeat."""
        from adjourn._torch import stores

        store = stores.connect(self.host, self.port)
        return replace(self, client=StoreClient.over(store, math.inf))

    @property
    def max_restarts(self) -> int:
        return self.nodes[0].max_restarts

    @property
    def restarts_left(self) -> int:
        if restarts.has_repeated_too_often(self.nodes[0].policy, self.history):
            return 0
        return self.max_restarts - self.restarts_used

    @property
    def restarts_used(self) -> int:
        return self.restarts - self.history.refunded

    def after(self, cause: Cause | None, seconds: float) -> "Assignment":
        """With this attempt's end in its history."""
        policy = self.nodes[0].policy
        history = restarts.record_failure(policy, self.history, cause, seconds, self.restarts)
        return replace(self, history=history)

    def following(self, host: str, port: int) -> "Assignment | None":
        """The attempt that a restart would bring, if there can be one."""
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
        blamed = tuple(rank for node in nodes for rank in self.ranks_of(node))
        names = ", ".join(f"{node} on {self.nodes[node].host}" for node in nodes[:4])
        more = f" and {len(nodes) - 4} more" if len(nodes) > 4 else ""
        message = f"lost node {names}{more} ({rank_sets.name(blamed)}): {why}"
        return Cause("lost", blamed, message, host=self.nodes[nodes[0]].host)

    def with_hosts(self, cause: Cause) -> Cause:
        """Ranks can only say which of them have gone silent. We know their machines."""
        if cause.kind != "lost" or cause.host or len(self.nodes) == 1:
            return cause
        nodes = self.nodes_of(cause.ranks)
        return self.loss(nodes, cause.message.partition(": ")[2]) if nodes else cause

    def nodes_of(self, ranks: Sequence[int]) -> list[int]:
        ends = list(itertools.accumulate(node.processes for node in self.nodes))
        return sorted({bisect.bisect(ends, rank) for rank in ranks if 0 <= rank < ends[-1]})

    def hosts_of(self, ranks: Sequence[int]) -> list[str]:
        return list(dict.fromkeys(self.nodes[n].host for n in self.nodes_of(ranks)))

    def is_ours_to_alert(self, cause: Cause) -> bool:
        """That is for the first node that has `--on-failure`, and has not been lost."""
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
        return sum(node.processes for node in nodes if node.role == self.nodes[self.node_rank].role)

    @property
    def first_role_rank(self) -> int:
        return self._in_role(self.nodes[: self.node_rank])

    @property
    def role_size(self) -> int:
        return self._in_role(self.nodes)


class Membership(Protocol):
    """Gives this node its assignment for one attempt after another."""

    sockets: list[socket.socket]  # that it listens on, for a forked child to close

    def first(self, processes: int) -> Assignment: ...

    def with_store(self, assignment: Assignment) -> Assignment:
        """Connected. On one node this is called late, so that no rank waits for torch's import."""

    def close(self) -> None: ...

    def spares(self) -> list[str]:
        """Their hosts. Any thread may ask."""

    def following(self, assignment: Assignment) -> Assignment | None:
        """What a restart would bring, for the standbys."""

    def next(
        self, assignment: Assignment, cause: Cause | None, attempts: int, seconds: float
    ) -> Assignment | None:
        """After an attempt that has worked for `seconds`. None ends the job."""


def own_node(job: Job, processes: int) -> Node:
    node = Node(socket.gethostname(), processes, job.role, job.max_restarts)
    return replace(
        node,
        policy=job.restart_policy,
        has_alerts=bool(job.reporting.on_failure),
        id=os.urandom(8).hex(),
    )


def listen(host: str, port: int, for_other_nodes: bool = False) -> socket.socket:
    try:
        return network.listen(host, port, for_other_nodes)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            advice = "Choose another." if for_other_nodes else "Leave it out to get a free one."
            raise UsageError(f"port {port} on {host} is in use. {advice}") from None
        reason = (error.strerror or str(error)).partition(" (while")[0]
        wanted = "a port above 1023" if error.errno == errno.EACCES else "another address"
        raise UsageError(f"cannot listen on {host}:{port}: {reason}. Give {wanted}.") from None
