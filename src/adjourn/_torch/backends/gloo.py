"""Waking threads that are blocked in gloo, whose own `abort()` does nothing (torch 2.7 to 2.16)."""

import os
import signal
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from adjourn._os.threads import Task, is_runnable, signal_thread
from adjourn._torch import stores

_UNUSED_TAG = 0x7AD10000
_MAX_STAND_INS = 64
_STAND_IN_TIMEOUT = timedelta(seconds=5)


def is_gloo(backend: Any) -> bool:
    return isinstance(backend, getattr(dist, "ProcessGroupGloo", ()))


def _read(task: str, name: str) -> bytes:
    try:
        with open(f"/proc/self/task/{task}/{name}", "rb", buffering=0) as file:
            return file.read(1024)
    except OSError:
        return b""  # the thread has ended


def _threads(name: bytes) -> list[str]:
    tasks = os.listdir("/proc/self/task") if os.path.isdir("/proc/self/task") else []
    return [task for task in tasks if name in _read(task, "comm")]


def is_quiet() -> bool:
    """Whether gloo's threads move no data just now. Known on Linux alone."""
    tasks = _threads(b"gloo")

    def nanoseconds() -> int:
        return sum(int(_read(task, "schedstat").partition(b" ")[0] or 0) for task in tasks)

    before = nanoseconds()
    time.sleep(0.001)
    return nanoseconds() - before < 100_000 and not any(is_runnable(int(task)) for task in tasks)


def wake(backends: Iterable[Any]) -> None:
    """Gloo waits for a turn of its event loop, up to 10 ms, for each connection that it closes.

    A signal makes the loop turn. SIGURG is the one that an open group already uses.
    """
    closing = Task(lambda: list(map(_close_connections, backends)))
    loops, pause = _threads(b"gloo_tcp_loop"), 0.0005
    while not closing.wait(pause):
        pause = min(pause * 1.02, 0.1)
        for loop in loops:
            signal_thread(int(loop), signal.SIGURG)
    closing.result(0)


def _close_connections(backend: Any) -> None:
    """Let a receive time out, upon which gloo closes every connection of that context."""
    contexts = len(getattr(backend.options, "_devices", ())) or 1
    peers = [rank for rank in range(backend.size()) if rank != backend.rank()]
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + contexts):
        for peer in peers:
            try:
                buffer = torch.empty(1, device="cpu")
                backend.recv([buffer], peer, tag).wait(timedelta(milliseconds=1))
            except RuntimeError as error:
                # A peer that has already gone fails the receive without closing the others.
                if "Timed out" in str(error) or "pair closure" in str(error):
                    break


def stand_in(store: dist.Store, group: str, size: int) -> list[Task[Any]]:
    """Join a group that is being created, in the name of each member that will never come.

    Gloo's constructor waits for every member, and nothing else makes it return. The groups
    that the tasks give must be kept until it has.
    """
    store = dist.PrefixStore("cpu/", dist.PrefixStore(f"{group}/", stores.another(store)))
    tasks: list[Task[Any]] = []

    def join(rank: int) -> Task[Any]:
        create: Any = dist.ProcessGroupGloo
        return Task(lambda: create(stores.another(store), rank, size, _STAND_IN_TIMEOUT))

    for rank in range(size):
        if len(tasks) < _MAX_STAND_INS and not store.check([f"0/{rank}"]):
            if store.add(f"adjourn/stand-in/{rank}", 1) == 1:
                tasks.append(join(rank))
    return tasks
