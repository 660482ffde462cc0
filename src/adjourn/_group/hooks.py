"""Keeps and runs the functions that `Group.on_close` has been given.

They run on the thread that closes the group. If that is stuck, the deadline runs those that are
left on another thread, just before it ends the process.
"""

import traceback
from collections.abc import Callable

from adjourn._group import async_raise, exceptions
from adjourn._group.launcher_client import LauncherClient
from adjourn._model.log_entries import HookFailure
from adjourn._os import console


class Hooks:
    """The `on_close` hooks of one group. One that raises is reported, and the others still run."""

    def __init__(self, rank: int, launcher: LauncherClient | None) -> None:
        self._rank, self._launcher = rank, launcher
        self._functions: list[Callable[[], object] | None] = []
        self.add = self._functions.append

    @async_raise.runs_hooks
    def run(self) -> None:
        """Runs the hooks, last in first out. Each runs once, even if the deadline takes over."""
        self._functions.insert(0, None)  # an end mark for each caller, so that no `pop` can fail
        while (function := self._functions.pop()) is not None:
            try:
                function()
            except BaseException as error:
                if self._launcher:
                    self._launcher.send(HookFailure(exceptions.describe(error, self._rank)))
                trace = "".join(traceback.format_exception(error, chain=False))
                console.say(f"an on_close hook of rank {self._rank} raised; closing goes on")
                console.say_more(trace.splitlines())
