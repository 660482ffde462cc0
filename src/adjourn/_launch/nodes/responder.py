"""A small process beside each launcher, which tells other nodes whether that launcher is stopped.

A launcher that SIGSTOP or a debugger has stopped sends no heartbeat, but its node is not lost. The
responder still answers then, whereas a frozen machine does not. The launcher keeps the listening
socket open too, so a refused connection means that the launcher has gone.

This file is also the script of that process, so it imports nothing of adjourn.
"""

import contextlib
import os
import select
import socket
import subprocess
import sys

STOPPED, RUNNING = b"T", b"R"  # the one byte that each caller is sent


class Responder:
    """The launcher's handle on its responder process."""

    def __init__(self, listener: socket.socket) -> None:
        """Starts the process, which accepts connections on `listener`. We own that socket."""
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
    """Sends each caller one byte, until the launcher's exit closes our standard input.

    A caller may stay connected, to notice that exit at once.
    """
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
