"""Ends a rank whose closing takes too long after a failure.

`Deadline` is the mechanism, and has two threads. One waits for the time, runs a last clean-up and
exits the process. The other exits it if that clean-up blocks. Neither can run while another thread
holds the GIL. For that case there is faulthandler's native timer, or the launcher's SIGKILL.

`CloseDeadline` is the policy. A rank gets `close_timeout`, and more for a hold, for its own
`finally` blocks and hooks, and for a file that it is writing. It is armed by whichever thread
learns of the outcome, and moved by the deadline's thread, the abort thread and the main thread.
"""

import contextlib
import faulthandler
import math
import os
import time
from collections.abc import Callable

from adjourn._control.messages import CleaningUp
from adjourn._control.store_client import CLEANING_UP
from adjourn._group.async_raise import hold
from adjourn._group.connect import GroupConnection
from adjourn._group.hooks import Hooks
from adjourn._group.probes import StatusSource
from adjourn._group.state_machine import StateMachine
from adjourn._model import render
from adjourn._model.guard_state import Phase
from adjourn._model.timeouts import FINAL_CLEANUP_SECONDS
from adjourn._os import clock, console, files, internals, sync, threads
from adjourn._os.writers import CleanUpAllowance

_TICK_SECONDS = 0.25

_TELL_PEERS_SECONDS = 2.0
_FOR_ABORT_SECONDS = 5.0  # the least that is left for our abort after the program's clean-up


class Deadline:
    """A timer that calls `clean_up`, and then exits the process with the status that it returns.

    It does nothing until it is `set`. An interactive interpreter is never exited: there, only
    `remaining` has an effect.
    """

    def __init__(self, clean_up: Callable[[], int], tick: Callable[[], None]) -> None:
        """Starts the threads. `tick` is called often once it is set, and may `set` a later time."""
        self._clean_up, self._tick = clean_up, tick
        self.is_watched = False  # another process kills this one if it holds the GIL for good
        self._lock, self._changed = sync.RLock(), sync.Flag()
        self._due: float | None = None
        self._cancelled = self._ends_process = self._has_timer = False
        self._wait_is_over = sync.Flag()
        self._threads: list[threads.Task[None]] = []
        if not console.is_interactive():
            # Started now, because the failure may be that no more threads can be started.
            on_error = threads.warn("the deadline", "a stuck rank may not end itself")
            try:
                for function in self._watch, self._limit_clean_up:
                    self._threads.append(threads.background(function, on_error))
            except BaseException:
                self.cancel()
                raise

    def set(self, seconds: float, ends_process: bool = True) -> None:
        """Moves the deadline to `seconds` from now. Without `ends_process`, it is only a clock."""
        with self._lock:
            if self._cancelled:
                return
            self._due = clock.now() + seconds
            self._ends_process = ends_process
            self._changed.set()
            if self._threads and ends_process and not self.is_watched:
                self._has_timer = True
                # A Python thread never runs while the GIL is held. This timer is native, and
                # takes the place of any that the script has set.
                with contextlib.suppress(OSError, RuntimeError):  # no stderr, or no thread for it
                    native_seconds = seconds + FINAL_CLEANUP_SECONDS
                    faulthandler.dump_traceback_later(native_seconds, exit=True, file=2)

    def remaining(self, default: float = 0.0) -> float:
        """Returns the seconds that are left, or `default` if the deadline has not been set."""
        return default if self._due is None else max(self._due - clock.now(), 0)

    def cancel(self) -> None:
        """Cancels the deadline for good, and ends its threads. Blocks if the exit has begun."""
        with self._lock:
            if self._has_timer and not self._cancelled:
                faulthandler.cancel_dump_traceback_later()
            self._cancelled = True
            self._changed.set()
        self._wait_is_over.set()
        for thread in self._threads:
            thread.wait(FINAL_CLEANUP_SECONDS)

    def _watch(self) -> None:
        while True:
            with self._lock:
                if self._cancelled:
                    return
                if self._ends_process:
                    self._tick()
                if self._ends_process and not self.remaining():
                    self._end_process()
                self._changed = changed = sync.Flag()
                seconds = min(self.remaining(), _TICK_SECONDS) if self._ends_process else None
            changed.wait(seconds)

    def _end_process(self) -> None:
        self._wait_is_over.set()
        status = 1
        try:
            status = self._clean_up()
        finally:
            os._exit(status)

    def _limit_clean_up(self) -> None:
        """Exits the process if the last clean-up takes more than `FINAL_CLEANUP_SECONDS`.

        In a process that can start no thread, nothing else would end a clean-up that blocks.
        """
        self._wait_is_over.wait()
        if not self._cancelled:
            sync.sleep(FINAL_CLEANUP_SECONDS)
            os._exit(1)


