"""Moves tensors between the host and the devices on streams of our own, through pinned memory.

`keep()` copies its state with this, on several threads. The script's streams are not held up, and
a thread that waits for a device here sleeps in place of spinning.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch

from adjourn._os import threads
from adjourn._torch import devices, gpu_context


class Milestone:
    """The work that this thread's current streams have queued by now, on the given devices."""

    def __init__(self, used: Collection[torch.device]) -> None:
        self.events = {device: _record(device) for device in used}

    def is_reached(self) -> bool:
        return all(event.query() for event in self.events.values())

    def wait(self) -> None:
        for event in self.events.values():
            event.synchronize()


def _record(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    event = module.Event(blocking=True) if module is torch.cuda else module.Event()
    event.record(module.current_stream(device))
    return event


@functools.cache
def _own_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def follow_current_streams(used: Collection[torch.device]) -> None:
    """Has our streams wait for all that this thread has queued so far. The host does not wait."""
    for device, event in Milestone(used).events.items():
        _own_stream(device).wait_event(event)


@contextlib.contextmanager
def on_own_streams(used: Collection[torch.device]) -> Iterator[None]:
    """Puts this thread's work for those devices on our streams. Any thread may do this."""
    with contextlib.ExitStack() as stack:
        if used:
            if threads.own_id() in threads.ours:
                devices.adopt_thread()
            stack.enter_context(gpu_context.beside_capture())
        for device in used:
            stack.enter_context(torch.get_device_module(device).stream(_own_stream(device)))
        yield


def pinned(length: int) -> Any:
    """Returns a buffer of pinned bytes. Torch's allocator hands it out again once it is freed."""
    return torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=True)


class Download:
    """Small tensors on their way to the host. The thread that asks for them does not wait."""

    def __init__(self, tensors: list[Any]) -> None:
        self._copies = [each.to("cpu", non_blocking=True) for each in tensors]
        self.milestone = Milestone({each.device for each in tensors if not each.is_cpu})

    def result(self) -> list[Any]:
        """Returns the tensors on the CPU, and waits for them if they have not arrived."""
        if not self.milestone.is_reached():
            self.milestone.wait()
        return self._copies
