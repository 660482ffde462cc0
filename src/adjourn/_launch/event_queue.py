"""One queue for all that happens to a launcher: messages, signals and events from the store."""

import contextlib
import functools
import os
import queue
import signal
import socket
from collections.abc import Iterable

from adjourn._control.channel import Channel, Message, short_path
from adjourn._group.launcher_client import SOCKET_NAME
from adjourn._os.threads import Task


class EventQueue:
    def __init__(self, signals: Iterable[int]) -> None:
        self._queue: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.signals: list[int] = []  # every one so far, for code that is not reading the queue
        self._listener: socket.socket | None = None
        for number in signals:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        self.signals.append(number)
        self.put("signal", number=number)

    def put(self, type: str, **fields: object) -> None:
        self._queue.put({"type": type, **fields})

    def get(self, seconds: float) -> Message | None:
        try:
            return self._queue.get(timeout=min(max(seconds, 0), 3600))
        except queue.Empty:
            return None

    def bind(self, folder: str) -> socket.socket:
        self._listener = socket.socket(socket.AF_UNIX)
        with short_path(os.path.join(folder, SOCKET_NAME)) as name:
            self._listener.bind(name)
            os.chmod(name, 0o600)
        self._listener.listen(4096)
        return self._listener

    def serve(self) -> None:
        """Starts threads, so it comes after any fork."""
        Task(self._accept)

    def _accept(self) -> None:
        assert self._listener
        while True:
            with contextlib.suppress(ConnectionError):
                self.attach(Channel(self._listener.accept()[0]))

    def attach(self, channel: Channel) -> None:
        Task(functools.partial(self._read, channel))

    def _read(self, channel: Channel) -> None:
        for message in channel:
            if isinstance(message, dict):
                self._queue.put({**message, "from": channel})
        self._queue.put({"type": "closed", "from": channel})
