"""Ctrl-C, SIGTERM and SIGUSR1 while a group is open.

A Python handler cannot run while the main thread is blocked in a collective, so the watcher
hears of signals too, through the wakeup descriptor, and ends the wait.
"""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from adjourn._group import exceptions
from adjourn._group.signals import async_raise
from adjourn._model import cause as causes

if TYPE_CHECKING:
    from adjourn._group.guard import Guard

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGUSR1: signal.SIG_DFL,
}
_BLOCKED_SECONDS = 0.3


class Signals:
    def __init__(self, guard: "Guard") -> None:
        self._guard = guard
        self._replaced: list[int] = []
        self._has_wakeup = False
        self._arrivals = self._handlings = 0
        self._arrived_at = 0.0
        self.ending_signal: int | None = None  # the last one that must end the block
        self.deferred = False  # and its exception has yet to be raised

    def install(self) -> None:
        """Take only what the program has left alone."""
        if not async_raise.in_main_thread():
            return
        before = signal.set_wakeup_fd(self._guard.watcher.bell.fileno(), warn_on_full_buffer=False)
        self._has_wakeup = before == -1
        if not self._has_wakeup:
            signal.set_wakeup_fd(before)
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) == default:
                signal.signal(number, self._handle)
                self._replaced.append(number)

    def restore(self) -> None:
        if not async_raise.in_main_thread():
            return
        if self._has_wakeup:
            self._has_wakeup = False
            if (found := signal.set_wakeup_fd(-1)) != self._guard.watcher.bell.fileno():
                signal.set_wakeup_fd(found)
        while self._replaced:
            if self._is_ours(number := self._replaced.pop()):
                signal.signal(number, _DEFAULTS[number])

    def _is_ours(self, number: int) -> bool:
        return bool(signal.getsignal(number) == self._handle)

    def _ends_block(self, number: int) -> bool:
        return number == signal.SIGINT or not self._guard.stop.polled

    @async_raise.protected
    def _handle(self, number: int, frame: FrameType | None) -> None:
        guard = self._guard
        if guard.released:  # closed from another thread, which cannot restore handlers
            raise exceptions.for_signal(number)
        if not self._is_ours(number):
            guard.stop.request(number)  # a framework's handler has called the one before it
            return
        if not self._ends_block(number):
            guard.stop.request(number)
            return
        self._handlings += 1
        again = self.deferred and number == self.ending_signal == signal.SIGINT
        ending = guard.ending.cause or exceptions.is_interrupt(sys.exc_info()[1])
        if ending and number != signal.SIGINT:
            return  # torchrun's answer to the failure, or a launcher's copy of the scheduler's
        self.ending_signal = number
        if not again and (async_raise.hold.bound or async_raise.is_protected(frame)):
            if not self.deferred:
                self.deferred, self._arrived_at = True, time.monotonic()
            guard.watcher.soon(bool)
            return
        self.deferred = False
        raise exceptions.for_signal(number)

    def arrived(self, number: int) -> None:
        """On the watcher: a signal has come, whether or not its handler could run."""
        if number not in _DEFAULTS:
            return
        if self._is_ours(number) and self._ends_block(number):
            self._arrivals += 1
            if self._arrivals > self._handlings and not self.deferred:
                self.ending_signal, self._arrived_at = number, time.monotonic()
        elif number != signal.SIGINT:
            self._guard.stop.request(number)

    def tick(self) -> None:
        """On the watcher: end the block for a signal that the main thread cannot act on."""
        guard, number = self._guard, self.ending_signal
        blocked = self._arrivals > self._handlings
        overdue = blocked and time.monotonic() > self._arrived_at + _BLOCKED_SECONDS
        if guard.for_script:
            number, overdue = signal.SIGINT, self._ctrl_c_is_blocked()
        if number is None or guard.witness.broken or async_raise.hold.remaining(self._arrived_at):
            return
        if overdue or self.deferred:
            cause = causes.interrupted(number, guard.rank)
            guard.ending.propose(guard.witness.cause_here(cause.kind, cause.message, cause.status))

    def _ctrl_c_is_blocked(self) -> bool:
        """For an unchanged script, whose handlers we leave alone: the launcher tells us."""
        guard = self._guard
        stopping = guard.link and guard.link.stopping
        if not stopping or stopping.number != signal.SIGINT:
            return False
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return False
        age = time.monotonic() - stopping.since
        return guard.observer.pulse() > age > _BLOCKED_SECONDS

    def raise_deferred(self) -> None:
        if self.deferred and self.ending_signal is not None and not async_raise.hold.bound:
            self.deferred = False
            raise exceptions.for_signal(self.ending_signal)

    @contextlib.contextmanager
    def others_held_back(self) -> Iterator[None]:
        """Record the signals that the program handles itself, and pass them on afterwards."""
        numbers = [*_DEFAULTS, signal.SIGHUP] if async_raise.in_main_thread() else []
        handlers: dict[int, Any] = {n: signal.getsignal(n) for n in numbers if not self._is_ours(n)}
        handlers = {n: h for n, h in handlers.items() if h not in (None, signal.SIG_IGN)}
        came: dict[int, None] = {}
        for number in handlers:
            signal.signal(number, lambda number, _: came.setdefault(number))
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for number in came:
                signal.raise_signal(number)
