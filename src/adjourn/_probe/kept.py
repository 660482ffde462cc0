"""What the drill needs to know of `keep()` in a rank: whether it is on, and what it costs."""

import functools
import time
from collections.abc import Callable
from typing import Any

from adjourn._group import events
from adjourn._keep.budget import Budget
from adjourn._probe import records
from adjourn._torch import devices, patch

# All that `keep()` does in a step begins in one of these.
_ENTRIES = {
    ("steps", "Steps"): (
        "commit",
        "on_turn",
        "on_pass",
        "on_item",
        "on_last_gradient",
        "on_update",
    ),
    ("adapter", "Adapter"): ("commit", "turn"),
}


def _steps() -> Any:
    started = getattr(events.listener, "started", None)
    return started and started.saver.steps


def is_on() -> bool:
    return bool(_steps())


def step(ahead: int = 0) -> dict[str, str]:
    """As a fact of an update."""
    return {records.KEPT_STEP: str(_steps().step + ahead)} if is_on() else {}


def is_on_way_back() -> bool:
    """What the script computes and saves meanwhile is dropped, so the drill does not count it."""
    return bool(_steps() and _steps().way_back)


def take_snapshots_when(is_due: Callable[[], bool]) -> None:
    """A drill is over before 1% of its time has paid for a snapshot."""
    patch.wrap(Budget, "allows", lambda *_: is_due())


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = {"keeping": 0.0, "snapshot": 0.0}
        self._running: set[str] = set()

    def install(self) -> None:
        timed = {key: (names, "keeping") for key, names in _ENTRIES.items()}
        timed["snapshots", "Snapshots"] = ("_take",), "snapshot"
        for (module, kind), (names, account) in timed.items():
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
