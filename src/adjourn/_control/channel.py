"""JSON messages over a Unix socket, between the processes of one job on one machine."""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any

from adjourn._os.errors import suppress_system_errors

Message = dict[str, Any]


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """A name for a socket file that fits in the hundred bytes that the kernel allows."""
    if len(os.fsencode(path)) < 100:
        yield path
        return
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        self.socket = connection
        self._sending = threading.RLock()
        self._unread = bytearray()

    @classmethod
    def connect(cls, path: str) -> "Channel":
        connection = socket.socket(socket.AF_UNIX)
        try:
            with short_path(path) as name:
                connection.connect(name)
        except OSError:
            connection.close()
            raise
        return cls(connection)

    def send(self, type: str, **fields: Any) -> None:
        """If the other end has gone, the reader finds out."""
        line = json.dumps({"type": type, **fields}).encode() + b"\n"
        with self._sending, suppress_system_errors():
            self.socket.sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))

    def read(self) -> list[Message] | None:
        """Block for one read. Gives the messages that it completed, or None at the end."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            return None
        if not data:
            return None
        self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        try:
            return [json.loads(line) for line in lines]
        except ValueError:
            return None

    def __iter__(self) -> Iterator[Message]:
        while (messages := self.read()) is not None:
            yield from messages

    def hang_up(self) -> None:
        """End the conversation, even if forked processes hold copies of the socket."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
