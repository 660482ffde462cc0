"""A job in which no rank completes a collective: a notice, or a failure by `--progress-timeout`."""

import math

from adjourn._launch.agent.peers import Peers
from adjourn._launch.agent.ranks import Ranks
from adjourn._model import blame, log_entries, timeouts
from adjourn._os import clock, threads

_UNCOUNTED = (
    "warning: --progress-timeout has no effect while the job uses CUDA graphs, or a backend that "
    "does not count its collectives"
)


class ProgressWatch:
    """Only node 0 has one."""

    def __init__(self, ranks: Ranks, size: int, peers: Peers, timeout: float | None) -> None:
        self._ranks, self._size, self._peers = ranks, size, peers
        self._timeout, self._notice_after = timeout or math.inf, timeouts.NOTICE_SECONDS
        self._counts_from = -math.inf
        self._task: threads.Task[None] | None = None
        self._may_warn = timeout is not None

    def look(self, idle: float | None, has_stepped: bool, is_debugged: bool) -> None:
        """Call this often, until the attempt has an outcome."""
        if is_debugged:
            self._counts_from = clock.now()
        if self._may_warn and any(rank.activity.last.is_uncounted for rank in self._ranks):
            self._may_warn = False
            self._peers.post(log_entries.Notice(_UNCOUNTED, once=True))
        if idle is None or threads.is_running(self._task):
            return
        limit = min(self._timeout, self._notice_after if has_stepped else math.inf)
        idle = min(idle, clock.now() - self._counts_from)
        if idle >= limit:
            on_error = threads.warn("the watch on progress", "a hang of all ranks goes unnoticed")
            self._task = threads.background(lambda: self._examine(idle, limit), on_error)

    def _examine(self, idle: float, limit: float) -> None:
        """What the ranks have sent may be old, so each is asked before anything is concluded."""
        self._counts_from = clock.now()  # or we would ask again and again
        snapshots = {each.rank: each for each in self._peers.probe(log_entries.SECOND_PROBE)}
        answered = blame.idle_seconds(snapshots)
        is_silent = any(each.state == blame.SILENT for each in snapshots.values())
        if answered is None and not is_silent:
            return
        idle = idle if answered is None else answered
        cause = blame.no_progress(snapshots, self._size, idle)
        if idle >= self._timeout:
            return self._peers.propose(blame.as_failure(cause))
        self._counts_from -= idle
        if idle < limit:
            return
        self._notice_after = 3 * idle
        if not blame.has_waiters(snapshots):
            self._peers.post(log_entries.Notice(blame.as_notice(cause)))
