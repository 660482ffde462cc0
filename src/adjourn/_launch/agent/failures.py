"""Explains why a rank has died, and tells the user and the event log. This runs in the launcher.

`ExitDiagnosis` turns an exit code into a `Cause`, with the stack of a crash or a note that memory
ran out. `add_attempt`, `add_cause` and `AttemptEventLog` write attempts, failures and progress to
the event log. `FailurePrinter` prints the messages, on a thread of its own.
"""

import linecache
import math
import os
import re
import signal
import socket
import threading
import time
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from adjourn._control.connections import StoreError
from adjourn._control.store_client import StoreLog
from adjourn._launch.agent import output
from adjourn._launch.agent.ranks import Rank, Ranks
from adjourn._launch.nodes.assignment import Assignment
from adjourn._launch.reporting import EventLog
from adjourn._model import blame, deadlock, events, rank_sets, render, timeouts
from adjourn._model.cause import Cause, died
from adjourn._model.log_entries import NO_GENERATION, Notice, RestoreNotice, Straggler
from adjourn._model.rank_status import WAITING, RankStatus
from adjourn._model.restarts import Signature, signature
from adjourn._os import clock, console, frames, memory, threads
from adjourn._os.threads import poll

_CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT
_SAMPLE_SECONDS = 0.5
_RECENT_OOM_SECONDS = 30.0  # a large process may need this long to exit
_RECENTLY_FULL_SECONDS = 5.0
_SMALL_SHM_BYTES = 1 << 30
_SHARED_MEMORY_USE = re.compile(r"/dev/shm|SharedMemory|share_memory|_share_f|_new_shared|collate")
_WORKER_DIED = re.compile(r"DataLoader worker \(pid.*?\) (?:is killed by signal: (.+?)\.|exited)")


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


def _shares_memory(stack: frames.Stack) -> bool:
    """Returns whether the last frames, or the user's file in the stack, mention shared memory."""
    texts = [frame.function for frame in stack[-4:]]
    texts += [
        line for frame in frames.user_frames(stack)[-1:] for line in linecache.getlines(frame.file)
    ]
    return any(map(_SHARED_MEMORY_USE.search, texts))