class CloseDeadline:
    """Decides how long a rank may take to close. It must be made on the owner."""

    def __init__(
        self,
        connection: GroupConnection,
        machine: StateMachine,
        status_source: StatusSource,
        hooks: Hooks,
    ) -> None:
        self._rank, self._launcher = connection.rank, connection.launcher
        self._seconds, self._is_user_set = (
            connection.timeouts.close,
            connection.timeouts.is_user_set,
        )
        self._store = connection.log.store.with_timeout(_TELL_PEERS_SECONDS)
        self._machine, self._status_source, self._hooks = machine, status_source, hooks
        self._owner = threads.own_id()
        self._deadline = Deadline(self._clean_up, self._tick)
        self.remaining, self.cancel = self._deadline.remaining, self._deadline.cancel
        self._armed_at = self._told_at = 0.0
        self._was_held = self._is_in_device_call = self._may_extend = False
        self._allowance: CleanUpAllowance | None = None

    def arm(self) -> None:
        """Starts the clock once the outcome is known. It ends the rank only after a failure."""
        self._armed_at, self._was_held = time.perf_counter(), bool(hold.bound)
        self._told_at, state = self._armed_at, self._machine.state
        if not (state.outcome and state.cause):
            return self._deadline.set(self._seconds, ends_process=False)  # the job has succeeded
        self._deadline.is_watched = bool(self._launcher and state.outcome.fatal)
        self._allowance = CleanUpAllowance()
        if self._launcher:
            self._launcher.writers = self._allowance.writers
        self._may_extend = not self._is_user_set and state.phase < Phase.TEARING_DOWN
        self._deadline.set(hold.bound + self._seconds_after_failure())
        self._tick()

    def allow_for_hold(self) -> None:
        """Adds the time for a hold that was taken just after `arm`, as `keep()` may do."""
        if self._allowance and hold.bound and not self._was_held:
            self._was_held = True
            self._deadline.set(max(hold.bound + self._seconds_after_failure(), self.remaining()))

    def begin_clean_up(self) -> None:
        """Extends the deadline, since the program's own `finally` blocks or hooks have begun.

        A `close_timeout` that the user has set is not extended.
        """
        if self._allowance and self._may_extend:
            self._allowance.begin()
            self._extend(self._allowance)
            if self._launcher:
                self._launcher.send(CleaningUp())

    def end_clean_up(self) -> None:
        """Takes back what is left of the clean-up's time, since only our own abort remains."""
        if not self._allowance:
            return
        seconds = self.remaining()
        if self._may_extend:
            usual = self._seconds_after_failure() - (time.perf_counter() - self._armed_at)
            seconds = max(usual, _FOR_ABORT_SECONDS)
        self._may_extend = self._deadline.is_watched = False  # the launcher would kill us too late
        self._deadline.set(seconds)

    def _tick(self) -> None:
        """Notices that the program's clean-up has begun, and extends it while it writes files."""
        if not (self._allowance and self._may_extend):
            return
        if self._allowance.due == -math.inf:
            runs_hooks = self._machine.state.phase is Phase.RUNNING_HOOKS
            if runs_hooks or internals.exception_in_flight(self._owner):
                self.begin_clean_up()
            return
        self._allowance.update()
        self._extend(self._allowance)
        self._tell_peers()

    def grant(self, seconds: float) -> None:
        """Leaves at least `seconds` after a failure, for work of ours that is making progress."""
        if self._allowance:
            self._deadline.set(max(seconds, self.remaining()))
            self._tell_peers()

    def _tell_peers(self) -> None:
        """Raises a count in the store now and then, so that the peers keep waiting for us."""
        if time.perf_counter() > self._told_at + _TELL_PEERS_SECONDS:
            self._told_at = time.perf_counter()
            with contextlib.suppress(threads.ThreadStartError):  # then they may not wait for us
                threads.Task(lambda: self._store.take_number(CLEANING_UP))

    def _extend(self, allowance: CleanUpAllowance) -> None:
        if self._may_extend and (seconds := allowance.due - clock.now()) > self.remaining() + 0.1:
            self._deadline.set(seconds)

    def wait_out_hold(self, is_doomed: Callable[[], bool]) -> None:
        """Blocks the abort thread until the program's hold has ended, and counts anew from then."""
        if self._was_held or hold.bound:
            self._deadline.set(hold.remaining(self._armed_at) + self._seconds_after_failure())
            hold.wait(self._armed_at, is_doomed)
            self._deadline.set(self._seconds_after_failure())
            self._armed_at = time.perf_counter()

    def expire(self, is_in_device_call: bool = False) -> None:
        """Ends the process now, for a rank that nothing can wake."""
        self._is_in_device_call, self._may_extend = is_in_device_call, False
        self._deadline.set(0)

    def _seconds_after_failure(self) -> float:
        """Returns `close_timeout`, or what is left of a launcher's time to stop if that is more."""
        shutdown = self._launcher and self._launcher.shutdown
        return max(self._seconds, shutdown.due - time.perf_counter() if shutdown else 0)

    def _clean_up(self) -> int:
        """Says why the rank is ended, runs its hooks, flushes its files, and returns the status.

        This runs on the deadline's thread, while the owner is still stuck.
        """
        state = self._machine.state
        cause, place = state.cause, self._status_source.place()
        assert cause
        doing = f"did not stop ({place}) in time"
        if state.phase >= Phase.TEARING_DOWN:
            doing = "did not finish aborting its groups in time"
        elif self._is_in_device_call:
            doing = f"is blocked ({place}) where no abort can safely wake it"
        elif state.is_closing:
            doing = f"did not finish closing ({place}) in time"
        text = f"rank {self._rank} {doing}, so its process is ended"
        if self._allowance and not self._is_in_device_call:
            flag = "--close-timeout" if self._launcher else "close_timeout="
            text += f". {render.timeout_advice(flag, self._allowance.files())}"
        _run_final_step(lambda: console.say(text), share=0.1)
        _run_final_step(self._hooks.run, share=0.5)
        _run_final_step(files.close_unclosed, share=0.3)
        _run_final_step(console.flush, share=0.1)
        return cause.status if cause.kind == "interrupt" else 1


def _run_final_step(step: Callable[[], object], share: float) -> None:
    """Runs `step` on a thread, and waits for its `share` of the time for the last clean-up.

    Any step can block for good, even a print when nobody reads stderr.
    """
    on_error = threads.warn("the final clean-up", "a file may not have been flushed")
    threads.background(step, on_error, or_inline=True).wait(share * FINAL_CLEANUP_SECONDS)
