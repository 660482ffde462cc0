"""The three ways in which a guard's groups are taken down."""

import contextlib
import functools
import math
from collections.abc import Callable

from adjourn._control.connections import StoreError
from adjourn._group import exceptions
from adjourn._group.abort import Aborter
from adjourn._group.connect.store import Connection
from adjourn._group.deadline import CloseDeadline
from adjourn._group.owned_groups import OwnedGroups
from adjourn._group.state_machine import StateMachine
from adjourn._model import deadlock
from adjourn._model.rank_status import RankStatus
from adjourn._os import clock, console, frames, threads
from adjourn._torch import endings, world
from adjourn._torch.wait_detector import WaitDetector

_AFTER_FAILURE_SECONDS = 1.0  # for a destroy that was under way when a peer failed


class Teardown:
    def __init__(
        self,
        connection: Connection,
        machine: StateMachine,
        groups: OwnedGroups,
        detector: WaitDetector,
        deadline: CloseDeadline,
        aborter: Aborter,
    ) -> None:
        self._connection, self._machine, self._groups = connection, machine, groups
        self._seconds = connection.timeouts.close
        self._detector, self._deadline, self._aborter = detector, deadline, aborter
        self._owns_world = machine.state.policy.owns_world
        self.finish_abort = functools.partial(self._abort, self._aborter.wait)
        self.abort_alone = functools.partial(self._abort, self._abort_and_wait)

    def _begin(self) -> None:
        if self._owns_world:
            exceptions.destroyed_at = frames.location(frames.here())
        world.keep_backends(self._groups.subgroups())

    def destroy(self) -> None:
        """After success, which nothing here may undo."""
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
        """Its threads must not be left to finish their work during interpreter shutdown.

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
        """Once the outcome is known, each group gets `close_timeout`, however many there are."""
        destroy = endings.BackgroundDestroy(self._groups.all())
        since = began = clock.now()
        try:
            while not destroy.task.wait(0.05):
                state, now = self._machine.state, clock.now()
                since = max(since, destroy.last_progress) if state.outcome else now
                if now > since + (_AFTER_FAILURE_SECONDS if state.cause else self._seconds):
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
        """With an exception in flight that the script may yet handle."""
        for task in endings.abort(self._groups.all()):
            task.wait(None)
