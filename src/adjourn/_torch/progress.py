"""Measures how far a rank has got, and samples where its time goes.

`Progress` counts the rank's collectives, which shows whether the job has made a step and whether it
still moves. `Sampler` looks at the thread that owns the group, for the search for stragglers. Both
run in the rank, and read counters and stacks without wrapping any collective.

The flight recorder's own times would be exact, but each dump holds the GIL for some 30 ms. With
many ranks, one would always be dumping, and the others would wait for it.
"""

import contextlib
import functools
from types import FrameType
from typing import Any, NamedTuple

from adjourn._model import stragglers
from adjourn._model.stragglers import IN_LOADER, ON_DEVICE, SAVING, StepsReply
from adjourn._os import clock, frames, internals, threads
from adjourn._os.frames import Instruction
from adjourn._torch import device_queue, flight_recorder, host_reads, waits, world
from adjourn._torch.flight_recorder import Entry
from adjourn._torch.wait_detector import WaitDetector

_STILL_SECONDS = 1.0
_REDUCTIONS = "all_reduce", "reduce_scatter", "reduce"
_MOST_BEFORE_A_STEP = 50  # so many collectives count as a step, even if none reduces
_MOST_TRANSFERS = 20  # a program with more sends and receives is taken for a pipeline
_LIBRARIES = {
    IN_LOADER: ("torch/utils/data/", "torchdata/"),
    SAVING: ("torch/serialization.py", "torch/distributed/checkpoint/", "safetensors/"),
    ON_DEVICE: ("torch/cuda/", "torch/accelerator/", "torch/xpu/"),
}
_POSITIONS_KEPT = 4096


def _is_reduction(entry: Entry) -> bool:
    """Whether the collective shows a training step, unlike a barrier or a broadcast."""
    return flight_recorder.operation(entry) in _REDUCTIONS


class Progress:
    """A rank's count of collectives, whether it has made a step, and its idle time."""

    def __init__(self, detector: WaitDetector) -> None:
        self._detector = detector
        self._counts: device_queue.Counts = {}
        self._status: Any = None
        self._moved_at = clock.now()
        self.collectives = 0
        self.has_stepped = self.is_uncounted = False

    @property
    def idle(self) -> float:
        """The seconds since a collective was issued or completed, or 0 if some go uncounted."""
        is_unknown = self.is_uncounted or self._detector.uses_graphs
        return 0.0 if is_unknown else clock.now() - self._moved_at

    def reset_idle(self) -> None:
        """Starts the idle time anew."""
        self._moved_at = clock.now()

    def update(self) -> None:
        """Takes the counts from the detector's last `seconds_waited`. Cheap while they rise."""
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

    def poll_last(self) -> None:
        """Checks for a first step since the last `update`, as the rank ends.

        It calls no device. Unfinished reductions count too, since gloo retires its entries late.
        """
        self.has_stepped = self.has_stepped or any(
            map(_is_reduction, self._detector.gloo_history())
        )

    def examine_steps(self, seconds: float) -> StepsReply:
        """Returns the usual length of a step, or that the job is a pipeline.

        This dumps the recorders, and so holds the GIL for some 50 ms.
        """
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


class Sample(NamedTuple):
    """Whether the rank was waiting at one moment, and where it was."""

    is_waiting: bool
    place: str  # of the host; empty while that waits for other ranks


@functools.lru_cache(maxsize=4096)
def _kind_of(file: str) -> str:
    name = frames.installed_name(file) or ""
    found = (place for place, paths in _LIBRARIES.items() if name.startswith(paths))
    return next(found, frames.owner_of(file))


def _place(innermost: FrameType) -> str:
    """Returns the user's innermost line, or IN_LOADER or SAVING if the stack is in one of those."""
    first: dict[str, FrameType] = {}
    for frame in frames.outwards(innermost):
        first.setdefault(_kind_of(frame.f_code.co_filename), frame)
    if library := next((place for place in (IN_LOADER, SAVING) if place in first), None):
        return library
    frame = first.get(frames.USER) or first.get(frames.FRAMEWORK) or innermost
    return frames.Frame(frame.f_code.co_filename, frame.f_lineno or 0, "").location


class Sampler:
    """Takes samples of the thread that owns the group, without calling a device.

    Make it on that thread, whose id it records.
    """

    def __init__(self, detector: WaitDetector) -> None:
        self._detector, self.native_id = detector, threads.id_in_proc()
        self._reads: dict[Instruction, bool | None] = {}

    def take(self) -> Sample | None:
        """Returns a sample, or None if the thread has ended."""
        status = [*self._detector.queue.recent_status().values()]
        frame = internals.frames_by_thread().get(self._detector.owner)
        if frame is None:
            return None
        kind, place = waits.kind(frame), _place(frame)
        is_read = bool(status) and not kind and self._waits_for_device(frame)
        del frame  # before we release the GIL, or the program's variables could outlive their call
        # Backward computes and waits in one native call.
        is_blocked = bool(kind) and not (kind == waits.ANY and threads.is_runnable(self.native_id))
        if is_blocked and (not status or self._waits_on_gloo()):
            return Sample(True, "")
        if (is_blocked or is_read) and place not in (IN_LOADER, SAVING):
            place = ON_DEVICE
        if any(map(flight_recorder.knows_starts, status)):
            return Sample(any(map(flight_recorder.is_in_collective, status)), place)
        return Sample(place == ON_DEVICE, place)  # a wait for the device may be its own work

    def _waits_on_gloo(self) -> bool:
        return any(map(flight_recorder.is_behind, self._detector.gloo_status()))

    def _waits_for_device(self, frame: FrameType) -> bool:
        """Whether the frame seems to wait for a device's data.

        Reading bytecode takes milliseconds, so an instruction is judged only when it is seen again.
        """
        if _kind_of(frame.f_code.co_filename) == ON_DEVICE:
            return True
        position = Instruction(frame.f_code, frame.f_lasti)
        if position not in self._reads:
            if len(self._reads) >= _POSITIONS_KEPT:
                self._reads.clear()
            self._reads[position] = None
        elif self._reads[position] is None:
            wait = host_reads.wait_in(frame, position.offset)
            self._reads[position] = wait is host_reads.Wait.READ
        return bool(self._reads[position])
