"""A small process that tells other nodes whether this node's launcher is stopped.

A stopped launcher sends no heartbeat, but its node is not lost. A frozen machine does not answer
here either. This file is also that process's script, so it imports nothing of adjourn.
"""

import contextlib
import os
import select
import socket
import subprocess
import sys

STOPPED, RUNNING = b"T", b"R"


class Witness:
    def __init__(self, listener: socket.socket) -> None:
        """`listener` becomes ours."""
        with listener:
            self.port: int = listener.getsockname()[1]
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(listener.fileno()), str(os.getpid())],
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def ask(host: str, port: int, seconds: float) -> bytes:
    """STOPPED, RUNNING, or nothing."""
    try:
        with socket.create_connection((host.strip("[]"), port), seconds) as connection:
            return connection.recv(1)
    except (OSError, OverflowError, UnicodeError):
        return b""


def _serve(listener: socket.socket, launcher: int) -> None:
    """Until the launcher has gone, which closes our standard input."""
    poller = select.poll()
    for descriptor in 0, listener.fileno():
        poller.register(descriptor, select.POLLIN)
    while 0 not in dict(poller.poll()):
        # The caller may have hung up.
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            with open(f"/proc/{launcher}/stat", "rb") as file:
                state = file.read().rpartition(b") ")[2][:1]
            connection.send(STOPPED if state in (b"T", b"t") else RUNNING)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
