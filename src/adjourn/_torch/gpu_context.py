"""Whether this process has a context on a GPU, found out without opening one. Imports no torch."""

import ctypes
import os
import sys
from types import CodeType

from adjourn._os import frames


def is_opened_by(code: CodeType) -> bool:
    """Each of torch's device modules has this function, and native code calls it too."""
    return code.co_name == "_lazy_init" and frames.owner_of(code.co_filename) == frames.TORCH


def is_open() -> bool:
    for name in "torch.cuda", "torch.xpu":
        # Not getattr: the module may be in the middle of its own import.
        if name in sys.modules and vars(sys.modules[name]).get("_initialized"):
            return True
    return _driver_has_context()


def _driver_has_context() -> bool:
    """For CuPy, JAX and others. Before the driver has been started, these calls only fail."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        driver.cuDeviceGetCount(ctypes.byref(count))
        for device in range(count.value):
            driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
            if active.value:
                return True
    except (OSError, AttributeError):  # nothing has loaded the driver
        pass
    return False
