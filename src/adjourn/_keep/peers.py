"""The ranks that keep one state: what they tell each other in `keep()`, and their connections."""

import json
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from adjourn._group import process
from adjourn._group.device import fence
from adjourn._keep import choice, pickling, transfer
from adjourn._keep.memory import Memory
from adjourn._os import network, threads
from adjourn._torch import devices


def place() -> tuple[int, int]:
    """The rank and the world size."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def gather(value: Any, device: Any) -> list[Any]:
    """Every rank's value. It travels as JSON, since `all_gather_object` unpickles anything."""
    data, size = json.dumps(value).encode(), place()[1]
    if size == 1:
        return [json.loads(data)]
    if "gloo" in dist.get_backend_config():
        device = "cpu"

    def from_all(tensor: Any) -> list[Any]:
        parts = [torch.empty_like(tensor, device=device) for _ in range(size)]
        dist.all_gather(parts, tensor.to(device))
        whole = torch.stack(parts).cpu()
        fence.raise_if_up()
        return list(whole)

    longest = max(each.item() for each in from_all(torch.tensor([len(data)], device="cpu")))
    padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
    return [json.loads(bytes(pickling.bytes_of(each))) for each in from_all(padded)]


def _store_host() -> str:
    launcher = process.guards and process.guards[0].launcher
    return launcher.config.host if launcher else os.environ.get("MASTER_ADDR", socket.gethostname())


def _own_address() -> str:
    """On the route to the store."""
    try:
        return network.address_towards(_store_host())
    except OSError:
        return network.LOOPBACK


class Peers:
    """Making this is a collective. `facts` has the value that each rank has given."""

    def __init__(self, memory: Memory, used: set[Any], facts: Any) -> None:
        self.rank, self.size = place()
        self._memory = memory
        self._device = min(used, key=str, default=None) or (self.size > 1 and devices.of_world())
        address = _own_address() if self.size > 1 else network.LOOPBACK
        secret = [os.urandom(16).hex(), time.time_ns()] if self.rank == 0 else None
        answers = self.gather([memory.name, socket.gethostname(), address, secret, facts])
        names, hosts, self._addresses, secrets, self.facts = map(list, zip(*answers, strict=True))
        self._token, self.time_ns = bytes.fromhex(secrets[0][0]), int(secrets[0][1])
        first: dict[str, int] = {}
        self.holders = [first.setdefault(name, rank) for rank, name in enumerate(names)]
        self.holder = self.holders[self.rank]
        self.hosts = [f"{host} {at}" for host, at in zip(hosts, self._addresses, strict=True)]
        self.mirrors = choice.mirrors(self.hosts, self.holders)
        self.ports: list[int] = []
        self.server: transfer.Server | None = None

    def gather(self, value: Any) -> list[Any]:
        return gather(value, self._device)

    def serve(self, say: Callable[[str], None]) -> int:
        """Gives the port, or 0 if all ranks share one memory."""
        if self.mirrors is None:
            return 0
        host = self._addresses[self.rank]
        is_one_machine = all(map(network.is_loopback, self._addresses))
        if network.is_loopback(host) and not is_one_machine:
            host = "localhost"  # so that it listens wherever the other nodes reach the store
        try:
            self.server = transfer.Server(self._memory, host, self._token, say)
        except (OSError, threads.ThreadStartError) as error:
            say(f"a rank cannot exchange state with other nodes ({error})")
            return 0
        return int(self.server.port)

    def connect(self, rank: int, is_moot: Callable[[], bool]) -> transfer.Client:
        host = self._addresses[rank]
        if network.is_loopback(host) and not network.is_loopback(self._addresses[self.rank]):
            host = _store_host()
        return transfer.Client((host, self.ports[rank]), self._token, is_moot)
