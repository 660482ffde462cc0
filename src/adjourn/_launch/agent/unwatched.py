"""Noticing a group that was opened without us, as by an interpreter that lacks adjourn."""

import time
from collections.abc import Iterable

from adjourn._launch.agent.peers import Peers
from adjourn._launch.agent.rank import Rank
from adjourn._model.entries import Notice

_LONGEST_PAUSE_SECONDS = 10.0
_NOTE = (
    "note: these ranks are not watched, since the process that opened their group did not load "
    "adjourn. Deadlocks go undiagnosed. Install adjourn for that Python, and leave "
    "TORCH_DEVICE_BACKEND_AUTOLOAD unset."
)


def _keys(rank: int) -> list[str]:
    """What torch writes to the store for that rank of a default group, on gloo and on NCCL."""
    return [f"default_pg/0//cpu//0/{rank}", *(["default_pg/0//cuda//0"] if rank == 0 else [])]


class Unwatched:
    def __init__(self, ranks: Iterable[Rank], peers: Peers) -> None:
        self._ranks, self._peers = ranks, peers
        self._began = time.monotonic()
        self._due = self._began + 1

    def look(self, at_once: bool = False) -> None:
        """Call this often. It asks the store ever more rarely, until all ranks have called init."""
        now = time.monotonic()
        if now < self._due and not at_once:
            return
        self._due = now + min((now - self._began) / 4, _LONGEST_PAUSE_SECONDS)
        if rank := next((rank for rank in self._ranks if not rank.has_called_init), None):
            notice = Notice(_NOTE, once=True)
            self._peers.post_if_stored(_keys(rank.number), notice, lambda: rank.has_called_init)
