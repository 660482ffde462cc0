"""Bringing the nodes together for one round, through torch elastic, and saying who has come."""

import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

from adjourn._launch.config import Rendezvous
from adjourn._launch.event_queue import EventQueue
from adjourn._launch.nodes import assignment
from adjourn._launch.nodes.assignment import NoAssignment, Node
from adjourn._model import cause as causes
from adjourn._model import codec, render
from adjourn._model.cause import Cause, UsageError
from adjourn._os import console, network
from adjourn._os.threads import Task, bounded, poll
from adjourn._torch import rendezvous

T = TypeVar("T")

_QUIET_SECONDS = 2.0
_JOIN_SECONDS = 600.0
_MAX_NAMES = 8


class ElasticRendezvous:
    def __init__(self, options: Rendezvous, events: EventQueue) -> None:
        self._options, self._events = options, events
        self.is_static = options.backend == "static"
        self.listener = self._listen()
        self.handler: Any = None
        self.server: Any = None
        self._doorway: Any = None  # our own client of the endpoint's store
        self._said = ""
        given = options.settings.get("timeout" if self.is_static else "join_timeout", "")
        self._seconds = float(given) if given.isdigit() else _JOIN_SECONDS

    def _listen(self) -> socket.socket | None:
        """Torch would listen on every interface, so we open the socket for it."""
        options = self._options
        if options.host is None:
            return None
        chosen = options.settings.get("is_host", "").lower()
        if options.node_rank == 0 if self.is_static else chosen in ("1", "true", "t", "yes", "y"):
            return assignment.listen(options.host, options.port, for_other_nodes=True)
        if not self.is_static and not chosen:
            # Whoever can bind the address first is the host.
            with contextlib.suppress(OSError):
                network.listen(options.host, 0).close()
                return network.listen(options.host, options.port, for_other_nodes=True)
        return None

    @property
    def own_address(self) -> str:
        """Where the other nodes can reach this one."""
        options = self._options
        if options.local_addr:
            return options.local_addr
        if options.host and self.listener:
            return options.host
        return network.address_towards(options.host) if options.host else socket.getfqdn()

    def wait(self, work: Callable[[], T]) -> T:
        """Elastic's calls block for minutes, so they run beside a wait that signals can end."""
        task, began = Task(work), time.monotonic()
        while not task.wait(0.05):
            if self._events.signals:
                raise NoAssignment(causes.interrupted(self._events.signals[0]))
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

    def meet(self, me: Node) -> tuple[Any, int, tuple[Node, ...]]:
        """The store of the new round, this node's number, and all the nodes."""
        first = self.handler is None
        if first:
            self._open_doorway()
        met: list[bool] = []
        if first and self._doorway:
            Task(lambda: self._tell_who_has_come(me, met))
        try:
            self.handler = self.handler or self._make_handler()
            info = self.handler.next_rendezvous()
        finally:
            met.append(True)
        info.store.set(f"adjourn/node/{info.rank}", codec.encode(me))
        found = [
            codec.decode(Node, info.store.get(f"adjourn/node/{n}")) for n in range(info.world_size)
        ]
        nodes = tuple(node for node in found if node and 0 < node.processes <= 4096)
        if len(nodes) < len(found):
            raise RuntimeError("another node sent a record that makes no sense.")
        return info.store, info.rank, nodes

    def _open_doorway(self) -> None:
        from adjourn._torch import stores

        host, port = self._options.host, self._options.port
        if host is None:
            return
        if self.listener is None and not self.is_static and "is_host" not in self._options.settings:
            if rendezvous.names_this_machine(host) and not network.accepts(host, port):
                with contextlib.suppress(OSError):  # the name is ours, though its address is not
                    self.listener = network.listen(host, port, for_other_nodes=True)
        if self.listener:
            self.server = stores.serve(self.listener, shared=True)
        if not poll(lambda: network.accepts(host, port), _QUIET_SECONDS):
            console.say(f"waiting for the rendezvous at {host}:{port}")
            if not poll(lambda: network.accepts(host, port), self._seconds, 0.25):
                raise RuntimeError(f"nobody listens at {host}:{port}. Is the first node running?")
        self._doorway = stores.connect(host, port)
        number = self._options.node_rank
        if self.is_static and self._doorway.add(f"adjourn/claims/{number}", 1) > 1:
            raise UsageError(f"--node-rank={number} is taken. Give each node a number of its own.")

    def _make_handler(self) -> Any:
        options = self._options
        settings: dict[str, Any] = {"timeout": int(self._seconds), **options.settings}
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

    def _tell_who_has_come(self, me: Node, met: list[bool]) -> None:
        options, key = self._options, f"adjourn/came/{self._options.run_id}"
        name = f"node {options.node_rank} on {me.host}" if self.is_static else me.host
        self._doorway.append(key, f"{name}\n")
        wanted = " to ".join(map(str, sorted({options.min_nodes, options.max_nodes})))
        while not poll(lambda: met, _QUIET_SECONDS):
            names = self._doorway.get(key)[: 1 << 20].decode(errors="replace").splitlines()
            shown = ", ".join(name[:64] for name in names[-_MAX_NAMES:])
            earlier = "..., " if len(names) > _MAX_NAMES else ""
            text = f"{len(names)} of {wanted} nodes have come: {earlier}{shown}"
            if text != self._said:
                self._said = text
                console.say(f"waiting; {text}")

    def answers(self) -> bool:
        try:
            bounded(self.handler.num_nodes_waiting, 5.0)
        except Exception:
            return False
        return True
