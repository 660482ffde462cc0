"""The checks that the launcher makes by itself while an attempt runs.

They cover what a rank's own watchdog cannot see: a rank that is stuck in the kernel, a wait in
init, a group that has no guard, a job that makes no progress, and a straggler. The event loop calls
their `poll` methods at least twice a second. Whatever may block, such as a probe, runs on another
thread. Findings go to the launchers' log, as a notice or as a proposed failure.
"""

import collections
import contextlib
import functools
import math
import os
import socket
import uuid
from collections.abc import Sequence

from adjourn._control import variables
from adjourn._control.connections import StoreError
from adjourn._control.store_client import StoreClient, StoreLog
from adjourn._launch.agent.outcome import LauncherLog
from adjourn._launch.agent.ranks import Rank, Ranks
from adjourn._launch.nodes.assignment import Assignment
from adjourn._model import blame, codec, log_entries, stragglers, timeouts
from adjourn._model.cause import Cause
from adjourn._model.log_entries import Notice, StatusProbe
from adjourn._model.rank_status import FINISHED, RankStatus
from adjourn._model.stragglers import NodeSummary, StepsRequest, Suspect, Tally
from adjourn._os import clock, threads
from adjourn._torch import contract

_STUCK_VARIABLE = "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"
_KERNEL_STATE_SECONDS = 0.5
_TRACED, _UNINTERRUPTIBLE = "t", "D"


def _stuck_limit() -> float:
    """Returns the seconds that a rank may spend in uninterruptible sleep.

    As in torchrun, anything but a positive number means no limit.
    """
    try:
        return float(os.environ.get(_STUCK_VARIABLE, ""))
    except ValueError:
        return 0.0


class KernelStateWatch:
    """Reads the ranks' process states, to notice a debugger or a long uninterruptible sleep."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._limit = ranks, _stuck_limit()
        self._looked_at = clock.now()
        self._stuck_since: dict[int, float] = {}

    def poll(self) -> tuple[bool, Cause | None]:
        """Returns whether a debugger holds a rank, and a cause if one is stuck for too long."""
        now = clock.now()
        if now < self._looked_at + _KERNEL_STATE_SECONDS:
            return False, None
        self._looked_at = now
        processes = {r.number: r.connected or r.process for r in self._ranks if not r.gone}
        states = {number: process.state() for number, process in processes.items() if process}
        self._stuck_since = {
            number: self._stuck_since.get(number, now)
            for number, state in states.items()
            if state == _UNINTERRUPTIBLE
        }
        stuck = tuple(n for n, since in self._stuck_since.items() if 0 < self._limit < now - since)
        cause = None
        if stuck:
            message = (
                f"stall: rank {stuck[0]} has been in uninterruptible sleep for {self._limit:g} s, "
                f"the limit of {_STUCK_VARIABLE}"
            )
            cause = Cause("stall", stuck, message, host=socket.gethostname())
        return _TRACED in states.values(), cause


_FIRST_LOOK_SECONDS = 1.0
_LONGEST_INIT_PAUSE_SECONDS = 5.0
_MISTAKE_NOTICE_SECONDS = 10.0


class InitWatch:
    """Explains a long wait in `init_process_group`, and ends one that can never complete."""

    def __init__(
        self, ranks: Ranks, size: int, launcher_log: LauncherLog, hang_timeout: float | None
    ) -> None:
        self._ranks, self._size, self._launcher_log = ranks, size, launcher_log
        self._hang_timeout = hang_timeout or math.inf
        self._debugged_at = -math.inf
        self._task: threads.Task[None] | None = None
        self._begin(math.inf)

    def _begin(self, since: float) -> None:
        """Starts timing a wait that began at `since`."""
        self._since = since
        # Both are seconds of waiting, counted from `since`.
        self._compare_after, self._notice_after = _FIRST_LOOK_SECONDS, timeouts.NOTICE_SECONDS

    def _is_odd(self, rank: Rank) -> bool:
        """Returns whether the rank or world size passed to init differs from the launcher's."""
        return bool(rank.init and (rank.init.rank, rank.init.size) != (rank.number, self._size))

    def poll(self, is_debugged: bool) -> None:
        """Starts an examination when one is due. Call it often, until there is an outcome."""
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
        return {status.rank: status for status in self._launcher_log.probe(log_entries.INIT_PROBE)}

    def _examine(self, waited: float, stalled: float) -> None:
        """Probes all ranks, and proposes a failure or posts a notice. It runs on its own thread.

        `waited` is the length of the wait. `stalled` is the part of it that counts towards the hang
        timeout.
        """
        if not self._launcher_log.take_turn():
            return
        self._compare_after = waited + min(waited, _LONGEST_INIT_PAUSE_SECONDS)
        statuses = self._probe()
        mistake = blame.find_init_mistake(statuses, self._size)
        # The ranks were not asked at one instant, so a proof has to hold twice.
        again = blame.find_init_mistake(self._probe(), self._size) if mistake else None
        if not any(rank.is_in_init and rank.init_since == self._since for rank in self._ranks):
            return
        if mistake and mistake.is_proved and again and again.is_proved:
            self._launcher_log.propose(again.cause)
        elif stalled >= self._hang_timeout:
            cause = blame.long_init_wait(statuses, self._size, stalled)
            self._launcher_log.propose(blame.as_failure(cause))
        elif mistake and again and _MISTAKE_NOTICE_SECONDS <= waited < timeouts.NOTICE_SECONDS:
            self._notify(mistake.cause, "Unless other processes join, this wait will not end.")
        elif stalled >= self._notice_after:
            self._notify(blame.long_init_wait(statuses, self._size, self._notice_after))
            self._notice_after *= 3

    def _notify(self, cause: Cause, *after: str) -> None:
        self._launcher_log.post(log_entries.Notice(blame.as_notice(cause, after), once=True))


