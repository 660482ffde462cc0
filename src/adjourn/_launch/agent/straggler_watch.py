"""Naming the rank that the others keep waiting for. Only node 0 does this."""

from collections.abc import Sequence

from adjourn._launch.agent.peers import Peers
from adjourn._launch.agent.ranks import Ranks
from adjourn._launch.nodes.assignment import Assignment
from adjourn._model import stragglers
from adjourn._model.stragglers import NodeSummary, StepsRequest, Suspect, Tally
from adjourn._os import clock

_FIRST_PAUSE_SECONDS = 20.0
_LONGEST_PAUSE_SECONDS = 600.0
_HOSTS_NAMED = 4


class StragglerWatch:
    def __init__(
        self, assignment: Assignment, ranks: Ranks, peers: Peers, named: set[tuple[int, str]]
    ) -> None:
        """`named` collects the stragglers of the whole job, each with its host."""
        self._assignment, self._peers, self._named = assignment, peers, named
        self._asked = next(iter(ranks))  # all ranks' steps take equally long, so any will do
        self._pending: tuple[Suspect, Tally] | None = None
        # The question costs that rank some time, and a rank that saves is suspected for good.
        self._pauses: dict[int, float] = {}
        self._ignored_until: dict[int, float] = {}

    def compare(self, nodes: Sequence[NodeSummary]) -> None:
        hosts_of, now = self._assignment.hosts_of, clock.now()
        ignored = {rank for rank, host in self._named if hosts_of([rank]) == [host]}
        ignored |= {rank for rank, until in self._ignored_until.items() if now < until}
        suspect, channel = stragglers.find(nodes, ignored), self._asked.channel
        if not (suspect and channel):
            return
        for rank in suspect.ranks:
            pause = self._pauses.get(rank, _FIRST_PAUSE_SECONDS)
            self._ignored_until[rank] = now + pause
            self._pauses[rank] = min(3 * pause, _LONGEST_PAUSE_SECONDS)
        recent = stragglers.newer_half([*self._asked.activity.tallies])
        self._pending, self._asked.activity.steps = (suspect, recent), None
        channel.send(StepsRequest(recent.seconds))

    def look(self) -> None:
        """Call this often."""
        if not (self._pending and (steps := self._asked.activity.steps)):
            return
        (suspect, recent), self._pending = self._pending, None
        if stragglers.is_late_in_most_steps(suspect, steps, recent):
            hosts_of = self._assignment.hosts_of
            self._named |= {(rank, host) for rank in suspect.ranks for host in hosts_of([rank])}
            self._peers.post(stragglers.describe(suspect, hosts_of(suspect.ranks)[:_HOSTS_NAMED]))
