"""Tells whether another node is alive. This runs on threads of the launcher.

There is one rule. A node is alive if its responder answers, also if that says that the launcher is
stopped. It is lost at once if the responder's port refuses, since its launcher has then gone. It is
lost after `--node-timeout` if it is silent, as a frozen machine or a cut network is.

While an attempt runs, a `Heartbeat` applies that rule. Every launcher keeps changing a key in node
0's store, which also works where a firewall hides the responders. Node 0 watches those keys, and
asks a node's responder before it counts that node as lost. Any other node knows only whether node
0's store answers. If not, it cannot tell which of them is cut off, so it ends its own ranks.
"""

import contextlib
import enum
import functools
import os
import selectors
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from adjourn._control.connections import StoreError, StoreTimeout
from adjourn._control.store_client import StoreClient
from adjourn._launch.event_queue import EventQueue, NodeLost
from adjourn._launch.nodes import responder
from adjourn._launch.nodes.assignment import Assignment
from adjourn._model import codec
from adjourn._model.cause import Cause
from adjourn._model.timeouts import KEEP_ALIVE_SECONDS, Timeouts
from adjourn._os import clock, sync, threads
from adjourn._os.threads import Task, poll

K = TypeVar("K")
Endpoint = tuple[str, int, str]  # the host, the port and the name of a responder

ASK_SECONDS = 1.5
_POLL_SECONDS = 0.25


class NodeState(enum.Enum):
    """What a node's responder has shown of its launcher."""

    RUNNING = enum.auto()
    STOPPED = enum.auto()  # by SIGSTOP or a debugger
    GONE = enum.auto()
    SILENT = enum.auto()

    @property
    def is_alive(self) -> bool:
        return self in (NodeState.RUNNING, NodeState.STOPPED)


def _connect(where: Endpoint) -> socket.socket:
    return socket.create_connection((where[0].strip("[]"), where[1]), ASK_SECONDS)


def ask(where: Endpoint) -> NodeState:
    """Asks one responder. Connecting and reading each take up to `ASK_SECONDS`."""
    try:
        with _connect(where) as connection:
            answer = connection.recv(64)
    except ConnectionRefusedError:
        return NodeState.GONE
    except (OSError, OverflowError, UnicodeError):
        return NodeState.SILENT
    states = {responder.RUNNING: NodeState.RUNNING, responder.STOPPED: NodeState.STOPPED}
    if answer[:1] in states and answer[1:] != where[2].encode():
        return NodeState.GONE  # and a later launcher has its port
    return states.get(answer[:1], NodeState.SILENT)


def ask_all(
    nodes: Iterable[K],
    locate: Callable[[K], Endpoint],
    seconds: float,
    are_enough: Callable[[dict[K, NodeState]], object] = lambda _: False,
) -> dict[K, NodeState]:
    """Asks several responders at once, for `seconds` or until the answers so far `are_enough`."""

    def ask_one(node: K) -> NodeState:
        return ask(locate(node))

    tasks = {node: Task(functools.partial(ask_one, node), or_inline=True) for node in nodes}

    def states() -> dict[K, NodeState]:
        return {
            n: task.result(0) if task.wait(0) else NodeState.SILENT for n, task in tasks.items()
        }

    def is_done() -> object:
        return all(task.wait(0) for task in tasks.values()) or are_enough(states())

    poll(is_done, seconds, 0.005)
    return states()


def wait_while_alive(is_ready: Callable[[], object], where: Endpoint, silence: float) -> bool:
    """Waits for something that one node has to do. Returns False if that node is lost first."""
    heard = clock.now()
    while not poll(is_ready, _POLL_SECONDS, 0.01):
        if (state := ask(where)).is_alive:
            heard = clock.now()
        elif state is NodeState.GONE or clock.now() > heard + silence:
            return bool(is_ready())
    return True


