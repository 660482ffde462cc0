"""Brings the nodes of a job together through torch elastic's rendezvous. This runs in the launcher.

`ElasticRendezvous` wraps elastic's handler. It serves the endpoint's store if this node is the
host, and tells the user who has joined so far. Elastic's calls block for minutes, so they run on
other threads, while the main thread waits in `wait`, where a signal can end the wait.

`NodeRankCheck` catches two launchers that have the same `--node-rank` in a static rendezvous.
"""

import contextlib
import functools
import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from adjourn._control.connections import Connections, StoreError
from adjourn._control.store_client import StoreClient
from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue
from adjourn._launch.nodes.assignment import (
    Address,
    EndedWithoutUs,
    NoAssignment,
    Node,
    Roster,
    listen,
)
from adjourn._model import cause as causes
from adjourn._model import codec, render
from adjourn._model.cause import Cause, UsageError
from adjourn._os import clock, console, debug, network, threads
from adjourn._os.threads import Task, bounded, poll
from adjourn._torch import elastic

T = TypeVar("T")

_QUIET_SECONDS = 2.0
_STATIC_SECONDS, _JOIN_SECONDS = 900, 600  # torchrun's `timeout` and `join_timeout`
_READ_SECONDS = 60  # its `read_timeout`
_ANSWER_SECONDS = 5.0
_MAX_NAMES = 8


def _names_this_machine(host: str) -> bool:
    return network.is_ours(host) or elastic.names_this_machine(host)


