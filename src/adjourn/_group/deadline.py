"""A rank's deadline for closing, and what it still does when it has missed it."""

import time
from collections.abc import Callable

from adjourn._group.connect.store import Connection
from adjourn._group.hooks import Hooks
from adjourn._group.monitor.snapshots import Snapshots
from adjourn._group.signals.async_raise import hold
from adjourn._group.state_machine import StateMachine
from adjourn._model.state import Phase
from adjourn._model.timeouts import FINAL_CLEANUP_SECONDS
from adjourn._os import console, files, threads
from adjourn._os.deadline import Deadline


class CloseDeadline:
    def __init__(
        self, connection: Connection, machine: StateMachine, snapshots: Snapshots, hooks: Hooks
    ) -> None:
        self._rank, self._launcher = connection.rank, connection.launcher
        self._seconds = connection.timeouts.close
        self._machine, self._snapshots, self._hooks = machine, snapshots, hooks
        self._deadline = Deadline(self._clean_up)
        self.remaining, self.cancel = self._deadline.remaining, self._deadline.cancel
        self._armed_at = 0.0
        self._was_held = self._is_in_device_call = False

    def arm(self) -> None:
        self._armed_at, self._was_held = time.monotonic(), bool(hold.bound)
        if self._machine.state.cause:
            self._deadline.set(hold.bound + self._seconds_after_failure())
        else:
            self._deadline.set(self._seconds, ends_process=False)  # the job has succeeded

    def wait_out_hold(self, is_doomed: Callable[[], bool]) -> None:
        """After a failure: wait for `uninterrupted()` to end, and count from then."""
        if self._was_held or hold.bound:
            self._deadline.set(hold.remaining(self._armed_at) + self._seconds_after_failure())
            hold.wait(self._armed_at, is_doomed)
            self._deadline.set(self._seconds_after_failure())

    def expire(self, is_in_device_call: bool = False) -> None:
        """For a rank that nothing can wake."""
        self._is_in_device_call = is_in_device_call
        self._deadline.set(0)

    def _seconds_after_failure(self) -> float:
        """A rank that the launcher has asked to stop keeps the time that it was given for that."""
        shutdown = self._launcher and self._launcher.shutdown
        return max(self._seconds, shutdown.due - time.monotonic() if shutdown else 0)

    def _clean_up(self) -> int:
        """Gives the exit status."""
        state = self._machine.state
        cause, place = state.cause, self._snapshots.place()
        assert cause
        doing = f"did not stop ({place}) in time"
        if state.phase >= Phase.TEARING_DOWN:
            doing = "did not finish aborting its groups in time"
        elif self._is_in_device_call:
            doing = f"is blocked ({place}) where no abort can safely wake it"
        elif state.is_closing:
            doing = f"did not finish closing ({place}) in time"
        _try(lambda: console.say(f"rank {self._rank} {doing}, so its process is ended"), share=0.1)
        _try(self._hooks.run, share=0.5)
        _try(files.close_unclosed, share=0.3)
        _try(console.flush, share=0.1)
        return cause.status if cause.kind == "interrupt" else 1


def _try(step: Callable[[], object], share: float) -> None:
    """Any step can block for good, even a print when nobody reads stderr."""
    on_error = threads.warn("the final clean-up", "a file may not have been flushed")
    threads.background(step, on_error, or_inline=True).wait(share * FINAL_CLEANUP_SECONDS)
