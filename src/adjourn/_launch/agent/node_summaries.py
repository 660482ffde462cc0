"""Bringing each node's summary of its ranks to node 0, which alone compares them."""

import contextlib
import functools

from adjourn._control.connections import StoreError
from adjourn._control.store_client import StoreClient
from adjourn._launch.agent.ranks import Ranks
from adjourn._launch.nodes.assignment import Assignment
from adjourn._model import codec, stragglers
from adjourn._model.stragglers import NodeSummary
from adjourn._os import clock, threads

INTERVAL_SECONDS = 4.0
_LIST = "summaries"


def give(store: StoreClient, node_rank: int, summary: NodeSummary) -> None:
    store.join(_LIST, {node_rank: codec.encode(summary)})


def take(store: StoreClient) -> dict[int, NodeSummary]:
    """Those that have come since the last call. One that comes during the call may be lost."""
    texts = store.members(_LIST)
    store.delete_list(_LIST)
    found = {node: codec.decode(NodeSummary, text) for node, text in texts.items()}
    return {node: summary for node, summary in found.items() if summary}


class NodeSummaries:
    def __init__(self, assignment: Assignment, ranks: Ranks) -> None:
        self._assignment, self._ranks = assignment, ranks
        self._task: threads.Task[None] | None = None
        self._others: dict[int, NodeSummary] = {}
        self._own = NodeSummary()
        self._due = clock.now() + INTERVAL_SECONDS

    def renew(self) -> bool:
        """Call this often. True when it has."""
        if clock.now() < self._due:
            return False
        self._due = clock.now() + INTERVAL_SECONDS
        training = (rank for rank in self._ranks if rank.activity.last.idle is not None)
        tallies = {rank.number: [*rank.activity.tallies] for rank in training if not rank.gone}
        self._own = stragglers.summarize(self._ranks.idle(), tallies)
        if len(self._assignment.nodes) > 1 and not threads.is_running(self._task):
            on_error = threads.warn("the nodes' summaries", "stragglers go unnoticed")
            self._task = threads.background(functools.partial(self._exchange, self._own), on_error)
        return True

    def _exchange(self, own: NodeSummary) -> None:
        store = self._assignment.store.with_timeout(INTERVAL_SECONDS)
        with contextlib.suppress(StoreError):  # whether that is a loss is for the heartbeat
            if self._assignment.node_rank == 0:
                self._others = self._others | take(store)
            else:
                give(store, self._assignment.node_rank, own)

    def of_all(self) -> list[NodeSummary]:
        return [self._own, *self._others.values()]

    def idle(self) -> float | None:
        """Of the whole job, as far as it is known here."""
        known = self._ranks.idle(), *(summary.idle for summary in self._others.values())
        return min((seconds for seconds in known if seconds is not None), default=None)
