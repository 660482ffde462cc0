"""Noticing a group that was opened without us, as by an interpreter that lacks adjourn."""

import os
import time

from adjourn._control import variables
from adjourn._control.store_client import StoreClient
from adjourn._launch.agent.peers import Peers
from adjourn._launch.agent.ranks import Ranks
from adjourn._model.log_entries import Notice

_LONGEST_PAUSE_SECONDS = 10.0
_NOTE = (
    "note: these ranks are not watched, since the process that opened their group did not load "
    "adjourn. Deadlocks go undiagnosed. Install adjourn for that Python, and leave "
    "TORCH_DEVICE_BACKEND_AUTOLOAD unset."
)


class Unwatched:
    def __init__(self, ranks: Ranks, size: int, peers: Peers) -> None:
        self._ranks, self._size, self._peers = ranks, size, peers
        self._began = time.monotonic()
        self._due = self._began + 1

    def _has_seen_init(self) -> bool:
        has_called = any(rank.has_called_init for rank in self._ranks)
        return has_called or os.path.exists(variables.loaded_path(self._ranks.folder))

    def look(self, at_once: bool = False) -> None:
        """Call this often. It asks the store ever more rarely, until a rank calls init."""
        now = time.monotonic()
        has_first = any(rank.number == 0 for rank in self._ranks)  # one node speaks for all
        if (at_once or now >= self._due) and has_first and not self._has_seen_init():
            self._due = now + min((now - self._began) / 4, _LONGEST_PAUSE_SECONDS)
            self._peers.post_if(self._is_open_unseen, Notice(_NOTE, once=True))

    def _is_open_unseen(self, store: StoreClient) -> bool:
        """Torch writes these keys for a default group: each rank on gloo, and rank 0 on NCCL."""
        on_gloo = (f"default_pg/0//cpu//0/{rank}" for rank in range(self._size))
        is_open = all(map(store.has_foreign, on_gloo)) or store.has_foreign("default_pg/0//cuda//0")
        return is_open and not self._has_seen_init()
