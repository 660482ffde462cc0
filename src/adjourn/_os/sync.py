"""Locks, events and sleeps for our own threads, which stay real under gevent's monkey patch."""

import contextlib
import queue
import select
import time
from collections.abc import Callable
from typing import Any

from adjourn._os import internals
from adjourn._os.internals import SimpleQueue

RLock: Callable[[], contextlib.AbstractContextManager[Any]] = internals.real_thread.RLock
sleep: Callable[[float], None] = internals.unpatched(time).sleep
poller: Callable[[], Any] = internals.unpatched(select).poll


class Event:
    """As `threading.Event`. It holds no lock that an exception from a signal could leave taken."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiters: list[Any] = []

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        for waiter in self._waiters.copy():
            waiter.put(None)

    def wait(self, seconds: float | None = None) -> bool:
        if self._is_set or (seconds is not None and seconds <= 0):
            return self._is_set
        waiter: SimpleQueue[None] = SimpleQueue()
        self._waiters.append(waiter)
        try:
            if not self._is_set:
                with contextlib.suppress(queue.Empty):  # the time is up
                    waiter.get(timeout=seconds)
        finally:
            self._waiters.remove(waiter)
        return self._is_set
