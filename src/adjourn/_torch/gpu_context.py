"""Tells whether this process has a context on a GPU, without opening one.

A standby must not use a GPU before its turn, and finds out here whether it has or is about to. A
rank's own threads use `beside_capture`. This asks CUDA's driver, and does not import torch.
"""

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
    """Whether this is the `_lazy_init` that torch calls before it uses a device in any way."""
    return code.co_name == "_lazy_init" and frames.owner_of(code.co_filename) == frames.TORCH


def is_query(caller: FrameType | None) -> bool:
    """Whether this caller of `_lazy_init` only starts CUDA's driver, and opens no context."""
    if caller is None or caller.f_globals.get("__name__") != "torch.cuda":
        return False
    return caller.f_code.co_name in _QUERIES


def still_announcing() -> contextlib.AbstractContextManager[None]:
    """Returns a context for queries, after which torch still calls `_lazy_init` for a tensor.

    Torch's native code makes that call only once, and `current_device()` would use it up. So we
    answer for it: the device is 0 until the process sets one, which is not a query.
    """
    native = sys.modules["torch._C"]  # which lacks this function in a build for the CPU
    return patch.wrapped(native, "_cuda_getDevice", lambda _: 0, is_optional=True)


def is_open() -> bool:
    """Whether any library in this process, such as torch, CuPy or JAX, has opened a context."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    for device in _devices():
        _driver().cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            return True
    return False


def driver_has_started() -> bool:
    """Whether CUDA's driver has started in this process.

    It has then read `CUDA_VISIBLE_DEVICES`, and a forked child can use no GPU.
    """
    return bool(_devices())


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """Lets this thread query the GPU without ruining another thread's capture of a CUDA graph."""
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
    """Returns the GPUs' indices, or none until other code has loaded and started the driver."""
    count = ctypes.c_int()
    with contextlib.suppress(OSError):  # it is not loaded
        _driver().cuDeviceGetCount(ctypes.byref(count))
    return range(count.value)
