"""Choosing a backend and a device for a rank, and binding the rank to it."""

import contextlib
import os
from typing import Any

import torch
import torch.distributed as dist

from adjourn._model.cause import AdjournError

_DEVICE_OF_BACKEND = {"nccl": "cuda", "xccl": "xpu"}


def default_backend(device: Any) -> str:
    wanted = torch.device(device).type if isinstance(device, (str, torch.device)) else None
    for backend, kind in _DEVICE_OF_BACKEND.items():
        is_built = getattr(dist, f"is_{backend}_available", None)
        built = is_built is not None and is_built()
        if wanted in (None, kind) and built and getattr(torch, kind).is_available():
            return backend
    return dist.Backend.default_device_backend_map.get(wanted or "cpu", "gloo")


def _device_type(backend: str) -> str | None:
    return next((kind for name, kind in _DEVICE_OF_BACKEND.items() if name in backend), None)


def bind(backend: str, given: Any, local_rank: int) -> torch.device:
    """Make this rank's device the current one, so that no rank opens a context on GPU 0."""
    kind = _device_type(backend)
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
    count = getattr(torch, kind).device_count()
    if local_rank < count:
        return local_rank
    if count == 1 and "CUDA_VISIBLE_DEVICES" in os.environ:
        return 0  # the scheduler gave each process a GPU of its own
    raise AdjournError(
        f"local rank {local_rank} needs a {kind} device, but {count} are visible. "
        'Start fewer processes on this node, or pass backend="gloo".'
    )


def of_world() -> torch.device:
    """The device of a group that somebody else made."""
    if bound := getattr(dist.group.WORLD, "bound_device_id", None):
        return torch.device(bound)
    kind = _device_type(dist.get_backend())
    return (
        torch.device(kind, getattr(torch, kind).current_device()) if kind else torch.device("cpu")
    )


def in_use() -> bool:
    return bool(torch.cuda.is_initialized())


def synchronize(device: torch.device | None) -> None:
    if device is not None and in_use():
        torch.cuda.synchronize(device)


def current() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if in_use() else None


def has_sticky_error() -> bool:
    """After an illegal access or a device-side assert, every CUDA call fails for good."""
    try:
        synchronize(current())
    except RuntimeError:
        return True
    return False


def make_current(device: torch.device | None) -> None:
    """The current device belongs to the thread, so a new thread starts on GPU 0."""
    if device is not None:
        with contextlib.suppress(RuntimeError):  # a broken context must not prevent the abort
            torch.cuda.set_device(device)
