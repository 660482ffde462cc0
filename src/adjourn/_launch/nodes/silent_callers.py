"""Hangs up on whoever connects to one of the launcher's stores and then says nothing.

Torch's server would keep such a connection for good, and each takes one of the launcher's file
descriptors. A real client speaks at once. Since torch owns the sockets, a thread of the launcher
finds them among its descriptors, and asks the kernel what has arrived on each. It needs Linux.
"""

import contextlib
import os
import socket
import stat
import struct
from collections.abc import Iterator

from adjourn._launch.nodes.responder import SILENCE_SECONDS
from adjourn._os import files, sync, threads

# Of `struct tcp_info`: tcpi_state, tcpi_last_data_recv in milliseconds, and tcpi_bytes_received.
_TCP_INFO = struct.Struct("=B51xI72xQ")
_ESTABLISHED, _LISTEN = 1, 10


def _copy_of(descriptor: int) -> socket.socket:
    """Returns a socket of our own, since torch may close its descriptor at any moment."""
    number = os.dup(descriptor)
    try:
        return socket.socket(fileno=number)
    except OSError:  # the descriptor has become another kind of file
        os.close(number)
        raise


def _tcp_sockets() -> Iterator[tuple[socket.socket, int, tuple[int, int, int]]]:
    """Yields a copy of each TCP socket of this process, with its own port and its `_TCP_INFO`."""
    for descriptor, found in files.open_descriptors():
        if stat.S_ISSOCK(found.st_mode):
            with contextlib.suppress(OSError, struct.error):  # it is closed by now, or not TCP
                with _copy_of(descriptor) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                    yield copy, copy.getsockname()[1], _TCP_INFO.unpack(info)


def hang_up(seconds: float) -> None:
    """Ends the accepted connections on which nothing has ever arrived, once they are that old."""
    served = {port for _, port, (state, *_) in _tcp_sockets() if state == _LISTEN}
    for connection, port, (state, idle, received) in _tcp_sockets():
        if state == _ESTABLISHED and port in served and not received and idle > 1000 * seconds:
            with contextlib.suppress(OSError):  # the caller has hung up
                connection.shutdown(socket.SHUT_RDWR)


def watch() -> None:
    """Starts the thread. Call it after any fork."""

    def repeat() -> None:
        while True:
            sync.sleep(SILENCE_SECONDS / 2)
            with contextlib.suppress(OSError):  # we are out of descriptors for now
                hang_up(SILENCE_SECONDS)

    if hasattr(socket, "TCP_INFO"):
        with contextlib.suppress(threads.ThreadStartError):  # the job can do without it
            threads.background(repeat, threads.warn("the watch on callers", "silent ones stay"))
