"""GPUs and NCCL: choosing, binding, draining, and the settings that a retry needs."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from adjourn._model.cause import AdjournError

ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_DEVICE_OF_BACKEND = {"nccl": "cuda", "xccl": "xpu"}


def is_nccl(backend: Any) -> bool:
    return "nccl" in type(backend).__name__.lower()  # 2.16 has two classes


def default_backend(device: Any) -> str:
    wanted = torch.device(device).type if isinstance(device, (str, torch.device)) else None
    for backend, kind in _DEVICE_OF_BACKEND.items():
        built = getattr(dist, f"is_{backend}_available", bool)()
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


def drain(device: torch.device | None) -> None:
    """Wait for the work that is queued on the GPU.

    NCCL's shutdown would wait too, but under locks that abort needs. This wait can be aborted.
    """
    if device is not None and in_use():
        torch.cuda.synchronize(device)


def current() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if in_use() else None


def is_poisoned() -> bool:
    """After an illegal access or a device-side assert, every CUDA call fails for good."""
    try:
        drain(current())
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def together(backends: Sequence[Any], device: torch.device | None) -> Iterator[None]:
    """Abort communicators as one NCCL group call, or each may wait for another."""
    nccl = next((b for b in backends if is_nccl(b) and hasattr(b, "_group_start")), None)
    if device is not None:
        with contextlib.suppress(RuntimeError):
            torch.cuda.set_device(device)  # the current device belongs to the thread
    if nccl is not None:
        nccl._group_start()
    try:
        yield
    finally:
        if nccl is not None:
            nccl._group_end()


def _came_from_launcher() -> bool:
    """torchrun and `adjourn run` both set the error handling to 1 if the user did not."""
    if os.environ.get(ERROR_HANDLING) != "1" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    if "ADJOURN_RANK" in os.environ:
        return "ADJOURN_NCCL_DEFAULT" in os.environ
    import psutil

    try:
        return any(ERROR_HANDLING not in p.environ() for p in psutil.Process().parents()[:1])
    except psutil.Error:
        return False


@contextlib.contextmanager
def retry_settings() -> Iterator[None]:
    """Keep NCCL's watchdog from ending a process that we mean to keep."""
    before = dict(os.environ)
    # A dump request makes the heartbeat monitor kill the process, and its key has no prefix.
    wanted = {ERROR_HANDLING: "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
    changed = {name: value for name, value in wanted.items() if name not in before}
    if _came_from_launcher():
        changed[ERROR_HANDLING] = "0"
    if "NCCL_ASYNC_ERROR_HANDLING" in before:  # the user's choice, under its older name
        changed.pop(ERROR_HANDLING, None)
    os.environ.update(changed)
    try:
        yield
    finally:
        for name in changed:
            os.environ.pop(name, None)
        os.environ.update({name: before[name] for name in changed if name in before})
