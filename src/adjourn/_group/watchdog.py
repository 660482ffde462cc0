"""The two threads that watch an open group: the reader and the watchdog.

The reader blocks on the group's log in the store. It gives an outcome straight to the state
machine, so that a busy watchdog cannot delay a failure, and puts every other entry in the
watchdog's mailbox.

The watchdog answers those entries, hears of signals, and looks at the owner several times a second.
When the owner has waited for a while, it starts a third thread, the prober, which asks all ranks
for their status to find a deadlock or to report a long wait.
"""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace

from adjourn._control.connections import StoreError
from adjourn._group import probes
from adjourn._group.activity import ActivityReporter
from adjourn._group.agreement import Agreement
from adjourn._group.backend_errors import DeviceErrors
from adjourn._group.connect import GroupConnection
from adjourn._group.probes import StatusSource
from adjourn._group.signals import Preemption, SignalHandlers
from adjourn._group.state_machine import StateMachine
from adjourn._model import blame, log_entries, timeouts
from adjourn._model.codec import Message
from adjourn._model.guard_state import OutcomeKnown
from adjourn._model.log_entries import Outcome, RankFinished, StatusProbe
from adjourn._model.rank_status import WAITING
from adjourn._model.timeouts import STUCK_SECONDS
from adjourn._os import clock, threads
from adjourn._os.sync import Mailbox

_TICK_SECONDS = 0.25
# While samples wake the watchdog, it ticks at about every second one, or at every fourth if the
# rank is not waiting.
_TICK_AFTER_SECONDS, _RARE_TICK_AFTER_SECONDS = 0.18, 0.43
_PROBE_GAP_SECONDS = 0.75  # however many ranks start to wait, all are asked no more often


