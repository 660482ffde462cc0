"""The launcher's event loop for one attempt, from the start of its ranks until they have gone.

It runs on the launcher's main thread. It handles signals, the messages of the ranks and the keeper,
and the entries of the log that all launchers share (`outcome.py`). A launcher does not act on a
rank's failure directly: it proposes the failure to that log, and ends its ranks when an `Outcome`
comes back. That way all nodes name the same cause. `Shutdown` handles a signal that stops the job.
"""

import functools
import math
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._launch.agent import watches
from adjourn._launch.agent.failures import AttemptEventLog, ExitDiagnosis, FailurePrinter
from adjourn._launch.agent.kept_state import KeptState
from adjourn._launch.agent.outcome import LauncherLog
from adjourn._launch.agent.ranks import Rank, Ranks
from adjourn._launch.agent.starter import Starter
from adjourn._launch.config import Job
from adjourn._launch.event_queue import (
    Disconnected,
    EventQueue,
    LauncherEvent,
    NodeLost,
    NodeWaiting,
    Signal,
)
from adjourn._launch.nodes.assignment import Assignment
from adjourn._launch.reporting import EventLog
from adjourn._model import cause as causes
from adjourn._model import codec, log_entries, report
from adjourn._model.cause import Cause
from adjourn._model.codec import Message
from adjourn._model.events import SECOND_COPY
from adjourn._model.log_entries import NO_GENERATION, LauncherSignal, Outcome, StopRequest
from adjourn._model.rank_status import RankStatus
from adjourn._model.report import AttemptResult
from adjourn._os import clock, threads
from adjourn._os.processes import Process

_UNKILLABLE_SECONDS = 10.0  # after SIGKILL, until the loop ends without the ranks' exits
_TICK_SECONDS = 0.5

_on_memory_error = threads.warn("the watch on memory", "a kill for memory is not named")
_on_progress_error = threads.warn("the watch on progress", "stragglers and hangs may go unnoticed")


@dataclass(frozen=True)
class _Callback:
    """A call that another thread wants the event loop to make.

    The queue outlives the attempt, so the record names its attempt, and a later one ignores it.
    """

    attempt: "AttemptLoop"
    run: Callable[[], object]