class ExitDiagnosis:
    """Finds out why a rank, or one of its DataLoader workers, has died.

    It samples the OOM counters and /dev/shm while the ranks live. After a death the memory is free
    again, and /proc/PID/cgroup is gone.
    """

    def __init__(self, ranks: Iterable[Rank]) -> None:
        self._ranks = ranks
        self._kills: dict[Path | None, int] = {}
        self._killed_at: dict[Path | None, float] = {}
        self._looked_at = self._full_at = -math.inf
        # Keep every cgroup that a rank was seen in, since an exiting process shows the root one.
        own = memory.cgroup_of(os.getpid())
        self._cgroups = {rank.number: {own} for rank in ranks}
        self._read_counters()

    def poll(self) -> None:
        """Samples the ranks' cgroups and the counters twice a second. Call it often."""
        if clock.now() < self._looked_at + _SAMPLE_SECONDS:
            return
        for rank in self._ranks:
            if (process := rank.connected or rank.process) and not rank.gone:
                self._cgroups[rank.number].update(filter(None, [memory.cgroup_of(process.pid)]))
        self._read_counters()

    def _read_counters(self) -> None:
        """Records when each cgroup's OOM counter last rose, and when /dev/shm was last full."""
        now = self._looked_at = clock.now()
        for cgroup in set().union(*self._cgroups.values()):
            if (kills := memory.oom_kills(cgroup)) is not None:
                if kills > self._kills.get(cgroup, kills):
                    self._killed_at[cgroup] = now
                self._kills[cgroup] = kills
        if (space := memory.shared_space()) and space[0] <= space[1] / 50:
            self._full_at = now

    def of_rank(self, rank: Rank, code: int) -> Cause:
        """Returns the cause for a rank that ended with `code`, which is negative for a signal."""
        process = rank.process
        # A shell wrapper reports its child's death by a signal as 128 plus the number. A program
        # that had chosen such a status itself would have begun its clean-up first.
        if rank.connected not in (None, process) and not rank.is_cleaning_up:
            if code - 128 in (*_CRASHES, signal.SIGKILL):
                code, process = 128 - code, rank.connected
        cause = died(rank.number, code, socket.gethostname(), process.pid if process else 0)
        stack = frames.read_dump(rank.stack_file, rank.main_thread) if -code in _CRASHES else []
        lines = list(frames.summary_lines(stack))
        self._read_counters()
        if code == -signal.SIGKILL and not rank.killed:
            lines += self._out_of_memory(rank.number, "it")
        if code == -signal.SIGBUS:
            lines += self._out_of_shared_memory(_shares_memory(stack))
        return replace(cause, location=frames.location(stack) or None, detail="\n".join(lines))

    def with_hint(self, cause: Cause) -> Cause:
        """Adds the likely reason to torch's error that a DataLoader worker has died.

        Any other cause is returned as it is.
        """
        found = _WORKER_DIED.search(cause.detail) if cause.kind == "exception" else None
        if not (found and cause.ranks and cause.ranks[0] in self._cgroups):
            return cause
        self._read_counters()
        lines = []
        if found[1] in (None, "Killed"):
            lines += self._out_of_memory(cause.ranks[0], "the worker")
        if found[1] == "Bus error":
            lines += self._out_of_shared_memory(may_be_in_use=True)
        return replace(cause, detail="\n".join([cause.detail, *lines]))

    def _out_of_memory(self, rank: int, victim: str) -> list[str]:
        """Returns lines for the message if the rank's cgroups have had a recent OOM kill."""
        since = clock.now() - _RECENT_OOM_SECONDS
        hit = [each for each in self._cgroups[rank] if self._killed_at.get(each, since) > since]
        if not hit:
            return []
        cgroup = max(hit, key=lambda each: len(str(each)))  # the innermost
        used, place = memory.usage(cgroup), "its cgroup" if cgroup else "this machine"
        figures = [f"oom_kill of {place} has risen to {self._kills[cgroup]}"]
        figures += [f"the {'machine has' if used.is_machines else 'limit is'} {_mib(used.limit)}"]
        figures += [f"the peak was {_mib(used.peak)}"] if used.peak else []
        return [
            f"The kernel killed {victim} because host memory ran out: {', '.join(figures)}.",
            "Ask for more memory, or use fewer ranks or DataLoader workers on this machine.",
        ]

    def _out_of_shared_memory(self, may_be_in_use: bool) -> list[str]:
        """Returns a line for the message if a full /dev/shm is the likely cause of a SIGBUS."""
        if not (space := memory.shared_space()):
            return []
        free, total = space
        if clock.now() < self._full_at + _RECENTLY_FULL_SECONDS:
            finding = f"{memory.SHARED_MEMORY} is full ({_mib(total)})"
        elif may_be_in_use and free < _SMALL_SHM_BYTES:
            finding = f"{memory.SHARED_MEMORY} ran full (it has {_mib(free)} free of {_mib(total)})"
        else:
            return []
        return [f"Likely cause: {finding}. Enlarge it, as with docker run --shm-size."]


# `progress` events show how far a job had got if its launcher is killed. The pause between two of
# them is a share of the time since the first step, within these bounds.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10.0, 600.0
_PAUSE_SHARE = 0.1
_TEXT_LIMIT = 500


def add_attempt(log: EventLog, assignment: Assignment, last: Assignment | None) -> None:
    """Logs the nodes that have left or joined since `last`, and the start of the attempt."""
    before, now = (
        {n.id: n.host for n in (each or assignment).nodes} for each in (last, assignment)
    )
    for host in (before[node] for node in before if node not in now):
        log.add(events.NODE_LEFT, f"the node on {host} has left", host=host)
    for host in (now[node] for node in now if node not in before):
        log.add(events.NODE_JOINED, f"a node on {host} has joined", host=host)
    _add_attempt_event(log, assignment, assignment.attempts, in_process=False)


