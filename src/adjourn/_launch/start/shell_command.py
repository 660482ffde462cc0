"""Runs a shell command of the user's, such as `--on-failure`, under a supervisor process.

`ShellCommand` is the launcher's side, and `main` is the supervisor's. The launcher sends the
command's input as one line, and is answered with a `CommandResult`. The supervisor ends everything
that the command has started, once the time is up or the launcher has hung up.
"""

import functools
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import NoReturn

from adjourn._launch.script.command import ENTRY
from adjourn._launch.start.keeper import IGNORED_SIGNALS
from adjourn._model import codec, render
from adjourn._model.cause import signal_name
from adjourn._os import console, processes
from adjourn._os.errors import suppress_system_errors
from adjourn._os.threads import poll

GRACE_SECONDS = 1.0
_TAIL_BYTES = 4096


@dataclass(frozen=True)
class CommandResult:
    """How one run of the command has ended."""

    problem: str = ""  # empty after success
    status: int = 0  # if the command has exited by itself


def main(launcher: socket.socket, command: str, seconds: str) -> NoReturn:
    """Runs the supervisor process, which runs `command` once, for at most `seconds`."""
    for number in IGNORED_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the thread that started us had blocked them
    processes.adopt_orphans()
    with suppress_system_errors():  # the launcher has gone
        if line := launcher.makefile("rb").readline():
            launcher.sendall(codec.encode(_run(command, line, float(seconds), launcher)).encode())
    os._exit(0)


def _scratch_file() -> int:
    """Returns the descriptor of an unnamed file, for the command's stdin or stderr.

    It is in memory where possible, since the failure that the command reports may be a full disk.
    """
    if hasattr(os, "memfd_create"):
        return os.memfd_create("adjourn-command")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _run(command: str, line: bytes, seconds: float, launcher: socket.socket) -> CommandResult:
    """Runs the command, waits for it and for all that it has started, and ends what remains."""
    try:
        stdin, stderr = _scratch_file(), _scratch_file()
        os.pwrite(stdin, line, 0)
        shell = subprocess.Popen(command, shell=True, stdin=stdin, stderr=stderr)
    except OSError as error:
        return CommandResult(f"cannot be started: {error.strerror}")
    running = functools.partial(processes.descendants, os.getpid())

    hang_up = select.poll()
    hang_up.register(launcher, select.POLLIN)

    def is_over() -> bool:
        return bool(hang_up.poll(0)) or (shell.poll() is not None and not running())

    is_in_time = poll(is_over, seconds)
    status = shell.poll() or 0
    processes.end_all(running, GRACE_SECONDS)
    processes.reap()  # or they would pass to pid 1, which in a container may reap nothing
    start = max(os.fstat(stderr).st_size - _TAIL_BYTES, 0)
    lines = os.pread(stderr, _TAIL_BYTES, start).decode(errors="replace").strip().splitlines()
    if not is_in_time:
        problem = f"was ended after {seconds:g} s"
    elif status:
        killed = f"was killed by {signal_name(-status)}"
        problem = f"exited with status {status}" if status > 0 else killed
    else:
        console.say_more(lines)
        return CommandResult()
    last = [render.shorten(each, 200) for each in lines[-1:]]
    return CommandResult(": ".join([problem, *last]), max(status, 0))


class ShellCommand:
    """A shell command that the launcher can run any number of times, each for at most `seconds`."""

    def __init__(self, command: str, seconds: float) -> None:
        self._command, self._seconds = command, seconds
        self._supervisors: set[socket.socket] = set()
        self.is_cancelled = False

    def run(self, line: str = "") -> CommandResult:
        """Runs the command with `line` as its input, and waits. Threads may call this at once."""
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
        """Ends the runs that are under way, and prevents further ones."""
        self.is_cancelled = True
        for connection in self._supervisors.copy():
            with suppress_system_errors():  # it has ended meanwhile
                connection.shutdown(socket.SHUT_WR)
