"""Asks NVIDIA's driver about its GPUs, for the launcher's health checks and for `adjourn status`.

It uses NVML, which opens no CUDA context, on a thread that is left behind if the driver hangs. The
package nvidia-ml-py is optional.
"""

import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from adjourn._os import debug
from adjourn._os.threads import bounded

T = TypeVar("T")

_ANSWER_SECONDS = 5.0  # nvmlInit attaches to every GPU, which is slow without persistence mode


@dataclass(frozen=True)
class Gpu:
    """What the driver says of one GPU. What it cannot tell is left at the default."""

    index: int
    uuid: str = ""
    is_lost: bool = False  # it has fallen off the bus, or needs a reset
    uncorrected_errors: int = 0  # of its memory, since the driver was loaded
    memory_by_pid: dict[int, int] = field(default_factory=dict)


def _describe(nvml: Any, index: int) -> Gpu:
    codes = set()

    def ask(question: Callable[[], T]) -> T | None:
        try:
            return question()
        except nvml.NVMLError as error:  # most often, this GPU or driver cannot tell
            codes.add(error.value)
            return None

    def handle() -> object:
        return nvml.nvmlDeviceGetHandleByIndex(index)

    counter = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    uuid = ask(lambda: nvml.nvmlDeviceGetUUID(handle())) or ""
    errors = ask(lambda: nvml.nvmlDeviceGetTotalEccErrors(handle(), *counter)) or 0
    users = ask(lambda: nvml.nvmlDeviceGetComputeRunningProcesses(handle())) or []
    is_lost = bool(codes & {nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED})
    memory = {user.pid: user.usedGpuMemory for user in users if user.usedGpuMemory}
    return Gpu(index, uuid, is_lost, errors, memory)


def _ask() -> list[Gpu]:
    import pynvml

    pynvml.nvmlInit()
    try:
        return [_describe(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()


def gpus() -> list[Gpu] | None:
    """Returns the machine's GPUs, or None without NVML or if the driver is too slow to answer."""
    try:
        return bounded(_ask, _ANSWER_SECONDS)
    except Exception as error:  # without the package, its errors have no class to name
        debug.log("NVML does not answer: %r", error)
        return None


def memory_by_pid() -> dict[int, int]:
    """Returns the bytes of GPU memory that each process uses, summed over all GPUs."""
    used: collections.Counter[int] = collections.Counter()
    for gpu in gpus() or ():
        used.update(gpu.memory_by_pid)
    return dict(used)
