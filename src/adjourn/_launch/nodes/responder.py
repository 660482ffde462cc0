"""A small process that tells other nodes whether this node's launcher is stopped.

A stopped launcher sends no heartbeat, but its node is not lost. A frozen machine does not answer
here either. The launcher keeps the listening socket too, so a refusal means that it has gone.
This file is also that process's script, so it imports nothing of adjourn.
"""

import contextlib
import os
import select
import socket
import subprocess
import sys

STOPPED, RUNNING = b"T", b"R"  # the one byte that each caller is sent


class Responder:
    def __init__(self, listener: socket.socket) -> None:
        """`listener` becomes ours."""
        self._listener = listener
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(listener.fileno()), str(os.getpid())],
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def close(self) -> None:
        self._listener.close()
        self._process.kill()
        self._process.communicate()


def _serve(listener: socket.socket, launcher: int) -> None:
    """Until the launcher has gone, which closes our standard input. A caller may stay connected."""
    poller, callers = select.poll(), dict[int, socket.socket]()
    for descriptor in 0, listener.fileno():
        poller.register(descriptor, select.POLLIN)
    while 0 not in (ready := dict(poller.poll())):
        for descriptor in ready.keys() & callers.keys():
            poller.unregister(descriptor)
            callers.pop(descriptor).close()
        if listener.fileno() in ready:
            with contextlib.suppress(OSError):  # the caller has hung up
                connection = listener.accept()[0]
                with open(f"/proc/{launcher}/stat", "rb") as file:
                    state = file.read().rpartition(b") ")[2][:1]
                connection.send(STOPPED if state in (b"T", b"t") else RUNNING)
                callers[connection.fileno()] = connection
                poller.register(connection, select.POLLIN)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
