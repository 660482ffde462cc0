"""Takes a guard's groups down: by a destroy after success, and by an abort after a failure.

A destroy waits for unfinished collectives, so after a failure it would hang. The owner may also be
blocked in a collective, and never get to close anything. So `Aborter` has a thread of its own, the
abort thread, which aborts the groups as soon as a cause is known and thereby wakes the owner. If
nothing can wake the owner, it has the deadline end the process at once.

`Teardown` runs on the thread that closes the guard. It destroys the groups, or waits for the abort
and then takes them out of torch's registry.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

from adjourn._control.connections import StoreError
from adjourn._group import async_raise, exceptions
from adjourn._group.accelerator import AbortPreparation, BlockedOwner
from adjourn._group.connect import GroupConnection
from adjourn._group.deadline import CloseDeadline
from adjourn._group.owned_groups import OwnedGroups
from adjourn._group.state_machine import StateMachine
from adjourn._model import deadlock
from adjourn._model.cause import Cause
from adjourn._model.guard_state import Phase
from adjourn._model.rank_status import RankStatus
from adjourn._model.timeouts import UNWAKEABLE_SECONDS
from adjourn._os import clock, console, frames, sync, threads
from adjourn._os.threads import Task, poll
from adjourn._torch import backends, devices, endings, world
from adjourn._torch.wait_detector import WaitDetector

_BORROWED_SECONDS = 0.25  # of waiting in a borrowed group, before that is aborted too
_PEER_SECONDS = 0.25  # for the other ranks to say that they are quiet
_TRAFFIC_SECONDS = 2.0  # for gloo's transfers to end before an abort

_LATE_DESTROY_SECONDS = 1.0  # for a destroy that was under way when a peer failed


class Aborter:
    """The abort thread. It sleeps from the opening of the guard until `start` or `close`."""

    def __init__(
        self,
        connection: GroupConnection,
        machine: StateMachine,
        groups: OwnedGroups,
        detector: WaitDetector,
        deadline: CloseDeadline,
        may_retry: Callable[[], bool],
    ) -> None:
        self._launcher, self._timeouts = connection.launcher, connection.timeouts
        self._store = connection.log.store.with_timeout(_TRAFFIC_SECONDS)
        self._size = connection.log.size
        self._machine, self._groups = machine, groups
        self._detector, self._deadline = detector, deadline
        self._may_retry = may_retry
        self._preparation = AbortPreparation(detector, self._is_ending)
        self._blocked_owner = BlockedOwner(detector, connection.timeouts)
        self._tasks: list[Task[None]] = []  # the aborts of groups on a device
        self._go = sync.Flag()
        self._is_wanted = False
        self.used_dummies = False  # a group was completed by dummy members, and is useless
        # Started now, because the failure may be that no more threads can be started.
        on_error = threads.warn("the abort", "a blocked rank is ended at its deadline")
        self._thread = threads.background(self._run, on_error)

    def start(self) -> None:
        """Has the groups aborted, once any hold has ended. It returns at once."""
        self._is_wanted = True
        self._go.set()

    def wait(self) -> None:
        """Blocks until the aborts are done. If one hangs, the deadline ends the process."""
        self._thread.wait(None)
        due = clock.now() + UNWAKEABLE_SECONDS

        def is_over() -> bool:
            is_cancelled = self._is_ending() and clock.now() > due  # the exit releases it all
            return is_cancelled or all(task.wait(0) for task in self._tasks)

        poll(is_over, math.inf, 0.01)

    def close(self, seconds: float) -> None:
        """Ends the thread, also if no abort was wanted, and waits up to `seconds` for it."""
        self._go.set()
        self._thread.wait(seconds)
        self._preparation.close()

    def _run(self) -> None:
        self._go.wait()
        if self._is_wanted and (cause := self._machine.state.cause):
            self._deadline.wait_out_hold(lambda: self._preparation.waits_for_blamed_rank(cause))
            async_raise.signal_main_thread()  # so that the exception is pending before a wait ends
            self._abort(cause)

    def _is_ending(self) -> bool:
        """Whether it is certain that this process will not go on."""
        outcome = self._machine.state.outcome
        return bool((outcome and outcome.fatal) or (self._launcher and self._launcher.cause))

    def _is_tearing_down(self) -> bool:
        return self._machine.state.phase >= Phase.TEARING_DOWN

    def _abort(self, cause: Cause) -> None:
        """Aborts the guard's groups, and any that appear later, until the rank tears down."""
        survivors = self._size
        if cause.kind in ("signal", "exit", "left", "lost"):
            survivors -= len(cause.ranks)
        if survivors > 1 and cause.kind not in ("signal", "lost"):
            with contextlib.suppress(StoreError):  # then we abort without the others
                self._wait_for_quiet(survivors)
        on_device = bool(world.on_device(world.groups()))
        if on_device and not self._prepare_device(cause):
            return
        done: set[Any] = set()
        dummies: list[Task[Any]] | None = None
        began = woken = clock.now()
        while True:
            is_last_round = self._is_tearing_down()
            victims = self._groups.all()
            # A borrowed group is aborted only if nothing else gets the rank out of it.
            is_borrowed = not self._machine.state.mode.owns_world
            if is_borrowed and not is_last_round and self._has_waited(began, _BORROWED_SECONDS):
                victims += self._groups_in_wait()
            # A kernel that is stuck in any group would block the aborts of our own groups.
            if is_borrowed and self._preparation.fence:
                victims += [group for group in world.groups() if world.on_device([group])]
            if victims := [group for group in dict.fromkeys(victims) if group not in done]:
                done.update(victims)
                world.wake(victims)
                self._tasks += endings.abort(victims)
                woken = clock.now()
            if is_last_round:
                return
            creation = self._detector.creation()
            if on_device or (creation and devices.type_for(creation.backend)):
                self._end_if_blocked_on_device()
            if creation:
                if dummies is None:
                    with contextlib.suppress(RuntimeError):  # no store or thread, so try again
                        dummies = self._release_creation(cause, survivors)
            elif done and self._has_waited(woken, UNWAKEABLE_SECONDS) and self._is_stranded():
                self._deadline.expire()
            poll(self._is_tearing_down, 0.05, 0.002)

    def _prepare_device(self, cause: Cause) -> bool:
        """Blocks until an abort cannot hand spoiled data to any thread, or a retry needs the abort.

        Returns False if the process is ending first. The stream then stays blocked, with no abort.
        """
        self._preparation.prepare(cause, self._timeouts.for_device)
        while not (self._preparation.stop_readers() or self._may_retry()):
            if self._is_tearing_down() and self._is_ending():
                return False
            self._end_if_blocked_on_device()
            sync.sleep(0.1)
        return True

    def _end_if_blocked_on_device(self) -> None:
        if self._blocked_owner.is_hopeless(self._preparation.has_drained, self._may_retry()):
            self._deadline.expire(is_in_device_call=True)

    def _has_waited(self, since: float, seconds: float) -> bool:
        """Whether the owner has been in one wait for more than `seconds`, counted after `since`."""
        return min(self._detector.seconds_waited(), clock.now() - since) > seconds

    def _groups_in_wait(self) -> list[Any]:
        """Returns the groups that the owner waits on, or all groups if we cannot tell which."""
        names = {op.group for op in self._detector.status().ops if op.awaited}
        return [group for group, name in world.groups().items() if name in names or not names]

    def _wait_for_quiet(self, survivors: int) -> None:
        """Waits, for a short time at most, for a moment when no rank's gloo moves any data.

        A send that is under way when its connection closes never ends. If any rank had to wait,
        there is a second round, since each may have been quiet at a different time.
        """
        if not any(backend.aborts_only_when_quiet for backend in world.backends_in_use()):
            return
        store, rank, due = self._store, self._detector.rank, clock.now() + _TRAFFIC_SECONDS
        for name in "quiet/1", "quiet/2":
            busy = f"{name}/busy"
            if not _is_quiet():
                store.join(busy, {rank: ""})
                poll(_is_quiet, due - clock.now(), 0.002)
            all_are_quiet = store.barrier(name, rank, survivors, _PEER_SECONDS)
            if not store.count(busy):
                return
            if not (all_are_quiet or store.wait_for_count(name, survivors, due - clock.now())):
                return

    def _is_stranded(self) -> bool:
        """Whether the owner still waits for gloo, whose connections are closed and quiet.

        Nothing will wake it then, so there is no point in waiting for the deadline.
        """
        ops = self._detector.status().ops
        return bool(ops) and not any(op.on_device for op in ops) and _is_quiet()

    def _release_creation(self, cause: Cause, survivors: int) -> list[Task[Any]]:
        """Wakes an owner that is blocked in making a group, by joining for the absent ranks.

        There is no group to abort yet, so dummy members complete it. Returns their tasks, which the
        caller must keep until the real constructor has returned.
        """
        # A rank that knows the outcome creates no more groups. So once all have said that they
        # know it, a real rank and its dummy member never both join.
        self._store.wait_for_count("stopped", survivors, 0.5)
        creation = self._detector.creation()
        able = [b for b in backends.KNOWN if creation and b.can_release_creation(creation.backend)]
        if creation is None or creation.store is None or not able:
            return []
        self.used_dummies = True
        tasks = able[0].release_creation(creation.store, creation.name, creation.size)
        # After a mismatch the store holds another group's addresses, and no dummy helps.
        seconds = 0.3 if cause.kind == "mismatch" else 3.0
        if not poll(lambda: self._detector.creation() is None, seconds):
            self._deadline.expire(is_in_device_call=bool(devices.type_for(creation.backend)))
        for task in tasks:
            task.wait(1.0)
        return tasks


