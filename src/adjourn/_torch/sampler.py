"""One look at the thread that owns a group: whether it waits for other ranks, or where it is."""

import functools
from types import FrameType
from typing import NamedTuple

from adjourn._model.stragglers import IN_LOADER, ON_DEVICE, SAVING
from adjourn._os import frames, internals, threads
from adjourn._os.frames import Instruction
from adjourn._torch import flight_recorder, host_reads, waits
from adjourn._torch.wait_detector import WaitDetector

_LIBRARIES = {
    IN_LOADER: ("torch/utils/data/", "torchdata/"),
    SAVING: ("torch/serialization.py", "torch/distributed/checkpoint/", "safetensors/"),
    ON_DEVICE: ("torch/cuda/", "torch/accelerator/", "torch/xpu/"),
}
_POSITIONS_KEPT = 4096


class Sample(NamedTuple):
    is_waiting: bool
    place: str  # of the host; empty while that waits for other ranks


@functools.lru_cache(maxsize=4096)
def _kind_of(file: str) -> str:
    name = frames.installed_name(file) or ""
    found = (place for place, paths in _LIBRARIES.items() if name.startswith(paths))
    return next(found, frames.owner_of(file))


def _place(innermost: FrameType) -> str:
    """The user's innermost line, unless it runs for a DataLoader or a save."""
    first: dict[str, FrameType] = {}
    for frame in frames.outwards(innermost):
        first.setdefault(_kind_of(frame.f_code.co_filename), frame)
    if library := next((place for place in (IN_LOADER, SAVING) if place in first), None):
        return library
    frame = first.get(frames.USER) or first.get(frames.FRAMEWORK) or innermost
    return frames.Frame(frame.f_code.co_filename, frame.f_lineno or 0, "").location


class Sampler:
    """Made on the owning thread. It calls no device."""

    def __init__(self, detector: WaitDetector) -> None:
        self._detector, self.native_id = detector, threads.id_in_proc()
        self._reads: dict[Instruction, bool | None] = {}

    def take(self) -> Sample | None:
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
        return Sample(place == ON_DEVICE, place)  # which includes the device's own work

    def _waits_on_gloo(self) -> bool:
        return any(map(flight_recorder.is_behind, self._detector.gloo_status()))

    def _waits_for_device(self, frame: FrameType) -> bool:
        """Reading the bytecode takes milliseconds, so it is left until a place comes again."""
        if _kind_of(frame.f_code.co_filename) == ON_DEVICE:
            return True
        position = Instruction(frame.f_code, frame.f_lasti)
        if position not in self._reads:
            if len(self._reads) >= _POSITIONS_KEPT:
                self._reads.clear()
            self._reads[position] = None
        elif self._reads[position] is None:
            self._reads[position] = host_reads.wait_in(frame) is host_reads.Wait.READ
        return bool(self._reads[position])
