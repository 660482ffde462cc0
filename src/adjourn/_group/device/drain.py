"""Waiting for the device before a rank relies on its results. An abort ends these waits."""

import math
from collections.abc import Callable

from adjourn._os.threads import Task, poll
from adjourn._torch import devices, flight_recorder, world
from adjourn._torch.wait_detector import WaitDetector

_LOOK_SECONDS = 1.0


def current_streams() -> None:
    """Not the other streams, where a receive may have been posted long before its send."""
    if world.on_device(world.groups()):
        devices.wait_for_streams()


def all_streams(detector: WaitDetector, has_failed: Callable[[], bool]) -> None:
    """Sends and receives that the script never waited for are left to the destroy.

    They may have no partner, which under torchrun does not keep a finished job from ending.
    """
    if not world.on_device(world.groups()):
        return
    devices.wait_for_streams()
    task = Task(devices.synchronize, or_inline=True)

    def only_messages_are_left() -> bool:
        reading = detector.queue.read()
        pending = reading.pending if reading else []
        return bool(pending) and all(map(flight_recorder.is_send_or_receive, pending))

    poll(lambda: task.wait(_LOOK_SECONDS) or has_failed() or only_messages_are_left(), math.inf)
    if task.wait(0):
        task.result(0)