class AttemptLoop:
    """Supervises the ranks that `starter` has just started, until the attempt is over."""

    def __init__(
        self,
        job: Job,
        assignment: Assignment,
        events: EventQueue,
        starter: Starter,
        diagnosis: ExitDiagnosis,
        log: EventLog,
        kept: KeptState,
    ) -> None:
        self._job, self._assignment, self._kept = job, assignment, kept
        self._events, self._starter, self._diagnosis = events, starter, diagnosis
        self._ranks = ranks = starter.ranks
        self.spares: Callable[[], list[str]] = list  # returns their hosts, for `adjourn status`
        self._log = AttemptEventLog(log, assignment, ranks)
        self._printer = FailurePrinter(
            assignment, ranks, job.for_caller, log.printed_failures, diagnosis, self._log
        )
        self._shutdown = Shutdown(ranks, self._printer, job.shutdown_timeout)
        self._launcher_log = shared = LauncherLog(
            assignment, ranks, events, functools.partial(self._in_loop, self._on_entry)
        )
        self._kernel_states = watches.KernelStateWatch(ranks)
        self._inits = watches.InitWatch(ranks, assignment.size, shared, job.hang_timeout)
        self._unguarded = watches.UnguardedGroupWatch(ranks, assignment.size, shared)
        self._summaries = watches.NodeSummaries(assignment, ranks)
        self._progress = watches.ProgressWatch(ranks, assignment.size, shared, job.progress_timeout)
        self._stragglers = watches.StragglerWatch(assignment, ranks, shared, log.named_stragglers)
        self._handled: list[Cause] = []  # failures of groups, which the processes may outlive
        self._outcome: Outcome | None = None
        self.ends: list[float] = []  # the times of those failures, and of the outcome
        self._give_up_at = math.inf
        kept.without_second_copy.clear()
        self.seconds_of_work = 0.0  # for which the ranks had worked when the outcome came

    def run(self) -> list[AttemptResult]:
        """Runs the loop, and ends whatever processes the ranks have left behind.

        Returns several results if the ranks have retried within their processes, or if a signal has
        followed a failure.
        """
        try:
            while not self._is_over():
                due = min(self._give_up_at, self._starter.due, *(rank.due for rank in self._ranks))
                if event := self._events.get(min(due - clock.now(), _TICK_SECONDS)):
                    self._handle(event)
                self._kill_overdue()
                if not self._outcome:
                    self._poll_watches()
                self._starter.tick()
        finally:
            signals = len(self._events.signals)
            impatient = self._events.signals.count(signal.SIGINT) > 1
            self._starter.clean_up(
                self._outcome.cause if self._outcome else None,
                is_cancelled=lambda: impatient or len(self._events.signals) > signals,
            )
            self._printer.finish()
            self._launcher_log.close()
        last = self._outcome.cause if self._outcome else Cause("lost", (), "no outcome was reached")
        completed = self._printer.completed
        return report.results(
            [completed.get(cause, cause) for cause in self._handled],
            last and completed.get(last, last),
            self._shutdown.cause,
            self._shutdown.came_first,
            self._launcher_log.hook_failures,
        )

    def _is_over(self) -> bool:
        """Returns whether the ranks have gone and the outcome is known, or the time for that is up.

        If the ranks have gone without an outcome, it tells the other launchers that this node is
        done.
        """
        if clock.now() >= self._give_up_at:
            return True
        if not all(rank.gone for rank in self._ranks):
            return False
        if not self._outcome:
            self._launcher_log.say_done()
        return self._outcome is not None

    def _give_up_in(self, seconds: float) -> None:
        """Makes the loop end after `seconds` at the latest, even with ranks left or no outcome."""
        self._give_up_at = min(self._give_up_at, clock.now() + seconds)

    def _kill_overdue(self) -> None:
        late = [rank for rank in self._ranks if rank.is_overdue()]
        if late:
            self._printer.print_kill(late)
        for rank in late:
            rank.kill()
        remaining = [rank for rank in self._ranks if not rank.gone]
        if remaining and all(rank.killed for rank in remaining):
            self._give_up_in(_UNKILLABLE_SECONDS)

    def _poll_watches(self) -> None:
        is_debugged, stall = self._kernel_states.poll()
        if is_debugged:
            self._launcher_log.announce_debugger()
        if stall:
            self._launcher_log.propose(stall)
        threads.call_reporting(self._diagnosis.poll, _on_memory_error)
        self._inits.poll(is_debugged)
        self._unguarded.poll()
        if self._shutdown.cause is None:
            threads.call_reporting(lambda: self._poll_progress(is_debugged), _on_progress_error)

    def _poll_progress(self, is_debugged: bool) -> None:
        self._log.poll()
        if is_renewed := self._summaries.renew():
            self._log.measure()
        if self._assignment.node_rank == 0:  # only this node has the summaries of all
            self._progress.poll(self._summaries.idle(), self._log.has_stepped, is_debugged)
            self._stragglers.poll()
            if is_renewed:
                self._stragglers.compare(self._summaries.of_all())

    def _in_loop(self, function: Callable[..., object], *arguments: object) -> None:
        """Has the event loop make this call. Other threads use it."""
        self._events.put(_Callback(self, functools.partial(function, *arguments)))

    def _handle(self, event: LauncherEvent) -> None:
        message, channel = event
        if self._starter.is_forged(event):
            return
        if loss := self._starter.on_event(event):
            self._propose(Cause("lost", (), loss, host=self._assignment.own_host))
            self._give_up_in(1.0)  # nobody may report the exits now, so `clean_up` ends the ranks
        match message:
            case Signal(number):
                self._on_signal(number)
            case _Callback(attempt, run) if attempt is self:
                run()
            case NodeLost(round, cause, is_cut_off) if round == self._assignment.round:
                if is_cut_off:
                    self._on_entry(Outcome(cause, fatal=True))
                else:
                    self._propose(cause)
            case NodeWaiting(round) if round == self._assignment.round:
                if self._shutdown.number is None:
                    self._launcher_log.post(
                        LauncherSignal(signal.SIGTERM, "another node has joined")
                    )
            case messages.StatusRequest() if channel:
                self._in_background(functools.partial(self._answer_status, channel))
            case messages.ProcessStarted(key, pid, start_time) if key in self._ranks.by_key:
                self._on_started(self._ranks.by_key[key], Process(pid, start_time))
            case messages.StartFailed(key, reason) if key in self._ranks.by_key:
                failed = self._ranks.by_key[key]
                failed.gone = True
                self._propose(Cause("exit", (failed.number,), f"could not be started: {reason}"))
            case messages.Exited(pid, code) if rank := self._ranks.with_pid(pid):
                self._on_exit(rank, pid, code)
            case messages.OpenSlot() | messages.ListSlots() | messages.FreeSlots() if channel:
                self._kept.answer(message, channel, self._starter.is_member)
            case messages.Hello() if channel:
                self._on_hello(message, channel)
            case Disconnected() if channel and (rank := self._ranks.on(channel)):
                if rank.disconnect(channel):
                    self._catch_up(rank)
                elif self._outcome and rank.connected != rank.process and not rank.channel:
                    rank.signal_tree(signal.SIGTERM)  # the wrapper would go on to its next command
            case _ if channel and (rank := self._ranks.on(channel)):
                self._from_rank(rank, message)
        if isinstance(message, Disconnected) and channel:
            channel.close()

    def _on_entry(self, entry: Message) -> None:
        """Acts on an entry of the launchers' log. Every launcher sees these in the same order."""
        match entry:
            case Outcome(cause) if not self._outcome:
                self._outcome = entry
                self.ends.append(time.time())
                self.seconds_of_work = self._starter.startup.seconds_of_work()
                if cause:
                    self._print(cause, entry.generation)
                    self._starter.cancel()
                    for rank in self._ranks:
                        rank.end(cause)
            case log_entries.GroupFailure(cause, generation) if not self._outcome:
                self._handled.append(cause)
                self.ends.append(time.time())
                self._print(cause, generation)
            case log_entries.Notice() | log_entries.RestoreNotice() | log_entries.Straggler():
                self._printer.print_news(entry)
            case log_entries.StopRequest() | LauncherSignal() if (
                entry.signal in signal.valid_signals()
            ):
                self._shutdown.on_entry(entry, before_outcome=self._outcome is None)
                if isinstance(entry, LauncherSignal) and self._shutdown.number is None:
                    self._begin_shutdown(entry.signal)

    def _propose(
        self, cause: Cause, generation: int = NO_GENERATION, may_be_secondary: bool = False
    ) -> None:
        """Proposes `cause` as the attempt's outcome, unless it has one already."""
        if not self._outcome:
            self._launcher_log.propose(cause, generation, may_be_secondary)

    def _print(self, cause: Cause, generation: int) -> None:
        if not self._shutdown.explains(cause):
            self._printer.print_failure(cause, generation)

    def _on_signal(self, number: int) -> None:
        """Begins the shutdown at the first signal. After that, a Ctrl-C kills the ranks."""
        if self._shutdown.number is None:
            self._launcher_log.post(LauncherSignal(number))
            self._begin_shutdown(number)
        elif number == signal.SIGINT:
            self._give_up_in(2.0)
            self._starter.cancel()
            for rank in self._ranks:
                rank.kill()
        else:  # schedulers send SIGUSR1 first and SIGTERM later
            self._shutdown.pass_on(self._ranks, number)

    def _begin_shutdown(self, number: int) -> None:
        """Probes where the ranks are, and then has `Shutdown` pass the signal on to them."""
        self._shutdown.number = number
        self._give_up_in((self._job.shutdown_timeout or 0) + 3600)
        self._starter.cancel()

        def probe_first() -> None:
            statuses: list[RankStatus] = []
            try:
                statuses = self._launcher_log.probe(log_entries.FIRST_PROBE)
            finally:
                self._in_loop(self._shutdown.go_ahead, statuses)

        self._in_background(probe_first)

    @staticmethod
    def _in_background(probe: Callable[[], None]) -> None:
        """Runs a probe on another thread, because its answers arrive through this loop.

        If no thread can be started, the probe runs inline and gets no answers.
        """
        on_error = threads.warn("a probe of the ranks", "their positions are not shown")
        threads.background(probe, on_error, or_inline=True)

    def _answer_status(self, channel: Channel) -> None:
        """Answers `adjourn status`. It probes the ranks, so it runs beside the loop."""
        statuses = tuple(map(codec.encode, self._launcher_log.probe(log_entries.SECOND_PROBE)))
        now, spares = self._assignment, tuple(self.spares())
        kept = self._kept.status()
        channel.send(messages.StatusReply(now.restarts, now.size, statuses, spares, *kept))

    def _catch_up(self, rank: Rank) -> None:
        """Tells a rank that has started or connected late of any signal or failure so far."""
        rank.stopped_at = math.inf
        self._shutdown.pass_on([rank])
        if self._outcome and self._outcome.cause:
            rank.end(self._outcome.cause)

    def _on_hello(self, hello: messages.Hello, channel: Channel) -> None:
        """Accepts or refuses a process that says that it is one of this attempt's ranks."""
        is_current = hello.attempt == self._assignment.attempts
        rank = self._ranks.greet(hello, channel, self._starter.is_member) if is_current else None
        key = self._assignment.store.seal.key.hex() if is_current else ""
        channel.send(messages.Welcome(rank is None, key))
        if rank:
            self._starter.record(rank, hello)
            self._catch_up(rank)

    def _on_started(self, rank: Rank, process: Process) -> None:
        """Records a rank's new process, and ends it if the attempt has ended meanwhile."""
        rank.process = process
        self._starter.record_start(rank)
        if rank.killed:
            rank.kill()
        elif not rank.channel:
            self._catch_up(rank)

    def _from_rank(self, rank: Rank, message: object) -> None:
        rank.record(message)
        self._starter.record(rank, message)
        match message:
            case Outcome(Cause() as cause, fatal=True):
                self._propose(cause, rank.generation, may_be_secondary=cause.kind == "exit")
            case Outcome(Cause() as cause):
                self._launcher_log.post(log_entries.GroupFailure(cause, message.generation))
            case log_entries.Notice() | log_entries.StopRequest() | log_entries.HookFailure():
                self._launcher_log.post(message)
            case log_entries.RestoreNotice() if rank.number == 0:
                self._launcher_log.post(replace(message, generation=rank.generation))
            case messages.Keeping():
                self._kept.on_keeping(message)
            case messages.TrainerFound():
                self._kept.on_trainer(message)
            case messages.WriteFolder(training):
                self._kept.write_held(training)
            case messages.SecondCopyChanged(text, is_missing) if not self._outcome:
                missing = self._kept.without_second_copy
                had_all = not missing
                (missing.add if is_missing else missing.discard)(rank.number)
                if had_all != (not missing):
                    self._printer.say(text, event=SECOND_COPY, missing=is_missing)

    def _on_exit(self, rank: Rank, pid: int, code: int) -> None:
        """Tells a rank's peers of its clean exit, or proposes its death as the outcome."""
        rank.gone = True
        if self._outcome:
            return
        self._unguarded.poll(at_once=True)
        if code == 0:
            self._launcher_log.announce_exit(rank, pid)
        elif rank.killed_for:
            self._propose(*rank.killed_for)
        else:
            cause = self._diagnosis.of_rank(rank, code)
            # The rank may have reported the real cause before it exited. That includes SIGABRT,
            # with which gloo ends a process over mismatched collectives.
            is_named = cause.kind == "exit" or cause.status == 128 + signal.SIGABRT
            self._propose(cause, rank.generation, is_named or rank.killed)


