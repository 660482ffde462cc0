"""Torch elastic's rendezvous, which tells each node its number and gives them a common store."""

import os
import socket
import time
from collections.abc import Callable, Collection
from datetime import datetime, timezone
from typing import Any

_CONTENTION_SECONDS = 10.0  # for a change of the state, which fails if another node's came first


def names_this_machine(host: str) -> bool:
    from torch.distributed.elastic.rendezvous.utils import _matches_machine_hostname

    try:
        return _matches_machine_hostname(host)
    except socket.gaierror:
        return False


def handler(
    backend: str,
    endpoint: str,
    run_id: str,
    nodes: tuple[int, int],
    local_addr: str | None,
    settings: dict[str, Any],
) -> Any:
    """A store that this process already serves on the endpoint's port is the one it will use."""
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    # Otherwise it opens a store for the ranks on every interface. We open our own.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    parameters = RendezvousParameters(backend, endpoint, run_id, *nodes, local_addr, **settings)
    return registry.get_rendezvous_handler(parameters)


def is_timeout(error: BaseException) -> bool:
    return type(error).__name__ == "RendezvousTimeoutError"


class _Reconnecting:
    """Stands for the store in a c10d handler, whose own client is dead after one reset."""

    def __init__(self, handler: Any, request: Callable[[Callable[[Any], Any]], Any]) -> None:
        self._handler, self._request = handler, request

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(store: Any, *arguments: object) -> Any:
            self._handler._store = store  # the nodes of the next round get this one
            return getattr(store, method)(*arguments)

        return lambda *arguments: self._request(lambda store: call(store, *arguments))


class Participants:
    """Who takes part, in the state that elastic's dynamic handlers share: c10d and etcd-v2.

    Elastic cannot give one node's place to another, so we edit that state by its own protocol.
    """

    def __init__(self, handler: Any) -> None:
        self._handler, self._node, self._theirs = handler, handler._this_node, handler._state_holder
        self.store, self.own_name = handler._store, repr(self._node)

    @classmethod
    def of(cls, handler: Any) -> "Participants | None":
        try:
            return cls(handler)
        except AttributeError:
            return None

    def send_through(self, request: Callable[[Callable[[Any], Any]], Any]) -> None:
        """For c10d. `request` calls its argument with a client of the store that works."""
        self._theirs._backend._store = _Reconnecting(self._handler, request)

    def _read(self) -> Any:
        """Into a holder of our own, since the handler's threads use theirs."""
        holder = type(self._theirs)(self._theirs._backend, self._theirs._settings, cache_duration=0)
        holder.sync()
        return holder

    def count(self) -> int:
        return len(self._read().state.participants)

    def have_closed(self) -> bool:
        return bool(self._read().state.closed)

    def keep_only(self, names: Collection[str], own_rank: int | None = None) -> bool:
        """With `own_rank` this node becomes one of them, and its `next_rendezvous` returns."""
        due = time.monotonic() + _CONTENTION_SECONDS
        while time.monotonic() < due:
            holder = self._read()
            state = holder.state
            kept = {node: rank for node, rank in state.participants.items() if repr(node) in names}
            if own_rank is not None:
                kept[self._node] = own_rank
                state.last_heartbeats[self._node] = datetime.now(timezone.utc)
                state.wait_list.discard(self._node)
                state.redundancy_list.discard(self._node)
            if not (state.complete and kept):
                return False
            for node in state.participants.keys() - kept.keys():
                del state.last_heartbeats[node]
            state.participants = kept
            holder.mark_dirty()
            if holder.sync():
                return True
        return False


def is_closed(error: BaseException) -> bool:
    """Whether the job ended while this node was waiting to join it."""
    return type(error).__name__ in ("RendezvousClosedError", "RendezvousGracefulExitError")
