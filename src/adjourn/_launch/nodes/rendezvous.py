"""One round of torch elastic's rendezvous, and telling the user who has joined so far."""

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from adjourn._control.connections import StoreError
from adjourn._control.store_client import StoreClient
from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue
from adjourn._launch.nodes.assignment import NoAssignment, Node, listen
from adjourn._launch.nodes.node_ranks import NodeRank
from adjourn._model import cause as causes
from adjourn._model import codec, render
from adjourn._model.cause import Cause, UsageError
from adjourn._os import console, debug, network, threads
from adjourn._os.threads import Task, bounded, poll
from adjourn._torch import rendezvous

T = TypeVar("T")

_QUIET_SECONDS = 2.0
_STATIC_SECONDS, _JOIN_SECONDS = 900, 600  # torchrun's `timeout` and `join_timeout`
_MAX_NAMES = 8


@dataclass(frozen=True)
class Address:
    host: str | None  # None: the endpoint's, which each node may know by another name
    port: int
    fallback: str | None = None  # a service forwards only the endpoint's own port


class Meeting(NamedTuple):
    node_rank: int
    nodes: tuple[Node, ...]
    read: Callable[[str], bytes]  # waits for another node to `write`
    write: Callable[[str, str], None]


def _names_this_machine(host: str) -> bool:
    return network.is_ours(host) or rendezvous.names_this_machine(host)


