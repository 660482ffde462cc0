"""The guard around the life of one process group, for the library and the launcher alike.

`_model/guard_state.py` decides what happens. This file puts the parts together, feeds the state
machine the events of the program's own thread, and carries out its actions. These threads take
part:

- The owner makes the guard, runs torch's init, and as a rule runs every step of closing.
- The reader and the watchdog (`watchdog.py`) learn of failures, and look for deadlocks.
- The listener (`launcher_client.py`) takes the launcher's messages.
- The abort thread (`teardown.py`) aborts the groups after a failure, which wakes a blocked owner.
- The deadline's two threads (`deadline.py`) end the process if closing takes too long.

An action runs on the thread that sent its event. So whichever thread first learns of a cause is the
one that arms the deadline, reports the cause, has it raised and starts the abort.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from adjourn._control.messages import GroupOpened
from adjourn._group import accelerator, async_raise, backend_errors, connect, events, exceptions
from adjourn._group.activity import ActivityReporter
from adjourn._group.agreement import Agreement
from adjourn._group.deadline import CloseDeadline
from adjourn._group.hooks import Hooks
from adjourn._group.launcher_client import OpenGroup
from adjourn._group.owned_groups import OwnedGroups
from adjourn._group.probes import StatusSource
from adjourn._group.signals import Preemption, SignalHandlers
from adjourn._group.state_machine import StateMachine
from adjourn._group.teardown import Aborter, Teardown
from adjourn._group.watchdog import Watchdog
from adjourn._model import guard_state
from adjourn._model.cause import PeerFailed
from adjourn._model.guard_state import Action, BlockExit, GuardMode, GuardState, Phase
from adjourn._model.log_entries import Outcome
from adjourn._model.rank_status import RankStatus
from adjourn._model.timeouts import STORE_AFTER_FAILURE_SECONDS
from adjourn._os import frames, internals, sync, threads
from adjourn._os.sync import Mailbox
from adjourn._torch import endings, world
from adjourn._torch.group_tracker import GroupTracker
from adjourn._torch.wait_detector import WaitDetector


class Guard:
    """Watches one process group in one rank, from its rendezvous until it is destroyed or aborted.

    Make it with `process.open_guard`, and then call `init`, `enter` and `close` in that order.
    """

    def __init__(
        self,
        arguments: dict[str, Any],
        close_timeout: float | None,
        hang_timeout: float | None,
        is_implicit: bool,
    ) -> None:
        """Connects to the other ranks and starts the threads. Torch's init has yet to be called."""
        world.free_closed(wait=False)
        accelerator.lift_fence()
        self._arguments = arguments
        self.connection, self._torch_store = connect.connect(
            arguments, close_timeout, hang_timeout, is_implicit
        )
        self.rank, self.launcher = self.connection.rank, self.connection.launcher
        self.retries = 0  # how many groups came before this one in a retry loop
        self.will_reopen = False  # a retry loop has another attempt left
        self._opened_by = frames.positions(internals.frame(1))
        self._import_depth = frames.import_depth(internals.frame(1))
        self._error: BaseException | None = None  # what closing began with, or has met since
        self._too_late_to_raise = sync.Flag()
        mode = GuardMode(is_implicit, self._torch_store is not None, self.connection.serves_store)
        self._machine = StateMachine(GuardState(mode), self._perform)
        self.cleanup = contextlib.ExitStack()
        try:
            self._build_parts()
        except BaseException:
            self.cleanup.close()
            raise

    def _build_parts(self) -> None:
        """Makes the parts, and registers each one's clean-up. Those run in reverse at the close."""
        connection, machine, cleanup = self.connection, self._machine, self.cleanup
        # This list keeps the store alive until all else has closed. We may hold the last reference
        # to its server.
        cleanup.callback([self._torch_store].clear)
        cleanup.enter_context(async_raise.installed())
        launcher_scope = cleanup.enter_context(contextlib.ExitStack())
        self.groups = groups = OwnedGroups()
        self.hooks = Hooks(self.rank, self.launcher)
        self._tracker = GroupTracker(self.rank, self.raise_if_failed, self._explain_abort)
        cleanup.callback(self._tracker.close)
        cleanup.enter_context(endings.watching_destroy())
        log, port = connection.log, connection.log.store.connections.port
        self._detector = detector = WaitDetector(self.rank, self._tracker, self._owns_world, port)
        self.status_source = status_source = StatusSource(detector, groups, self.launcher)
        cleanup.enter_context(status_source.models.watching())
        self.deadline = deadline = CloseDeadline(connection, machine, status_source, self.hooks)
        cleanup.callback(deadline.cancel)
        self.agreement = agreement = Agreement(connection, machine, status_source)
        cleanup.callback(lambda: agreement.finish_report(self._seconds_for_threads()))
        self._aborter = aborter = Aborter(
            connection, machine, groups, detector, deadline, lambda: self.will_reopen
        )
        cleanup.callback(lambda: aborter.close(self._seconds_for_threads()))
        cleanup.callback(self._too_late_to_raise.set)
        self._teardown = Teardown(connection, machine, groups, detector, deadline, aborter)
        self._mailbox = mailbox = Mailbox()
        self.preemption = preemption = Preemption(connection, agreement, mailbox)
        self.handlers = SignalHandlers(
            connection, machine, agreement, status_source, preemption, mailbox
        )
        activity = self.activity = ActivityReporter(self.launcher, log.generation, detector)
        self.watchdog = Watchdog(
            connection,
            machine,
            agreement,
            status_source,
            mailbox,
            self.handlers,
            preemption,
            activity,
        )
        cleanup.callback(lambda: self.watchdog.close(self._seconds_for_threads() / 2))
        cleanup.callback(self.handlers.restore)
        self.watchdog.start()
        if not self.state.mode.is_implicit:
            self.handlers.install()
        if self.launcher:
            timeouts = connection.timeouts
            group = OpenGroup(
                GroupOpened(log.generation, timeouts.close, timeouts.is_user_set),
                self._status_for_launcher,
                activity.examine_steps,
                lambda cause: machine.dispatch(
                    guard_state.OutcomeKnown(Outcome(cause, fatal=True))
                ),
            )
            launcher_scope.enter_context(self.launcher.watching(group))
            if self.launcher.cause:
                agreement.propose(self.launcher.cause)

    def _status_for_launcher(self, thorough: bool) -> RankStatus:
        status = self.status_source.full(True, thorough)
        return replace(status, idle=None if self.state.outcome else self.activity.measure_idle())

    @property
    def state(self) -> GuardState:
        return self._machine.state

    @property
    def is_stopping(self) -> bool:
        """Whether the group has failed, or a signal or the launcher has asked this rank to stop."""
        shutdown = self.launcher and self.launcher.shutdown
        return bool(self.state.cause or self.preemption.is_requested or shutdown)

    @property
    def _owns_world(self) -> bool:
        return self.state.mode.owns_world

    def _explain_abort(self, thrown: str) -> None:
        log = self.connection.log
        backend_errors.explain_gloo_abort(
            log, self._machine, self.agreement, self.status_source, thrown
        )

    def _seconds_for_threads(self) -> float:
        """Returns how long closing may wait for one of our threads, within the deadline."""
        left = self.deadline.remaining() if self.state.cause else math.inf
        return min(left, STORE_AFTER_FAILURE_SECONDS)

    def init(self) -> None:
        """Runs torch's own init on this group's keys, or borrows the default group that exists."""
        arguments, self._arguments = self._arguments, {}
        store, self._torch_store = self._torch_store, None
        if self._owns_world:
            if not self.state.mode.is_implicit:
                arguments = self.groups.bind_device(arguments, self.connection.local_rank)
            place = {"store": store, "rank": self.rank, "world_size": self.connection.size}
            self.groups.create_world({**arguments, **place, "init_method": None})
            if self._aborter.used_dummies:
                raise self.exception()
        else:
            self.groups.borrow_world()
        world.free_closed()
        self._machine.dispatch(guard_state.InitReturned())
        self.activity.open()

    def enter(self) -> None:
        """Marks the start of the user's block. From here on, a failure is raised in that code."""
        self.status_source.entered_at = () if self.state.mode.is_implicit else frames.here()
        self._machine.dispatch(guard_state.BlockEntered())

    def exception(self) -> BaseException:
        """Returns the exception that this rank raises for the cause, which must be known."""
        cause, number = self.state.cause, self.state.signal
        assert cause
        shutdown = self.launcher and self.launcher.shutdown
        if shutdown and not shutdown.forwarded:
            number = shutdown.signal
        if number is not None and (cause.kind == "interrupt" or shutdown):
            return exceptions.for_signal(number)
        return exceptions.for_cause(cause)

    def raise_if_failed(self) -> None:
        """Raises the exception for the cause, if there is one and no hold is taken."""
        if self.state.cause and not async_raise.hold.bound:
            raise self.exception()

    @async_raise.protected
    def close(
        self, error: BaseException | None, exit: BlockExit = BlockExit.END_OF_BLOCK
    ) -> BaseException | None:
        """Destroys the groups after success, or aborts them after a failure.

        `error` is the exception in flight. Returns the one that should be in flight afterwards.
        """
        if self.state.is_closing:
            return error
        is_older = exit is BlockExit.DESTROY_CALL and error is self.status_source.earlier_error
        has_error = exceptions.is_failure(error) and not is_older
        self._error = error if has_error else None
        try:
            events.closing(self)
            self.activity.close()
            self._machine.dispatch(guard_state.CloseRequested(exit, has_error))
            while self.state.phase < Phase.TEARING_DOWN:
                self._machine.dispatch(guard_state.StepDone())
            error = self._error or error
            if self.state.has_error or self.is_stopping:
                may_call_device = exit is not BlockExit.INTERPRETER_EXIT
                cause, grant = self.state.cause, self.deadline.grant
                events.ending(events.RankEnding(self, cause, self._error, may_call_device, grant))
        finally:
            self._error = None
            try:
                with self.cleanup:
                    self._machine.dispatch(guard_state.TeardownOver())
            finally:
                self._machine.dispatch(guard_state.Released())
        if exit is BlockExit.END_OF_BLOCK:
            return _error_to_raise(error, self.state, self.status_source, self.exception)
        return self.exception() if self.state.cause and not self.state.has_error else error

    def on_fork(self) -> None:
        """Closes a forked child's copy of the guard, and touches neither the groups nor the store.

        With our handlers left in place, a signal to the child would be taken for one to the parent.
        """
        self._machine.reset_lock()
        self._machine.dispatch(guard_state.Forked())

    def _perform(self, action: Action) -> None:
        """Carries out one action of the state machine, on the thread that sent the event."""
        outcome, error = self.state.outcome, self._error
        match action:
            case Action.ARM_DEADLINE:
                self.deadline.arm()  # first, since `keep()` may block in the next call
                events.cause_known(self.state.cause)
                self.deadline.allow_for_hold()
            case Action.REPORT_CAUSE if outcome:
                self.agreement.report(outcome)
            case Action.RAISE_CAUSE:
                self._raise_cause()
            case Action.START_ABORT:
                self._aborter.start()
            case Action.RAISE_SIGNAL if self.state.signal:
                raise exceptions.for_signal(self.state.signal)
            case Action.WAKE_WATCHDOG:
                self._mailbox.wake()
            case Action.PROPOSE_ERROR if error:
                self.agreement.propose_error(error)
            case Action.RUN_HOOKS:
                self.hooks.run()
            case Action.WAIT_FOR_DEVICE:
                self._wait_for_device()
            case Action.ANNOUNCE_FINISH:
                if self.state.exit is not BlockExit.INTERPRETER_EXIT:  # no device calls at exit
                    self.watchdog.warn_of_unreduced_gradients()
                if self.agreement.announce_finish(error):
                    self.watchdog.tell_waiting_peers_soon()
            case Action.WAIT_FOR_OUTCOME:
                self.agreement.wait(self._machine.decided)
            case Action.DESTROY:
                self._teardown.destroy()
            case Action.FINISH_ABORT:
                self._teardown.finish_abort()
            case Action.ABORT_ALONE:
                self._teardown.abort_alone()
            case Action.FREE_GROUPS:
                self._free_groups()
            case Action.LEAVE_STORE:
                self.agreement.leave_store()
            case Action.DISOWN_GROUPS:
                self.groups.disown()
            case Action.REMOVE_HANDLERS:
                self._tracker.close()
                self.handlers.restore()

    def _raise_cause(self) -> None:
        """Has the cause raised in the main thread, if that is the owner. No other runs handlers."""
        if self._detector.owner != threads.main_id():
            return
        shutdown = self.launcher and self.launcher.shutdown
        if self.state.mode.is_implicit and shutdown and shutdown.forwarded:
            # The script handles the signal itself, and may be saving its work just now. We leave
            # it alone, unless it is blocked.
            if not self._detector.seems_blocked():
                return
        assert self.state.cause
        if self.state.mode.is_implicit:
            exceptions.device_wait = accelerator.wait_for_collective(self._detector)
        request = async_raise.RaiseRequest(
            self.exception,
            self._too_late_to_raise,
            self._import_depth,
            async_raise.has_taken_result(self._opened_by),
            self.deadline.begin_clean_up,
        )
        async_raise.submit(request.timed_for(self.state.cause, self.rank, self.connection.timeouts))

    def _wait_for_device(self) -> None:
        """Waits for the device's queued work. An error that shows only now still fails the rank."""
        try:
            accelerator.drain_all_streams(self._detector, lambda: self.state.cause is not None)
        except RuntimeError as error:
            self._error = error
            self._machine.dispatch(guard_state.DeviceFailed())

    def _free_groups(self) -> None:
        outcome, cause = self.state.outcome, self.state.cause
        self._tracker.close()
        self.groups.drop_references()
        if not (outcome and outcome.fatal):  # a process that is ending need not free them
            world.free_closed(wait=not (self.will_reopen and cause))


def _error_to_raise(
    error: BaseException | None,
    state: GuardState,
    status_source: StatusSource,
    for_cause: Callable[[], BaseException],
) -> BaseException | None:
    """Returns the exception that leaves the block, if any does.

    The first of these wins: an interrupt in flight, the rank's own error, a signal that was
    deferred, and the exception for a peer's failure.
    """
    cause = state.cause
    own = exceptions.own(error, status_source.earlier_error)
    if cause and cause.kind in ("exception", "exit") and status_source.rank in cause.ranks:
        own = own or error  # even a broken connection, if nobody else was to blame
    elif own is not error:
        own = None  # it was being handled when the peer's failure struck
    if exceptions.is_interrupt(error):
        pass
    elif own:
        error = own
    elif state.signal_is_deferred and state.signal and not status_source.has_broken:
        error = exceptions.for_signal(state.signal)
    elif cause and not isinstance(error, PeerFailed):
        error = for_cause()
    if error is not None and cause:
        exceptions.mark_reported(error, cause)
    return error
