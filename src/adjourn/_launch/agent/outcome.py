"""Lets the launchers agree on the outcome of one attempt, through a log in that attempt's store.

Any launcher may propose a failure, and the first proposal in the log stands. The log also carries
signals, notices and probes to all nodes. A job on one node uses it in the same way.

The store may be on a node that has frozen. So one thread writes and another reads, and only
`probe`, `take_turn` and `close` make their caller wait, for a short time.
"""

import contextlib
import functools
import time
from collections.abc import Callable

from adjourn._control import store_client
from adjourn._control.connections import StoreError
from adjourn._control.store_client import StoreClient, StoreLog
from adjourn._launch.agent.ranks import Rank, Ranks
from adjourn._launch.event_queue import EventQueue, NodeLost
from adjourn._launch.nodes.assignment import Assignment
from adjourn._model import log_entries
from adjourn._model.cause import Cause
from adjourn._model.codec import Message
from adjourn._model.log_entries import (
    NO_GENERATION,
    HookFailure,
    LauncherDone,
    Outcome,
    StatusProbe,
)
from adjourn._model.rank_status import RankStatus
from adjourn._os import threads

_PROBE_SECONDS = 0.6
_MAX_HOOK_FAILURES = 100


class LauncherLog:
    """One launcher's access to the shared log. Its reader thread calls `on_entry` for entries."""

    def __init__(
        self,
        assignment: Assignment,
        ranks: Ranks,
        events: EventQueue,
        on_entry: Callable[[Message], None],
    ) -> None:
        self._assignment, self._ranks, self._events = assignment, ranks, events
        self._store = assignment.store
        self._log = StoreLog(self._store, "launchers", assignment.size)
        self._has_said_done = self._is_closed = False
        self.hook_failures: list[Cause] = []
        self._writer = threads.Worker(self._on_error)
        self._reader = threads.background(functools.partial(self._read, on_entry), self._on_error)

    def _on_error(self, error: BaseException) -> None:
        """Ends the attempt if the log has failed. Without the log, no outcome would ever come."""
        if self._is_closed:
            return
        if not isinstance(error, StoreError):
            self._events.fail(error)
            return
        cause = self._assignment.loss((0,), "its store has gone")
        self._events.put(NodeLost(self._assignment.round, cause, is_cut_off=True))

    def _read(self, on_entry: Callable[[Message], None]) -> None:
        for slot, entry in self._log.follow():
            match entry:
                case LauncherDone(self._assignment.node_rank):
                    return
                case StatusProbe(purpose):
                    answer = functools.partial(self._answer, slot, purpose)
                    on_error = threads.warn("a probe of the ranks", "their positions are not shown")
                    threads.background(answer, on_error, or_inline=True)
                # Collected here, since a hook may fail after the event loop has seen the outcome.
                case HookFailure(cause) if len(self.hook_failures) < _MAX_HOOK_FAILURES:
                    self.hook_failures.append(cause)
                case Message():
                    on_entry(entry)

    def post(self, entry: Message) -> None:
        """Appends an entry to the log, without waiting for the store."""
        self._writer.add(lambda: self._log.post(entry))

    def post_if(self, holds: Callable[[StoreClient], bool], entry: Message) -> None:
        """Appends an entry if `holds` is true. That runs on the writer thread, so it may block."""
        self._writer.add(lambda: holds(self._store) and self._log.post(entry))

    def take_turn(self) -> bool:
        """Returns True to only one launcher a second, so that they do not all probe at once."""
        if len(self._assignment.nodes) == 1:
            return True
        try:
            return self._log.with_timeout(_PROBE_SECONDS).store.claim(f"turn/{int(time.time())}")
        except StoreError:
            return False

    def say_done(self) -> None:
        """Records that this node's ranks have all gone. The last node to do so declares success."""
        node_rank, nodes = self._assignment.node_rank, len(self._assignment.nodes)

        def say() -> None:
            if self._log.store.join_as_last("done", node_rank, nodes):
                self._log.decide(Outcome())

        if not self._has_said_done:
            self._has_said_done = True
            self._writer.add(say)

    def propose(
        self, cause: Cause, generation: int = NO_GENERATION, may_be_secondary: bool = False
    ) -> None:
        """Proposes a failure as the attempt's outcome.

        If the ranks' group has agreed on a fatal failure, that is proposed instead.
        `may_be_secondary` says that ranks also end like this as a result of another failure. Any
        failure of the group is then preferred.
        """

        def decide() -> None:
            log = StoreLog.of_generation(self._store, generation, self._log.size)
            group = log.outcome()
            first = group.cause if group and (group.fatal or may_be_secondary) else None
            first = (log.first_failure() if may_be_secondary else None) or first
            named = self._assignment.with_hosts(first or cause)
            self._log.decide(Outcome(named, fatal=True, generation=generation))

        if generation == NO_GENERATION:
            generation = max(rank.generation for rank in self._ranks)
        self._writer.add(decide)

    def announce_exit(self, rank: Rank, pid: int) -> None:
        """Tells the other ranks, which may be waiting for it, of a rank's exit with status 0."""
        exited = RankStatus(rank.number, host=self._assignment.own_host, pid=pid)
        arguments = self._store, self._log.size, exited, rank.closed_cleanly
        self._writer.add(functools.partial(store_client.announce_exit, *arguments))

    def announce_debugger(self) -> None:
        """Tells the ranks that a debugger holds one of them, so that their waits are no stall."""
        generation = max(rank.generation for rank in self._ranks)
        log = StoreLog.of_generation(self._store, generation, self._log.size)
        self._writer.add(lambda: log.post(log_entries.InDebugger(str(time.monotonic_ns()))))

    def probe(self, purpose: str) -> list[RankStatus]:
        """Returns the statuses of all ranks, or only this node's if the store does not answer.

        The answers arrive through the event loop, so call it on another thread.
        """
        if len(self._assignment.nodes) > 1:
            probe = StatusProbe(purpose, f"{self._assignment.node_rank}.{time.monotonic_ns()}")
            log = self._log.with_timeout(_PROBE_SECONDS)
            with contextlib.suppress(StoreError):  # so we show this node's ranks alone
                return list(log.gather(log.post(probe) or 0, _PROBE_SECONDS).values())
        return self._ranks.probe(purpose)

    def _answer(self, slot: int, purpose: str) -> None:
        """Answers the probe at that position in the log with the statuses of this node's ranks."""
        with contextlib.suppress(StoreError):  # the node that has asked does without us
            self._log.add_statuses(f"answers/{slot}", self._ranks.probe(purpose))

    def close(self) -> None:
        self._is_closed = True
        self.post(LauncherDone(self._assignment.node_rank))
        self._writer.finish(1.0)
        self._reader.wait(1.0)
