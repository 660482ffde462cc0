"""Finds the store on which a new group meets, and gives the group keys that no other has used.

Torch's init would read the addresses that an earlier group has left in the store. So each group
gets a prefix: under a launcher from its generation, which counts the groups that a rank has opened,
and otherwise from a random name that rank 0 hands out. Our own keys are sealed: with the seal that
the launcher gives, or else with the user's secret if all ranks have the same.

An unchanged script's group may have members without a guard: a rank that has run exec, or a process
that is not the job's. So for that we use the store and the keys that torch would, wherever those
can work.

`connect`, at the end, is the entry point. It runs on the thread that opens the group, and blocks
for the rendezvous.
"""

import errno
import math
import os
import socket
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from adjourn._control import secret, store_client
from adjourn._control.connections import StoreError
from adjourn._control.store_client import StoreClient, StoreLog
from adjourn._control.variables import SECRET_VARIABLE, RankConfig
from adjourn._group import launcher_client
from adjourn._group.launcher_client import LauncherClient
from adjourn._group.rank_info import RankInfo, locate
from adjourn._model.cause import AdjournError
from adjourn._model.timeouts import STORE_AFTER_FAILURE_SECONDS, Timeouts
from adjourn._os import console, files, network, threads
from adjourn._os.seal import PUBLIC, Seal
from adjourn._os.threads import poll
from adjourn._torch import stores, world

Address = tuple[str, int]

# The stores that this process serves, by port. Each lives as long as the process. With a new server
# for each group, a fast peer would connect to the previous group's.
_served: dict[int, dist.Store] = {}
# Connections are kept too, since each new one costs a reverse DNS lookup, which can stall.
_for_torch: dict[Address, dist.Store] = {}
_clients: dict[Address, StoreClient] = {}
# A spare descriptor, opened with the first client. If the script has closed it, as by closing all
# descriptors, it has closed the kept connections too.
_sentinel: files.WatchedDescriptor | None = None

_LAUNCHERS_STORE, _OTHER_STORE = "launcher's", "other"
GUARDED = "guarded"  # the list of the ranks that have a guard in one generation


def is_agents_store() -> bool:
    """Whether the environment tells torch that a launcher serves the store, and no rank."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def store_for(
    info: RankInfo, arguments: dict[str, Any], launcher: LauncherClient | None, timeout: timedelta
) -> tuple[Address | None, dist.Store]:
    """Returns the store that the library's init arguments name, and starts its server if need be.

    Its address comes first, or None unless it is a TCPStore to which we keep connections.
    """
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
    """Returns a connection for torch's own use. It is kept for later groups at this address."""
    store = _for_torch[address] = _live_connection(address, timeout)
    store.set_timeout(timeout)
    return store


def _live_connection(address: Address, timeout: timedelta) -> dist.Store:
    """Returns a connection that works. The last group's may have been dropped while it was idle."""
    if address not in _for_torch:
        return stores.connect(*address)
    client = StoreClient.over(_for_torch[address], timeout.total_seconds())
    try:
        return client.live_store()
    finally:
        client.close()


def client_for(address: Address | None, store: dist.Store | None, seconds: float) -> StoreClient:
    """Returns a client for adjourn's own requests, on another connection than torch's."""
    global _sentinel
    if address is None:
        return StoreClient.over(stores.another(store), seconds)
    _sentinel = _sentinel or files.WatchedDescriptor(socket.socket(socket.AF_UNIX).detach())
    if address not in _clients:
        _clients[address] = StoreClient.over(stores.connect(*address), seconds)
    return _clients[address].with_timeout(seconds)


def _wait_for_server(info: RankInfo, agent_serves: bool, timeout: timedelta) -> Address:
    """Waits until the store's server listens. Rank 0 starts it, unless a launcher has."""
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
    wait_in_store(
        lambda: network.accepts(host, port), timeout, f"no store is listening at {host}:{port}"
    )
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


def wait_in_store(ready: Callable[[], object], timeout: timedelta, complaint: str) -> None:
    """Polls until `ready`. After `timeout`, raises an AdjournError that begins with `complaint`."""
    if not poll(ready, timeout.total_seconds(), longest_pause=0.25):
        raise AdjournError(
            f"{complaint} after {timeout.total_seconds():g} s. Check that every rank has started "
            "and reaches process_group()."
        )