def _add_attempt_event(
    log: EventLog, assignment: Assignment, number: int, in_process: bool
) -> None:
    log.attempt = number
    size = {"world_size": assignment.size, "nodes": len(assignment.nodes)}
    log.add(events.ATTEMPT, f"attempt {number} begins", None, in_process=in_process, **size)


def add_cause(
    log: EventLog, cause: Cause, assignment: Assignment | None, idle: float | None = None
) -> float:
    """Logs a failure or an interrupt, and returns the time of the event.

    For a failure, one node also runs `--on-failure`. Without an `assignment`, only this launcher
    knows of the cause, so that node is this one.
    """
    at, text = time.time(), render.first_line(cause, _TEXT_LIMIT)
    if cause.kind == "interrupt":
        log.add(events.INTERRUPT, text, at)
        return at
    hosts = assignment.hosts_of(cause.ranks) if assignment else []
    record = log.add(
        events.FAILURE,
        text,
        at,
        cause=asdict(cause),
        ranks=cause.ranks,
        hosts=hosts or [*filter(None, [cause.host])],
        restarts_left=max(assignment.restarts_left, 0) if assignment else 0,
        idle=idle and round(idle, 1),
    )
    if assignment is None or assignment.is_ours_to_alert(cause):
        log.alerts.send(record)
    return at