_LONGEST_UNGUARDED_PAUSE_SECONDS = 10.0
_UNGUARDED_NOTE = (
    "note: these ranks are not watched, since the process that opened their group did not load "
    "adjourn. Deadlocks go undiagnosed. Install adjourn for that Python, and leave "
    "TORCH_DEVICE_BACKEND_AUTOLOAD unset."
)


class UnguardedGroupWatch:
    """Tells the user if the job's group was opened by processes that did not load adjourn."""

    def __init__(self, ranks: Ranks, size: int, launcher_log: LauncherLog) -> None:
        self._ranks, self._size, self._launcher_log = ranks, size, launcher_log
        self._began = clock.now()
        self._due = self._began + 1

    def _has_seen_init(self) -> bool:
        """Returns whether any process of this node has called init with adjourn loaded."""
        has_called = any(rank.has_called_init for rank in self._ranks)
        return has_called or os.path.exists(variables.unguarded_marker_path(self._ranks.folder))

    def poll(self, at_once: bool = False) -> None:
        """Looks in the store for such a group, ever more rarely, until a rank reports an init."""
        now = clock.now()
        has_first = any(rank.number == 0 for rank in self._ranks)  # one node speaks for all
        if (at_once or now >= self._due) and has_first and not self._has_seen_init():
            self._due = now + min((now - self._began) / 4, _LONGEST_UNGUARDED_PAUSE_SECONDS)
            self._launcher_log.post_if(self._is_open_unseen, Notice(_UNGUARDED_NOTE, once=True))

    def _is_open_unseen(self, store: StoreClient) -> bool:
        """Returns whether the store shows a default group, though no rank has reported an init.

        It looks for torch's own keys, which each rank writes on gloo, and rank 0 on NCCL.
        """
        on_gloo = (contract.GLOO_INIT_KEY.format(rank=rank) for rank in range(self._size))
        is_open = all(map(store.has_unprefixed, on_gloo)) or store.has_unprefixed(
            contract.NCCL_INIT_KEY
        )
        return is_open and not self._has_seen_init()


SUMMARY_SECONDS = 4.0
_SUMMARIES = "summaries"
_MISSES_UNTIL_STALE = 2  # one may be chance, since the nodes do not keep step


def give_summary(store: StoreClient, node_rank: int, summary: NodeSummary) -> None:
    """Leaves a node's summary in the store, for node 0."""
    store.join(_SUMMARIES, {node_rank: codec.encode(summary)})


def take_summaries(store: StoreClient) -> dict[int, NodeSummary]:
    """Returns the summaries that have come since the last call, and removes them from the store.

    One that comes during the call may be lost.
    """
    texts = store.members(_SUMMARIES)
    store.delete_list(_SUMMARIES)
    found = {node: codec.decode(NodeSummary, text) for node, text in texts.items()}
    return {node: summary for node, summary in found.items() if summary}


