"""Chooses a rank's backend and device, and waits for the devices that it has used.

This runs in a rank. Many calls open a context on the current GPU, which costs memory there, so
these functions touch only the devices on which the process has one already.
"""

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from adjourn._model.cause import AdjournError
from adjourn._torch import gpu_context

_HOST_BACKENDS = "gloo", "mpi", "fake"
_VISIBLE_DEVICES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)


def default_backend(device: Any) -> str:
    """Returns torch's backend for that device, or for this machine's accelerator, or else gloo."""
    if not isinstance(device, (str, torch.device)):
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    backend = dist.Backend.default_device_backend_map.get(torch.device(device).type, "gloo")
    return backend if dist.is_backend_available(backend) else "gloo"


def type_for(backend: str) -> str | None:
    """Returns the device type of a backend such as `nccl` or `cpu:gloo,xpu:xccl`; None for CPUs."""
    if backend == dist.Backend.UNDEFINED:
        backend = default_backend(None)
    for part in backend.lower().split(","):
        given, _, name = part.rpartition(":")
        kinds = [given] if given else dist.Backend.backend_capability.get(name, [])
        if name in _HOST_BACKENDS:
            continue
        if kinds and "cpu" not in kinds:
            return kinds[0]
        accelerator = torch.accelerator.current_accelerator()
        if accelerator and accelerator.type in kinds and torch.accelerator.is_available():
            return accelerator.type
    return None


def bind(backend: str, given: Any, local_rank: int) -> torch.device:
    """Makes this rank's device the current one and returns it, so that not all ranks use GPU 0.

    `given` is the script's `device_id`, if it has passed one.
    """
    kind = type_for(backend)
    if given is not None and not isinstance(given, int):
        device = torch.device(given)
    elif kind is None:
        return torch.device("cpu")
    else:
        device = torch.device(kind, _index(kind, local_rank) if given is None else given)
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    return device


def _index(kind: str, local_rank: int) -> int:
    count = torch.get_device_module(kind).device_count()
    if local_rank < count:
        return local_rank
    # A launcher shows all its ranks the same devices. A scheduler may show each rank its own, and
    # without LOCAL_RANK the number here is the global rank.
    has_own = count == 1 and any(name in os.environ for name in _VISIBLE_DEVICES)
    if count and (has_own or "LOCAL_WORLD_SIZE" not in os.environ):
        return local_rank % count
    raise AdjournError(
        f"local rank {local_rank} needs a {kind} device, but {count} are visible. "
        'Start fewer processes on this node, or pass backend="gloo".'
    )


def of_world() -> torch.device:
    """Returns this rank's device in a default group that the script or a framework has made."""
    if bound := getattr(dist.group.WORLD, "bound_device_id", None):
        return torch.device(bound)
    if (kind := type_for(dist.get_backend())) is None:
        return torch.device("cpu")
    current = torch.device(kind, torch.get_device_module(kind).current_device())
    opened = used()
    return opened[0] if opened and current not in opened else current


def used() -> list[torch.device]:
    """Returns the devices on which this process has a context. A call on another would open one."""
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and torch.get_device_module(accelerator)
    if not (hasattr(module, "is_initialized") and module.is_initialized()):
        return []
    indices = range(torch.accelerator.device_count())
    is_used = torch._C._cuda_hasPrimaryContext if module is torch.cuda else module.memory_reserved
    return [torch.device(accelerator.type, index) for index in indices if is_used(index)]


def adopt_thread() -> None:
    """Gives one of our threads the rank's device.

    A new thread starts on GPU 0, where many calls would open a context.
    """
    for device in used()[:1]:
        with contextlib.suppress(RuntimeError):  # a broken context must not prevent the abort
            torch.get_device_module(device).set_device(device)


def is_capturing(some: Iterable[torch.device]) -> bool:
    """Whether this thread's current stream is being captured into a graph, on one of these."""
    for device in some:
        module = torch.get_device_module(device)
        ask = getattr(module, "is_current_stream_capturing", None)
        # That question is about the current device, and would open a context on it.
        if ask and module.current_device() == device.index and ask():
            return True
    return False


def wait_for_stream(device: torch.device) -> None:
    """Waits for this thread's current stream, with the GIL released. An abort ends the wait."""
    if not is_capturing([device]):
        torch.get_device_module(device).current_stream(device).synchronize()


def wait_for_streams() -> None:
    for device in used():
        wait_for_stream(device)


def synchronize() -> None:
    """Waits for all queued work. Call it on one of our threads, since it changes the device."""
    for device in used():
        module = torch.get_device_module(device)
        module.set_device(device)
        module.synchronize(device)


def sticky_error() -> RuntimeError | None:
    """Returns the error that every call raises after an illegal access or a device-side assert.

    It returns None for healthy devices, and never waits.
    """
    for device in used():
        module = torch.get_device_module(device)
        stream = functools.partial(getattr(module, "default_stream", module.current_stream), device)
        try:
            with gpu_context.beside_capture():
                stream().query()
        except RuntimeError as error:
            return error.with_traceback(None)
    return None
