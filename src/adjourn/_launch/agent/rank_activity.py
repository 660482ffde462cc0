"""What one rank has lately told of its progress and its time."""

import collections

from adjourn._model import stragglers
from adjourn._model.log_entries import NO_GENERATION
from adjourn._model.stragglers import REPORT_SECONDS, WINDOW_SECONDS, Activity, StepsReply, Tally
from adjourn._os import clock


class RankActivity:
    def __init__(self) -> None:
        self.last = Activity(NO_GENERATION, idle=None)
        self._heard_at = 0.0
        self.tallies: collections.deque[Tally] = collections.deque()  # of the window
        self.steps: StepsReply | None = None

    def note(self, message: Activity) -> None:
        if message.generation != self.last.generation:
            self.tallies.clear()
        self.last, self._heard_at = message, clock.now()
        if message.tally.samples and message.tally.seconds > 0:
            self.tallies.append(message.tally)
        while len(self.tallies) > WINDOW_SECONDS / REPORT_SECONDS:
            self.tallies.popleft()

    def idle(self, grace: float) -> float | None:
        """Seconds without a collective. It may have made one for `grace` after its message."""
        if self.last.idle is None or self.last.is_uncounted:
            return self.last.idle
        return self.last.idle + max(clock.now() - self._heard_at - grace, 0)

    @property
    def wait_share(self) -> float | None:
        whole = stragglers.total([*self.tallies.copy()])
        return round(whole.share(whole.waiting), 3) if whole.samples else None