def serves(address: Address | None) -> bool:
    """Whether this process serves the store at this address."""
    return address is not None and address[1] in _served


def keep_serving(port: int, store: dist.Store) -> None:
    """Keeps a server that torch has started alive for as long as this process lives."""
    _served.setdefault(port, store)


def is_kept(client: StoreClient) -> bool:
    """Whether this client's connections are kept for later groups, and so must not be closed."""
    return any(client.connections is kept.connections for kept in _clients.values())


def forget_if_closed() -> None:
    """Abandons the kept connections if the script has closed their file descriptors.

    Those numbers may be the script's own files by now, which we must neither use nor close.
    """
    if _sentinel and _sentinel.is_lost():
        _never_free()


def _never_free() -> None:
    """Forgets the kept stores without running their destructors."""
    global _sentinel
    _sentinel = None
    for kept in _served, _for_torch, _clients:
        stores.leak(kept.copy())
        kept.clear()


os.register_at_fork(after_in_child=_never_free)


_last_group_name = ""  # of the group that this process has last joined
_has_said_unsealed = False


def _agree_on_seal(
    store: StoreClient, rank: int, size: int, timeout: timedelta
) -> tuple[str, Seal]:
    """Returns the name and the seal of a new group that has no launcher."""
    global _has_said_unsealed
    if size == 1:
        return uuid.uuid4().hex[:12], Seal.random()
    own = secret.find()
    name = _agree_on_name(store, rank, size, timeout, own.seal)
    key, seal = f"sealed/{name}", own.seal.derive(name)
    if rank == 0:
        proofs = {*store.members(f"joined/{name}").values()}
        store.set({key: str(proofs == {own.seal.tag(name).hex().encode()})})
    wait_in_store(lambda: store.get(key), timeout, "not every rank has joined")
    if store.get(key) == b"True":
        return name, seal
    if own.is_required:
        raise AdjournError(f"not all ranks have this {SECRET_VARIABLE}. {secret.HOW_TO_SHARE}.")
    if rank == 0 and not _has_said_unsealed:
        _has_said_unsealed = True
        console.say(
            "note: the ranks share no secret, so others on the network can read why they fail, "
            f"and end them. {secret.HOW_TO_SHARE}."
        )
    return name, PUBLIC


def _agree_on_name(store: StoreClient, rank: int, size: int, timeout: timedelta, own: Seal) -> str:
    """Returns a random name for a new group's keys, the same on every rank.

    The store may hold the keys of dead processes, as it does after torchrun restarts. No counter
    survives that, so each rank takes a ticket and the living rank 0 answers it. Each then joins a
    list, with a proof of the secret that it has.
    """
    global _last_group_name
    if rank == 0:
        name = uuid.uuid4().hex[:12]

        def all_have_joined() -> bool:
            first, last = int(store.get("answered") or 0), store.count("tickets")
            if last > first:
                answers = {f"ticket/{number}": name for number in range(first + 1, last + 1)}
                store.set({**answers, "answered": str(last)})
            return store.is_complete(f"joined/{name}", size - 1)

        wait_in_store(all_have_joined, timeout, "not every rank has joined")
        return name
    ticket = name = ""

    def has_name() -> bool:
        nonlocal ticket, name
        ticket = ticket or f"ticket/{store.take_number('tickets')}"
        if (answer := store.get(ticket)) is None:
            return False
        name, ticket = answer[:32].decode(errors="replace"), ""
        # With the same name, rank 0 is still admitting others to the group that we have left.
        return name != _last_group_name

    wait_in_store(has_name, timeout, "rank 0 has not joined")
    store.join(f"joined/{name}", {rank: own.tag(name).hex()})
    _last_group_name = name
    return name


class ScriptStore(NamedTuple):
    """The store that an unchanged script's own init would use."""

    store: dist.Store  # with torch's own prefix
    is_launchers: bool
    is_new: bool  # no earlier group has left keys in it


class NotTheJobsGroup(Exception):
    """Raised if the job's other ranks are in another group than this one, which gets no guard.

    `store` is the one for torch's init, since the rendezvous has been made by then.
    """

    def __init__(self, store: dist.Store) -> None:
        self.store = store


