"""How far a rank has got, from torch's counters and the flight recorder."""

import contextlib
from typing import Any

from adjourn._model import stragglers
from adjourn._model.stragglers import StepsReply
from adjourn._os import clock
from adjourn._torch import device_queue, flight_recorder, world
from adjourn._torch.flight_recorder import Entry
from adjourn._torch.wait_detector import WaitDetector

_STILL_SECONDS = 1.0
_REDUCTIONS = "all_reduce", "reduce_scatter", "reduce"
_MOST_BEFORE_A_STEP = 50  # collectives, for a program whose steps reduce nothing
_MOST_TRANSFERS = 20  # in a program that is no pipeline


def _is_reduction(entry: Entry) -> bool:
    """Barriers, and the broadcasts with which DDP begins, are no step."""
    return flight_recorder.operation(entry) in _REDUCTIONS


class Progress:
    def __init__(self, detector: WaitDetector) -> None:
        self._detector = detector
        self._counts: device_queue.Counts = {}
        self._status: Any = None
        self._moved_at = clock.now()
        self.collectives = 0
        self.has_stepped = self.is_uncounted = False

    @property
    def idle(self) -> float:
        is_unknown = self.is_uncounted or self._detector.uses_graphs
        return 0.0 if is_unknown else clock.now() - self._moved_at

    def reset_idle(self) -> None:
        """No time until now counts as idle."""
        self._moved_at = clock.now()

    def update(self) -> None:
        """Call this just after the detector has looked. It is cheap while the counts rise."""
        now, counts, before = clock.now(), self._detector.counts, self._counts
        issued = sum(max(count - before.get(key, 0), 0) for key, count in counts.items())
        self._counts, has_moved = counts, counts != before
        self.collectives += issued
        if has_moved and self.has_stepped:
            self._status = None
        elif not self.has_stepped or now > self._moved_at + _STILL_SECONDS:
            status = self._detector.gloo_status(), self._detector.queue.recent_status()
            has_moved |= self._status not in (None, status)  # an earlier one has completed
            self._status = status
            uncounted = set(world.groups().values()).difference(name for name, _ in counts)
            self.is_uncounted = self._detector.uses_graphs or bool(uncounted)
        if has_moved:
            self._moved_at = now
            self._look_for_first_step()

    def _look_for_first_step(self) -> None:
        self.has_stepped |= self.collectives >= _MOST_BEFORE_A_STEP
        if self.collectives and not self.has_stepped:
            with contextlib.suppress(RuntimeError):  # the dump fails in a broken GPU context
                found = filter(_is_reduction, self._detector.history())
                self.has_stepped |= any(e["retired"] or e["state"] == "completed" for e in found)

    def look_last(self) -> None:
        """For steps since the last `update`. Calls no device, and gloo retires an entry late."""
        self.has_stepped = self.has_stepped or any(
            map(_is_reduction, self._detector.gloo_history())
        )

    def examine_steps(self, seconds: float) -> StepsReply:
        """Holds the GIL for some 50 ms."""
        counts = device_queue.counts(world.groups())
        on_gloo = [entry for entry in self._detector.gloo_history() if not entry["is_p2p"]]
        on_device = self._detector.queue.history()
        # Gloo counts sends and receives, and its recorder numbers only the collectives.
        last = {entry["process_group"][0]: entry["collective_seq_id"] for entry in on_gloo}
        unrecorded = (n - last.get(name, 0) for (name, is_gpu), n in counts.items() if not is_gpu)
        transfers = sum(unrecorded) + sum(map(flight_recorder.is_send_or_receive, on_device))
        if transfers > _MOST_TRANSFERS:
            return StepsReply(is_pipeline=True)
        calls = {
            (recorder, entry["pg_id"], entry["collective_seq_id"]): stragglers.Collective(
                flight_recorder.operation(entry),
                f"{entry['pg_id']} {entry.get('input_sizes')}",
                entry["time_created_ns"] / 1e9,
            )
            for recorder, entries in enumerate([on_gloo, on_device])
            for entry in entries
        }
        in_order = sorted(calls.values(), key=lambda call: call.time)
        return StepsReply(usual_seconds=stragglers.usual_seconds(in_order, seconds))