class NodeSummaries:
    """Summarizes this node's ranks every few seconds, and brings all summaries to node 0.

    A launcher that is stopped gives none, and its ranks may or may not be running. Node 0 then
    drops its last summary, and asks those ranks themselves.
    """

    def __init__(self, assignment: Assignment, ranks: Ranks) -> None:
        self._assignment, self._ranks = assignment, ranks
        self._task: threads.Task[None] | None = None
        self._others: dict[int, NodeSummary] = {}
        self._misses: collections.Counter[int] = collections.Counter()  # in a row, by node
        self._own = NodeSummary()
        self._due = clock.now() + SUMMARY_SECONDS

    def renew(self) -> bool:
        """Makes and exchanges a new summary if one is due, and returns whether it was."""
        if clock.now() < self._due:
            return False
        self._due = clock.now() + SUMMARY_SECONDS
        training = (rank for rank in self._ranks if rank.activity.last.idle is not None)
        tallies = {rank.number: [*rank.activity.tallies] for rank in training if not rank.gone}
        self._own = stragglers.summarize(self._ranks.idle(), tallies)
        if len(self._assignment.nodes) > 1 and not threads.is_running(self._task):
            on_error = threads.warn("the nodes' summaries", "stragglers go unnoticed")
            self._task = threads.background(functools.partial(self._exchange, self._own), on_error)
        return True

    def _exchange(self, own: NodeSummary) -> None:
        store = self._assignment.store.with_timeout(SUMMARY_SECONDS)
        with contextlib.suppress(StoreError):  # the heartbeat judges whether a node is lost
            if self._assignment.node_rank == 0:
                self._take_others(store, own)
            else:
                give_summary(store, self._assignment.node_rank, own)

    def _take_others(self, store: StoreClient, own: NodeSummary) -> None:
        """Takes the other nodes' new summaries, and replaces the stale ones."""
        new = take_summaries(store)
        for node in range(1, len(self._assignment.nodes)):
            self._misses[node] = 0 if node in new else self._misses[node] + 1
        stale = {node for node, count in self._misses.items() if count >= _MISSES_UNTIL_STALE}
        fresh = {node: each for node, each in (self._others | new).items() if node not in stale}
        idles = [each.idle for each in (own, *fresh.values()) if each.idle is not None]
        # A probe costs every rank some time, and is needless while the job is seen to progress.
        is_needed = stale and min(idles, default=math.inf) >= SUMMARY_SECONDS
        answers = self._ask_ranks(store) if is_needed else None
        for node in stale:
            ranks = self._assignment.ranks_of(node)
            known = [0.0] if answers is None else [answers[n] for n in ranks if n in answers]
            # If they are silent too, their idle time runs on, by the least that has passed here.
            aged = (self._others.get(node, NodeSummary()).idle or 0.0) + SUMMARY_SECONDS
            fresh[node] = NodeSummary(min(known, default=aged))
        self._others = fresh

    def _ask_ranks(self, store: StoreClient) -> dict[int, float]:
        """Returns the idle time of each rank that answers in its group's log, with no launcher.

        A rank that cannot tell gets 0, since it may be making progress.
        """
        generation = max(rank.generation for rank in self._ranks)
        log = StoreLog.of_generation(store, generation, self._assignment.size)
        slot = log.post(StatusProbe(log_entries.FIRST_PROBE, uuid.uuid4().hex))
        statuses = log.gather(slot or 0, SUMMARY_SECONDS / 2)
        return {n: each.idle or 0.0 for n, each in statuses.items() if each.state != FINISHED}

    def of_all(self) -> list[NodeSummary]:
        return [self._own, *self._others.values()]

    def idle(self) -> float | None:
        """Returns the seconds since any rank completed a collective, as far as this node knows."""
        known = self._ranks.idle(), *(summary.idle for summary in self._others.values())
        return min((seconds for seconds in known if seconds is not None), default=None)


_UNCOUNTED = (
    "warning: --progress-timeout has no effect while the job uses CUDA graphs, or a backend that "
    "does not count its collectives"
)


