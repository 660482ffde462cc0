"""Sends typed messages over a Unix socket, between the processes of one job on one machine.

Any thread may send on a channel, but only one may read it. The messages are in `messages.py`.
"""

import contextlib
import math
import os
import select
import socket
import struct
import sys
from collections.abc import Iterator
from typing import Any

from adjourn._model import codec
from adjourn._model.codec import Message
from adjourn._os import debug, sync, threads
from adjourn._os.errors import suppress_system_errors

_MAX_MESSAGE_BYTES = 1 << 26  # the status of thousands of ranks is some megabytes
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_MACOS_SOL_LOCAL, _MACOS_LOCAL_PEERPID = 0, 2


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """Yields a name for a socket file that fits in the hundred bytes that the kernel allows."""
    if len(os.fsencode(path)) < 100:
        yield path
        return
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


class Channel:
    """One end of a connection, on which each message is a line of JSON.

    A line that is none of the `expected` message types is dropped.
    """

    def __init__(self, connection: socket.socket, expected: Any) -> None:
        connection.settimeout(None)
        self.socket = connection
        self._expected = expected
        self._sending = sync.RLock()
        self._unread = bytearray()

    @classmethod
    def connect(cls, path: str, expected: Any) -> "Channel":
        connection = socket.socket(socket.AF_UNIX)
        try:
            with short_path(path) as name:
                connection.connect(name)
        except OSError:
            connection.close()
            raise
        return cls(connection, expected)

    def peer_pid(self) -> int:
        """Returns the pid at the other end, from the kernel.

        The peer could not tell us, since in another pid namespace it knows itself by another
        number.
        """
        if sys.platform == "linux":
            credentials = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            return int(struct.unpack("iII", credentials)[0])
        try:
            return self.socket.getsockopt(_MACOS_SOL_LOCAL, _MACOS_LOCAL_PEERPID)
        except OSError:  # it has exited
            return 0

    def send(self, message: Message) -> None:
        """Sends a message, or drops it if the peer has gone. Blocks while the socket is full."""
        line = codec.encode_message(message).encode() + b"\n"
        with self._sending, suppress_system_errors():  # if the peer has gone, the reader finds out
            self.socket.sendall(line, _NO_SIGNAL)

    def has_room(self) -> bool:
        """Whether a short message can be sent without a wait."""
        poller = sync.poller()
        poller.register(self.socket, select.POLLOUT)
        return bool(poller.poll(0))

    def read(self) -> list[Message] | None:
        """Blocks for one read. Returns the messages that it completed, or None at the end."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            return None
        if not data or len(self._unread) > _MAX_MESSAGE_BYTES:
            return None
        self._unread += data
        if b"\n" not in data:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        messages = []
        for line in map(bytes, lines):
            if message := codec.decode_message(self._expected, line, _MAX_MESSAGE_BYTES):
                messages.append(message)
            else:
                debug.log("dropped a stray message: %.200r", line)
        return messages

    def __iter__(self) -> Iterator[Message]:
        while (messages := self.read()) is not None:
            yield from messages

    def hang_up(self) -> None:
        """Ends the connection, even if forked processes hold copies of the socket."""
        with contextlib.suppress(OSError):  # it has ended already
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()


class BufferedChannel(Channel):
    """The launcher's end of a channel, on which `send` never waits.

    A process that is stopped, or holds the GIL, reads nothing. What does not fit into its socket
    is kept here, and a thread sends it in order once there is room.
    """

    def __init__(self, connection: socket.socket, expected: Any) -> None:
        super().__init__(connection, expected)
        self._unsent = bytearray()

    def send(self, message: Message) -> None:
        with self._sending:
            has_thread = bool(self._unsent)
            self._unsent += codec.encode_message(message).encode() + b"\n"
            if not has_thread and not self._send_what_fits():
                on_error = threads.warn("sending to a rank", "that rank may have to be killed")
                threads.background(lambda: threads.poll(self._send_what_fits, math.inf), on_error)

    def _send_what_fits(self) -> bool:
        """Sends as much as it can without a wait, and returns whether nothing is left."""
        with self._sending:
            try:
                while self._unsent:
                    sent = self.socket.send(self._unsent, socket.MSG_DONTWAIT | _NO_SIGNAL)
                    del self._unsent[:sent]
            except BlockingIOError:
                return False
            except OSError:  # the peer has gone, which the reader finds out
                self._unsent.clear()
            return True

    def has_room(self) -> bool:
        with self._sending:
            is_open = self.socket.fileno() >= 0
            return is_open and not self._unsent and super().has_room()

    def close(self) -> None:
        with self._sending:
            super().close()
