"""Finding the other ranks, and agreeing on store keys that no earlier group has used."""

import errno
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from adjourn._control import store_log as boards
from adjourn._control.store_log import Board
from adjourn._group import launcher_client as links
from adjourn._group.connect.rank_info import Place, locate
from adjourn._model.cause import AdjournError
from adjourn._os import network
from adjourn._os.threads import poll
from adjourn._torch import stores, world

# A store that this process serves lives as long as it does: with a new one for each group, a
# fast peer would connect to the last.
_served: dict[int, dist.Store] = {}
# Connections are kept too: torchrun's store stalls on a reverse DNS lookup for each new one.
_connections: dict[tuple[str, int], "_Connections"] = {}
_last_name = ""


@dataclass(frozen=True)
class _Connections:
    for_torch: dist.Store
    for_board: dist.Store
    for_listeners: list[dist.Store]

    @classmethod
    def to(cls, host: str, port: int) -> "_Connections":
        if (host, port) not in _connections:
            _connections[host, port] = cls.like(stores.connect(host, port))
        return _connections[host, port]

    @classmethod
    def like(cls, store: dist.Store) -> "_Connections":
        return cls(store, stores.another(store), [])


@dataclass(frozen=True)
class Meeting:
    rank: int
    size: int
    local_rank: int
    board: Board
    link: links.LauncherClient | None
    store: dist.Store | None = None  # for torch; None when the group exists already
    hosts_store: bool = False  # possibly: the others may need this process to stay


def for_new_group(arguments: dict[str, Any]) -> Meeting:
    if arguments.get("store") is not None and arguments.get("init_method") is not None:
        raise AdjournError("pass either store= or init_method=, not both.")
    place = locate(arguments, os.environ)
    timeout = arguments.get("timeout") or world.default_timeout(arguments.get("backend"))
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, not {timeout!r}")
    if str(arguments.get("backend")).lower() == "fake":  # its other ranks are pretended
        store = arguments.get("store") or dist.HashStore()
        return Meeting(place.rank, place.size, place.local_rank, _alone(), None, store)
    link = _link_for(place.size)
    agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    over_tcp = place.scheme in ("env", "tcp")
    hosts = place.rank == 0
    if link and agent_hosts and over_tcp:
        # Whatever port the script names, the launcher's store is the one that is listening.
        connections = _Connections.to(link.orders.host, link.orders.port)
    elif place.size == 1 and place.scheme == "env":
        connections = _Connections.like(dist.HashStore())
    elif over_tcp:
        connections = _over_tcp(place, agent_hosts, timeout)
        hosts = place.port in _served
    elif place.scheme:
        method = arguments["init_method"]
        numbers = (-1, -1) if "rank=" in method else (place.rank, place.size)
        connections = _Connections.like(next(dist.rendezvous(method, *numbers, timeout=timeout))[0])
    else:
        connections = _Connections.like(arguments["store"])
    if place.scheme:
        connections.for_torch.set_timeout(timeout)
    board, name = _board(connections, link, place.rank, place.size, timeout)
    store = dist.PrefixStore(f"adjourn/{name}/group", connections.for_torch)
    return Meeting(place.rank, place.size, place.local_rank, board, link, store, hosts and not link)


def for_borrowed_group() -> Meeting:
    rank, size = dist.get_rank(), dist.get_world_size()
    local_rank = locate({"rank": rank, "world_size": size}, os.environ).local_rank
    link = _link_for(size)
    if dist.get_backend() in ("fake", "mpi") and not link:  # these have no store to talk through
        return Meeting(rank, size, local_rank, _alone(), None)
    board, _ = _board(
        _Connections.like(world.default_store()), link, rank, size, world.default_timeout(None)
    )
    return Meeting(rank, size, local_rank, board, link, hosts_store=rank == 0 and not link)


def _alone() -> Board:
    return Board(dist.HashStore(), "alone", 1)


def _link_for(size: int) -> links.LauncherClient | None:
    link = links.find()
    return link if link and link.orders.size == size else None


def _board(
    connections: _Connections,
    link: links.LauncherClient | None,
    rank: int,
    size: int,
    timeout: timedelta,
) -> tuple[Board, str]:
    if link:
        connections = _Connections.to(link.orders.host, link.orders.port)
        generation = boards.next_generation(connections.for_board, link.orders.rank)
        board = Board.of_generation(connections.for_board, generation, size)
        name = f"{link.orders.attempt}.{generation}"
    else:
        store = dist.PrefixStore("adjourn/meeting", connections.for_board)
        name = _agree_on_name(store, rank, size, timeout)
        board = Board(connections.for_board, name, size)
    board.spare_connections = connections.for_listeners
    return board, name


def _over_tcp(place: Place, agent_hosts: bool, timeout: timedelta) -> _Connections:
    host, port = place.host, place.port
    if not host or port is None:
        raise AdjournError(
            f"a world of {place.size} needs MASTER_ADDR and MASTER_PORT. Start the script with "
            "`adjourn run`, or set both."
        )
    if (host, port) in _connections:
        return _connections[host, port]
    if (
        place.rank == 0
        and port not in _served
        and not (agent_hosts and network.accepts(host, port))
    ):
        _served[port] = _serve(host, port, place.size)
    # A client that comes before its server backs off for more than half a second.
    _wait(lambda: network.accepts(host, port), timeout, f"no store is listening at {host}:{port}")
    return _Connections.to(host, port)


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


def _agree_on_name(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """The store may hold the keys of dead processes, as it does after torchrun restarts.

    No counter survives that, so each rank takes a ticket and the living rank 0 answers it.
    """
    global _last_name
    if rank == 0:
        name = uuid.uuid4().hex[:12]

        def all_answered() -> bool:
            first, last = store.add("answered", 0), store.add("tickets", 0)
            if last > first:
                tickets = [f"ticket/{number}" for number in range(first + 1, last + 1)]
                store.multi_set(tickets, [name] * len(tickets))
                store.set("answered", str(last))
            return store.add(f"joined/{name}", 0) >= size - 1

        _wait(all_answered, timeout, "not every rank has come")
        return name
    ticket = name = ""

    def answered() -> bool:
        nonlocal ticket, name
        ticket = ticket or f"ticket/{store.add('tickets', 1)}"
        if not store.check([ticket]):
            return False
        name, ticket = store.get(ticket)[:32].decode(errors="replace"), ""
        return name != _last_name  # or rank 0 is still seeing others into the group that we left

    _wait(answered, timeout, "rank 0 has not come")
    store.add(f"joined/{name}", 1)
    _last_name = name
    return name


def _never_free_in_child() -> None:
    for inherited in _served, _connections:
        stores.leak(inherited.copy())
        inherited.clear()


os.register_at_fork(after_in_child=_never_free_in_child)