class AttemptEventLog:
    """Writes the events of one set of processes: first steps, progress, hangs and failures.

    Ranks that open a new group after a failure begin a new attempt within their processes, which is
    logged too.
    """

    def __init__(self, log: EventLog, assignment: Assignment, ranks: Ranks) -> None:
        self._log, self._assignment, self._ranks, self.add = log, assignment, ranks, log.add
        self._failed = NO_GENERATION  # the generation of the last group that has failed
        self.restored_in = NO_GENERATION  # the generation of the last restore that is logged
        self._is_between_attempts = self._is_hanging = False
        self._stepped_at: float | None = None
        self._progress_at = 0.0

    @property
    def has_stepped(self) -> bool:
        return self._stepped_at is not None

    def add_cause(self, cause: Cause, generation: int) -> float:
        """Logs the failure of that generation of the group, and returns the time of the event."""
        self._begin_retry(generation)
        at = add_cause(self._log, cause, self._assignment, self._ranks.idle(grace=0))
        self._failed, self._is_between_attempts = max(generation, self._failed), True
        self._stepped_at, self._is_hanging = None, False
        return at

    def _begin_retry(self, generation: int) -> None:
        """Logs a new attempt if the ranks have opened a later group than the one that failed."""
        if self._is_between_attempts and generation > self._failed:
            self._is_between_attempts = False
            _add_attempt_event(
                self._log, self._assignment, (self._log.attempt or 0) + 1, in_process=True
            )

    def poll(self) -> None:
        """Logs a retry, the first step or progress. Call it often, until there is an outcome."""
        self._begin_retry(max(rank.generation for rank in self._ranks))
        if self._stepped_at is not None:
            self._record_progress(clock.now() - self._stepped_at)
        elif any(map(self._shows_first_step, self._ranks)):
            self._stepped_at, self._progress_at = clock.now(), _SHORTEST_PAUSE_SECONDS
            self.add(events.FIRST_STEP, "the first step is done")

    def _shows_first_step(self, rank: Rank) -> bool:
        """Whether the rank has made a step in this attempt, and its restore, if any, is logged.

        A restore comes through the launchers' store, so the news of the step may overtake it.
        """
        last = rank.activity.last
        is_in_order = rank.restored_in <= self.restored_in
        return last.has_stepped and last.generation > self._failed and is_in_order

    def _record_progress(self, age: float) -> None:
        """Logs progress when that is due, and at once when a hang begins or ends.

        `age` is the time since the first step.
        """
        idle, was_hanging = self._ranks.idle(), self._is_hanging
        self._is_hanging = idle is not None and idle >= timeouts.NOTICE_SECONDS
        if age >= self._progress_at or was_hanging != self._is_hanging:
            pause = min(max(_PAUSE_SHARE * age, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            self._progress_at = age + pause
            event = events.HANG if self._is_hanging else events.PROGRESS
            text = (
                "no group is open" if idle is None else f"the last collective was {idle:.0f} s ago"
            )
            self.add(event, text, idle=idle and round(idle, 1))

    def measure(self) -> None:
        """Passes the ranks' idle time and their shares of waiting on to the event log's metrics."""
        shares = {rank.number: rank.activity.wait_share for rank in self._ranks}
        known = {rank: share for rank, share in shares.items() if share is not None}
        self._log.measure(self._ranks.idle(), known)


_STOPPED_SECONDS = 0.7
_HANG_SECONDS = 1.0


class FailurePrinter:
    """Prints the failures and notices of one attempt, and adds them to the event log.

    A failure message waits for the other ranks to say where they were stopped. So a worker thread
    prints everything, in order, and the event loop does not block.
    """

    def __init__(
        self,
        assignment: Assignment,
        ranks: Iterable[Rank],
        for_caller: bool,
        printed: set[Signature],
        diagnosis: ExitDiagnosis,
        log: AttemptEventLog,
    ) -> None:
        """`printed` collects the failures and one-time notices that the whole job has shown.

        With `for_caller`, as under `spawn()`, a failure is not printed but left in `completed`.
        """
        self._assignment, self._for_caller, self._printed = assignment, for_caller, printed
        self._ranks, self._diagnosis = {rank.number: rank for rank in ranks}, diagnosis
        self._log = log
        self._worker = threads.Worker(threads.warn("the failure message", "it is not printed"))
        self._ranks_gone = threading.Event()
        self._last: tuple[Cause, int] | None = None
        self.completed: dict[Cause, Cause] = {}  # each cause, with the details that were added

    def say(
        self, text: str, once: bool = False, event: str = events.NOTICE, **fields: object
    ) -> None:
        """Logs and prints a line. With `once`, it is skipped if the job has said it before."""
        if once and (text,) in self._printed:
            return
        if once:
            self._printed.add((text,))
        self._log.add(event, text, at := time.time(), **fields)
        self._worker.add(lambda: console.announce(text, at))

    def print_news(self, entry: Notice | RestoreNotice | Straggler) -> None:
        if isinstance(entry, Notice):
            self.say(entry.text, entry.once)
        elif isinstance(entry, RestoreNotice):
            self.say(entry.text, event=events.RESTORE, step=entry.step, repeated=entry.repeated)
            self._log.restored_in = entry.generation
        else:
            self.say(event=events.STRAGGLER, **asdict(entry))

    def print_failure(self, cause: Cause, generation: int) -> None:
        """Logs a failure and queues its message. One that was shown before gets a single line."""
        if self._last == (cause, generation):
            return
        self._last = cause, generation
        self.completed.setdefault(cause, cause)
        full = self._diagnosis.with_hint(cause)
        at = self._log.add_cause(full, generation)
        needs_stack = cause.kind == "stall" and cause.location is None
        if signature(cause) in self._printed and not needs_stack and not self._for_caller:
            first_line = str(cause).partition("\n")[0]
            self._worker.add(lambda: console.announce(f"{first_line}, as before", at))
            return
        self._printed.add(signature(cause))
        # A rank that did not answer cannot end itself. We get its stack, and then kill it.
        silent = [
            self._ranks[number] for number in cause.ranks if needs_stack and number in self._ranks
        ]
        starts = [rank.request_stack() for rank in silent]
        for rank in silent:
            if rank.connected:
                rank.connected.send(signal.SIGCONT)
        stacks = list(zip(silent, starts, strict=True))
        self._worker.add(lambda: self._print(cause, full, generation, stacks, at))

    def _print(
        self,
        cause: Cause,
        full: Cause,
        generation: int,
        silent: list[tuple[Rank, int | None]],
        at: float,
    ) -> None:
        """Completes a failure message and prints it. This runs on the worker thread.

        `full` is `cause` with its hints. `silent` has the stalled ranks that were asked for a
        stack, each with the offset of that stack in its file. They are killed, unless they are in
        `uninterrupted()`.
        """
        for rank, start in silent:
            status = rank.silent_status(start, 0.5)
            if not rank.hold:
                rank.killed_for = cause, generation
                rank.kill()
            if status.stack and full is cause:
                lines = [
                    cause.detail,
                    f"rank {rank.number}'s stack:",
                    *render.indent(status.stack),
                ]
                full = replace(
                    cause,
                    location=status.location,
                    host=socket.gethostname(),
                    pid=status.pid,
                    detail="\n".join(lines),
                )
        if len(self._assignment.nodes) == 1:  # with more, the nodes' reports would differ
            self.completed[cause] = full
        try:
            others = self._stopped_ranks(cause, generation)
        except StoreError:
            others = []
        lines = render.stopped(cause, others)
        if self._for_caller:
            self.completed[cause] = replace(
                full, detail="\n".join(filter(None, [full.detail, *lines]))
            )
        else:
            console.announce(render.failure(full, lines), at)

    def _stopped_ranks(self, cause: Cause, generation: int) -> list[RankStatus]:
        """Returns the statuses that ranks leave in the store as they stop, after a short wait."""
        if generation == NO_GENERATION or cause.kind in ("mismatch", "stall"):
            return []
        store = self._assignment.store.with_timeout(_STOPPED_SECONDS)
        log = StoreLog.of_generation(store, generation, self._assignment.size)
        dead = len(cause.ranks) if cause.kind in ("signal", "lost") else 0

        def answers() -> dict[int, RankStatus]:
            return log.statuses("stopped") | log.statuses("finished")

        def complete() -> bool:
            if self._ranks_gone.is_set() and len(self._assignment.nodes) == 1:
                return True
            # The counts are cheap, but a rank may be in both lists.
            enough = log.store.count("stopped") + log.store.count("finished") + dead >= log.size
            return enough and len(answers()) + dead >= log.size

        poll(complete, _STOPPED_SECONDS, 0.01)
        return list(answers().values())

    def print_kill(self, ranks: list[Rank]) -> None:
        """Says that these ranks have to be killed, and which files they were writing.

        Call it before the kill, while those files are still open.
        """
        names, waited = rank_sets.name(r.number for r in ranks), clock.now() - ranks[0].stopped_at
        files = [path for rank in ranks if rank.allowance for path in rank.allowance.files()]
        advice = render.timeout_advice(ranks[0].flag, files)
        self.say(f"{names} did not stop in {waited:.0f} s, and had to be killed. {advice}")

    def print_signal(self, cause: Cause, statuses: list[RankStatus]) -> None:
        """Says that a signal stops the job. If the job was hanging, it adds the positions."""
        by_rank = {status.rank: status for status in statuses}
        line = cause.headline + "; stopping the ranks"
        if cause.status == 128 + signal.SIGINT:
            line += " (Ctrl-C again kills them)"
        positions: Iterable[str] = ()
        if proof := deadlock.diagnose(by_rank):
            positions = render.failure(proof.cause).splitlines()
        elif any(s.state == WAITING and s.waited >= _HANG_SECONDS for s in statuses):
            positions = blame.waiting_positions(by_rank, self._assignment.size)
        self.say("\n".join([line, *render.indent(positions)]), event=events.INTERRUPT)

    def finish(self) -> None:
        """Waits a few seconds for the queued messages. The launcher's exit waits for any others."""
        self._ranks_gone.set()
        output.add_to_backlog(self._worker.finish(5.0))
