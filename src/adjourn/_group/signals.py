"""Handles Ctrl-C, SIGTERM and SIGUSR1 in a rank while a group is open.

`SignalHandlers` turns a signal into an exception in the main thread, so that `finally` blocks and
hooks run. A Python handler cannot run while that thread is blocked in a collective. So the watchdog
thread hears of signals too, through Python's wakeup descriptor. If the handler does not run soon,
it proposes the signal as the cause, and the abort ends the wait.

In a program that calls `should_stop()`, SIGTERM and SIGUSR1 raise nothing, and `Preemption` has all
ranks stop at the same call. Each rank counts its calls. When a signal reaches any rank, every
watchdog reports its count, and from then on calls wait for the answer: one more than the highest
count.

An unchanged script keeps its own handlers, and we install none.
"""

import contextlib
import signal
import sys
import time
from types import FrameType
from typing import Any

from adjourn._group import async_raise, events, exceptions
from adjourn._group.agreement import Agreement
from adjourn._group.connect import GroupConnection
from adjourn._group.probes import StatusSource
from adjourn._group.state_machine import StateMachine
from adjourn._model import cause as causes
from adjourn._model.guard_state import HoldEnded, Phase, SignalArrived, SignalHandled
from adjourn._model.log_entries import StopAt, StopRequest
from adjourn._os import internals, sync, threads
from adjourn._os.sync import Mailbox

# A signal that no `should_stop()` has answered yet. It is kept for the process's next group.
_pending_signal: int | None = None

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGUSR1: signal.SIG_DFL,
}
_BLOCKED_SECONDS = 0.3


class Preemption:
    """Agrees with the other ranks on the first call at which `should_stop()` returns True.

    The program's thread calls `should_stop`. What writes to the store runs on the watchdog.
    """

    def __init__(self, connection: GroupConnection, agreement: Agreement, mailbox: Mailbox) -> None:
        self._rank, self._launcher = connection.rank, connection.launcher
        self._followed = connection.log  # the reader moves the cursor of this view alone
        self._log = connection.log_while_running
        self._agreement, self._mailbox = agreement, mailbox
        self.is_polled = False  # the program calls `should_stop()`
        self._calls = 0
        self._has_posted = self._has_sent_count = False
        self._stop_at: int | None = None
        self._agreed = sync.Flag()

    @property
    def is_requested(self) -> bool:
        return self._has_sent_count or _pending_signal is not None

    def should_stop(self) -> bool | None:
        """Returns whether to stop at this call, or None if the group failed before ranks agreed."""
        global _pending_signal
        # We count the call and then read the flag. The watchdog sets the flag and then reads the
        # count. So either it sees this call, or we see the flag, and no lock is needed.
        self._calls += 1
        self.is_polled = True
        if not self.is_requested:
            return False
        if self._stop_at is None:
            self._mailbox.put(self._post)
            self._agreement.wait(self._agreed)
        if self._stop_at is None:
            return None
        _pending_signal = None
        return self._calls >= self._stop_at

    def request(self, number: int) -> None:
        """Records a signal's request to stop. It takes no lock, so a handler may call it."""
        global _pending_signal
        if self._stop_at is None:
            _pending_signal = number
        if self.is_polled:
            self._mailbox.put(self._post)

    def _post(self) -> None:
        """Posts the request to the group's log, unless some rank has posted one already."""
        number = _pending_signal
        if number is None or self._has_posted or self._has_sent_count:
            return
        self._has_posted = True
        request = StopRequest(self._rank, number)
        slot = self._log.post(
            request, self._followed.cursor, unless=lambda other: isinstance(other, StopRequest)
        )
        if slot is not None and self._launcher:
            self._launcher.send(request)

    def send_call_count(self) -> None:
        """Answers a request with this rank's count. The last rank to answer posts where to stop."""
        if self._has_sent_count:
            return
        self._has_sent_count = True
        store = self._log.store
        if store.join_as_last("calls", self._rank, self._log.size, str(self._calls)):
            self._log.post(StopAt(max(store.numbers("calls")) + 1), self._followed.cursor)

    def stop_at(self, call: int) -> None:
        """Records the call that the ranks have agreed on, and wakes a `should_stop` that waits."""
        self._stop_at = call
        self._agreed.set()


