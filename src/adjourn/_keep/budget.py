"""Decides when the next snapshot can be afforded, so that snapshots take under 1% of the time.

`snapshots.py` calls this. It is given the time, and reads no clock.
"""

SHARE = 0.009  # of the training time. The rest of 1% is for a cost that was guessed too low.

_FIXED_SECONDS, _SECONDS_A_BYTE = 1e-3, 1.5e-9  # a first snapshot needs new pages, which are slow
_WITH_PAGES = 0.2  # of that time, once the pages are there
# A copy from a device that overlaps the steps costs them little, but uses the bus and some cores.
OVERLAPPED = 0.1  # of its time
_OUTLIER = 10  # times the expected cost, as when the job was paused in a snapshot


def first_guess(copy_bytes: int) -> float:
    """Returns the seconds that the first snapshot of that size is expected to take."""
    return _FIXED_SECONDS + copy_bytes * _SECONDS_A_BYTE


class Budget:
    """Lets the time spent training pay for the time spent in snapshots."""

    def __init__(self, copy_bytes: int, now: float) -> None:
        self._expected = self._last_cost = first_guess(copy_bytes)
        self._paid_until = now  # the training until then has paid for all snapshots so far

    def expect_pages(self, copy_bytes: float) -> None:
        """Lowers the guess for a snapshot of that size, whose pages have been allocated ahead."""
        self._expected = min(self._expected, first_guess(int(copy_bytes * _WITH_PAGES)))

    def allows(self, now: float) -> bool:
        """Whether the training so far has paid for all snapshots, and for one more."""
        return now >= self._paid_until + self._expected / SHARE

    def charge(self, seconds: float, now: float) -> None:
        """Books a snapshot that took `seconds`.

        A cost above the guess delays the next snapshot. Unused time is not saved up.
        """
        counted = min(seconds, max(_OUTLIER * self._expected, 1.0))
        self._paid_until = max(self._paid_until + counted / SHARE, now)
        self._expected, self._last_cost = min(seconds, self._last_cost), seconds

    def charge_write(self, copy_bytes: int) -> None:
        """Books a write to the folder, which takes its time from the cores that train."""
        self._paid_until += first_guess(copy_bytes) / SHARE
