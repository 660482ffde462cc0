"""The store for an unchanged script's init.

Some members of its group may have no guard: a rank that has run exec, or a process that is not the
job's. So we use the store and the keys that torch would, wherever those can work.
"""

import os
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from adjourn._control.store_client import StoreClient, StoreLog
from adjourn._control.variables import RankConfig
from adjourn._group.connect import reach
from adjourn._group.connect.rank_info import RankInfo
from adjourn._os import network, threads
from adjourn._torch import stores

_LAUNCHERS, _OTHER = "launcher's", "other"
GUARDED = "guarded"  # the list of the ranks that have a guard in one generation


class Found(NamedTuple):
    store: dist.Store  # with torch's own prefix
    is_launchers: bool
    is_new: bool  # no earlier group has left keys in it


class NotTheJobs(Exception):
    """The job's other ranks are in another group than this one."""

    def __init__(self, store: dist.Store) -> None:
        self.store = store


def find(
    info: RankInfo,
    arguments: dict[str, Any],
    config: RankConfig,
    log: StoreLog,
    root: StoreClient,
    timeout: timedelta,
) -> Found:
    is_launchers = _means_launchers(info, config, log.store, timeout)
    if is_launchers:
        store = reach.connection_to((config.host, config.port), timeout)
    else:
        store = arguments.get("store") or _rendezvous(info, arguments, timeout)
    if info.scheme:
        store = dist.PrefixStore("default_pg", store)
    try:
        identity = f"{config.attempt}/{os.urandom(8).hex()}"
        if is_launchers:
            identity = f"{config.attempt}/{_LAUNCHERS}"
        else:
            identity = store.compare_set("adjourn/identity", "", identity).decode()
    except RuntimeError:  # a store that is written in Python need not have that method
        raise NotTheJobs(store) from None
    if log.store.set_once("identity", identity) != identity.encode():
        raise NotTheJobs(store)
    first_use = root.set_once(f"first use/{identity}", str(log.generation))
    attempt = identity.partition("/")[0]
    is_stale = attempt.isdigit() and int(attempt) < config.attempt
    return Found(store, is_launchers, first_use == str(log.generation).encode() and not is_stale)


def needs_fresh_keys(found: Found, log: StoreLog, root: StoreClient) -> bool:
    """Torch trips over the keys of an earlier group. Others help only if all ranks use them."""
    if found.is_new:
        return False
    earlier = StoreLog.of_generation(root, log.generation - 1, log.size).store
    all_have_guards = log.generation == 0 or earlier.is_complete(GUARDED, log.size)
    return log.store.set_once("fresh keys", str(all_have_guards)) == b"True"


def names_launchers(info: RankInfo, config: RankConfig) -> bool:
    if info.scheme not in ("env", "tcp") or not info.host or info.port != config.port:
        return False
    are_local = network.is_loopback(info.host) and network.is_loopback(config.host)
    return are_local or info.host in (config.host, config.master_addr)


def _means_launchers(
    info: RankInfo, config: RankConfig, shared: StoreClient, timeout: timedelta
) -> bool:
    """If all ranks name one address and nobody listens there, torch would wait in vain."""
    if info.scheme not in ("env", "tcp") or not reach.is_agents_store():
        return False
    if not info.host or info.port is None:
        return False
    host, port = info.host, info.port
    if names_launchers(info, config):
        return True
    shared.join("addresses", {info.rank: f"{host}:{port}"})

    def decided() -> bytes | None:
        named = shared.members("addresses") if shared.count("addresses") >= info.size else {}
        if len(named) == info.size and len(set(named.values())) == 1:
            return shared.set_once("store", _OTHER if network.accepts(host, port) else _LAUNCHERS)
        return shared.set_once("store", _OTHER) if network.accepts(host, port) else None

    if not threads.poll(decided, timeout.total_seconds(), 0.25):
        raise dist.DistNetworkError(
            f"no store is listening at {host}:{port} after {timeout.total_seconds():g} s. Under a "
            "launcher, torch starts none there. Leave MASTER_ADDR and MASTER_PORT as they were."
        )
    return shared.get("store") == _LAUNCHERS.encode()


def _rendezvous(info: RankInfo, arguments: dict[str, Any], timeout: timedelta) -> dist.Store:
    """As in torch's init."""
    numbers = arguments.get("rank", -1), arguments.get("world_size", -1)
    method = arguments.get("init_method") or "env://"
    store = next(dist.rendezvous(method, *numbers, timeout=timeout))[0]
    store.set_timeout(timeout)
    if (address := stores.address(store)) and info.rank == 0 and not reach.is_agents_store():
        reach.keep_serving(address[1], store)
    return store