def find_script_store(
    info: RankInfo,
    arguments: dict[str, Any],
    config: RankConfig,
    log: StoreLog,
    root: StoreClient,
    timeout: timedelta,
) -> ScriptStore:
    """Makes the rendezvous for an unchanged script's init, and returns its store.

    The ranks compare an identity of that store through the launcher's. One that has reached another
    store than the first rank did raises `NotTheJobsGroup`.
    """
    is_launchers = _should_use_launchers_store(info, config, log.store, timeout)
    if is_launchers:
        store = connection_to((config.host, config.port), timeout)
    else:
        store = arguments.get("store") or _rendezvous(info, arguments, timeout)
    if info.scheme:
        store = dist.PrefixStore("default_pg", store)
    try:
        identity = f"{config.attempt}/{os.urandom(8).hex()}"
        if is_launchers:
            identity = f"{config.attempt}/{_LAUNCHERS_STORE}"
        else:
            identity = store.compare_set("adjourn/identity", "", identity).decode()
    except RuntimeError:  # a store that is written in Python need not have that method
        raise NotTheJobsGroup(store) from None
    if log.store.set_once("identity", identity) != identity.encode():
        raise NotTheJobsGroup(store)
    first_use = root.set_once(f"first use/{identity}", str(log.generation))
    attempt = identity.partition("/")[0]
    is_stale = attempt.isdigit() and int(attempt) < config.attempt
    return ScriptStore(
        store, is_launchers, first_use == str(log.generation).encode() and not is_stale
    )


def needs_fresh_keys(found: ScriptStore, log: StoreLog, root: StoreClient) -> bool:
    """Whether a script's group gets a prefix of its own. All ranks get the same answer.

    Torch trips over the keys of an earlier group. But a prefix helps only if all members use it, so
    the previous group must have had a guard on every rank.
    """
    if found.is_new:
        return False
    earlier = StoreLog.of_generation(root, log.generation - 1, log.size).store
    all_have_guards = log.generation == 0 or earlier.is_complete(GUARDED, log.size)
    return log.store.set_once("fresh keys", str(all_have_guards)) == b"True"


def names_launchers_store(info: RankInfo, config: RankConfig) -> bool:
    """Whether the init's address is that of the launcher's store, under any of its known names."""
    if info.scheme not in ("env", "tcp") or not info.host or info.port != config.port:
        return False
    are_local = network.is_loopback(info.host) and network.is_loopback(config.host)
    return are_local or info.host in (config.host, config.master_addr)


def _should_use_launchers_store(
    info: RankInfo, config: RankConfig, shared: StoreClient, timeout: timedelta
) -> bool:
    """Whether a script's init should meet on the launcher's store.

    That is so if it names that store, and also if all ranks name one other address where nobody
    listens. Torch starts no server there under a launcher, and would wait in vain.
    """
    if info.scheme not in ("env", "tcp") or not is_agents_store():
        return False
    if not info.host or info.port is None:
        return False
    host, port = info.host, info.port
    if names_launchers_store(info, config):
        return True
    shared.join("addresses", {info.rank: f"{host}:{port}"})

    def decided() -> bytes | None:
        named = shared.members("addresses") if shared.count("addresses") >= info.size else {}
        if len(named) == info.size and len(set(named.values())) == 1:
            return shared.set_once(
                "store", _OTHER_STORE if network.accepts(host, port) else _LAUNCHERS_STORE
            )
        return shared.set_once("store", _OTHER_STORE) if network.accepts(host, port) else None

    if not threads.poll(decided, timeout.total_seconds(), 0.25):
        raise dist.DistNetworkError(
            f"no store is listening at {host}:{port} after {timeout.total_seconds():g} s. Under a "
            "launcher, torch starts none there. Leave MASTER_ADDR and MASTER_PORT as they were."
        )
    return shared.get("store") == _LAUNCHERS_STORE.encode()


def _rendezvous(info: RankInfo, arguments: dict[str, Any], timeout: timedelta) -> dist.Store:
    """Makes the rendezvous as torch's init would, and returns the store."""
    numbers = arguments.get("rank", -1), arguments.get("world_size", -1)
    method = arguments.get("init_method") or "env://"
    store = next(dist.rendezvous(method, *numbers, timeout=timeout))[0]
    store.set_timeout(timeout)
    if (address := stores.address(store)) and info.rank == 0 and not is_agents_store():
        keep_serving(address[1], store)
    return store