class ElasticRendezvous:
    def __init__(self, job: Job, events: EventQueue) -> None:
        options = self._options = job.rendezvous
        self._events, self._node_rank = events, NodeRank(job)
        self.is_static = options.backend == "static"
        self.listener = self._listen()
        self.handler: Any = None
        self.server: Any = None
        self._endpoint: StoreClient | None = None
        self._said = ""
        given = options.settings.get("timeout" if self.is_static else "join_timeout", "")
        default = _STATIC_SECONDS if self.is_static else _JOIN_SECONDS
        self._seconds = float(given if given.isdigit() else default)

    def _listen(self) -> socket.socket | None:
        """Torch would listen on every interface, so we open the socket for it."""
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
        """If no node was chosen, the first that can bind the endpoint's address serves it."""
        host, settings = self._options.host, self._options.settings
        if host and not self.is_static and "is_host" not in settings and is_ours(host):
            with contextlib.suppress(OSError):  # another launcher on this machine was first
                return network.listen(host, self._options.port, for_other_nodes=True)
        return None

    def open_port(self) -> tuple[socket.socket, Address]:
        """Listen on a free port, and say where the other nodes can reach it."""
        endpoint, host = self._options.host, self._options.local_addr
        if not host and endpoint:
            route = network.address_towards(endpoint)
            if self.listener or network.is_loopback(route):  # the endpoint is on this machine
                listener = listen(endpoint, 0, for_other_nodes=True)
                fallback = None
                if network.is_on_every_interface(listener):
                    fallback = socket.getfqdn() if network.is_loopback(route) else route
                return listener, Address(None, listener.getsockname()[1], fallback)
            host = route
        host = host or socket.getfqdn()
        listener = listen(host, 0, for_other_nodes=True)
        return listener, Address(host, listener.getsockname()[1])

    def locate(self, record: bytes) -> tuple[str, int]:
        """Where this node reaches an `Address` that node 0 has sent."""
        address = codec.decode(Address, record)
        host = address and (address.host or self._options.host)
        if not (address and host and 0 < address.port < 1 << 16):
            raise RuntimeError("node 0 sent an address that makes no sense.")
        if address.fallback and not network.accepts(host, address.port):
            if network.accepts(address.fallback, address.port):
                host = address.fallback
        return host, address.port

    def wait(self, work: Callable[[], T]) -> T:
        """Elastic's calls block for minutes, so they run beside a wait that signals can end."""
        task, began = Task(work), time.monotonic()
        while not task.wait(0.05):
            if self._events.signals:
                raise NoAssignment(causes.interrupted(self._events.signals[0]))
            if self._node_rank.conflict:
                raise UsageError(self._node_rank.conflict)
            if time.monotonic() > began + 2 * self._seconds:
                raise NoAssignment(Cause("lost", (), "the rendezvous does not answer"))
        try:
            return task.result(0)
        except (NoAssignment, UsageError):
            raise
        except ValueError as error:
            raise UsageError(f"the rendezvous refused its settings: {error}") from None
        except Exception as error:
            if rendezvous.is_closed(error):
                raise NoAssignment(None) from None
            reason = render.shorten(str(error).partition("\n")[0], 300)
            raise NoAssignment(
                Cause("lost", (), f"the rendezvous failed: {reason} {self._said}".strip())
            ) from None

    @contextlib.contextmanager
    def meet(self, me: Node) -> Iterator[Meeting]:
        """One round. The meeting's keys are in elastic's own store, and last for the block."""
        if self.handler is None:
            self._reach_endpoint()
        has_formed = threading.Event()
        if self.is_static and self._endpoint:
            on_error = threads.warn("the watch on --node-rank", "a second use goes unnoticed")
            watch = functools.partial(self._node_rank.watch, self._endpoint, has_formed)
            threads.background(watch, on_error)
        try:
            with self._join(me) as meeting:
                has_formed.set()
                yield meeting
        finally:
            has_formed.set()

    @contextlib.contextmanager
    def _join(self, me: Node) -> Iterator[Meeting]:
        from adjourn._torch import stores

        has_met = threading.Event()
        if self.handler is None and self._endpoint:
            on_error = threads.warn("the list of nodes", "it is not shown")
            show = functools.partial(self._show_who_has_joined, self._endpoint, me, has_met)
            threads.background(show, on_error)
        try:
            self.handler = self.handler or self._make_handler()
            info = self.handler.next_rendezvous()
        finally:
            has_met.set()
        seconds = info.store.timeout.total_seconds()
        with contextlib.closing(StoreClient.over(stores.another(info.store), seconds)) as store:

            def write(name: str, value: str) -> None:
                store.set({name: value})

            def read(name: str) -> bytes:
                if not poll(lambda: store.get(name), seconds, 0.01):
                    raise RuntimeError(f"another node has been silent for {seconds:g} s.")
                return store.get(name) or b""

            write(f"node/{info.rank}", codec.encode(me))
            found = [codec.decode(Node, read(f"node/{n}")) for n in range(info.world_size)]
            nodes = tuple(node for node in found if node and 0 < node.processes <= 4096)
            if len(nodes) < len(found):
                raise RuntimeError("another node sent a record that makes no sense.")
            yield Meeting(info.rank, nodes, read, write)

    def _reach_endpoint(self) -> None:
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
            if not poll(is_served, self._seconds, 0.25):
                raise RuntimeError(f"nobody listens at {host}:{port}. Is the first node running?")
        self._endpoint = StoreClient.over(stores.connect(host, port), self._seconds)
        if self.is_static and (error := self._node_rank.claim(self._endpoint)):
            raise UsageError(error)

    def _make_handler(self) -> Any:
        options = self._options
        settings: dict[str, Any] = {"timeout": _STATIC_SECONDS, **options.settings}
        endpoint = options.endpoint
        if self.is_static:
            settings["rank"] = options.node_rank
        elif options.host:
            settings["is_host"] = False  # if we are, we serve already
        if options.host:
            endpoint = f"[{options.host}]" if ":" in options.host else options.host
            endpoint += f":{options.port}"
        nodes = options.min_nodes, options.max_nodes
        return rendezvous.handler(
            options.backend, endpoint, options.run_id, nodes, options.local_addr, settings
        )

    def _show_who_has_joined(self, store: StoreClient, me: Node, has_met: threading.Event) -> None:
        options, key = self._options, f"joined/{self._options.run_id}"
        name = f"node {options.node_rank} on {me.host}" if self.is_static else me.host
        wanted = " to ".join(map(str, sorted({options.min_nodes, options.max_nodes})))
        with contextlib.suppress(StoreError):  # the rendezvous fails too, and says why
            store.join(key, {store.take_number(f"{key}/numbers"): name})
            while not has_met.wait(_QUIET_SECONDS):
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
        try:
            bounded(self.handler.num_nodes_waiting, 5.0)
        except Exception:  # each backend has errors of its own
            debug.log("the rendezvous does not answer", exc_info=True)
            return False
        return True

    def close(self) -> None:
        """Tell the nodes that are waiting to join that the job is over."""
        try:
            self.handler.shutdown()
        except Exception:  # as above; they find out when the endpoint goes
            debug.log("cannot close the rendezvous", exc_info=True)