class Watchdog:
    """Runs the reader, the watchdog and the prober of one guard."""

    def __init__(
        self,
        connection: GroupConnection,
        machine: StateMachine,
        agreement: Agreement,
        status_source: StatusSource,
        mailbox: Mailbox,
        handlers: SignalHandlers,
        preemption: Preemption,
        activity: ActivityReporter,
    ) -> None:
        self._activity = activity
        self._rank, self._followed = connection.rank, connection.log
        self._log = connection.log_while_running
        self._machine, self._agreement, self._status_source = machine, agreement, status_source
        self._mailbox, self._handlers, self._preemption = mailbox, handlers, preemption
        self._device_errors = DeviceErrors(self._log, agreement, status_source)
        self._hang_timeout = connection.timeouts.hang or math.inf
        self._is_reading = self._is_watching = True
        self._reader: threads.Task[None] | None = None
        self._watcher: threads.Task[None] | None = None
        self._prober: threads.Task[None] | None = None
        self._last_probe_at = -math.inf
        # Before we probe, we look for another rank's probe from this slot on. The reader's cursor
        # would not do, since it may be past a probe that the watchdog has yet to answer.
        self._first_unhandled = connection.log.cursor
        self._waited = 0.0
        self._debugged_at = -math.inf
        # How long this rank's wait must have lasted before it probes, and before it tells the user.
        self._probe_after, self._notice_after = STUCK_SECONDS, timeouts.NOTICE_SECONDS
        self._tell_peers_at = math.inf

    def start(self) -> None:
        self._watcher = threads.background(self._watch, self._on_error)
        self._reader = threads.background(self._read, self._on_reader_error)

    def tell_waiting_peers_soon(self) -> None:
        """Has the peers told that this rank has finished, so that those that wait probe again.

        Usually the others are right behind it, and the outcome comes first. So we wait a moment.
        """
        self._tell_peers_at = clock.now() + 0.05 + self._log.size / 2000
        self._mailbox.wake()

    def close(self, seconds: float) -> None:
        """Ends the threads, and waits up to `seconds` for them.

        A thread that returned from the store during interpreter shutdown would abort the process.
        """
        due = clock.now() + seconds
        if self._reader and self._tell_peers_at < math.inf:
            self._reader.wait(self._tell_peers_at - clock.now())
        self._is_reading = False
        self._mailbox.put(self._stop)
        for thread in filter(None, (self._watcher, self._reader, self._prober)):
            thread.wait(due - clock.now())

    def has_stopped(self) -> bool:
        return not any(map(threads.is_running, (self._watcher, self._reader, self._prober)))

    def _stop(self) -> None:
        self._is_watching = False
        if threads.is_running(self._reader) and not self._machine.state.outcome:
            self._tell_peers()  # any new entry wakes our reader too

    def _tell_peers(self) -> None:
        self._tell_peers_at = math.inf
        self._log.post(
            RankFinished(self._rank),
            self._followed.cursor,
            unless=lambda other: isinstance(other, (RankFinished, Outcome)),
        )

    def _on_error(self, error: BaseException) -> None:
        """Fails the group if the store is lost. An error in our own diagnosis is only a warning."""
        if not isinstance(error, StoreError):
            threads.warn("the watchdog", "a deadlock may go undiagnosed")(error)
        elif self._is_reading:
            self._agreement.fail_without_store(error)

    def _on_reader_error(self, error: BaseException) -> None:
        if isinstance(error, StoreError):
            self._on_error(error)
        else:
            threads.warn("the reader of the store", "this rank may hear of a failure late")(error)

    def _read(self) -> None:
        for slot, entry in self._followed.follow():
            if isinstance(entry, Outcome):
                self._machine.dispatch(OutcomeKnown(entry))
                return
            self._mailbox.put(functools.partial(self._on_entry, slot, entry))
            if not self._is_reading:
                return

    def _watch(self) -> None:
        """The watchdog's loop. Signals, entries and ticks all run as callbacks, one at a time."""
        callbacks = self._mailbox.callbacks
        ticked_at = -math.inf
        while self._is_watching:
            due = min(self._tell_peers_at, self._activity.sample_at)
            for number in self._mailbox.wait(min(_TICK_SECONDS, max(due - clock.now(), 0))):
                callbacks.append(functools.partial(self._handlers.on_arrival, number))
            now = clock.now()
            if is_sample := now >= self._activity.sample_at:
                self._activity.sample()
            pause = _TICK_AFTER_SECONDS if self._waited else _RARE_TICK_AFTER_SECONDS
            if callbacks or not is_sample or now >= ticked_at + pause:
                ticked_at = now
                callbacks.append(self._tick)
            while callbacks:
                threads.call_reporting(callbacks.popleft(), self._on_error)
        self._mailbox.close()

    def _on_entry(self, slot: int, entry: Message | None) -> None:
        self._first_unhandled = slot + 1
        match entry:
            case StatusProbe(purpose):
                self._answer(slot, purpose)
            case RankFinished():
                self._probe_after = STUCK_SECONDS
            case log_entries.InDebugger():
                self._debugged_at = clock.now()
                self._activity.record_debugger()
            case log_entries.StopRequest():
                self._preemption.send_call_count()
            case log_entries.StopAt(call):
                self._preemption.stop_at(call)

    def _answer(self, slot: int, purpose: str) -> None:
        """Answers a probe with this rank's status, and puts off its own next probe of that kind.

        A rank that has finished gives no answer, since its last status is in the store already.
        """
        self._last_probe_at = clock.now()
        self._measure_wait()
        if purpose == log_entries.LONG_WAIT_PROBE and self._waited:
            self._notice_after = 3 * max(self._waited, timeouts.NOTICE_SECONDS)
        if self._status_source.finished_at is None:
            if purpose == log_entries.FAILURE_PROBE:
                status = self._status_source.for_failure()
            else:
                status = self._status_source.full(thorough=purpose != log_entries.FIRST_PROBE)
            if status.state == WAITING or self._waited >= STUCK_SECONDS:
                self._probe_after = 2 * max(self._waited, STUCK_SECONDS)
            status = replace(status, idle=self._activity.measure_idle())
            self._log.add_statuses(f"answers/{slot}", [status])

    def _measure_wait(self) -> None:
        """Updates how long this rank has waited. A new wait resets when to probe and report."""
        finished_at = self._status_source.finished_at
        if finished_at is None:
            waited = self._status_source.seconds_waited()
        elif self._machine.state.mode.is_implicit:
            waited = 0.0  # its destroy does not wait for the other ranks
        else:
            waited = clock.now() - finished_at
        if waited < self._waited or not waited:
            self._probe_after, self._notice_after = STUCK_SECONDS, timeouts.NOTICE_SECONDS
        self._waited = waited

    def _tick(self) -> None:
        """Makes the periodic checks, and starts a probe if one is due."""
        now = clock.now()
        if self._machine.state.outcome or not self._is_watching:
            self._tell_peers_at = math.inf
            return
        if now >= self._tell_peers_at:
            self._tell_peers()
        self._measure_wait()
        self._activity.tick()
        self._handlers.tick()
        self.warn_of_unreduced_gradients()
        if self._status_source.is_in_debugger():
            self._log.post(log_entries.InDebugger(f"{self._rank}.{time.monotonic_ns()}"))
        if threads.is_running(self._prober):
            return
        has_finished = self._status_source.finished_at is not None
        if not has_finished and (propose := self._device_errors.find(self._waited)):
            self._start_probe(lambda cursor: propose())
        if now < self._last_probe_at + _PROBE_GAP_SECONDS:
            return
        stalled = min(self._waited, clock.now() - self._debugged_at)
        if self._probe_after <= self._waited and stalled < self._hang_timeout and not has_finished:
            self._start_probe(self._find_deadlock)
        elif stalled >= min(self._hang_timeout, self._notice_after):
            self._start_probe(self._report_long_wait)

    def warn_of_unreduced_gradients(self) -> None:
        if location := self._status_source.find_unreduced():
            self._agreement.notify_once(
                "unreduced",
                f"warning: the DDP model from {location} is being trained, but no gradient has "
                "been reduced, so its replicas drift apart. Compute the loss with model(...), "
                "not model.module(...), and outside no_sync().",
            )

    def _start_probe(self, function: Callable[[int], None]) -> None:
        """Runs `function` on a new thread, since the watchdog has to answer the probe too."""
        self._last_probe_at = clock.now()
        run = functools.partial(function, self._first_unhandled)
        self._prober = threads.background(run, self._on_error)

    def _find_deadlock(self, cursor: int) -> None:
        if cause := probes.find_deadlock(self._log, self._rank, cursor, self._machine.decided):
            self._agreement.propose(cause)

    def _report_long_wait(self, cursor: int) -> None:
        """Tells the user who is waiting for whom, or fails the group after the hang timeout."""
        waited = self._waited
        statuses = probes.collect(self._log, self._rank, log_entries.LONG_WAIT_PROBE, cursor)
        if statuses is None or self._waited < waited:
            return
        mine = statuses.get(self._rank)
        if self._status_source.finished_at is None and not (mine and mine.state == WAITING):
            return  # a long call into native code, with no collective pending
        cause = blame.long_wait(statuses, self._log.size, waited)
        if min(waited, clock.now() - self._debugged_at) >= self._hang_timeout:
            self._agreement.propose(blame.as_failure(cause))
        else:
            self._agreement.notify(blame.as_notice(cause))
