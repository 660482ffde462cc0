"""Handing callbacks to a thread, also from a signal handler."""

import collections
import contextlib
import os
import select
import socket
from collections.abc import Callable

from adjourn._os import sync


class Mailbox:
    """Its `descriptor` can be Python's signal wakeup descriptor too."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self.descriptor = self._writer.fileno()
        self._poller = sync.poller()
        self._poller.register(self._reader, select.POLLIN)
        self.callbacks: collections.deque[Callable[[], object]] = collections.deque()

    def put(self, callback: Callable[[], object]) -> None:
        self.callbacks.append(callback)
        self.wake()

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # it is full, so the reader will wake; or it is closed
            os.write(self._writer.fileno(), b"\0")

    def wait(self, seconds: float) -> list[int]:
        """Until it is woken. Gives the numbers of the signals that have arrived."""
        data = os.read(self._reader.fileno(), 4096) if self._poller.poll(seconds * 1000) else b""
        return [number for number in data if number]

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
        self.callbacks.clear()
