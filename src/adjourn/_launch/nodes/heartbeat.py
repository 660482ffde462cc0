"""Noticing that a node has died, frozen or been cut off.

Every launcher keeps changing a key in node 0's store, and node 0 watches those keys. Any other
node knows only whether that store answers. If not, it cannot tell who is on the wrong side, so it
ends its own ranks.
"""

import threading
import time

from adjourn._control.connections import StoreError, StoreTimeout
from adjourn._control.store_client import StoreClient
from adjourn._launch.event_queue import EventQueue, NodeLost
from adjourn._launch.nodes.assignment import Assignment
from adjourn._model import rank_sets
from adjourn._model.cause import Cause
from adjourn._model.timeouts import Timeouts
from adjourn._os import threads


class Heartbeat:
    def __init__(
        self, assignment: Assignment, store: StoreClient, timeouts: Timeouts, events: EventQueue
    ) -> None:
        """`store` becomes ours, so that no beat waits behind a large request."""
        self._assignment, self._events = assignment, events
        self._seconds, self._interval = timeouts.node, timeouts.heartbeat
        self._store = store.within("heartbeat").with_timeout(timeouts.node)
        self._over = threading.Event()
        self._beats: dict[int, bytes | None] = {}
        # Counted in intervals, so that time for which we were paused is not held against others.
        self._silence = dict.fromkeys(range(1, len(assignment.nodes)), 0.0)
        self.lost: tuple[int, ...] = ()
        self.cause: Cause | None = None
        threads.background(self._run, self._on_error)

    def stop(self) -> None:
        self._over.set()

    def _run(self) -> None:
        try:
            while not self._over.wait(self._interval) and not self.lost:
                if self._assignment.node_rank == 0:
                    self._watch()
                else:
                    self._beat()
        finally:
            self._store.close()

    def _on_error(self, error: BaseException) -> None:
        if isinstance(error, StoreTimeout):
            self._lose_silent((0,))
        elif isinstance(error, StoreError):
            self._lose((0,), "its store has gone")
        else:  # the others are about to miss this node's beats
            self._lose((self._assignment.node_rank,), threads.describe("its heartbeat", error))

    def _beat(self) -> None:
        self._store.set({f"beat/{self._assignment.node_rank}": str(time.monotonic_ns())})
        if listed := self._store.get("lost"):
            self._lose_silent(rank_sets.unpack(listed[:4096].decode(errors="replace")))

    def _watch(self) -> None:
        for node in self._silence:
            beat = self._store.get(f"beat/{node}")
            has_moved = beat != self._beats.get(node)
            self._beats[node] = beat
            self._silence[node] = 0.0 if has_moved else self._silence[node] + self._interval
        if max(self._silence.values(), default=0) > self._seconds:
            # Nodes that failed together are named together, though their last beats differ.
            silent = tuple(n for n, quiet in self._silence.items() if quiet > self._seconds * 0.7)
            self._store.set_once("lost", rank_sets.pack(silent))
            self._lose_silent(silent)

    def _lose_silent(self, nodes: tuple[int, ...]) -> None:
        known = tuple(node for node in nodes if node < len(self._assignment.nodes))
        self._lose(known, f"no answer for {self._seconds:g} s")

    def _lose(self, nodes: tuple[int, ...], why: str) -> None:
        if nodes and not self.lost and not self._over.is_set():
            self.cause, self.lost = self._assignment.loss(nodes, why), nodes
            self._events.put(NodeLost(self._assignment.round, self.cause, is_cut_off=0 in nodes))
