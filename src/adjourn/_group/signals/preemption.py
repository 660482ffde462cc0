"""Agreeing on the call at which `should_stop()` turns true, without a collective.

Each rank counts its calls. When a signal reaches any rank, every watcher reports its count, and
from then on calls wait for the answer: one more than the highest count.
"""

import threading
from typing import TYPE_CHECKING

from adjourn._model import event
from adjourn._model.event import Event

if TYPE_CHECKING:
    from adjourn._group.guard import Guard


class Stop:
    requested: int | None = (
        None  # a signal that no should_stop() has answered, even a later group's
    )

    def __init__(self, guard: "Guard") -> None:
        self._guard = guard
        self.polled = False
        self.heard = False
        self._calls = 0
        self._posted = False
        self._at: int | None = None
        self._agreed = threading.Event()

    def should_stop(self) -> bool:
        # Counted before `heard` is read, and the watcher does the reverse, so no lock is needed.
        self._calls += 1
        self.polled = True
        if not self.heard and Stop.requested is None:
            return False
        if self._at is None:
            self._guard.watcher.soon(self._post)
            self._guard.ending.wait(self._agreed)
        if self._at is None:
            raise self._guard.ending.error()
        Stop.requested = None
        return self._calls >= self._at

    def request(self, number: int) -> None:
        """Safe in a signal handler."""
        if self._at is None:
            Stop.requested = number
        if self.polled:
            self._guard.watcher.soon(self._post)

    def _post(self) -> None:
        guard, number = self._guard, Stop.requested
        if number is not None and not self._posted and not self.heard:
            self._posted = True
            request = Event(event.STOP, guard.rank, number=number)
            slot = guard.board.post(request, guard.watcher.cursor, lambda e: e.type == event.STOP)
            if slot is not None and guard.link:
                guard.link.pass_on(request)

    def on_event(self, entry: Event) -> None:
        board = self._guard.board
        if entry.type == event.STOP and not self.heard:
            self.heard = True
            if board.enlist("calls", [str(self._calls)]) == board.size:
                answer = Event(event.STOP_AT, number=max(board.numbers("calls")) + 1)
                board.post(answer, self._guard.watcher.cursor)
        elif entry.type == event.STOP_AT:
            self._at = entry.number
            self._agreed.set()
