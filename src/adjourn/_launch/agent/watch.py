"""All that the launcher looks for by itself while an attempt runs."""

from adjourn._launch.agent.deaths import Deaths
from adjourn._launch.agent.init_watch import InitWatch
from adjourn._launch.agent.peers import Peers
from adjourn._launch.agent.rank_states import RankStates
from adjourn._launch.agent.ranks import Ranks
from adjourn._launch.agent.unwatched import Unwatched
from adjourn._os import threads


class Watch:
    def __init__(
        self, ranks: Ranks, size: int, peers: Peers, deaths: Deaths, hang_timeout: float | None
    ) -> None:
        self._peers, self._states, self.deaths = peers, RankStates(ranks), deaths
        self._inits = InitWatch(ranks, size, peers, hang_timeout)
        self.unwatched = Unwatched(ranks, size, peers)
        self._on_error = threads.warn("the watch on memory", "a kill for memory is not named")

    def look(self) -> None:
        """Call this often, until the attempt has an outcome."""
        is_debugged, stall = self._states.look()
        if is_debugged:
            self._peers.announce_debugger()
        if stall:
            self._peers.propose(stall)
        threads.call_reporting(self.deaths.look, self._on_error)
        self._inits.look(is_debugged)
        self.unwatched.look()