class SignalHandlers:
    """The guard's signal handlers on the main thread, and their backstop on the watchdog."""

    def __init__(
        self,
        connection: GroupConnection,
        machine: StateMachine,
        agreement: Agreement,
        status_source: StatusSource,
        preemption: Preemption,
        mailbox: Mailbox,
    ) -> None:
        self._rank, self._launcher = connection.rank, connection.launcher
        self._machine, self._agreement, self._status_source = machine, agreement, status_source
        self._preemption, self._wakeup = preemption, mailbox.descriptor
        self._replaced: list[int] = []
        self._has_wakeup = False
        self._arrivals = self._handlings = 0  # if these differ, the main thread is blocked
        self._arrived_at = 0.0

    def install(self) -> None:
        """Takes the signals and the wakeup descriptor, as far as the program has not set them."""
        if not threads.in_main_thread():
            return
        before = signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        self._has_wakeup = before == -1
        if not self._has_wakeup:
            signal.set_wakeup_fd(before)
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) == default:
                signal.signal(number, self._handle)
                self._replaced.append(number)

    def restore(self) -> None:
        """Undoes `install`, except for what the program has replaced since."""
        if not threads.in_main_thread():
            return
        if self._has_wakeup:
            self._has_wakeup = False
            if (found := signal.set_wakeup_fd(-1)) != self._wakeup:
                signal.set_wakeup_fd(found)
        while self._replaced:
            if self.is_ours(number := self._replaced.pop()):
                signal.signal(number, _DEFAULTS[number])

    def is_ours(self, number: int) -> bool:
        return bool(internals.get_handler(number) == self._handle)

    def _ends_block(self, number: int) -> bool:
        """Whether this signal ends the block with an exception, and is not for `should_stop()`."""
        is_for_should_stop = self._preemption.is_polled and number != signal.SIGINT
        return self.is_ours(number) and not is_for_should_stop

    @async_raise.protected
    def _handle(self, number: int, frame: FrameType | None) -> None:
        """The Python handler. The state machine raises the signal's exception, or defers it."""
        state = self._machine.state
        if state.phase is Phase.CLOSED:  # another thread closed it, and could not restore handlers
            raise exceptions.for_signal(number)
        if not self._ends_block(number):  # also if a framework's handler has called this one
            return self._preemption.request(number)
        self._handlings += 1
        if not state.signal_is_deferred:
            self._arrived_at = time.perf_counter()
            events.signalled(number)
        can_raise = not (async_raise.hold.bound or async_raise.is_protected(frame))
        is_unwinding = exceptions.is_interrupt(sys.exc_info()[1])
        self._machine.dispatch(SignalHandled(number, can_raise, is_unwinding))

    def on_arrival(self, number: int) -> None:
        """Notes, on the watchdog, that a signal has come, whether or not its handler could run."""
        if number not in _DEFAULTS:
            return
        if self._ends_block(number):
            self._arrivals += 1
            if self._arrivals > self._handlings and not self._machine.state.signal_is_deferred:
                self._arrived_at = time.perf_counter()
                self._machine.dispatch(SignalArrived(number))
        elif number != signal.SIGINT:
            self._preemption.request(number)

    def tick(self) -> None:
        """Proposes, on the watchdog, a signal that the main thread cannot act on as the cause."""
        state = self._machine.state
        number, is_blocked = state.signal, self._arrivals > self._handlings
        is_overdue = is_blocked and time.perf_counter() > self._arrived_at + _BLOCKED_SECONDS
        if state.mode.is_implicit:
            number, is_overdue = signal.SIGINT, self._ctrl_c_is_blocked()
        if number is None or not (is_overdue or state.signal_is_deferred):
            return
        if not self._status_source.has_broken and not async_raise.hold.remaining(self._arrived_at):
            cause = causes.interrupted(number, self._rank)
            here = self._status_source.cause_here(cause.kind, cause.message, cause.status)
            self._agreement.propose(here)

    def _ctrl_c_is_blocked(self) -> bool:
        """Whether an unchanged script has been in one wait since before a Ctrl-C.

        We have no handler in such a script, so we know of the signal from the launcher.
        """
        shutdown = self._launcher and self._launcher.shutdown
        if not shutdown or shutdown.signal != signal.SIGINT:
            return False
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return False
        age = time.perf_counter() - shutdown.since
        return self._status_source.seconds_waited() > age > _BLOCKED_SECONDS

    def raise_deferred(self) -> None:
        """Raises the exception of a signal that came during a hold, once all holds have ended."""
        if self._machine.state.signal_is_deferred and not async_raise.hold.bound:
            self._machine.dispatch(HoldEnded())

    def others_held_back(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Delays the stopping signals that we do not handle. Our own handler respects a hold."""
        return async_raise.signals_held_back(
            [n for n in async_raise.STOP_SIGNALS if not self.is_ours(n)], seconds
        )
