"""Getting a rank out of whatever collective, or creation of a group, it is blocked in."""

import contextlib
import time
from typing import TYPE_CHECKING, Any

from adjourn._model.cause import Cause
from adjourn._os.threads import Task, bounded, poll
from adjourn._torch import world
from adjourn._torch.backends import gloo

if TYPE_CHECKING:
    from adjourn._group.guard import Guard

_BORROWED_SECONDS = 0.25
_PEER_SECONDS = 0.25
_TRAFFIC_SECONDS = 2.0
_UNWAKEABLE_SECONDS = 1.0


def run(guard: "Guard", cause: Cause) -> None:
    """Abort the guard's groups, and any that appear later, until the rank tears down."""
    expected = guard.board.size
    if cause.kind in ("signal", "exit", "left", "lost"):
        expected -= len(cause.ranks)
    if expected > 1 and cause.kind not in ("signal", "lost") and world.has_gloo():
        with contextlib.suppress(TimeoutError, RuntimeError):
            bounded(lambda: _let_traffic_settle(guard, expected), 2 * _TRAFFIC_SECONDS)
    done: set[Any] = set()
    stand_ins: list[Task[Any]] | None = None
    began = woken = time.monotonic()
    while True:
        last_round = guard.tearing_down
        victims = guard.own_groups()
        # A borrowed group is broken only if nothing else gets the rank out of it.
        if guard.borrowed and not last_round and _has_waited(guard, began, _BORROWED_SECONDS):
            victims += guard.groups_in_wait()
        if victims := [group for group in dict.fromkeys(victims) if group not in done]:
            done.update(victims)
            world.wake(victims)
            world.abort(victims, guard.gpu)
            woken = time.monotonic()
        if last_round:
            return
        if guard.observer.owner in guard.tracker.creating:
            if stand_ins is None:
                with contextlib.suppress(RuntimeError):
                    stand_ins = _release_creation(guard, cause, expected)
        elif done and _has_waited(guard, woken, _UNWAKEABLE_SECONDS) and _is_lost_in_gloo(guard):
            guard.ending.deadline.set(0)
        poll(lambda: guard.tearing_down, 0.05, 0.002)


def _has_waited(guard: "Guard", since: float, seconds: float) -> bool:
    return min(guard.observer.pulse(), time.monotonic() - since) > seconds


def _let_traffic_settle(guard: "Guard", expected: int) -> None:
    """Gloo never fails a send that is under way when its connection closes: it waits for good.

    So all ranks close at a moment when nothing moves. If any had to wait for that, there is a
    second round, since each may have been quiet at a different time.
    """
    store, due = guard.board.store, time.monotonic() + _TRAFFIC_SECONDS

    def all_have(key: str, seconds: float) -> bool:
        return poll(lambda: store.add(key, 0) >= expected, seconds, 0.001 + expected / 20_000)

    for key in "quiet/1", "quiet/2":
        if not gloo.is_quiet():
            store.add(f"{key}/busy", 1)
            poll(gloo.is_quiet, due - time.monotonic(), 0.002)
        store.add(key, 1)
        if not all_have(key, _PEER_SECONDS):
            if not store.add(f"{key}/busy", 0) or not all_have(key, due - time.monotonic()):
                return
        if not store.add(f"{key}/busy", 0):
            return


def _is_lost_in_gloo(guard: "Guard") -> bool:
    """Its connections are closed and it still waits, so the deadline would only be waited out."""
    ops = guard.observer.snapshot().ops
    return bool(ops) and not any(op.on_device for op in ops) and gloo.is_quiet()


def _release_creation(guard: "Guard", cause: Cause, expected: int) -> list[Task[Any]]:
    """The groups in the tasks must be kept until the real constructor has returned."""
    creating, owner = guard.tracker.creating, guard.observer.owner
    # A rank that has heard the verdict creates nothing more, so nobody comes twice.
    poll(lambda: guard.board.count("stopped") >= expected, 0.5)
    creation = creating.get(owner)
    if creation is None or not creation.uses_gloo:
        return []
    guard.ending.stood_in = True
    tasks = gloo.stand_in(creation.store, creation.name, creation.size)
    # After a mismatch the store holds another group's addresses, and no stand-in helps.
    if not poll(lambda: owner not in creating, 0.3 if cause.kind == "mismatch" else 3.0):
        guard.ending.deadline.set(0)
    for task in tasks:
        task.wait(1.0)
    return tasks
