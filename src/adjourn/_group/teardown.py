"""The three ways in which a guard's groups are taken down."""

import functools
import math
from collections.abc import Callable

from adjourn._group import exceptions
from adjourn._group.abort import Aborter
from adjourn._group.deadline import CloseDeadline
from adjourn._group.owned_groups import OwnedGroups
from adjourn._group.state_machine import StateMachine
from adjourn._os import console, frames, threads
from adjourn._torch import devices, world
from adjourn._torch.wait_detector import WaitDetector


class Teardown:
    def __init__(
        self,
        close_timeout: float,
        machine: StateMachine,
        groups: OwnedGroups,
        detector: WaitDetector,
        deadline: CloseDeadline,
        aborter: Aborter,
    ) -> None:
        self._seconds, self._machine, self._groups = close_timeout, machine, groups
        self._detector, self._deadline, self._aborter = detector, deadline, aborter
        self._owns_world = machine.state.policy.owns_world
        self.destroy = functools.partial(self._run, self._destroy)
        self.finish_abort = functools.partial(self._run, self._finish_abort)
        self.abort_alone = functools.partial(self._run, self._abort_alone)

    def _run(self, way: Callable[[], None]) -> None:
        if self._owns_world:
            exceptions.destroyed_at = frames.location(frames.here())
        world.keep_backends(self._groups.subgroups())
        if not console.is_interactive():
            return way()
        # No deadline ends an interactive interpreter, so we leave a stuck teardown behind.
        on_error = threads.warn("the teardown", "a group may be left open")
        if not threads.background(way, on_error, or_inline=True).wait(self._seconds):
            console.say(f"closing took more than {self._seconds:g} s, and was given up")
            if self._owns_world and self._groups.all():
                world.forget(self._groups.all())

    def _destroy(self) -> None:
        """After success."""

        def is_late() -> bool:
            return self._deadline.remaining(self._seconds) < self._seconds / 2

        if self._owns_world:
            # Gloo's threads must not be left to finish their work during interpreter shutdown.
            threads.poll(lambda: is_late() or not self._detector.has_pending(), math.inf, 0.2)
            if self._machine.state.cause:  # a script's destroy has not waited for the outcome
                return self._finish_abort()
            if is_late():
                world.wake(self._groups.all())
        world.destroy(self._groups.all())

    def _finish_abort(self) -> None:
        """After a failure that all ranks know of."""
        self._aborter.wait()
        world.forget(self._groups.all())

    def _abort_alone(self) -> None:
        """With an exception in flight that the script may yet handle."""
        world.abort(self._groups.all(), devices.current())
        world.forget(self._groups.all())
