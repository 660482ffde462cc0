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
import time

STOPPED, RUNNING = b"T", b"R"  # the first byte that each caller is sent; the name follows
STAYING = b"S"  # what a caller says to stay connected
SILENCE_SECONDS = 10.0  # after which a caller that has said nothing is hung up on


class Responder:
    """The launcher's handle on its responder process."""

    def __init__(self, listener: socket.socket) -> None:
        """Starts the process, which accepts connections on `listener`. We own that socket."""
        self._listener, self.name = listener, os.urandom(8).hex()
        arguments = str(listener.fileno()), str(os.getpid()), self.name
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, *arguments],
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


def _has_spoken(caller: socket.socket) -> bool:
    """Reads from a connection that is readable, and returns False if it has ended."""
    try:
        return caller.recv(16) == STAYING
    except OSError:
        return False


def _serve(listener: socket.socket, launcher: int, name: bytes) -> None:
    """Answers each caller, until the launcher's exit closes our standard input.

    A caller may stay connected, to notice that exit at once.
    """
    poller, callers, silent = select.poll(), dict[int, socket.socket](), dict[int, float]()
    for descriptor in 0, listener.fileno():
        poller.register(descriptor, select.POLLIN)
    while 0 not in (ready := dict(poller.poll(1000 if silent else None))):
        overdue = {each for each, due in silent.items() if time.perf_counter() > due}
        for descriptor in (ready.keys() & callers.keys()) | overdue:
            silent.pop(descriptor, None)
            if not (descriptor in ready and _has_spoken(callers[descriptor])):
                poller.unregister(descriptor)
                callers.pop(descriptor).close()
        if listener.fileno() in ready:
            with contextlib.suppress(OSError):  # the caller has hung up
                connection = listener.accept()[0]
                with open(f"/proc/{launcher}/stat", "rb") as file:
                    state = file.read().rpartition(b") ")[2][:1]
                connection.send((STOPPED if state in (b"T", b"t") else RUNNING) + name)
                callers[connection.fileno()] = connection
                silent[connection.fileno()] = time.perf_counter() + SILENCE_SECONDS
                poller.register(connection, select.POLLIN)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3].encode())