class ProgressWatch:
    """Notices that no rank completes collectives any more. Only node 0 polls it.

    It posts a notice, or proposes a failure once `--progress-timeout` has passed.
    """

    def __init__(
        self, ranks: Ranks, size: int, launcher_log: LauncherLog, timeout: float | None
    ) -> None:
        self._ranks, self._size, self._launcher_log = ranks, size, launcher_log
        self._timeout, self._notice_after = timeout or math.inf, timeouts.NOTICE_SECONDS
        self._counts_from = -math.inf
        self._task: threads.Task[None] | None = None
        self._may_warn = timeout is not None

    def poll(self, idle: float | None, has_stepped: bool, is_debugged: bool) -> None:
        """Starts an examination if the job has been `idle` for too long. Call it often."""
        if is_debugged:
            self._counts_from = clock.now()
        if self._may_warn and any(rank.activity.last.is_uncounted for rank in self._ranks):
            self._may_warn = False
            self._launcher_log.post(log_entries.Notice(_UNCOUNTED, once=True))
        if idle is None or threads.is_running(self._task):
            return
        limit = min(self._timeout, self._notice_after if has_stepped else math.inf)
        idle = min(idle, clock.now() - self._counts_from)
        if idle >= limit:
            on_error = threads.warn("the watch on progress", "a hang of all ranks goes unnoticed")
            self._task = threads.background(lambda: self._examine(idle, limit), on_error)

    def _examine(self, idle: float, limit: float) -> None:
        """Probes the ranks before it concludes anything, since their last reports may be old."""
        self._counts_from = clock.now()  # or we would ask again and again
        statuses = {each.rank: each for each in self._launcher_log.probe(log_entries.SECOND_PROBE)}
        answered = blame.idle_seconds(statuses)
        is_silent = any(each.state == blame.SILENT for each in statuses.values())
        if answered is None and not is_silent:
            return
        if answered is not None:  # of a stopped launcher's ranks, only the summaries know
            idle = answered if len(statuses) == self._size else min(idle, answered)
        cause = blame.no_progress(statuses, self._size, idle)
        if idle >= self._timeout:
            return self._launcher_log.propose(blame.as_failure(cause))
        self._counts_from -= idle
        if idle < limit:
            return
        self._notice_after = 3 * idle
        if not blame.has_waiters(statuses):
            self._launcher_log.post(log_entries.Notice(blame.as_notice(cause)))


_FIRST_STRAGGLER_PAUSE_SECONDS = 20.0
_LONGEST_STRAGGLER_PAUSE_SECONDS = 600.0
_HOSTS_NAMED = 4


class StragglerWatch:
    """Names a rank that the others keep waiting for. Only node 0 polls it.

    `compare` finds a suspect and asks one local rank for its step times. `poll` judges the answer.
    """

    def __init__(
        self,
        assignment: Assignment,
        ranks: Ranks,
        launcher_log: LauncherLog,
        named: set[tuple[int, str]],
    ) -> None:
        """`named` collects the stragglers that the whole job has reported, each with its host."""
        self._assignment, self._launcher_log, self._named = assignment, launcher_log, named
        self._asked = next(iter(ranks))  # all ranks' steps take equally long, so any will do
        self._pending: tuple[Suspect, Tally] | None = None
        # The question costs the asked rank some time, and a rank that writes checkpoints would be
        # suspected again and again. So each suspect is ignored for ever longer pauses.
        self._pauses: dict[int, float] = {}
        self._ignored_until: dict[int, float] = {}

    def compare(self, nodes: Sequence[NodeSummary]) -> None:
        """Looks for a suspect in the nodes' summaries, and asks for step times if there is one."""
        hosts_of, now = self._assignment.hosts_of, clock.now()
        ignored = {rank for rank, host in self._named if hosts_of([rank]) == [host]}
        ignored |= {rank for rank, until in self._ignored_until.items() if now < until}
        suspect, channel = stragglers.find(nodes, ignored), self._asked.channel
        if not (suspect and channel):
            return
        for rank in suspect.ranks:
            pause = self._pauses.get(rank, _FIRST_STRAGGLER_PAUSE_SECONDS)
            self._ignored_until[rank] = now + pause
            self._pauses[rank] = min(3 * pause, _LONGEST_STRAGGLER_PAUSE_SECONDS)
        recent = stragglers.newer_half([*self._asked.activity.tallies])
        self._pending, self._asked.activity.steps = (suspect, recent), None
        channel.send(StepsRequest(recent.seconds))

    def poll(self) -> None:
        """Reports the suspect if the step times have come and confirm it. Call it often."""
        if not (self._pending and (steps := self._asked.activity.steps)):
            return
        (suspect, recent), self._pending = self._pending, None
        if stragglers.is_late_in_most_steps(suspect, steps, recent):
            hosts_of = self._assignment.hosts_of
            self._named |= {(rank, host) for rank in suspect.ranks for host in hosts_of([rank])}
            self._launcher_log.post(
                stragglers.describe(suspect, hosts_of(suspect.ranks)[:_HOSTS_NAMED])
            )
