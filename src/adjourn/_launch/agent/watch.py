"""All that the launcher looks for by itself while an attempt runs."""

from adjourn._launch.agent.attempt_log import AttemptLog
from adjourn._launch.agent.deaths import Deaths
from adjourn._launch.agent.init_watch import InitWatch
from adjourn._launch.agent.node_summaries import NodeSummaries
from adjourn._launch.agent.peers import Peers
from adjourn._launch.agent.progress_watch import ProgressWatch
from adjourn._launch.agent.rank_states import RankStates
from adjourn._launch.agent.ranks import Ranks
from adjourn._launch.agent.straggler_watch import StragglerWatch
from adjourn._launch.agent.unwatched import Unwatched
from adjourn._launch.config import Job
from adjourn._launch.nodes.assignment import Assignment
from adjourn._os import threads

_on_memory_error = threads.warn("the watch on memory", "a kill for memory is not named")
_on_progress_error = threads.warn("the watch on progress", "stragglers and hangs may go unnoticed")


class Watch:
    def __init__(
        self,
        job: Job,
        assignment: Assignment,
        ranks: Ranks,
        peers: Peers,
        deaths: Deaths,
        log: AttemptLog,
        stragglers: set[tuple[int, str]],
    ) -> None:
        self._peers, self._states, self.deaths, self._log = peers, RankStates(ranks), deaths, log
        self._inits = InitWatch(ranks, assignment.size, peers, job.hang_timeout)
        self.unwatched = Unwatched(ranks, assignment.size, peers)
        self._summaries, self._compares = (
            NodeSummaries(assignment, ranks),
            assignment.node_rank == 0,
        )
        self._progress = ProgressWatch(ranks, assignment.size, peers, job.progress_timeout)
        self._stragglers = StragglerWatch(assignment, ranks, peers, stragglers)

    def look(self, is_stopping: bool) -> None:
        """Call this often, until the attempt has an outcome."""
        is_debugged, stall = self._states.look()
        if is_debugged:
            self._peers.announce_debugger()
        if stall:
            self._peers.propose(stall)
        threads.call_reporting(self.deaths.look, _on_memory_error)
        self._inits.look(is_debugged)
        self.unwatched.look()
        if not is_stopping:
            threads.call_reporting(lambda: self._look_at_progress(is_debugged), _on_progress_error)

    def _look_at_progress(self, is_debugged: bool) -> None:
        self._log.look()
        if is_renewed := self._summaries.renew():
            self._log.measure()
        if self._compares:
            self._progress.look(self._summaries.idle(), self._log.has_stepped, is_debugged)
            self._stragglers.look()
            if is_renewed:
                self._stragglers.compare(self._summaries.of_all())
