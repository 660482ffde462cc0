"""Noticing that a node has died, frozen or been cut off.

Every launcher keeps changing a key in node 0's store, and node 0 watches those keys. Any other
node knows only whether that store answers. If not, it cannot tell who is on the wrong side, so it
ends its own ranks. Before a silent node counts as lost, its responder is asked. A launcher that has
died is not waited for.
"""

import contextlib
import functools
import threading
import time
from dataclasses import dataclass

from adjourn._control.connections import StoreError, StoreTimeout
from adjourn._control.store_client import StoreClient
from adjourn._launch.event_queue import EventQueue, NodeLost
from adjourn._launch.nodes import liveness, responder
from adjourn._launch.nodes.assignment import Assignment
from adjourn._launch.nodes.liveness import ASK_SECONDS
from adjourn._model import codec
from adjourn._model.cause import Cause
from adjourn._model.timeouts import Timeouts
from adjourn._os import threads

LEFT = "round/left"  # the list of nodes that are done with the round


@dataclass(frozen=True)
class _Loss:
    nodes: tuple[int, ...]
    why: str


class Heartbeat:
    def __init__(
        self,
        assignment: Assignment,
        store: StoreClient,
        timeouts: Timeouts,
        events: EventQueue,
        responders: list[tuple[str, int]],
    ) -> None:
        """`store` becomes ours, so that no beat waits behind a large request."""
        self._responders = responders  # by node
        self._excused: set[int] = set()  # once, since the network has only just come back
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
        if assignment.node_rank == 0:
            on_error = threads.warn("the watch for dead nodes", "each takes --node-timeout")
            threads.background(self._watch_for_deaths, on_error)

    def stop(self) -> None:
        self._over.set()

    def _run(self) -> None:
        try:
            while not self._over.wait(self._interval):
                if self._assignment.node_rank != 0:
                    self._beat()
                elif not self.lost:
                    self._watch()
        finally:
            self._store.close()

    def _on_error(self, error: BaseException) -> None:
        if isinstance(error, StoreTimeout):
            self._lose((0,), self._no_answer)
        elif isinstance(error, StoreError):
            self.record_store_gone()
        else:  # the others are about to miss this node's beats
            self._lose((self._assignment.node_rank,), threads.describe("its heartbeat", error))

    @property
    def _no_answer(self) -> str:
        return f"no answer for {self._seconds:g} s"

    def record_store_gone(self) -> None:
        self._lose((0,), "its store has gone")

    def look_now(self) -> bool:
        """Whether a node is lost, without waiting for the next beat."""
        if not self.lost:
            self._hear(self._assignment.store.within("heartbeat").get("lost"))
        return bool(self.lost)

    def _watch_for_deaths(self) -> None:
        others = dict(enumerate(self._responders[1:], start=1))
        with contextlib.suppress(StoreError):  # the round is over
            for node in liveness.deaths(others, lambda: bool(self._over.is_set() or self.lost)):
                if node not in self._assignment.store.members(LEFT):
                    self._announce(_Loss((node,), "its launcher has gone"))

    def _beat(self) -> None:
        try:
            self._store.set({f"beat/{self._assignment.node_rank}": str(time.monotonic_ns())})
            listed = self._store.get("lost")
        except StoreTimeout:
            if self._still_there([0]):
                return
            raise
        self._excused.clear()
        self._hear(listed)

    def _watch(self) -> None:
        for node in self._silence:
            beat = self._store.get(f"beat/{node}")
            has_moved = beat != self._beats.get(node)
            self._beats[node] = beat
            if has_moved:
                self._excused.discard(node)
            self._silence[node] = 0.0 if has_moved else self._silence[node] + self._interval
        if max(self._silence.values(), default=0) <= self._seconds:
            return
        # Nodes that failed together are named together, though their last beats differ.
        silent = [node for node, quiet in self._silence.items() if quiet > self._seconds * 0.7]
        for node in self._still_there(silent):
            self._silence[node] = 0.0
            silent.remove(node)
        if max(self._silence.values()) > self._seconds:
            self._announce(_Loss(tuple(silent), self._no_answer))

    def _still_there(self, nodes: list[int]) -> list[int]:
        asks = {
            n: functools.partial(responder.ask, *self._responders[n], ASK_SECONDS) for n in nodes
        }
        answers = liveness.ask_all(asks, ASK_SECONDS)
        running = {node for node in answers if answers[node] == responder.RUNNING} - self._excused
        self._excused |= running
        return [node for node in answers if answers[node] == responder.STOPPED or node in running]

    def _announce(self, loss: _Loss) -> None:
        self._hear(self._store.set_once("lost", codec.encode(loss)))

    def _hear(self, record: bytes | None) -> None:
        if record and (loss := codec.decode(_Loss, record)):
            known = range(len(self._assignment.nodes))
            self._lose(tuple(node for node in loss.nodes if node in known), loss.why)

    def _lose(self, nodes: tuple[int, ...], why: str) -> None:
        is_news = not self.lost or (0 in nodes and 0 not in self.lost)
        if nodes and is_news and not self._over.is_set():
            self.cause = self.cause or self._assignment.loss(nodes, why)
            self.lost = (*self.lost, *nodes)
            self._events.put(NodeLost(self._assignment.round, self.cause, is_cut_off=0 in nodes))
