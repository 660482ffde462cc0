"""Whether this process has a context on a GPU, found out without opening one. Imports no torch."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from types import CodeType

from adjourn._os import frames

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def is_opened_by(code: CodeType) -> bool:
    """Each of torch's device modules has this function, and native code calls it too."""
    return code.co_name == "_lazy_init" and frames.owner_of(code.co_filename) == frames.TORCH


def is_open() -> bool:
    for name in "torch.cuda", "torch.xpu":
        # Not getattr: the module may be in the middle of its own import.
        if name in sys.modules and vars(sys.modules[name]).get("_initialized"):
            return True
    return _driver_has_context()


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


def _driver_has_context() -> bool:
    """For CuPy, JAX and others."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    for device in _devices():
        _driver().cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            return True
    return False
