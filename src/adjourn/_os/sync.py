"""Locks, flags, queues and sleeps for adjourn's own threads, in any of its processes.

Unlike the standard library's, they stay real under gevent, and flags and queues time their waits on
`clock`. No timed wait may use `queue.SimpleQueue`. Before Python 3.13, its `get` waits for ever if
a signal interrupts it and it resumes after its timeout, and a rank's main thread gets signals at
each failure.
"""

import collections
import contextlib
import os
import queue
import select
import socket
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from adjourn._os import clock, internals

T = TypeVar("T")

RLock: Callable[[], contextlib.AbstractContextManager[Any]] = internals.real_thread.RLock
sleep: Callable[[float], None] = internals.unpatched(time).sleep
poller: Callable[[], Any] = internals.unpatched(select).poll


class _Waiter:
    """Lets one thread sleep until another wakes it. A wake-up that comes first is not lost."""

    def __init__(self) -> None:
        self._lock = internals.real_thread.allocate_lock()
        self._lock.acquire()

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has been woken already
            self._lock.release()

    def wait(self, seconds: float | None) -> bool:
        """Sleeps until it is woken. Returns False if `seconds` have passed on `clock` first."""
        if seconds is None:
            return bool(self._lock.acquire())
        due = clock.now() + seconds
        while not self._lock.acquire(timeout=min(max(due - clock.now(), 0), clock.READ_SECONDS)):
            if clock.now() >= due:
                return False
        return True


class Flag:
    """A `threading.Event` without a lock, which an exception from a signal could leave taken."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiters: list[_Waiter] = []

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        for waiter in self._waiters.copy():
            waiter.wake()

    def wait(self, seconds: float | None = None) -> bool:
        if self._is_set or (seconds is not None and seconds <= 0):
            return self._is_set
        waiter = _Waiter()
        self._waiters.append(waiter)
        try:
            if not self._is_set:
                waiter.wait(seconds)
        finally:
            self._waiters.remove(waiter)
        return self._is_set


class Queue(Generic[T]):
    """A queue that one thread reads. Any thread may put an item, and so may a signal handler."""

    def __init__(self) -> None:
        self._items: collections.deque[T] = collections.deque()
        self._reader = _Waiter()

    def empty(self) -> bool:
        return not self._items

    def put(self, item: T) -> None:
        self._items.append(item)
        self._reader.wake()

    def get(self, timeout: float) -> T:
        """Returns the oldest item. Raises `queue.Empty` if none comes within `timeout` seconds."""
        due = clock.now() + timeout
        while not self._items:
            if not self._reader.wait(due - clock.now()) and not self._items:
                raise queue.Empty
        return self._items.popleft()


class Mailbox:
    """A queue of callbacks for one thread, which signals can wake as well.

    Any thread or signal handler may `put`. The reader sleeps in `wait`, and takes from `callbacks`.
    For signals, `descriptor` must be made Python's wakeup descriptor, to which it writes their
    numbers.
    """

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self.descriptor = self._writer.fileno()
        self._poller = poller()
        self._poller.register(self._reader, select.POLLIN)
        self.callbacks: collections.deque[Callable[[], object]] = collections.deque()

    def put(self, callback: Callable[[], object]) -> None:
        self.callbacks.append(callback)
        self.wake()

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # it is full, so the reader will wake; or it is closed
            os.write(self._writer.fileno(), b"\0")

    def wait(self, seconds: float) -> list[int]:
        """Sleeps until it is woken, or for `seconds`. Returns the signals that have arrived."""
        data = os.read(self._reader.fileno(), 4096) if self._poller.poll(seconds * 1000) else b""
        return [number for number in data if number]

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
        self.callbacks.clear()
