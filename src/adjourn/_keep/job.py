"""The job around one call of `keep()`: its launcher and its guards, if it has any."""

import os

from adjourn._group import launcher_client, process
from adjourn._keep import peers
from adjourn._model.cause import AdjournError
from adjourn._model.entries import Notice, Restore
from adjourn._os import console
from adjourn._torch import devices, world


class Job:
    def __init__(self) -> None:
        self.rank, self.size = peers.place()
        if world.default() is None and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            raise AdjournError("keep() needs the process group. Call it after the group's init.")
        self.guards = process.guards.copy()
        self.may_retry = any(guard.will_reopen for guard in self.guards)
        found = launcher_client.find()
        is_its_rank = found and (found.config.rank, found.config.size) == (self.rank, self.size)
        self.launcher = found if is_its_rank and found and found.is_accepted() else None
        self.uses_device = bool(devices.used())
        self.is_closing = False
        self._warned: set[str] = set()

    def has_failed(self) -> bool:
        is_ended = self.launcher and self.launcher.cause
        return bool(is_ended) or any(guard.state.cause for guard in self.guards)

    def is_stopping(self) -> bool:
        is_asked = self.launcher and self.launcher.shutdown
        return self.has_failed() or bool(is_asked) or any(each.is_stopping for each in self.guards)

    def say_once(self, text: str) -> None:
        """For what all ranks know."""
        if self.rank == 0:
            self._say(f"keep(): {text}", once=False)

    def say_restored(self, text: str, step: int) -> None:
        if self.launcher and self.rank == 0:
            self.launcher.send(Restore(f"keep(): {text}", step))
        else:
            self.say_once(text)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._say(f"warning: keep(): {text}", once=True)

    def _say(self, text: str, once: bool) -> None:
        if self.launcher:
            self.launcher.send(Notice(text, once))
        elif not once or os.environ.get("LOCAL_RANK", "0") == "0":
            console.announce(text)
