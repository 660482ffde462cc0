"""What only the kernel can tell of a rank: that a debugger holds it, or that it is stuck in I/O."""

import os
import socket

from adjourn._launch.agent.ranks import Ranks
from adjourn._model.cause import Cause
from adjourn._os import clock

_VARIABLE = "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"
_INTERVAL_SECONDS = 0.5
_TRACED, _UNINTERRUPTIBLE = "t", "D"


def _limit() -> float:
    """As in torchrun, anything but a positive number means no limit."""
    try:
        return float(os.environ.get(_VARIABLE, ""))
    except ValueError:
        return 0.0


class RankStates:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._limit = ranks, _limit()
        self._looked_at = clock.now()
        self._stuck_since: dict[int, float] = {}

    def look(self) -> tuple[bool, Cause | None]:
        """Call this often. Gives whether a debugger holds a rank, and a rank that is stuck."""
        now = clock.now()
        if now < self._looked_at + _INTERVAL_SECONDS:
            return False, None
        self._looked_at = now
        processes = {r.number: r.connected or r.process for r in self._ranks if not r.gone}
        states = {number: process.state() for number, process in processes.items() if process}
        self._stuck_since = {
            number: self._stuck_since.get(number, now)
            for number, state in states.items()
            if state == _UNINTERRUPTIBLE
        }
        stuck = tuple(n for n, since in self._stuck_since.items() if 0 < self._limit < now - since)
        cause = None
        if stuck:
            message = (
                f"stall: rank {stuck[0]} has been in uninterruptible sleep for {self._limit:g} s, "
                f"the limit of {_VARIABLE}"
            )
            cause = Cause("stall", stuck, message, host=socket.gethostname())
        return _TRACED in states.values(), cause
