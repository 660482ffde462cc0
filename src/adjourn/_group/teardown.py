"""The ways in which a guard's groups are taken down, once its outcome is known."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from adjourn._group import process
from adjourn._os import console, frames
from adjourn._os.threads import Task, poll
from adjourn._torch import devices, world

if TYPE_CHECKING:
    from adjourn._group.guard import Guard


def run(guard: "Guard", failing: bool = False) -> None:
    """`failing`: an exception is in flight on this rank, which the script may yet handle."""
    guard.tearing_down = True
    if not guard.borrowed:
        process.destroyed_at = frames.location(frames.here())
    world.keep_backends(guard.own_subgroups())
    way: Callable[[Guard], None] = _abort_quietly if failing else _destroy
    if guard.ending.cause:
        way = _abandon
    if not console.is_interactive():
        way(guard)
    elif not Task(functools.partial(way, guard)).wait(guard.close_timeout):
        console.say(f"closing took more than {guard.close_timeout:g} s, and was given up")
        if not guard.borrowed and guard.own_groups():
            world.forget(guard.own_groups())


def _destroy(guard: "Guard") -> None:
    def is_late() -> bool:
        return guard.ending.deadline.remaining(guard.close_timeout) < guard.close_timeout / 2

    if not guard.borrowed:
        # Gloo's threads must not be left to finish their work during interpreter shutdown.
        poll(lambda: is_late() or not guard.observer.has_pending(), float("inf"), 0.2)
        if guard.ending.cause:
            return _abandon(guard)
        if is_late():
            world.wake(guard.own_groups())
    world.destroy(guard.own_groups())


def _abort_quietly(guard: "Guard") -> None:
    world.abort(guard.own_groups(), devices.current())
    world.forget(guard.own_groups())


def _abandon(guard: "Guard") -> None:
    guard.ending.aborted.wait()
    world.forget(guard.own_groups())