def _is_quiet() -> bool:
    return all(backend.is_quiet() for backend in world.backends_in_use())


class Teardown:
    """The last step of closing, for which the state machine chooses one of three ways.

    `destroy` follows success, and `finish_abort` waits for the abort thread after a failure.
    `abort_alone` is for an exception in flight that has not become the group's cause.
    """

    def __init__(
        self,
        connection: GroupConnection,
        machine: StateMachine,
        groups: OwnedGroups,
        detector: WaitDetector,
        deadline: CloseDeadline,
        aborter: Aborter,
    ) -> None:
        self._connection, self._machine, self._groups = connection, machine, groups
        self._seconds = connection.timeouts.close
        self._detector, self._deadline, self._aborter = detector, deadline, aborter
        self._owns_world = machine.state.mode.owns_world
        self.finish_abort = functools.partial(self._abort, self._aborter.wait)
        self.abort_alone = functools.partial(self._abort, self._abort_and_wait)

    def _begin(self) -> None:
        if self._owns_world:
            exceptions.destroyed_at = frames.location(frames.here())
        world.keep_backends(self._groups.subgroups())

    def destroy(self) -> None:
        """Destroys the groups. A destroy that hangs is given up, and does not fail the job."""
        if self._owns_world:
            self._wait_for_gloo()
            if self._machine.state.cause:  # a script's destroy has not waited for the outcome
                return self.finish_abort()
        self._begin()
        if all(map(world.is_only_gloo, self._groups.all())):
            endings.destroy(self._groups.all())
        else:
            self._destroy_or_give_up()

    def _wait_for_gloo(self) -> None:
        """Waits for gloo's unfinished collectives, which must not run into interpreter shutdown.

        The work may take any time. Only what some member has never issued is cancelled.
        """
        finished: dict[int, RankStatus] = {}

        def is_over() -> bool:
            state, pending = self._machine.state, self._detector.pending()
            if state.cause or not pending:
                return True
            if state.outcome and not finished:
                with contextlib.suppress(StoreError):  # peers that exit will end the work too
                    finished.update(self._connection.log.finished())
            rank = self._detector.rank
            if rank not in finished or deadlock.can_complete(finished, rank, pending):
                return False
            world.wake(self._groups.all())
            return True

        threads.poll(is_over, math.inf, 0.2)

    def _destroy_or_give_up(self) -> None:
        """Destroys the groups on another thread, and leaves them behind if that takes too long.

        Once the outcome is known, each group gets `close_timeout`, however many there are.
        """
        destroy = endings.BackgroundDestroy(self._groups.all())
        since = began = clock.now()
        try:
            while not destroy.task.wait(0.05):
                state, now = self._machine.state, clock.now()
                since = max(since, destroy.last_progress) if state.outcome else now
                if now > since + (_LATE_DESTROY_SECONDS if state.cause else self._seconds):
                    break
                # NCCL's destroy can wait for a peer that has not finished, and may be stuck.
                if not state.outcome and now > began + (self._connection.timeouts.hang or math.inf):
                    break
        finally:
            destroy.close()
        if destroy.task.wait(0):
            return destroy.task.result(0)
        has_succeeded = self._machine.state.outcome and not self._machine.state.cause
        if has_succeeded and self._connection.is_first_on_host("gave up"):
            console.say(
                f"warning: rank {self._detector.rank} has finished, but a group's destroy took "
                f"more than {self._seconds:g} s and was given up. A live CUDA graph, or a send or "
                "receive with no partner, can block it."
            )
        endings.leave_behind(self._groups.all())
        if launcher := self._connection.launcher:
            launcher.exits_quickly = True  # interpreter shutdown would wait for the device

    def _abort(self, wait: Callable[[], None]) -> None:
        """Calls `wait`, which returns once the groups are aborted, and then unregisters them."""
        self._deadline.end_clean_up()
        self._begin()
        if not console.is_interactive():
            wait()
        else:  # no deadline ends an interactive interpreter, so we leave a stuck abort behind
            on_error = threads.warn("the teardown", "a group may be left open")
            if not threads.background(wait, on_error, or_inline=True).wait(self._seconds):
                console.say(f"closing took more than {self._seconds:g} s, and was given up")
        endings.forget(self._groups.all())

    def _abort_and_wait(self) -> None:
        """Aborts the groups from this thread, since the abort thread acts only on a cause."""
        for task in endings.abort(self._groups.all()):
            task.wait(None)
