"""`--on-failure`: running the user's command beside the job."""

import contextlib
import functools
import json
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping

from adjourn._launch.script.command import ENTRY
from adjourn._launch.start import alert
from adjourn._os import console, threads
from adjourn._os.errors import suppress_system_errors

_AT_ONCE = 8


class Alerts:
    def __init__(self, command: str | None) -> None:
        self._command = command
        self._turns = threading.Semaphore(_AT_ONCE)
        self._tasks: list[threads.Task[None]] = []
        self._supervisors: set[socket.socket] = set()
        self._is_over = False

    def send(self, event: Mapping[str, object]) -> None:
        if self._command:
            run = functools.partial(self._run, self._command, json.dumps(event))
            try:
                task = threads.background(run, threads.warn("--on-failure", "an alert is lost"))
            except threads.ThreadStartError as error:
                return console.say(f"warning: the --on-failure command cannot be started: {error}")
            self._tasks = [*self._unfinished(), task]

    def _unfinished(self) -> list[threads.Task[None]]:
        return [task for task in self._tasks if not task.wait(0)]

    def _run(self, command: str, event: str) -> None:
        with self._turns:
            try:
                problem = "" if self._is_over else self._supervised(command, event)
            except OSError as error:
                problem = f"cannot be started: {error.strerror}"
        if problem and not self._is_over:
            console.say(f"warning: the --on-failure command {problem}")

    def _supervised(self, command: str, event: str) -> str:
        ours, theirs = socket.socketpair()
        self._supervisors.add(ours)
        with ours, contextlib.ExitStack() as stack:
            stack.callback(self._supervisors.discard, ours)
            with theirs:
                supervisor = subprocess.Popen(
                    [sys.executable, ENTRY, "alert", str(theirs.fileno()), command],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            ours.sendall(f"{event}\n".encode())
            problem = ours.makefile(errors="replace").read()
        status = supervisor.wait()
        return problem or (f"lost its supervisor, with status {status}" if status else "")

    def wait(self, is_hurried: Callable[[], object]) -> None:
        """Before the launcher exits. Commands that are still running then are ended."""
        threads.poll(lambda: not self._unfinished() or is_hurried(), alert.LIMIT_SECONDS + 5)
        if count := len(self._unfinished()):
            self._is_over = True
            console.say(f"warning: the --on-failure command is cut short for {count} failure(s)")
            for connection in self._supervisors.copy():
                with suppress_system_errors():  # it has ended meanwhile
                    connection.shutdown(socket.SHUT_WR)
            threads.poll(lambda: not self._unfinished(), alert.GRACE_SECONDS + 2)
