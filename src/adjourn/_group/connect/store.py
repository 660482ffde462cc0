"""Reaching the store, and agreeing with the other ranks on keys that no earlier group has used."""

import errno
import os
import socket
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from adjourn._control import store_log
from adjourn._control.connections import StoreError
from adjourn._control.store_client import StoreClient
from adjourn._control.store_log import StoreLog
from adjourn._group import launcher_client
from adjourn._group.connect.rank_info import RankInfo, locate
from adjourn._group.launcher_client import LauncherClient
from adjourn._model.cause import AdjournError
from adjourn._model.timeouts import STORE_AFTER_FAILURE_SECONDS, Timeouts
from adjourn._os import network
from adjourn._os.threads import poll
from adjourn._torch import stores, world

Address = tuple[str, int]

# A store that this process serves lives as long as it does: with a new one for each group, a
# fast peer would connect to the last.
_served: dict[int, dist.Store] = {}
# Connections are kept too, since each new one costs a reverse DNS lookup, which can stall.
_for_torch: dict[Address, dist.Store] = {}
_clients: dict[Address, StoreClient] = {}
_last_name = ""


@dataclass(frozen=True)
class Connection:
    """This rank's place in one group, and its ways to the other ranks and to the launcher."""

    rank: int
    size: int
    local_rank: int
    log: StoreLog
    timeouts: Timeouts
    launcher: LauncherClient | None
    serves_store: bool  # possibly: the others may need this process to stay

    def is_first_on_host(self, name: str) -> bool:
        """For a warning that each machine prints once."""
        store = self.log.store.with_timeout(STORE_AFTER_FAILURE_SECONDS)
        try:
            return store.claim(f"{name}/{socket.gethostname()}")
        except StoreError:  # the job has failed or ended, which matters more
            return False

    def close(self) -> None:
        """Drop the connection now, and not whenever the collector finds whoever holds us."""
        if all(self.log.store.connections is not kept.connections for kept in _clients.values()):
            self.log.store.close(seconds=0.1)


def connect(
    arguments: dict[str, Any], close_timeout: float | None, hang_timeout: float | None
) -> tuple[Connection, dist.Store | None]:
    """Also gives the store for torch's init, or None if the default group exists already."""
    is_new = world.default() is None
    if is_new:
        info, timeout = _rank_and_timeout(arguments)
        backend = str(arguments.get("backend")).lower()
    else:
        info = locate({"rank": dist.get_rank(), "world_size": dist.get_world_size()}, os.environ)
        backend, timeout = dist.get_backend(), world.default_timeout(None)
    launcher = None if is_new and backend == "fake" else _launcher_for(info.size)
    timeouts = launcher.config.timeouts if launcher else Timeouts()
    timeouts = replace(
        timeouts, close=close_timeout or timeouts.close, hang=hang_timeout or timeouts.hang
    )
    # A fake group's other ranks are pretended, and an MPI group has no store to talk through.
    if not launcher and (backend == "fake" or (backend == "mpi" and not is_new)):
        log = StoreLog(StoreClient.over(dist.HashStore(), timeouts.store), "alone", 1)
        connection = Connection(info.rank, info.size, info.local_rank, log, timeouts, None, False)
        return connection, (arguments.get("store") or dist.HashStore()) if is_new else None

    address, store = None, world.default_store() if not is_new else None
    if is_new:
        address, store = _reach(info, arguments, launcher, timeout)
    if launcher:
        address = launcher.config.host, launcher.config.port
    client = _client(address, store, timeout.total_seconds())
    if launcher:
        generation = store_log.next_generation(client, launcher.config.rank)
        log = StoreLog.of_generation(client.with_timeout(timeouts.store), generation, info.size)
        name = f"{launcher.config.attempt}.{generation}"
    else:
        name = _agree_on_name(client.within("naming"), info.rank, info.size, timeout)
        log = StoreLog(client.with_timeout(timeouts.store), name, info.size)
    serves = not launcher and (address[1] in _served if address else info.rank == 0)
    connection = Connection(info.rank, info.size, info.local_rank, log, timeouts, launcher, serves)
    return connection, dist.PrefixStore(f"adjourn/{name}/group", store) if is_new else None


def _rank_and_timeout(arguments: dict[str, Any]) -> tuple[RankInfo, timedelta]:
    if arguments.get("store") is not None and arguments.get("init_method") is not None:
        raise AdjournError("pass either store= or init_method=, not both.")
    info = locate(arguments, os.environ)
    timeout = arguments.get("timeout") or world.default_timeout(arguments.get("backend"))
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, not {timeout!r}")
    return info, timeout


def _launcher_for(size: int) -> LauncherClient | None:
    launcher = launcher_client.find()
    return launcher if launcher and launcher.config.size == size else None


def _reach(
    info: RankInfo, arguments: dict[str, Any], launcher: LauncherClient | None, timeout: timedelta
) -> tuple[Address | None, dist.Store]:
    """The store that the arguments mean, with its address if we keep connections to it."""
    if not info.scheme:
        return None, arguments["store"]
    agent_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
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
        store = _for_torch[address] = _live_connection(address, timeout)
    store.set_timeout(timeout)
    return address, store


def _live_connection(address: Address, timeout: timedelta) -> dist.Store:
    """The last group's may have been dropped while it was idle."""
    if address not in _for_torch:
        return stores.connect(*address)
    client = StoreClient.over(_for_torch[address], timeout.total_seconds())
    try:
        return client.live_store()
    finally:
        client.close()


def _client(address: Address | None, store: dist.Store, seconds: float) -> StoreClient:
    if address is None:
        return StoreClient.over(stores.another(store), seconds)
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
    _wait(lambda: network.accepts(host, port), timeout, f"no store is listening at {host}:{port}")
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


def _wait(ready: Callable[[], object], timeout: timedelta, complaint: str) -> None:
    if not poll(ready, timeout.total_seconds(), longest_pause=0.25):
        raise AdjournError(
            f"{complaint} after {timeout.total_seconds():g} s. Check that every rank has started "
            "and reaches process_group()."
        )


def _agree_on_name(store: StoreClient, rank: int, size: int, timeout: timedelta) -> str:
    """The store may hold the keys of dead processes, as it does after torchrun restarts.

    No counter survives that, so each rank takes a ticket and the living rank 0 answers it.
    """
    global _last_name
    if rank == 0:
        name = uuid.uuid4().hex[:12]

        def all_have_joined() -> bool:
            first, last = int(store.get("answered") or 0), store.count("tickets")
            if last > first:
                answers = {f"ticket/{number}": name for number in range(first + 1, last + 1)}
                store.set({**answers, "answered": str(last)})
            return store.is_complete(f"joined/{name}", size - 1)

        _wait(all_have_joined, timeout, "not every rank has joined")
        return name
    ticket = name = ""

    def has_name() -> bool:
        nonlocal ticket, name
        ticket = ticket or f"ticket/{store.take_number('tickets')}"
        if (answer := store.get(ticket)) is None:
            return False
        name, ticket = answer[:32].decode(errors="replace"), ""
        return name != _last_name  # or rank 0 is still admitting others to the group that we left

    _wait(has_name, timeout, "rank 0 has not joined")
    store.join(f"joined/{name}", {rank: ""})
    _last_name = name
    return name


def _never_free_in_child() -> None:
    for inherited in _served, _for_torch, _clients:
        stores.leak(inherited.copy())
        inherited.clear()


os.register_at_fork(after_in_child=_never_free_in_child)
