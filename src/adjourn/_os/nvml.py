"""GPU memory by process, from the driver's own library, which opens no CUDA context."""

import collections
import ctypes

from adjourn._os.threads import bounded

_MAX_PROCESSES = 1024
_UNKNOWN = (1 << 64) - 1
_SECONDS = 5.0  # nvmlInit attaches to every GPU, which is slow without persistence mode


class _Usage(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_uint),
        ("bytes", ctypes.c_ulonglong),
        ("gpu_instance", ctypes.c_uint),
        ("compute_instance", ctypes.c_uint),
    )


def _ask() -> dict[int, int] | None:
    library = ctypes.CDLL("libnvidia-ml.so.1")
    devices = ctypes.c_uint()
    if library.nvmlInit_v2() or library.nvmlDeviceGetCount_v2(ctypes.byref(devices)):
        return None
    used: collections.Counter[int] = collections.Counter()
    for index in range(devices.value):
        handle, count = ctypes.c_void_p(), ctypes.c_uint(_MAX_PROCESSES)
        usages = (_Usage * _MAX_PROCESSES)()
        if library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
            continue
        if not library.nvmlDeviceGetComputeRunningProcesses_v2(handle, ctypes.byref(count), usages):
            used.update({u.pid: u.bytes for u in usages[: count.value] if u.bytes != _UNKNOWN})
    return dict(used)


def memory_by_pid() -> dict[int, int] | None:
    """None without NVML, or when the driver is too slow to answer."""
    try:
        return bounded(_ask, _SECONDS)
    except (OSError, AttributeError):
        return None
