"""The time that a rank gets for its own clean-up. The rank and its launcher each work it out."""

import math

from adjourn._model.timeouts import CLEAN_UP_SECONDS, LONGEST_SAVE_SECONDS
from adjourn._os import clock
from adjourn._os.writers import Writers

_BETWEEN_FILES_SECONDS = 10.0


class Allowance:
    """Made at a failure."""

    def __init__(self, pid: int | str = "self") -> None:
        self.writers = Writers(pid)
        self._limit = clock.now() + LONGEST_SAVE_SECONDS
        self.due = -math.inf  # on `clock`

    def begin(self) -> None:
        """The rank's own clean-up has begun. The extra second is for an exception at its end."""
        self.due = max(self.due, clock.now() + CLEAN_UP_SECONDS + 1)

    def update(self) -> None:
        """Also before `begin`, since a rank whose save holds the GIL cannot tell its launcher."""
        if self.files():
            self.due = max(self.due, min(clock.now() + _BETWEEN_FILES_SECONDS, self._limit))

    def files(self) -> list[str]:
        return self.writers.paths()
