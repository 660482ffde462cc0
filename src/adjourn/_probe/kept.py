"""Tells the probe whether `keep()` is on in this rank, at which step it is, and what time it costs.

This runs in each rank of a drill, and is the only place where the probe reaches into a kept state.
"""

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from adjourn._group import events
from adjourn._keep.budget import Budget
from adjourn._probe import records
from adjourn._torch import devices, patch

if TYPE_CHECKING:
    from adjourn._keep.active import ActiveState
    from adjourn._keep.steps import Steps

# The methods that are timed, by their module in `_keep`, their class and their account. All that
# `keep()` does in a step begins in one of them. They are named as text, since a script without
# `keep()` should not import those modules, and so a test checks that they exist.
TIMED = {
    ("steps", "Steps", "keeping"): (
        "commit",
        "on_turn",
        "on_pass",
        "on_item",
        "on_last_gradient",
        "on_update",
    ),
    ("adapter", "Adapter", "keeping"): ("commit", "turn"),
    ("snapshots", "Snapshots", "snapshot"): ("_take",),
}


def _steps() -> "Steps | None":
    """Returns the `Steps` of the state that is being kept, or None."""
    state = cast("ActiveState | None", events.listener)
    return state.started.saver.steps if state and state.started else None


def is_on() -> bool:
    return bool(_steps())


def step(ahead: int = 0) -> dict[str, str]:
    """Returns the step of `keep()` as a fact of an update, or no fact if nothing is kept."""
    return {records.KEPT_STEP: str(steps.step + ahead)} if (steps := _steps()) else {}


def is_on_way_back() -> bool:
    """Whether a restarted script is still on its way to the kept place.

    What it computes and saves meanwhile is dropped, so the drill does not count it.
    """
    return bool((steps := _steps()) and steps.way_back)


def take_snapshots_when(is_due: Callable[[], bool]) -> None:
    """Has `is_due` decide on snapshots, since 1% of a short drill would pay for none."""
    patch.wrap(Budget, "allows", lambda *_: is_due())


class Stopwatch:
    """Measures the time that `keep()` takes in each step, by wrapping the methods in `TIMED`."""

    def __init__(self) -> None:
        self._seconds = {"keeping": 0.0, "snapshot": 0.0}
        self._running: set[str] = set()

    def install(self) -> None:
        for (module, kind, account), names in TIMED.items():
            wrap = functools.partial(self._wrap, kind, names, account)
            patch.after_import(f"adjourn._keep.{module}", wrap)

    def _wrap(self, kind: str, names: tuple[str, ...], account: str, module: Any) -> None:
        for name in names:
            patch.wrap(getattr(module, kind), name, functools.partial(self._timed, account))

    def _timed(self, account: str, function: Callable[..., Any], *args: Any) -> Any:
        if account in self._running:
            return function(*args)
        devices.wait_for_streams()  # or the script's own queued work would count as ours
        self._running.add(account)
        began = time.monotonic()
        try:
            return function(*args)
        finally:
            self._running.remove(account)
            self._seconds[account] += time.monotonic() - began

    def lap(self) -> dict[str, Any]:
        """Returns each account's seconds since the last lap. Those of a snapshot count in both."""
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return seconds
