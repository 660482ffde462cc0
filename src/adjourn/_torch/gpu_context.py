"""Whether this process has a context on a GPU, found out without opening one. Imports no torch."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from adjourn._os import frames
from adjourn._torch import patch

_QUERIES = "init", "current_device", "get_device_properties"  # also for the capability and the name
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def is_lazy_init(code: CodeType) -> bool:
    """Torch calls this function of a device's module before it uses the device in any way."""
    return code.co_name == "_lazy_init" and frames.owner_of(code.co_filename) == frames.TORCH


def is_query(caller: FrameType | None) -> bool:
    """Whether this caller of `_lazy_init` only starts CUDA's driver, and opens no context."""
    if caller is None or caller.f_globals.get("__name__") != "torch.cuda":
        return False
    return caller.f_code.co_name in _QUERIES


def still_announcing() -> contextlib.AbstractContextManager[None]:
    """Around queries, so that torch still calls `_lazy_init` before its first tensor on the GPU.

    Its native code makes that call only once, and `current_device()` would use it up. The answer
    is 0 until the process sets a device, which is no query.
    """
    native = sys.modules["torch._C"]  # which lacks this function in a build for the CPU
    return patch.wrapped(native, "_cuda_getDevice", lambda _: 0, is_optional=True)


def is_open() -> bool:
    """The driver knows of contexts that torch, CuPy, JAX or any other library has opened."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    for device in _devices():
        _driver().cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            return True
    return False


def driver_has_started() -> bool:
    """It reads `CUDA_VISIBLE_DEVICES` as it starts, and a forked child can then use no GPU."""
    return bool(_devices())


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """Without this, a query on one thread ruins the capture of a CUDA graph on another."""
    mode, exchange = ctypes.c_int(_RELAXED), None
    with contextlib.suppress(OSError, AttributeError):  # this process does not use CUDA
        exchange = _driver().cuThreadExchangeStreamCaptureMode
        exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        if exchange:
            exchange(ctypes.byref(mode))


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)


def _devices() -> range:
    """Empty until something else has loaded the driver and started it."""
    count = ctypes.c_int()
    with contextlib.suppress(OSError):  # it is not loaded
        _driver().cuDeviceGetCount(ctypes.byref(count))
    return range(count.value)
