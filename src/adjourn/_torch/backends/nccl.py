"""NCCL, whose collectives are queued on the GPU. Torch has a legacy backend for it, and `nccl2`."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from adjourn._torch import flight_recorder
from adjourn._torch.backends.base import BROKEN, TIMEOUT, Backend

_ERROR_HANDLING, _OLD_ERROR_HANDLING = (
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "NCCL_ASYNC_ERROR_HANDLING",
)
_DO_NOTHING, _ABORT_AND_EXIT, _ONLY_ABORT, _ONLY_EXIT = "0123"
_DUMP_ON_TIMEOUT = "TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_FR_DUMP_ON_TIMEOUT"
_DUMP_WAIT = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
_RECORDERS = {"ProcessGroupNCCL2": "nccl2", "ProcessGroupNCCLLazy": "nccl-lazy"}


class Nccl(Backend):
    runs_on_device = True

    def __init__(self) -> None:
        self._is_in_retry_loop = False

    def includes(self, native: Any) -> bool:
        return "nccl" in type(native).__name__.lower()

    def recorder(self, native: Any) -> str | None:
        name = _RECORDERS.get(type(native).__name__, flight_recorder.LEGACY_NCCL)
        is_followed = flight_recorder.exists(name) and not _waits_are_blocking()
        return name if is_followed else None

    def failure(self, native: Any) -> str | None:
        mode = os.environ.get(_ERROR_HANDLING) or os.environ.get(_OLD_ERROR_HANDLING)
        is_left_to_script = (
            (mode in (_DO_NOTHING, _ONLY_ABORT) and not self._is_in_retry_loop)
            or _waits_are_blocking()
            or getattr(getattr(native, "options", None), "enable_reconfigure", False)
        )
        if is_left_to_script or not hasattr(native, "get_error"):
            return None
        return {"SUCCESS": None, "TIMEOUT": TIMEOUT}.get(native.get_error().name, BROKEN)

    def aborts_together(self, native: Any) -> bool:
        """Nccl2 aborts on the calling thread, under a lock that a group shares with its splits.

        The legacy backend aborts on a thread of its own, which no group call of ours reaches.
        """
        return type(native).__name__ in _RECORDERS and _library() is not None

    @contextlib.contextmanager
    def aborting(self) -> Iterator[None]:
        """In a group call, NCCL releases the kernels of all before it waits for any."""
        library = _library()
        assert library
        library.ncclGroupStart()
        try:
            yield
        finally:
            library.ncclGroupEnd()

    def around_creation(self, backend_argument: str) -> contextlib.AbstractContextManager[None]:
        """Torch reads these as it makes a group. Our watchdog acts on `failure` in their place."""
        values = {}
        if "nccl" in backend_argument.lower() or backend_argument == "undefined":
            # Otherwise a CUDA error that the legacy watchdog sees first becomes a SIGABRT.
            if "TORCH_NCCL_RETHROW_CUDA_ERRORS" not in os.environ:
                values["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"
            # Otherwise a timeout releases the stream, and the script goes on with garbage.
            if _error_handling_came_from_launcher():
                values[_ERROR_HANDLING] = _ONLY_EXIT
        return _environment(values)

    @contextlib.contextmanager
    def retry_settings(self) -> Iterator[None]:
        values: dict[str, str] = {}
        # A dump request makes the heartbeat monitor kill the process, and its key has no prefix.
        if not any(name in os.environ for name in _DUMP_ON_TIMEOUT):
            values |= dict.fromkeys(_DUMP_ON_TIMEOUT, "0")
        is_users = _ERROR_HANDLING in os.environ or _OLD_ERROR_HANDLING in os.environ
        if not is_users or _error_handling_came_from_launcher():
            values[_ERROR_HANDLING] = _DO_NOTHING
            # After an error the legacy watchdog sleeps for a minute, and blocks every collective.
            values[_DUMP_WAIT] = os.environ.get(_DUMP_WAIT, "1")
        self._is_in_retry_loop = True
        try:
            with _environment(values):
                yield
        finally:
            self._is_in_retry_loop = False


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@functools.cache
def _library() -> ctypes.CDLL | None:
    """The NCCL that torch calls, looked up in the linker's order. Nccl2 has no `_group_start`."""
    for name in None, "libnccl.so.2", "librccl.so.1":
        with contextlib.suppress(OSError):  # it is not loaded
            if hasattr(library := ctypes.CDLL(name, os.RTLD_NOLOAD), "ncclGroupStart"):
                return library
    return None


def _waits_are_blocking() -> bool:
    """Then torch runs no watchdog, and raises in the rank that waits."""
    value = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT", "")
    return value.lower() in ("1", "y", "yes", "t", "true")


def _error_handling_came_from_launcher() -> bool:
    """torchrun and `adjourn run` both set it to 1 if the user did not."""
    if os.environ.get(_ERROR_HANDLING) != _ABORT_AND_EXIT or _OLD_ERROR_HANDLING in os.environ:
        return False
    if "ADJOURN_RANK" in os.environ:
        return "ADJOURN_NCCL_DEFAULT" in os.environ
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    import psutil

    try:
        return any(_ERROR_HANDLING not in p.environ() for p in psutil.Process().parents()[:1])
    except psutil.Error:
        return False
