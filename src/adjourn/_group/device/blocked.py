"""Telling when a rank is blocked for good, so that it need not wait for its deadline.

NCCL's init ignores an abort, and an abort can itself be stuck behind a kernel.
"""

import math
import time

from adjourn._model.timeouts import UNWAKEABLE_SECONDS, Timeouts
from adjourn._os import frames, internals
from adjourn._os.frames import Instruction
from adjourn._torch import waits
from adjourn._torch.flight_recorder import is_behind
from adjourn._torch.host_reads import Wait, wait_in
from adjourn._torch.wait_detector import WaitDetector


def wait_for_collective(detector: WaitDetector) -> Instruction | None:
    """Where the owner seems to wait for a device that has unfinished collectives."""
    frame = internals.frames_by_thread().get(detector.owner)
    if frame is None or not any(map(is_behind, detector.queue.status().values())):
        return None
    in_torch = frames.owner_of(frame.f_code.co_filename) == frames.TORCH
    is_wait = wait_in(frame) is Wait.READ or (in_torch and wait_in(frame) is Wait.UNKNOWN)
    return frames.positions(frame)[0] if is_wait else None


class BlockedOwner:
    def __init__(self, detector: WaitDetector, timeouts: Timeouts) -> None:
        self._detector, self._timeouts = detector, timeouts
        self._position: list[Instruction] = []
        self._since = math.inf

    def is_hopeless(self, has_drained: bool, may_retry: bool) -> bool:
        """Ask again and again: it counts how long the owner stays at one instruction."""
        frame = internals.frames_by_thread().get(self._detector.owner)
        position, now = frames.positions(frame)[:1], time.monotonic()
        if position != self._position:
            self._position, self._since = position, now
        kind = waits.kind(frame)
        if has_drained and (self._detector.creation() or kind in waits.COLLECTIVES):
            seconds = self._timeouts.for_device if may_retry else UNWAKEABLE_SECONDS
        elif may_retry or frame is None:  # it may only be slow, and a retry is worth the wait
            return False
        elif kind or (not has_drained and wait_in(frame) is not Wait.OTHER):
            seconds = self._timeouts.for_device
        else:
            return False
        return now > self._since + seconds
