"""Gloo, whose own `abort()` does nothing (torch 2.7 to 2.16)."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from adjourn._os import network, sync, threads
from adjourn._os.threads import Task, is_runnable, poll, signal_thread
from adjourn._torch import flight_recorder, stores
from adjourn._torch.backends.base import Backend

_UNUSED_TAG = 0x7AD10000
_MAX_DUMMIES = 64
_DUMMY_TIMEOUT = timedelta(seconds=5)
_QUIET_NANOSECONDS = 100_000  # of CPU time in a millisecond


class Gloo(Backend):
    aborts_only_when_quiet = True  # a send that is under way when its connection closes never ends

    def __init__(self) -> None:
        self._started: set[int] = set()  # the threads that appeared while a group was being made

    def includes(self, native: Any) -> bool:
        return isinstance(native, getattr(dist, "ProcessGroupGloo", ()))

    def recorder(self, native: Any) -> str | None:
        return flight_recorder.GLOO

    @contextlib.contextmanager
    def around_creation(self, backend_argument: str) -> Iterator[None]:
        before = _threads()
        yield
        if _may_mean_gloo(backend_argument):
            unrelated = before - self._started
            self._started = _threads() - unrelated

    def is_quiet(self) -> bool:
        """Known on Linux alone."""
        threads = _threads_named(b"gloo") or self._started  # they have no names in torch 2.9

        def cpu_nanoseconds() -> int:
            return sum(int(_read(each, "schedstat").partition(b" ")[0] or 0) for each in threads)

        before = cpu_nanoseconds()
        sync.sleep(0.001)
        was_idle = cpu_nanoseconds() - before < _QUIET_NANOSECONDS
        return was_idle and not any(map(is_runnable, threads))

    def may_move_data(self, store_port: int | None) -> bool:
        """A slow link leaves the threads idle, but then the peer has yet to acknowledge data."""
        is_tcp = os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP").startswith("TCP")
        if not (is_tcp and os.path.exists("/proc/self/schedstat")):  # gVisor reports no queues
            return True

        def is_still() -> bool:
            return self.is_quiet() and not network.is_sending(store_port) and self.is_quiet()

        return not poll(is_still, 0.05, 0.002)  # an idle event loop wakes up every 10 ms

    def wake(self, natives: Sequence[Any]) -> None:
        """Gloo waits for a turn of its event loop, up to 10 ms, for each connection that it closes.

        A signal makes the loop turn.
        """
        closing = Task(lambda: list(map(_close_connections, natives)), or_inline=True)
        loops, pause = _threads_named(b"gloo_tcp_loop"), 0.0005
        while not closing.wait(pause):
            pause = min(pause * 1.02, 0.1)
            if number := threads.spare_signal():
                for loop in loops:
                    signal_thread(loop, number)
        closing.result(0)

    def can_release_creation(self, backend_argument: str) -> bool:
        return _may_mean_gloo(backend_argument)

    def release_creation(self, store: Any, group: str, size: int) -> list[Task[Any]]:
        """The constructor waits for every member. So a dummy joins for each that is missing."""
        store = dist.PrefixStore("cpu/", dist.PrefixStore(f"{group}/", stores.another(store)))

        def join_as(rank: int) -> Any:
            create: Any = dist.ProcessGroupGloo
            return create(stores.another(store), rank, size, _DUMMY_TIMEOUT)

        tasks: list[Task[Any]] = []
        for rank in range(size):
            if len(tasks) < _MAX_DUMMIES and not store.check([f"0/{rank}"]):
                if store.add(f"adjourn/dummy/{rank}", 1) == 1:
                    tasks.append(Task(functools.partial(join_as, rank)))
        return tasks


def _may_mean_gloo(backend_argument: str) -> bool:
    return "gloo" in backend_argument or backend_argument == "undefined"


def _read(thread: int, name: str) -> bytes:
    try:
        with open(f"/proc/self/task/{thread}/{name}", "rb", buffering=0) as file:
            return file.read(1024)
    except OSError:
        return b""  # the thread has ended


def _threads() -> set[int]:
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return set()  # not Linux, or no descriptor is free


def _threads_named(name: bytes) -> set[int]:
    return {thread for thread in _threads() if name in _read(thread, "comm")}


def _close_connections(native: Any) -> None:
    """Let a receive time out, upon which gloo closes every connection of that context."""
    contexts = len(getattr(native.options, "_devices", ())) or 1
    peers = [rank for rank in range(native.size()) if rank != native.rank()]
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + contexts):
        for peer in peers:
            try:
                buffer = torch.empty(1, device="cpu")
                native.recv([buffer], peer, tag).wait(timedelta(milliseconds=1))
            except RuntimeError as error:
                # A peer that has already gone fails the receive without closing the others.
                if "Timed out" in str(error) or "pair closure" in str(error):
                    break
