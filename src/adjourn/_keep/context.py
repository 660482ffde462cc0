"""Connects one call of `keep()` to what surrounds it: the launcher, the guards and the other ranks.

This runs in a rank. `RankContext` knows whether the job has failed or may restart, and prints our
messages. `KeepGroup` knows which ranks share a memory and which mirror each other, and opens the
connections between them.
"""

import itertools
import json
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from adjourn._control import variables
from adjourn._control.messages import SecondCopyChanged
from adjourn._group import accelerator, async_raise, exceptions, launcher_client, process
from adjourn._keep import forecast, mirror, serialize
from adjourn._keep.placement import Placement, Sizes
from adjourn._keep.slots import Memory
from adjourn._model.cause import AdjournError
from adjourn._model.log_entries import Notice, RestoreNotice
from adjourn._os import console, network, threads
from adjourn._os.seal import PUBLIC, Seal
from adjourn._torch import devices, world


def rank_and_size() -> tuple[int, int]:
    """Returns this process's rank and the world size, which are 0 and 1 without a process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def device_for(used: set[Any]) -> Any:
    """Returns the device for `gather`: the first of the model's, or else the world group's."""
    return min(used, key=str, default=None) or (rank_and_size()[1] > 1 and devices.of_world())


def encoded(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def gather(value: Any, device: Any) -> list[Any]:
    """Returns every rank's value, in the order of the ranks. This is a collective.

    The values travel as JSON, since `all_gather_object` would unpickle anything. `device` is used
    only if the group has no gloo backend.
    """
    data, (rank, size) = encoded(value), rank_and_size()
    if size == 1:
        return [json.loads(data)]
    if "gloo" in dist.get_backend_config():
        device = "cpu"

    def summed(tensor: Any) -> Any:
        dist.all_reduce(tensor := tensor.to(device))
        tensor = tensor.cpu()
        accelerator.raise_if_fenced()
        return tensor

    # Each rank fills its own stretch of one buffer. An all-gather would pad all to the longest.
    lengths = torch.zeros(size, dtype=torch.int64, device="cpu")
    lengths[rank] = len(data)
    ends = [0, *summed(lengths).cumsum(0).tolist()]
    whole = torch.zeros(ends[-1], dtype=torch.uint8, device="cpu")
    serialize.bytes_of(whole)[ends[rank] : ends[rank + 1]] = data
    view = serialize.bytes_of(whole := summed(whole))
    return [json.loads(bytes(view[start:end])) for start, end in itertools.pairwise(ends)]


def _store_host() -> str:
    launcher = process.guards and process.guards[0].launcher
    return launcher.config.host if launcher else os.environ.get("MASTER_ADDR", socket.gethostname())


def _own_seal() -> Seal:
    """Returns the seal of this rank's store, which it has from its launcher or its group."""
    if launcher := launcher_client.find():
        return launcher.seal()
    return process.guards[0].connection.log.store.seal if process.guards else PUBLIC


def _own_address() -> str:
    """Returns this machine's address for kept state, which is empty if the user's choice has none.

    By default it is the one on the route to the store, or else the loopback address.
    """
    if interface := os.environ.get(variables.INTERFACE_VARIABLE):
        return network.address_of(interface)
    try:
        return network.address_towards(_store_host())
    except OSError:
        return network.LOOPBACK


class KeepGroup:
    """All ranks of one call of `keep()`, with their hosts, leaders and mirrors.

    Constructing it is a collective. The attribute `facts` then has the value that each rank has
    passed.
    """

    def __init__(self, memory: Memory, used: set[Any], facts: Any) -> None:
        self.rank, self.size = rank_and_size()
        self._memory = memory
        self._device = device_for(used)
        address = _own_address() if self.size > 1 else network.LOOPBACK
        run = [os.urandom(16).hex(), time.time_ns()] if self.rank == 0 else None
        seal = _own_seal() if self.size > 1 else PUBLIC
        own = memory.name, socket.gethostname(), address, run, seal.tag("keep").hex(), facts
        answers = map(list, zip(*self.gather(own), strict=True))
        names, hosts, self._addresses, runs, proofs, self.facts = answers
        if "" in self._addresses:
            raise AdjournError(
                f"keep(): {variables.INTERFACE_VARIABLE} names no interface with an address "
                f"on {hosts[self._addresses.index('')]}. Name one that `ip address` lists there."
            )
        # Where the ranks share no secret, the run's random name is one, short of a wiretap.
        self._seal = (seal if len(set(proofs)) == 1 else PUBLIC).derive(f"keep {runs[0][0]}")
        self.time_ns = int(runs[0][1])
        first: dict[str, int] = {}
        self.leaders = [first.setdefault(name, rank) for rank, name in enumerate(names)]
        self.leader = self.leaders[self.rank]
        self.hosts = [f"{host} {at}" for host, at in zip(hosts, self._addresses, strict=True)]
        self.placement = Placement(self.hosts, self.leaders, None)  # until the ranks know better
        self.mirrors = self.placement.mirrors
        self.ports: list[int] = []
        self.server: mirror.Server | None = None

    @property
    def sizes(self) -> list[Sizes]:
        """The expected sizes of each rank's copy."""
        return [Sizes(*each["sizes"]) for each in self.facts]

    def gather(self, value: Any) -> list[Any]:
        return gather(value, self._device)

    def serve(self, say: Callable[[str, str], None]) -> int:
        """Starts this rank's server for other nodes, and returns its port.

        Returns 0 if all ranks share one memory, or if the server cannot be started.
        """
        if self.mirrors is None:
            return 0
        host = self._addresses[self.rank]
        is_one_machine = all(map(network.is_loopback, self._addresses))
        if network.is_loopback(host) and not is_one_machine:
            host = "localhost"  # so that it listens wherever the other nodes reach the store
        try:
            config = variables.inherited_config()
            listener = network.listen_within(host, config.ports if config else (), True)
            self.server = mirror.Server(self._memory, listener, self._seal_of(self.rank), say)
        except (OSError, threads.ThreadStartError) as error:
            say(f"a rank cannot exchange state with other nodes ({error})", "")
            return 0
        return int(self.server.port)

    def _seal_of(self, rank: int) -> Seal:
        return self._seal.derive(f"server {rank}")

    def connect(self, rank: int, is_cancelled: Callable[[], bool]) -> mirror.Client:
        """Opens a connection to that rank's server."""
        host = self._addresses[rank]
        if network.is_loopback(host) and not network.is_loopback(self._addresses[self.rank]):
            host = _store_host()
        return mirror.Client((host, self.ports[rank]), self._seal_of(rank), is_cancelled)


