"""Noticing a group that was opened without us, as by an interpreter that lacks adjourn."""

import functools
import time
from collections.abc import Iterable

from adjourn._control import store_log
from adjourn._control.store_client import StoreClient
from adjourn._launch.agent.peers import Peers
from adjourn._launch.agent.rank import Rank
from adjourn._model.entries import Notice

_LONGEST_PAUSE_SECONDS = 10.0
_NOTE = (
    "note: these ranks are not watched, since the process that opened their group did not load "
    "adjourn. Deadlocks go undiagnosed. Install adjourn for that Python, and leave "
    "TORCH_DEVICE_BACKEND_AUTOLOAD unset."
)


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
            holds = functools.partial(self._has_joined_unseen, rank)
            self._peers.post_if(holds, Notice(_NOTE, once=True))

    def _has_joined_unseen(self, rank: Rank, store: StoreClient) -> bool:
        """Torch writes these keys for a default group, on gloo and on NCCL."""
        keys = [f"default_pg/0//cpu//0/{rank.number}"]
        keys += ["default_pg/0//cuda//0"] if rank.number == 0 else []
        if not any(map(store.has_foreign, keys)) or rank.has_called_init:
            return False
        return not store_log.count_opened(store, rank.number) and store.claim("unwatched")
