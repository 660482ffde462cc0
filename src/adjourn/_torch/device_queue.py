"""Tells how far a rank's devices have got with the collectives that its host has queued.

With NCCL the host runs ahead of the device, so a Python stack does not show a stuck collective. The
rank's watchdog compares the backends' counters with the flight recorder's instead.
"""

from typing import Any

from adjourn._model.timeouts import STUCK_SECONDS
from adjourn._os import clock, debug
from adjourn._torch import flight_recorder, world
from adjourn._torch.flight_recorder import Reading

Counts = dict[tuple[str, bool], int]  # by group name, and whether it is the device's backend
Status = dict[tuple[str, str], dict[str, int]]  # by recorder and group id


def counts(live: dict[Any, str]) -> Counts:
    """Returns how many collectives each backend of these groups has been given."""
    found = {}
    for group, name in live.items():
        for backend, natives in world.by_backend([group]).items():
            try:
                found[name, backend.runs_on_device] = natives[-1]._get_sequence_number_for_group()
            except (AttributeError, RuntimeError):  # nccl-lazy does not count
                continue
    return found


def sharing_a_counter(live: dict[Any, str], issued: Counts) -> set[str]:
    """Returns the groups in which torch 2.16 has numbered gloo's and NCCL's collectives together.

    If two threads use the two backends, as with `async_save`, the numbers differ between ranks.
    """
    return {
        name
        for group, name in live.items()
        if issued.get((name, False)) and issued.get((name, True)) != 0
        for backend, native in world.on_device([group])
        if backend.recorder(native) != flight_recorder.LEGACY_NCCL
    }


def _recorders() -> set[str | None]:
    """Returns the recorders of all backends on a device, with None for a backend without one."""
    return {backend.recorder(native) for backend, native in world.on_device(world.groups())}


class DeviceQueue:
    """Follows the collectives on this rank's devices, for the groups of one guard."""

    def __init__(self, fresh: bool) -> None:
        """If `fresh`, the groups that the recorders already know are from earlier inits."""
        self._earlier = {
            name: frozenset(flight_recorder.status(name) if fresh else ())
            for name in (flight_recorder.LEGACY_NCCL, *flight_recorder.HOOKED)
        }
        self._counts: Counts = {}
        self._status: Any = None
        self._recent_recorders: set[str | None] = set()
        self.since = clock.now()  # when a collective was last queued or completed
        self.seems_stuck = False

    @staticmethod
    def has_recorders() -> bool:
        """Whether a flight recorder follows every backend on a device."""
        return None not in _recorders()

    def status(self) -> Status:
        """Returns the recorders' counters for each group on a device."""
        return self._status_in(_recorders())

    def recent_status(self) -> Status:
        """As `status`, but cheaper, since it uses the backends that `sample` last saw."""
        return self._status_in(self._recent_recorders)

    def _status_in(self, recorders: set[str | None]) -> Status:
        return {
            (name, key): counters
            for name in filter(None, recorders)
            for key, counters in flight_recorder.status(name).items()
            if key not in self._earlier[name]
        }

    def sample(self, issued: Counts, now: float) -> None:
        """Updates `since` and `seems_stuck`, given the current `counts()`.

        It calls no device, and reads no recorder while the host goes on issuing collectives.
        """
        self.seems_stuck = False
        if issued.keys() != self._counts.keys():
            self._recent_recorders = _recorders()
        if issued != self._counts:
            self._counts, self.since, self._status = issued, now, None
        elif now - self.since >= STUCK_SECONDS:
            status = self.status()
            if self._status not in (None, status):
                self.since = now
            self._status = status
            self.seems_stuck = any(map(flight_recorder.is_behind, status.values()))

    def history(self) -> list[flight_recorder.Entry]:
        """Returns every collective on a device that the recorders still hold."""
        names = filter(None, _recorders())
        return [e for name in names for e in flight_recorder.history(name, self._earlier[name])]

    def read(self, stacks: bool = False) -> Reading | None:
        """Returns the last and the unfinished collectives, or None if the recorders cannot tell."""
        names, merged = _recorders(), Reading()
        if None in names:
            return None
        for name in filter(None, names):
            try:
                reading = flight_recorder.read(name, self._earlier[name], stacks)
            except RuntimeError:  # the dump queries events, which fails in a broken context
                debug.log("the flight recorder cannot be dumped", exc_info=True)
                return None
            merged.last |= reading.last
            merged.pending += reading.pending
        merged.pending.sort(key=lambda entry: entry["time_created_ns"])
        return merged