class RankContext:
    """This rank's view of its job: its launcher and guards, any failure, and where to print."""

    def __init__(self) -> None:
        self.rank, self.size = rank_and_size()
        if world.default() is None and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            raise AdjournError("keep() needs the process group. Call it after the group's init.")
        self.guards = process.guards.copy()
        self.may_retry = any(guard.will_reopen for guard in self.guards)
        found = launcher_client.find()
        is_its_rank = found and (found.config.rank, found.config.size) == (self.rank, self.size)
        self.launcher = found if is_its_rank and found and found.is_accepted() else None
        self.job_folder = os.environ.get(variables.JOB_VARIABLE, "") if self.launcher else ""
        self.uses_device = bool(devices.used())
        self.is_closing = False
        self._warned: set[str] = set()

    def has_failed(self) -> bool:
        is_ended = self.launcher and self.launcher.cause
        return bool(is_ended) or any(guard.state.cause for guard in self.guards)

    def raise_if_failed(self) -> None:
        """Raises the job's failure, if one is known and no hold defers it.

        A request to stop is not raised, since the script may want to answer that in its own time.
        """
        if async_raise.hold.bound or (self.launcher and self.launcher.shutdown):
            return
        causes = [guard.state.cause for guard in self.guards if not guard.state.is_closing]
        for cause in filter(None, [*causes, self.launcher.cause if self.launcher else None]):
            if cause.kind != "interrupt":
                raise exceptions.for_cause(cause)

    @property
    def may_restart(self) -> bool:
        return self.may_retry or bool(self.launcher and self.launcher.config.may_restart)

    @property
    def longest_wait(self) -> float:
        """The seconds that one rank may wait for another before a timeout fails the job."""
        hangs = (guard.connection.timeouts.hang for guard in self.guards)
        return min([world.shortest_timeout(), *filter(None, hangs)])

    @property
    def grace(self) -> forecast.Grace | None:
        config = self.launcher and self.launcher.config
        return forecast.known_grace(bool(config), config.shutdown_timeout if config else None)

    @property
    def is_last_try(self) -> bool:
        """Whether neither a restart nor a retry would follow a failure of this attempt."""
        names = "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"
        used, allowed = (int(os.environ.get(name) or 0) for name in names)
        return not self.may_retry and used >= allowed

    def is_stopping(self) -> bool:
        """Whether the job has failed or has been asked to stop."""
        is_asked = self.launcher and self.launcher.shutdown
        return self.has_failed() or bool(is_asked) or any(each.is_stopping for each in self.guards)

    def say_once(self, text: str) -> None:
        """Prints a line on rank 0 only. Use it for what all ranks know."""
        if self.rank == 0:
            self._say(f"keep(): {text}", once=False)

    def say_restored(self, text: str, step: int, repeated: int) -> None:
        """Prints where the state came from, and tells the launcher how many steps are repeated."""
        if self.launcher:
            self.launcher.send(RestoreNotice(f"keep(): {text}", step, repeated))
        else:
            self.say_once(text)

    def say_second_copy(self, problem: str) -> None:
        """Warns that the state has no second copy or, without a `problem`, that it has again."""
        text = "keep(): the state has a second copy again"
        if problem:
            text = (
                f"warning: keep(): rank {self.rank}'s state has no second copy, since {problem}. "
                "If this node is lost meanwhile, the restart goes back further."
            )
        if self.launcher:
            self.launcher.send(SecondCopyChanged(text, is_missing=bool(problem)))
        else:
            console.announce(text)

    def say(self, text: str) -> None:
        """Prints what this rank has found out by itself. The launcher prints equal lines once."""
        is_news = text.startswith("not exact")
        self._say(f"keep(): {text}", once=bool(self.launcher) or not is_news)

    def warn(self, text: str, key: str = "") -> None:
        """Prints a warning, once for each `key`, or once for each text if there is no key."""
        if (key or text) not in self._warned:
            self._warned.add(key or text)
            self._say(f"warning: keep(): {text}", once=True)

    def _say(self, text: str, once: bool) -> None:
        if self.launcher:
            self.launcher.send(Notice(text, once))
        elif not once or os.environ.get("LOCAL_RANK", "0") == "0":
            console.announce(text)