def _is_open(connection: socket.socket) -> bool:
    """Reads from a connection that is readable, and returns False if it has ended."""
    try:
        return bool(connection.recv(64))
    except OSError:
        return False


def _lasting_connection(where: Endpoint) -> socket.socket:
    """Connects to a responder, with TCP keep-alives on."""
    connection = _connect(where)
    connection.send(responder.STAYING)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):  # firewalls forget idle connections
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, int(KEEP_ALIVE_SECONDS))
    return connection


def _deaths(responders: Mapping[int, Endpoint], is_over: Callable[[], bool]) -> Iterator[int]:
    """Yields each node whose launcher dies, as soon as it does.

    It holds a connection to each responder. The end of one proves nothing, since a firewall may
    have reset it. Neither does a refusal at a port that has never been reached. Only an ended
    connection that is followed by a refusal shows a death.
    """
    held: dict[int, socket.socket] = {}
    ended: set[int] = set()
    with selectors.DefaultSelector() as selector:
        try:
            untried = set(responders)
            while not is_over():
                for node in sorted(untried | ended):
                    try:
                        held[node] = _lasting_connection(responders[node])
                    except OSError as error:
                        if not (isinstance(error, ConnectionRefusedError) and node in ended):
                            continue
                        yield node
                    else:
                        selector.register(held[node], selectors.EVENT_READ, node)
                    ended.discard(node)
                untried.clear()
                for key, _ in selector.select(0.02 if ended else _POLL_SECONDS):
                    if not _is_open(held[key.data]):
                        selector.unregister(key.fileobj)
                        held.pop(key.data).close()
                        ended.add(key.data)
                sync.sleep(0.005)  # a proxy may accept each connection, and end it at once
        finally:
            for connection in held.values():
                connection.close()


LEFT = "round/left"  # the list of nodes that are done with the round
_SIGNALLED = "signalled"  # the end of a beat, once its launcher has been asked to stop


@dataclass(frozen=True)
class _Loss:
    """The record in node 0's store that tells all nodes which of them are lost."""

    nodes: tuple[int, ...]
    why: str