class ElasticRendezvous:
    """This launcher's connection to the rendezvous, for the whole job."""

    def __init__(self, job: Job, events: EventQueue) -> None:
        options = self._options = job.rendezvous
        self._events, self._node_rank, self._ports = events, NodeRankCheck(job), job.ports
        self.name = f"{options.host}:{options.port}" if options.host else options.endpoint
        self.is_static = options.backend == "static"
        self.listener = self._listen()
        self.handler: Any = None
        self.server: Any = None
        self.participants: elastic.Participants | None = None
        self.store: StoreClient | None = None  # with `participants` or static; outlasts rounds
        self._joining: Task[Any] | None = None
        self._joiner: int | None = None  # its thread
        self._is_placed = False  # by `take_place`, so `_joining` is about to end
        self.is_quiet = threading.Event()  # set to stop printing who has joined
        self._endpoint: StoreClient | None = None
        self.has_formed, self._said = threading.Event(), ""
        given = options.settings.get("timeout" if self.is_static else "join_timeout", "")
        default = _STATIC_SECONDS if self.is_static else _JOIN_SECONDS
        self.join_seconds = float(given if given.isdigit() else default)

    def _listen(self) -> socket.socket | None:
        """Returns a socket that listens at the endpoint, if this node is to serve the rendezvous.

        We open the socket for torch, which would listen on every interface.
        """
        options = self._options
        if options.host is None:
            return None
        chosen = options.settings.get("is_host", "").lower()
        is_chosen = chosen in ("1", "true", "t", "yes", "y")
        is_host = options.node_rank == 0 if self.is_static else is_chosen
        if not is_host:
            return self._volunteer(network.is_ours)
        try:
            return listen(options.host, options.port, for_other_nodes=True)
        except UsageError as error:
            is_taken = self.is_static and network.accepts(options.host, options.port)
            raise UsageError((is_taken and self._node_rank.dispute_endpoint()) or error) from None

    def _volunteer(self, is_ours: Callable[[str], bool]) -> socket.socket | None:
        """Tries to listen at the endpoint, if no host was chosen and the address is this machine's.

        The first launcher that can bind the address serves the rendezvous.
        """
        host, settings = self._options.host, self._options.settings
        if host and not self.is_static and "is_host" not in settings and is_ours(host):
            with contextlib.suppress(OSError):  # another launcher on this machine was first
                return network.listen(host, self._options.port, for_other_nodes=True)
        return None

    def open_port(self, host: str | None = None) -> tuple[socket.socket, Address]:
        """Listens on a free port. Returns the socket, and the address to tell the other nodes."""
        endpoint, host = self._options.host, host or self._options.local_addr
        if not host and endpoint:
            route = network.address_towards(endpoint)
            if self.listener or network.is_loopback(route):  # the endpoint is on this machine
                listener = listen(endpoint, 0, for_other_nodes=True, ports=self._ports)
                fallback = None
                if network.is_on_every_interface(listener):
                    fallback = socket.getfqdn() if network.is_loopback(route) else route
                return listener, Address(None, listener.getsockname()[1], fallback)
            host = route
        host = host or socket.getfqdn()
        listener = listen(host, 0, for_other_nodes=True, ports=self._ports)
        return listener, Address(host, listener.getsockname()[1])

    def locate(self, address: Address | None) -> tuple[str, int]:
        """Returns the host and the port at which this node reaches another node's address."""
        host = address and (address.host or self._options.host)
        if not (address and host and 0 < address.port < 1 << 16):
            raise RuntimeError("another node sent an address that makes no sense.")
        if address.fallback and not network.accepts(host, address.port):
            if network.accepts(address.fallback, address.port):
                host = address.fallback
        return host, address.port

    def responder_at(self, address: Address | None) -> tuple[str, int, str]:
        """Returns what `locate` does, and the name with which that responder answers."""
        return *self.locate(address), address.name if address else ""

    def wait(
        self, work: Callable[[], T], stand_by: Callable[[], bool] = threads.never, extra: float = 0
    ) -> T:
        """Runs `work` on another thread and returns its result, unless a signal comes first.

        A signal, a timeout and elastic's errors are raised as `NoAssignment` or `UsageError`.
        `stand_by` does a spare's work on this thread, and the wait has no limit while it returns
        True. `extra` is how many seconds `work` may spend on other things than the rendezvous.
        """
        task, began, pause = Task(work), clock.now(), 0.05
        while not task.wait(pause):
            pause = 0.05
            if stand_by():
                began, pause = clock.now(), 0
            if self._events.signals:
                raise NoAssignment(causes.interrupted(self._events.signals[0]))
            if self._node_rank.conflict:
                raise UsageError(self._node_rank.conflict)
            if clock.now() > began + 2 * self.join_seconds + extra:
                raise NoAssignment(Cause("lost", (), "the rendezvous does not answer"))
        try:
            return task.result(0)
        except (NoAssignment, UsageError):
            raise
        except ValueError as error:
            raise UsageError(f"the rendezvous refused its settings: {error}") from None
        except Exception as error:
            if elastic.is_rendezvous_closed(error):
                raise EndedWithoutUs(None) from None
            reason = render.first_line(error)
            raise NoAssignment(
                Cause("lost", (), f"the rendezvous failed: {reason} {self._said}".strip())
            ) from None

    def connect(self) -> None:
        """Reaches the endpoint, creates elastic's handler, and sets `store` where there is one."""
        from adjourn._torch import stores

        self._reach_endpoint()
        self.handler = self._make_handler()
        self.participants = elastic.Participants.of(self.handler)
        if self.participants and self._endpoint:
            seconds = float(self._options.settings.get("read_timeout", _READ_SECONDS))
            request = Connections(self.participants.store).request
            self.participants.send_through(functools.partial(request, timeout=seconds))
        if self.participants:
            shared = self._endpoint or StoreClient.over(stores.another(self.participants.store), 0)
            self.store = shared.within(f"job/{self._options.run_id}")
        elif self.is_static:  # its store has room for one job, whatever the id
            self.store = self._endpoint
        if self.store:
            self.store = self.store.with_timeout(max(self._options.node_timeout, _ANSWER_SECONDS))

    def claim_node_rank(self) -> None:
        """Raises `UsageError` if another launcher has our `--node-rank` in a static rendezvous."""
        if self.is_static and self._endpoint and (error := self._node_rank.claim(self._endpoint)):
            raise UsageError(error)

    def join(self, me: Node) -> Task[Any]:
        """Asks elastic for a place in the next round, on a thread. `joined` takes the answer.

        If an earlier request is still waiting, that one is returned.
        """
        if self._joining and self._is_placed:
            self._joining.wait(None)
        if self._joining and not self._joining.wait(0):
            return self._joining
        if self._joining is None and self._endpoint:
            on_error = threads.warn("the list of nodes", "it is not shown")
            show = functools.partial(self._show_who_has_joined, self._endpoint, me)
            threads.background(show, on_error)
        if self.is_static and self._endpoint:
            on_error = threads.warn("the watch on --node-rank", "a second use goes unnoticed")
            watch = functools.partial(self._node_rank.watch, self._endpoint, self.has_formed)
            threads.background(watch, on_error)
        self._joining, self._is_placed = Task(self._next_rendezvous), False
        return self._joining

    def _next_rendezvous(self) -> Any:
        self._joiner = threads.own_id()
        try:
            return self.handler.next_rendezvous()
        finally:
            self._joiner = None

    def stop_joining(self) -> None:
        """Ends a pending `join` by raising an exception in its thread.

        Elastic cannot cancel that call, and would give a place to a node that has been left out.
        """
        if self._joiner:
            threads.raise_in(self._joiner, SystemExit)

    def take_place(self, roster: Roster, node_rank: int) -> None:
        """Enters this spare in elastic's list of participants, in the place that it has taken.

        Elastic would otherwise give that place to the next node that comes.
        """
        assert self.participants
        names = {node.elastic_name for node in roster.nodes}
        self._is_placed = self.participants.take_place(names, node_rank)

    @contextlib.contextmanager
    def joined(self) -> Iterator[tuple[int, int, StoreClient]]:
        """Waits for the answer to `join`.

        Yields this node's number in elastic's round, the round's size, and a client of its store
        that is valid inside the block.
        """
        from adjourn._torch import stores

        assert self._joining
        info = self._joining.result(None)
        if self.participants:
            self.participants.record_round()
        self.is_quiet.set()
        seconds = info.store.timeout.total_seconds()
        with contextlib.closing(StoreClient.over(stores.another(info.store), seconds)) as store:
            yield info.rank, info.world_size, store

    def _reach_endpoint(self) -> None:
        """Waits until the endpoint accepts connections, and serves it if this is the host."""
        from adjourn._torch import stores

        host, port = self._options.host, self._options.port
        if host is None:
            return

        def is_served() -> bool:
            if self.listener is None and not network.accepts(host, port):
                # Asked each time, since a name that resolves late may turn out to be ours.
                self.listener = self._volunteer(_names_this_machine)
            if self.listener and not self.server:
                self.server = stores.serve(self.listener, shared=True)
            return network.accepts(host, port)

        if not poll(is_served, _QUIET_SECONDS):
            console.say(f"waiting for the rendezvous at {host}:{port}")
            if not poll(is_served, self.join_seconds, 0.25):
                raise RuntimeError(f"nobody listens at {host}:{port}. Is the first node running?")
        self._endpoint = StoreClient.over(stores.connect(host, port), self.join_seconds)

    def _make_handler(self) -> Any:
        options = self._options
        settings: dict[str, Any] = {"timeout": _STATIC_SECONDS, **options.settings}
        endpoint = options.endpoint
        if self.is_static:
            settings["rank"] = options.node_rank
        elif options.host:
            settings["is_host"] = False  # if this node is the host, it serves the store already
        if options.host:
            endpoint = f"[{options.host}]" if ":" in options.host else options.host
            endpoint += f":{options.port}"
        nodes = options.min_nodes, options.max_nodes
        return elastic.rendezvous_handler(
            options.backend, endpoint, options.run_id, nodes, options.local_addr, settings
        )

    def _show_who_has_joined(self, store: StoreClient, me: Node) -> None:
        """Prints which nodes have joined whenever that changes, until `is_quiet` is set."""
        options, key = self._options, f"joined/{self._options.run_id}"
        name = f"node {options.node_rank} on {me.host}" if self.is_static else me.host
        wanted = " to ".join(map(str, sorted({options.min_nodes, options.max_nodes})))
        with contextlib.suppress(StoreError):  # the rendezvous fails too, and says why
            store.join(key, {store.take_number(f"{key}/numbers"): name})
            while not self.is_quiet.wait(_QUIET_SECONDS):
                names = [each[:64].decode(errors="replace") for each in store.members(key).values()]
                earlier = "..., " if len(names) > _MAX_NAMES else ""
                shown = earlier + ", ".join(names[-_MAX_NAMES:])
                text = f"{len(names)} of {wanted} nodes have joined: {shown}"
                if self.listener and options.host and network.is_loopback_address(options.host):
                    text += (
                        f". Other machines cannot join at {options.host}: for those, give this "
                        "node `localhost` or its real address."
                    )
                if text != self._said:
                    self._said = text
                    console.say(f"waiting; {text}")

    def answers(self) -> bool:
        """Returns whether the rendezvous still answers a request within a few seconds."""
        ask = self.participants.count if self.participants else self.handler.num_nodes_waiting
        try:
            bounded(ask, _ANSWER_SECONDS)
        except Exception:  # each backend has errors of its own
            debug.log("the rendezvous does not answer", exc_info=True)
            return False
        return True

    def close(self) -> None:
        """Closes the rendezvous, which tells the nodes that wait to join that the job is over.

        It is for backends without `participants`. With those, the job's sealed status tells it.
        """
        try:
            self.handler.shutdown()
        except Exception:  # as above; they find out when the endpoint goes
            debug.log("cannot close the rendezvous", exc_info=True)


