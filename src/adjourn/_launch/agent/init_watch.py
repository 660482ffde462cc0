"""Ranks that wait in init: their numbers are compared, and a wait without a guard is timed."""

import functools
import math

from adjourn._launch.agent.peers import Peers
from adjourn._launch.agent.rank import Rank
from adjourn._launch.agent.ranks import Ranks
from adjourn._model import blame, log_entries, timeouts
from adjourn._model.cause import Cause
from adjourn._model.rank_status import RankStatus
from adjourn._os import clock, threads

_FIRST_LOOK_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 5.0
_MISTAKE_NOTICE_SECONDS = 10.0


class InitWatch:
    def __init__(self, ranks: Ranks, size: int, peers: Peers, hang_timeout: float | None) -> None:
        self._ranks, self._size, self._peers = ranks, size, peers
        self._hang_timeout = hang_timeout or math.inf
        self._debugged_at = -math.inf
        self._task: threads.Task[None] | None = None
        self._begin(math.inf)

    def _begin(self, since: float) -> None:
        self._since = since
        # These are lengths of the wait.
        self._compare_after, self._notice_after = _FIRST_LOOK_SECONDS, timeouts.NOTICE_SECONDS

    def _is_odd(self, rank: Rank) -> bool:
        return bool(rank.init and (rank.init.rank, rank.init.size) != (rank.number, self._size))

    def look(self, is_debugged: bool) -> None:
        """Call this often, until the attempt has an outcome."""
        now = clock.now()
        if is_debugged:
            self._debugged_at = now
        if threads.is_running(self._task):
            return
        waiting = [rank for rank in self._ranks if rank.is_in_init]
        if (since := min((rank.init_since for rank in waiting), default=math.inf)) != self._since:
            self._begin(since)
        waited = now - since
        is_timed = not all(rank.is_guarded for rank in waiting)  # a guard times its own wait
        stalled = min(waited, now - self._debugged_at) if is_timed else 0.0
        wants_comparison = waited >= self._compare_after and any(map(self._is_odd, waiting))
        if wants_comparison or stalled >= min(self._hang_timeout, self._notice_after):
            on_error = threads.warn("the watch on init", "a wait there is not explained")
            examine = functools.partial(self._examine, waited, stalled)
            self._task = threads.background(examine, on_error, or_inline=True)

    def _probe(self) -> dict[int, RankStatus]:
        return {snapshot.rank: snapshot for snapshot in self._peers.probe(log_entries.INIT_PROBE)}

    def _examine(self, waited: float, stalled: float) -> None:
        if not self._peers.take_turn():
            return
        self._compare_after = waited + min(waited, _LONGEST_PAUSE_SECONDS)
        snapshots = self._probe()
        mistake = blame.find_init_mistake(snapshots, self._size)
        # The ranks were not asked at one instant, so a proof has to hold twice.
        again = blame.find_init_mistake(self._probe(), self._size) if mistake else None
        if not any(rank.is_in_init and rank.init_since == self._since for rank in self._ranks):
            return
        if mistake and mistake.is_proved and again and again.is_proved:
            self._peers.propose(again.cause)
        elif stalled >= self._hang_timeout:
            cause = blame.long_init_wait(snapshots, self._size, stalled)
            self._peers.propose(blame.as_failure(cause))
        elif mistake and again and _MISTAKE_NOTICE_SECONDS <= waited < timeouts.NOTICE_SECONDS:
            self._notify(mistake.cause, "Unless other processes join, this wait will not end.")
        elif stalled >= self._notice_after:
            self._notify(blame.long_init_wait(snapshots, self._size, self._notice_after))
            self._notice_after *= 3

    def _notify(self, cause: Cause, *after: str) -> None:
        self._peers.post(log_entries.Notice(blame.as_notice(cause, after), once=True))
