"""A rank's place in a new group, and the store and the keys that the group gets."""

import math
import os
import socket
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from adjourn._control import store_client
from adjourn._control.connections import StoreError
from adjourn._control.store_client import StoreClient, StoreLog
from adjourn._group import launcher_client
from adjourn._group.connect import naming, reach, script_store
from adjourn._group.connect.rank_info import RankInfo, locate
from adjourn._group.launcher_client import LauncherClient
from adjourn._model.cause import AdjournError
from adjourn._model.timeouts import STORE_AFTER_FAILURE_SECONDS, Timeouts
from adjourn._torch import stores, world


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
    group_timeout: float
    scripts_store: reach.Address | None = None  # that of a TCPStore which is not the launcher's

    @property
    def patience(self) -> float:
        """How long a rank that has finished waits for a store that is silent, and may be paused."""
        if self.launcher:
            return math.inf  # it ends its ranks if the store's node is lost
        if self.timeouts.hang:
            return self.timeouts.store_while_running
        return self.timeouts.store if self.timeouts.is_exact else self.group_timeout

    @property
    def log_while_running(self) -> StoreLog:
        seconds = math.inf if self.launcher else self.timeouts.store_while_running
        return self.log.with_timeout(seconds)

    def is_first_on_host(self, name: str) -> bool:
        """For a warning that each machine prints once."""
        store = self.log.store.with_timeout(STORE_AFTER_FAILURE_SECONDS)
        try:
            return store.claim(f"{name}/{socket.gethostname()}")
        except StoreError:  # the job has failed or ended, which matters more
            return False

    def close(self) -> None:
        """Drop the connection now, and not whenever the collector finds whoever holds us."""
        if not reach.is_kept(self.log.store):
            self.log.store.close(seconds=0.1)


def connect(
    arguments: dict[str, Any],
    close_timeout: float | None,
    hang_timeout: float | None,
    for_script: bool,
) -> tuple[Connection, dist.Store | None]:
    """Also gives the store for torch's init, or None if the default group exists already."""
    reach.forget_if_closed()
    is_new = world.default() is None
    if is_new:
        info, timeout = _rank_and_timeout(arguments)
        backend = str(arguments.get("backend")).lower()
    else:
        info = locate({"rank": dist.get_rank(), "world_size": dist.get_world_size()}, os.environ)
        backend, timeout = dist.get_backend(), world.default_timeout(None)
    launcher = None if is_new and backend == "fake" else _launcher_for(info.size)
    timeouts = launcher.config.timeouts if launcher else Timeouts()
    timeouts = replace(timeouts, hang=hang_timeout or timeouts.hang)
    if close_timeout:
        timeouts = replace(timeouts, close=close_timeout, is_exact=True)
    place, seconds = (info.rank, info.size, info.local_rank), timeout.total_seconds()
    # A fake group's other ranks are pretended, and an MPI group has no store to talk through.
    if not launcher and (backend == "fake" or (backend == "mpi" and not is_new)):
        log = StoreLog(StoreClient.over(dist.HashStore(), timeouts.store), "alone", 1)
        connection = Connection(*place, log, timeouts, None, False, seconds)
        return connection, (arguments.get("store") or dist.HashStore()) if is_new else None

    if launcher:
        config = launcher.config
        root = reach.client_for((config.host, config.port), None, seconds)
        generation = store_client.next_generation(root, config.rank)
        log = StoreLog.of_generation(root, generation, info.size)
        name, serves, scripts = f"{config.attempt}.{generation}", False, None
        store, has_own_keys = None, True
        if for_script:
            found = script_store.find(info, arguments, config, log, root, timeout)
            store, has_own_keys = found.store, script_store.needs_fresh_keys(found, log, root)
            scripts = None if found.is_launchers else stores.address(store)
            log.trusts_exits = found.is_launchers
        elif is_new:
            store = reach.store_for(info, arguments, launcher, timeout)[1]
        log.store.join(script_store.GUARDED, {info.rank: ""})
    else:
        address, store = (
            reach.store_for(info, arguments, None, timeout)
            if is_new
            else (None, world.default_store())
        )
        root = reach.client_for(address, store, seconds)
        name = naming.agree_on_name(
            root.within(f"naming/{info.job}"), info.rank, info.size, timeout
        )
        log, has_own_keys, scripts = StoreLog(root, name, info.size), True, None
        serves = (
            reach.serves(address)
            if address
            else info.rank == 0 or stores.is_served_here(stores.address(store))
        )
    log = log.with_timeout(timeouts.store)
    connection = Connection(*place, log, timeouts, launcher, serves, seconds, scripts)
    if is_new and has_own_keys:
        store = dist.PrefixStore(f"adjourn/{name}/group", store)
    return connection, store if is_new else None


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