class Heartbeat:
    """Notices the loss of a node during one round, and puts a `NodeLost` on the event queue.

    `lost` has the node ranks that are known to be lost, and `cause` describes the first loss.
    """

    def __init__(
        self,
        assignment: Assignment,
        store: StoreClient,
        timeouts: Timeouts,
        events: EventQueue,
        responders: list[Endpoint],
    ) -> None:
        """Starts the threads. They own `store`, so that no beat waits behind a large request."""
        self._responders = responders  # by node
        self._excused: set[int] = set()  # those that have had their one more timeout
        self._assignment, self._events = assignment, events
        self._seconds, self._interval = timeouts.node, timeouts.heartbeat
        self._store = store.within("heartbeat").with_timeout(timeouts.node)
        self._over = sync.Flag()
        self._beats: dict[int, bytes | None] = {}
        # Counted in intervals, so that time for which we were paused is not held against others.
        self._silence = dict.fromkeys(range(1, len(assignment.nodes)), 0.0)
        self.lost: tuple[int, ...] = ()
        self.cause: Cause | None = None
        threads.background(self._run, self._on_error)
        if assignment.node_rank == 0:
            on_error = threads.warn("the watch for dead nodes", "each takes --node-timeout")
            threads.background(self._watch_for_deaths, on_error)

    def stop(self) -> None:
        self._over.set()

    def _run(self) -> None:
        try:
            while not self._over.wait(self._interval):
                if self._assignment.node_rank != 0:
                    self._beat()
                elif not self.lost:
                    self._watch()
        finally:
            self._store.close()

    def _on_error(self, error: BaseException) -> None:
        if isinstance(error, StoreTimeout):
            self._lose((0,), self._no_answer)
        elif isinstance(error, StoreError):
            self.record_store_gone()
        else:  # the others are about to miss this node's beats
            self._lose((self._assignment.node_rank,), threads.describe("its heartbeat", error))

    @property
    def _no_answer(self) -> str:
        return f"no answer for {self._seconds:g} s"

    def record_store_gone(self) -> None:
        """Counts node 0 as lost, because the connection to its store has ended."""
        self._lose((0,), "its store has gone")

    def poll_loss(self) -> bool:
        """Returns whether a node is lost. It asks the store without waiting for the next beat."""
        if not self.lost:
            self._on_loss_record(self._assignment.store.within("heartbeat").get("lost"))
        return bool(self.lost)

    def _watch_for_deaths(self) -> None:
        """Announces a launcher's death at once, unless it had left the round. Node 0 runs this."""
        others = dict(enumerate(self._responders[1:], start=1))
        with contextlib.suppress(StoreError):  # the round is over
            for node in _deaths(others, lambda: bool(self._over.is_set() or self.lost)):
                if node not in self._assignment.store.members(LEFT):
                    self._announce(_Loss((node,), "its launcher has gone"))

    def _beat(self) -> None:
        """Changes this node's key, and reads whether any node is lost. All but node 0 run this."""
        try:
            beat = os.urandom(8).hex() + _SIGNALLED * bool(self._events.signals)
            self._store.set({f"beat/{self._assignment.node_rank}": beat})
            listed = self._store.get("lost")
        except StoreTimeout:
            if self._still_there([0]):
                return
            raise
        self._excused.clear()
        self._on_loss_record(listed)

    def _watch(self) -> None:
        """Reads every node's key, and announces the nodes that stay silent. Node 0 runs this."""
        for node in self._silence:
            beat = self._store.get(f"beat/{node}")
            has_moved = beat != self._beats.get(node)
            self._beats[node] = beat
            if has_moved:
                self._excused.discard(node)
            self._silence[node] = 0.0 if has_moved else self._silence[node] + self._interval
        if max(self._silence.values(), default=0) <= self._seconds:
            return
        # Nodes that failed together are named together, though their last beats differ.
        silent = [node for node, quiet in self._silence.items() if quiet > self._seconds * 0.7]
        for node in self._still_there(silent):
            self._silence[node] = 0.0
            silent.remove(node)
        if max(self._silence.values()) > self._seconds:
            self._announce(_Loss(tuple(silent), self._no_answer))

    def _still_there(self, nodes: list[int]) -> list[int]:
        """Returns those of the nodes without a heartbeat that are not to count as lost yet.

        A stopped launcher is waited for until a signal asks another to stop. A running one gets one
        more timeout, since the network may only just have come back.
        """
        beats = filter(None, self._beats.values())
        may_wait = not (self._events.signals or any(_SIGNALLED.encode() in each for each in beats))
        states = ask_all(nodes, self._responders.__getitem__, ASK_SECONDS)
        running = {node for node in states if states[node] is NodeState.RUNNING} - self._excused
        self._excused |= running
        stopped = {node for node in states if states[node] is NodeState.STOPPED and may_wait}
        return sorted(stopped | running)

    def _announce(self, loss: _Loss) -> None:
        """Writes a loss to the store for all nodes. If one is there already, that one stands."""
        self._on_loss_record(self._store.set_once("lost", codec.encode(loss)))

    def _on_loss_record(self, record: bytes | None) -> None:
        if record and (loss := codec.decode(_Loss, record)):
            known = range(len(self._assignment.nodes))
            self._lose(tuple(node for node in loss.nodes if node in known), loss.why)

    def _lose(self, nodes: tuple[int, ...], why: str) -> None:
        """Tells the event loop of the first loss, and again if node 0 is lost afterwards."""
        is_news = not self.lost or (0 in nodes and 0 not in self.lost)
        if nodes and is_news and not self._over.is_set():
            self.cause = self.cause or self._assignment.loss(nodes, why)
            self.lost = (*self.lost, *nodes)
            self._events.put(NodeLost(self._assignment.round, self.cause, is_cut_off=0 in nodes))
