"""In the launcher: running a shell command of the user's, under a supervisor."""

import socket
import subprocess
import sys

from adjourn._launch.script.command import ENTRY
from adjourn._launch.start.supervisor import CommandResult
from adjourn._model import codec
from adjourn._os.errors import suppress_system_errors


class ShellCommand:
    def __init__(self, command: str, seconds: float) -> None:
        self._command, self._seconds = command, seconds
        self._supervisors: set[socket.socket] = set()
        self.is_cancelled = False

    def run(self, line: str = "") -> CommandResult:
        """`line` is its input. Several threads may call this at once."""
        try:
            return self._supervised(line)
        except OSError as error:
            return CommandResult(f"cannot be started: {error.strerror}")

    def _supervised(self, line: str) -> CommandResult:
        ours, theirs = socket.socketpair()
        self._supervisors.add(ours)
        try:
            if self.is_cancelled:
                return CommandResult()
            arguments = "supervisor", str(theirs.fileno()), self._command, str(self._seconds)
            supervisor = subprocess.Popen(
                [sys.executable, ENTRY, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            theirs.close()
            answer = ""
            with suppress_system_errors():  # it was cancelled just now
                ours.sendall(f"{line}\n".encode())
                answer = ours.makefile(errors="replace").read()
        finally:
            self._supervisors.discard(ours)
            ours.close()
            theirs.close()
        status = supervisor.wait()
        return codec.decode(CommandResult, answer) or CommandResult(
            f"lost its supervisor, with status {status}"
        )

    def cancel(self) -> None:
        """End the runs that are under way, and start no more."""
        self.is_cancelled = True
        for connection in self._supervisors.copy():
            with suppress_system_errors():  # it has ended meanwhile
                connection.shutdown(socket.SHUT_WR)