class Shutdown:
    """A request to stop the job, from a signal to any launcher or rank, and its way to our ranks.

    `seconds` is the user's `--shutdown-timeout`.
    """

    def __init__(self, ranks: Ranks, printer: FailurePrinter, seconds: float | None) -> None:
        self._ranks, self._printer, self._seconds = ranks, printer, seconds
        self.number: int | None = None  # of the signal, once this launcher acts on it
        self.came_first = True  # the request came before the attempt's outcome
        self._agreed: Cause | None = None
        self._under_way = False

    @property
    def cause(self) -> Cause | None:
        """The interrupt that all launchers have read, or our own signal if none is in their log."""
        return self._agreed or (causes.interrupted(self.number) if self.number else None)

    def on_entry(self, entry: StopRequest | LauncherSignal, before_outcome: bool) -> None:
        """Takes the first request to stop in the launchers' log as the job's interrupt."""
        if self._agreed:
            return
        self.came_first = before_outcome
        if isinstance(entry, LauncherSignal):
            cause = causes.interrupted(entry.signal)
            self._agreed = replace(cause, message=entry.reason or cause.message)
            return
        self._agreed = causes.interrupted(entry.signal, entry.rank)
        if self.number is None:
            self._printer.say(f"{self._agreed.headline}; the ranks will stop together")

    def explains(self, cause: Cause) -> bool:
        """Returns whether `cause` may be only the effect of the shutdown, and so is not printed."""
        return bool(self.cause) and (cause.kind in ("interrupt", "exit") or cause.status > 128)

    def go_ahead(self, statuses: list[RankStatus]) -> None:
        """Prints where the signal has found the ranks, and only then passes it on to them."""
        assert self.cause
        self._printer.print_signal(self.cause, statuses)
        self._under_way = True
        self.pass_on(self._ranks)

    def pass_on(self, ranks: Iterable[Rank], number: int | None = None) -> None:
        """Sends the ranks this signal, or the first one. It does nothing before `go_ahead`."""
        if self._under_way and (number := number or self.number):
            for rank in ranks:
                rank.stop(number, self._seconds)
