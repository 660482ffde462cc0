"""Reaching the store that init's arguments mean, and keeping connections to it."""

import errno
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from adjourn._control.store_client import StoreClient
from adjourn._group.connect.rank_info import RankInfo
from adjourn._group.launcher_client import LauncherClient
from adjourn._model.cause import AdjournError
from adjourn._os import files, network
from adjourn._os.threads import poll
from adjourn._torch import stores

Address = tuple[str, int]

# A store that this process serves lives as long as it does: with a new one for each group, a
# fast peer would connect to the last.
_served: dict[int, dist.Store] = {}
# Connections are kept too, since each new one costs a reverse DNS lookup, which can stall.
_for_torch: dict[Address, dist.Store] = {}
_clients: dict[Address, StoreClient] = {}
# Made with the first of those. If the script has closed this, it has closed them too.
_sentinel: files.WatchedDescriptor | None = None


def is_agents_store() -> bool:
    """Then torch starts no server, whatever address it is given."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def store_for(
    info: RankInfo, arguments: dict[str, Any], launcher: LauncherClient | None, timeout: timedelta
) -> tuple[Address | None, dist.Store]:
    """The store that the arguments mean, with its address if we keep connections to it."""
    if not info.scheme:
        return None, arguments["store"]
    agent_serves = is_agents_store()
    is_tcp, address = info.scheme in ("env", "tcp"), None
    if launcher and agent_serves and is_tcp:
        # Whatever port the script names, the launcher's store is the one that is listening.
        address = launcher.config.host, launcher.config.port
    elif info.size == 1 and info.scheme == "env":
        store = dist.HashStore()
    elif is_tcp:
        address = _wait_for_server(info, agent_serves, timeout)
    else:
        method = arguments["init_method"]
        numbers = (-1, -1) if "rank=" in method else (info.rank, info.size)
        store = next(dist.rendezvous(method, *numbers, timeout=timeout))[0]
    if address:
        store = connection_to(address, timeout)
    store.set_timeout(timeout)
    return address, store


def connection_to(address: Address, timeout: timedelta) -> dist.Store:
    store = _for_torch[address] = _live_connection(address, timeout)
    store.set_timeout(timeout)
    return store


def _live_connection(address: Address, timeout: timedelta) -> dist.Store:
    """The last group's may have been dropped while it was idle."""
    if address not in _for_torch:
        return stores.connect(*address)
    client = StoreClient.over(_for_torch[address], timeout.total_seconds())
    try:
        return client.live_store()
    finally:
        client.close()


def client_for(address: Address | None, store: dist.Store | None, seconds: float) -> StoreClient:
    global _sentinel
    if address is None:
        return StoreClient.over(stores.another(store), seconds)
    _sentinel = _sentinel or files.WatchedDescriptor(socket.socket(socket.AF_UNIX).detach())
    if address not in _clients:
        _clients[address] = StoreClient.over(stores.connect(*address), seconds)
    return _clients[address].with_timeout(seconds)


def _wait_for_server(info: RankInfo, agent_serves: bool, timeout: timedelta) -> Address:
    """Rank 0 starts it, unless a launcher has."""
    host, port = info.host, info.port
    if not host or port is None:
        raise AdjournError(
            f"a world of {info.size} needs MASTER_ADDR and MASTER_PORT. Start the script with "
            "`adjourn run`, or set both."
        )
    if (host, port) in _for_torch:
        return host, port
    if info.rank == 0 and port not in _served:
        if not (agent_serves and network.accepts(host, port)):
            _served[port] = _serve(host, port, info.size)
    # A client that comes before its server backs off for more than half a second.
    wait(lambda: network.accepts(host, port), timeout, f"no store is listening at {host}:{port}")
    return host, port


def _serve(host: str, port: int, size: int) -> dist.Store:
    try:
        with network.listen(host, port, for_other_nodes=size > 1) as listener:
            return stores.serve(listener)
    except OSError as error:
        reason = error.strerror
        if error.errno == errno.EADDRINUSE:
            try:  # torch may be serving there for an earlier group of this process
                return dist.TCPStore(host, port, is_master=True, multi_tenant=True)
            except RuntimeError:
                reason = "the port is taken"
    raise AdjournError(f"cannot listen at {host}:{port}: {reason}. Set another MASTER_PORT.")


def wait(ready: Callable[[], object], timeout: timedelta, complaint: str) -> None:
    if not poll(ready, timeout.total_seconds(), longest_pause=0.25):
        raise AdjournError(
            f"{complaint} after {timeout.total_seconds():g} s. Check that every rank has started "
            "and reaches process_group()."
        )


def serves(address: Address | None) -> bool:
    return address is not None and address[1] in _served


def keep_serving(port: int, store: dist.Store) -> None:
    _served.setdefault(port, store)


def is_kept(client: StoreClient) -> bool:
    return any(client.connections is kept.connections for kept in _clients.values())


def forget_if_closed() -> None:
    """Their descriptors' numbers may be the script's own files by now."""
    if _sentinel and _sentinel.is_lost():
        _never_free()


def _never_free() -> None:
    global _sentinel
    _sentinel = None
    for kept in _served, _for_torch, _clients:
        stores.leak(kept.copy())
        kept.clear()


os.register_at_fork(after_in_child=_never_free)
