"""Two launchers with one `--node-rank`, in the static rendezvous.

Some number is then missing, so the launchers that wait for it fail too. That takes the word of
the number's holder, which only gives it while it is waiting itself, and only to its own job.
"""

import contextlib
import os
import socket
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

from adjourn._control.connections import StoreError
from adjourn._control.store_client import StoreClient
from adjourn._launch.config import Job
from adjourn._model import codec, render
from adjourn._os import threads

_LOOK_SECONDS = 0.25
_ANSWER_SECONDS = 2.0
_CONFLICT = "conflict"


@dataclass(frozen=True)
class _NodeRankClaim:
    job: str
    host: str
    pid: int

    def __str__(self) -> str:
        return f"{render.shorten(self.host, 64)} (pid {self.pid})"


class NodeRank:
    def __init__(self, job: Job) -> None:
        options = self._options = job.rendezvous
        name = f"{options.run_id} {options.max_nodes} {os.path.basename(job.program.target)}"
        self._own = _NodeRankClaim(name, socket.gethostname(), os.getpid())
        self._key = f"claims/{options.node_rank}"
        self.conflict: str | None = None

    def _message(self, holder: _NodeRankClaim, other: _NodeRankClaim) -> str:
        number, last = self._options.node_rank, self._options.max_nodes - 1
        return (
            f"--node-rank={number} is taken twice, by the launchers on {holder} and on {other}. "
            f"Give each node a number of its own, from 0 to {last}."
        )

    def claim(self, store: StoreClient) -> str | None:
        """Gives the error if another launcher has the number."""
        holder = codec.decode(_NodeRankClaim, store.set_once(self._key, codec.encode(self._own)))
        return self._dispute(store, holder) if holder and holder != self._own else None

    def _dispute(self, store: StoreClient, holder: _NodeRankClaim) -> str:
        if holder.job == self._own.job:
            with contextlib.suppress(StoreError):  # our own error stands without the others'
                store.set({f"{self._key}/disputed": codec.encode(self._own)})
                threads.poll(lambda: store.get(_CONFLICT), _ANSWER_SECONDS)
        return self._message(holder, self._own)

    def dispute_endpoint(self) -> str | None:
        """For node 0, whose port is in use. Gives the error if another node 0 is what listens."""
        from adjourn._torch import stores

        def ask() -> str | None:
            host, port = self._options.host or "", self._options.port
            connected = stores.connect(host, port, timedelta(seconds=_ANSWER_SECONDS))
            with contextlib.closing(StoreClient.over(connected, _ANSWER_SECONDS)) as store:
                threads.poll(lambda: store.get(self._key), _LOOK_SECONDS)
                holder = codec.decode(_NodeRankClaim, store.get(self._key) or b"")
                is_ours = holder and holder.job == self._own.job
                return self._dispute(store, holder) if holder and is_ours else None

        try:
            return threads.bounded(ask, 3 * _ANSWER_SECONDS)
        except (RuntimeError, StoreError, TimeoutError):  # it is no store
            return None

    def watch(self, store: StoreClient, has_formed: threading.Event) -> None:
        """Sets `conflict` if there is one before the job has formed."""
        with contextlib.suppress(StoreError):  # the rendezvous fails too, and says why
            while not has_formed.wait(_LOOK_SECONDS):
                other = codec.decode(_NodeRankClaim, store.get(f"{self._key}/disputed") or b"")
                if other and not has_formed.is_set():
                    store.set_once(_CONFLICT, self._message(self._own, other))
                if text := store.get(_CONFLICT):
                    if self._options.node_rank == 0:  # the others read it from our store
                        time.sleep(4 * _LOOK_SECONDS)
                    self.conflict = text[:1000].decode(errors="replace")
                    return