_CONFLICT_POLL_SECONDS = 0.25
_DISPUTE_SECONDS = 2.0
_CONFLICT = "conflict"


@dataclass(frozen=True)
class _NodeRankClaim:
    """Identifies a launcher that wants a node rank, and its job."""

    job: str
    host: str
    pid: int

    def __str__(self) -> str:
        return f"{render.shorten(self.host, 64)} (pid {self.pid})"


class NodeRankCheck:
    """Detects two launchers with the same `--node-rank` in a static rendezvous.

    Each launcher claims its number in the endpoint's store. One that finds it taken disputes the
    claim and fails. Some other number is then missing, so the waiting launchers have to fail too.
    They do so only once the number's holder confirms the conflict. It does that only while it is
    still waiting itself, and only for a launcher of its own job, so a stray launcher cannot end a
    running job.
    """

    def __init__(self, job: Job) -> None:
        options = self._options = job.rendezvous
        name = f"{options.run_id} {options.max_nodes} {os.path.basename(job.program.target)}"
        digest = hashlib.sha256(os.fsencode(name)).hexdigest()  # anyone can read a claim
        self._own = _NodeRankClaim(digest, socket.gethostname(), os.getpid())
        self._key = f"claims/{options.node_rank}"
        self.conflict: str | None = None

    def _message(self, holder: _NodeRankClaim, other: _NodeRankClaim) -> str:
        number, last = self._options.node_rank, self._options.max_nodes - 1
        return (
            f"--node-rank={number} is taken twice, by the launchers on {holder} and on {other}. "
            f"Give each node a number of its own, from 0 to {last}."
        )

    def claim(self, store: StoreClient) -> str | None:
        """Claims this launcher's node rank. Returns an error message if another launcher has it."""
        holder = codec.decode(_NodeRankClaim, store.set_once(self._key, codec.encode(self._own)))
        return self._dispute(store, holder) if holder and holder != self._own else None

    def _dispute(self, store: StoreClient, holder: _NodeRankClaim) -> str:
        """Returns the error message. A holder from the same job is told of the conflict first."""
        if holder.job == self._own.job:
            with contextlib.suppress(StoreError):  # our own error stands without the others'
                store.set({f"{self._key}/disputed": codec.encode(self._own)})
                threads.poll(lambda: store.get(_CONFLICT), _DISPUTE_SECONDS)
        return self._message(holder, self._own)

    def dispute_endpoint(self) -> str | None:
        """Returns an error message if what listens on our port is another node 0 of this job.

        Node 0 calls this when it finds the endpoint's port in use.
        """
        from adjourn._torch import stores

        def ask() -> str | None:
            host, port = self._options.host or "", self._options.port
            connected = stores.connect(host, port, timedelta(seconds=_DISPUTE_SECONDS))
            with contextlib.closing(StoreClient.over(connected, _DISPUTE_SECONDS)) as store:
                threads.poll(lambda: store.get(self._key), _CONFLICT_POLL_SECONDS)
                holder = codec.decode(_NodeRankClaim, store.get(self._key) or b"")
                is_ours = holder and holder.job == self._own.job
                return self._dispute(store, holder) if holder and is_ours else None

        try:
            return threads.bounded(ask, 3 * _DISPUTE_SECONDS)
        except (RuntimeError, StoreError, TimeoutError):  # what listens there is no store
            return None

    def watch(self, store: StoreClient, has_formed: threading.Event) -> None:
        """Confirms a dispute of our number, and sets `conflict` once any holder has confirmed one.

        It runs on its own thread until the job has formed.
        """
        with contextlib.suppress(StoreError):  # the rendezvous fails too, and says why
            while not has_formed.wait(_CONFLICT_POLL_SECONDS):
                other = codec.decode(_NodeRankClaim, store.get(f"{self._key}/disputed") or b"")
                if other and not has_formed.is_set():
                    store.set_once(_CONFLICT, self._message(self._own, other))
                if text := store.get(_CONFLICT):
                    if self._options.node_rank == 0:  # the others read it from our store
                        time.sleep(4 * _CONFLICT_POLL_SECONDS)
                    self.conflict = text[:1000].decode(errors="replace")
                    return
