"""Agreeing on the call at which `should_stop()` turns true, without a collective.

Each rank counts its calls. When a signal reaches any rank, every watchdog reports its count, and
from then on calls wait for the answer: one more than the highest count.
"""

from adjourn._group.agreement import Agreement
from adjourn._group.connect.store import Connection
from adjourn._model.log_entries import StopAt, StopRequest
from adjourn._os import sync
from adjourn._os.sync import Mailbox

# A signal that no `should_stop()` has answered yet. It is kept for the process's next group.
_pending_signal: int | None = None


class Preemption:
    def __init__(self, connection: Connection, agreement: Agreement, mailbox: Mailbox) -> None:
        self._rank, self._launcher = connection.rank, connection.launcher
        self._followed = connection.log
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
        """None if the group has failed before the ranks could agree."""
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
        """Safe in a signal handler."""
        global _pending_signal
        if self._stop_at is None:
            _pending_signal = number
        if self.is_polled:
            self._mailbox.put(self._post)

    def _post(self) -> None:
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
        if self._has_sent_count:
            return
        self._has_sent_count = True
        store = self._log.store
        if store.join_as_last("calls", self._rank, self._log.size, str(self._calls)):
            self._log.post(StopAt(max(store.numbers("calls")) + 1), self._followed.cursor)

    def stop_at(self, call: int) -> None:
        self._stop_at = call
        self._agreed.set()
