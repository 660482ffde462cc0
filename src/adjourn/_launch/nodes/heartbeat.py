"""Noticing that a node has died, frozen or been cut off.

Every launcher counts up a key in node 0's store, and node 0 watches the counters. Any other
node knows only whether that store answers: if not, it cannot tell who is on the wrong side, so
it ends its own ranks.
"""

import threading
import time
from collections.abc import Callable

from adjourn._control.store_log import Board
from adjourn._launch.nodes.assignment import Assignment
from adjourn._model import rank_sets
from adjourn._model.cause import Cause
from adjourn._os.threads import Task
from adjourn._torch import stores


class Heartbeat:
    def __init__(
        self, assignment: Assignment, seconds: float, on_loss: Callable[[Cause, bool], None]
    ) -> None:
        """`on_loss` is also told whether it is the store's node that has gone."""
        self._assignment, self._seconds, self._on_loss = assignment, seconds, on_loss
        self._interval = min(seconds / 10, 1.0)
        self._board = Board(stores.another(assignment.store), "heartbeat", len(assignment.nodes))
        self._over = threading.Event()
        self._counts: dict[int, bytes] = {}
        self._silence = dict.fromkeys(range(1, len(assignment.nodes)), 0.0)
        self.lost: tuple[int, ...] = ()
        self.cause: Cause | None = None
        Task(self._run)

    def stop(self) -> None:
        self._over.set()

    def _run(self) -> None:
        while not self._over.wait(self._interval) and not self.lost:
            beat = Task(self._watch if self._assignment.node_rank == 0 else self._beat)
            # Counted in steps, so that time for which we were paused is not held against others.
            if not any(
                beat.wait(self._interval) for _ in range(round(self._seconds / self._interval))
            ):
                self._lose((0,), f"no answer for {self._seconds:g} s")
                return
            try:
                beat.result(0)
            except RuntimeError:
                self._reconnect()

    def _reconnect(self) -> None:
        if stores.is_reachable(self._assignment.store):
            self._board = Board(
                stores.another(self._assignment.store), "heartbeat", self._board.size
            )
        else:
            self._lose((0,), "its store has gone")

    def _beat(self) -> None:
        self._board.store.set(f"beat/{self._assignment.node_rank}", str(time.monotonic_ns()))
        if listed := self._board.peek("lost"):
            self._lose_silent(rank_sets.unpack(listed[:4096].decode(errors="replace")))

    def _watch(self) -> None:
        for node in self._silence:
            count = self._board.peek(f"beat/{node}") or b""
            moved = count != self._counts.get(node, b"")
            self._counts[node] = count
            self._silence[node] = 0.0 if moved else self._silence[node] + self._interval
        if max(self._silence.values(), default=0) > self._seconds:
            # Nodes that failed together are named together, though their last beats differ.
            silent = tuple(n for n, quiet in self._silence.items() if quiet > self._seconds * 0.7)
            self._board.settle("lost", rank_sets.pack(silent))
            self._lose_silent(silent)

    def _lose_silent(self, nodes: tuple[int, ...]) -> None:
        known = tuple(node for node in nodes if node < len(self._assignment.nodes))
        self._lose(known, f"no answer for {self._seconds:g} s")

    def _lose(self, nodes: tuple[int, ...], why: str) -> None:
        if nodes and not self.lost and not self._over.is_set():
            self.cause, self.lost = self._assignment.loss(nodes, why), nodes
            self._on_loss(self.cause, 0 in nodes)
