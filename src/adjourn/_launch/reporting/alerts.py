"""`--on-failure`: running the user's command beside the job."""

import functools
import json
import threading
from collections.abc import Callable, Mapping

from adjourn._launch.start import supervisor
from adjourn._launch.start.shell_command import ShellCommand
from adjourn._os import console, threads

_AT_ONCE = 8
_LIMIT_SECONDS = 20.0


class Alerts:
    def __init__(self, command: str | None) -> None:
        self._command = ShellCommand(command, _LIMIT_SECONDS) if command else None
        self._turns = threading.Semaphore(_AT_ONCE)
        self._tasks: list[threads.Task[None]] = []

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

    def _run(self, command: ShellCommand, event: str) -> None:
        with self._turns:
            problem = command.run(event).problem
        if problem and not command.is_cancelled:
            console.say(f"warning: the --on-failure command {problem}")

    def wait(self, is_hurried: Callable[[], object]) -> None:
        """Before the launcher exits. Commands that are still running then are ended."""
        threads.poll(lambda: not self._unfinished() or is_hurried(), _LIMIT_SECONDS + 5)
        if self._command and (count := len(self._unfinished())):
            self._command.cancel()
            console.say(f"warning: the --on-failure command is cut short for {count} failure(s)")
            threads.poll(lambda: not self._unfinished(), supervisor.GRACE_SECONDS + 2)
