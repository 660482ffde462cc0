"""What the drill needs to know of `keep()` in a rank: whether it is on, and what it costs."""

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
    state = cast("ActiveState | None", events.listener)
    return state.started.saver.steps if state and state.started else None


def is_on() -> bool:
    return bool(_steps())


def step(ahead: int = 0) -> dict[str, str]:
    """As a fact of an update."""
    return {records.KEPT_STEP: str(steps.step + ahead)} if (steps := _steps()) else {}


def is_on_way_back() -> bool:
    """What the script computes and saves meanwhile is dropped, so the drill does not count it."""
    return bool((steps := _steps()) and steps.way_back)


def take_snapshots_when(is_due: Callable[[], bool]) -> None:
    """A drill is over before 1% of its time has paid for a snapshot."""
    patch.wrap(Budget, "allows", lambda *_: is_due())


class Stopwatch:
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
        """The seconds since the last lap. Those of a snapshot count in both."""
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return seconds