@dataclass(frozen=True)
class GroupConnection:
    """This rank's numbers in one group, and its connections to the store and to the launcher."""

    rank: int
    size: int
    local_rank: int
    log: StoreLog
    timeouts: Timeouts
    launcher: LauncherClient | None
    serves_store: bool  # it may do so, and then the others need this process to stay
    group_timeout: float
    scripts_store: Address | None = None  # of the script's TCPStore, if not the launcher's

    @property
    def store_silence_seconds(self) -> float:
        """How long a rank that has finished waits for a store that is silent, and may be paused."""
        if self.launcher:
            return math.inf  # it ends its ranks if the store's node is lost
        if self.timeouts.hang:
            return self.timeouts.store_while_running
        return self.timeouts.store if self.timeouts.is_user_set else self.group_timeout

    @property
    def log_while_running(self) -> StoreLog:
        """The log with the timeout for a healthy rank, which training does not depend on.

        There is no limit under a launcher, which judges a silent store itself, or without a hang
        timeout.
        """
        seconds = math.inf if self.launcher else self.timeouts.store_while_running
        return self.log.with_timeout(seconds)

    def is_first_on_host(self, name: str) -> bool:
        """Whether this rank is the first on its machine to ask, for a warning printed once."""
        store = self.log.store.with_timeout(STORE_AFTER_FAILURE_SECONDS)
        try:
            return store.claim(f"{name}/{socket.gethostname()}")
        except StoreError:  # the job has failed or ended, which matters more
            return False

    def close(self) -> None:
        """Closes the store connection now, and not at a garbage collection, unless it is kept."""
        if not is_kept(self.log.store):
            self.log.store.close(seconds=0.1)


def connect(
    arguments: dict[str, Any],
    close_timeout: float | None,
    hang_timeout: float | None,
    is_implicit: bool,
) -> tuple[GroupConnection, dist.Store | None]:
    """Meets the other ranks, and returns the connection and the store for torch's init.

    That store is None if the default group exists already, and is only borrowed.
    """
    forget_if_closed()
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
        timeouts = replace(timeouts, close=close_timeout, is_user_set=True)
    place, seconds = (info.rank, info.size, info.local_rank), timeout.total_seconds()
    # A fake group's other ranks are pretended, and an MPI group has no store to talk through.
    if not launcher and (backend == "fake" or (backend == "mpi" and not is_new)):
        log = StoreLog(StoreClient.over(dist.HashStore(), timeouts.store), "alone", 1)
        connection = GroupConnection(*place, log, timeouts, None, False, seconds)
        return connection, (arguments.get("store") or dist.HashStore()) if is_new else None

    if launcher:
        config = launcher.config
        root = client_for((config.host, config.port), None, seconds).with_seal(launcher.seal())
        generation = store_client.next_generation(root, config.rank)
        log = StoreLog.of_generation(root, generation, info.size)
        name, is_server, scripts = f"{config.attempt}.{generation}", False, None
        store, has_own_keys = None, True
        if is_implicit:
            found = find_script_store(info, arguments, config, log, root, timeout)
            store, has_own_keys = found.store, needs_fresh_keys(found, log, root)
            scripts = None if found.is_launchers else stores.address(store)
            log.trusts_exits = found.is_launchers
        elif is_new:
            store = store_for(info, arguments, launcher, timeout)[1]
        log.store.join(GUARDED, {info.rank: ""})
    else:
        address, store = (
            store_for(info, arguments, None, timeout) if is_new else (None, world.default_store())
        )
        root = client_for(address, store, seconds)
        name, seal = _agree_on_seal(root.within(f"naming/{info.job}"), *place[:2], timeout)
        log, has_own_keys, scripts = StoreLog(root.with_seal(seal), name, info.size), True, None
        is_server = (
            serves(address)
            if address
            else info.rank == 0 or stores.is_served_here(stores.address(store))
        )
    log = log.with_timeout(timeouts.store)
    connection = GroupConnection(*place, log, timeouts, launcher, is_server, seconds, scripts)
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
    """Returns the launcher's client, if there is one and the group is as large as its job."""
    launcher = launcher_client.find()
    return launcher if launcher and launcher.config.size == size else None
