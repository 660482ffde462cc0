"""Asks NVIDIA's driver about its GPUs, for the launcher's health checks and for `adjourn status`.

It uses NVML, which opens no CUDA context, on a thread that is left behind if the driver hangs. The
package nvidia-ml-py is optional. `_launch/nodes/health.py` judges the answers.
"""

import collections
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from adjourn._os import debug, threads

T = TypeVar("T")

_ANSWER_SECONDS = 5.0  # nvmlInit attaches to every GPU, which is slow without persistence mode

# The values of nvmlDeviceGpuRecoveryAction_t. Older releases of nvidia-ml-py lack their names.
NO_RECOVERY, DRAIN_AND_RESET = 0, 4
_RECOVERIES = {
    1: "needs a reset",
    2: "needs a reboot",
    3: "needs its peer-to-peer traffic drained",
    6: "needs a reset of its bus",
    7: "needs a reboot",
}
GONE = "has gone"

_asking: "threads.Task[list[Gpu] | None] | None" = None


@dataclass(frozen=True)
class Gpu:
    """What the driver says of one GPU. What it cannot tell is left at the default."""

    index: int
    uuid: str = ""
    model: str = ""
    is_denied: bool = False  # this process may not use it, as in a container
    fault: str = ""  # why the driver holds it unusable, as the end of a sentence
    recovery: int | None = None  # the action that the driver recommends
    uncorrected_errors: int | None = None  # of its memory, since the driver was loaded
    memory_by_pid: dict[int, int] = field(default_factory=dict)


def _means_gone(nvml: Any, error: Any) -> bool:
    """Whether an error in reaching the driver or a GPU shows that nothing is there to reach.

    For a GPU that has fallen off the bus, drivers often answer UNKNOWN in place of GPU_IS_LOST.
    A container that has lost its devices gets UNKNOWN from nvmlInit.
    """
    return error.value in (
        nvml.NVML_ERROR_GPU_IS_LOST,
        nvml.NVML_ERROR_UNKNOWN,
        nvml.NVML_ERROR_DRIVER_NOT_LOADED,
    )


def _describe(nvml: Any, index: int) -> Gpu:
    faults = {nvml.NVML_ERROR_GPU_IS_LOST: GONE, nvml.NVML_ERROR_RESET_REQUIRED: _RECOVERIES[1]}
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
    except nvml.NVMLError as error:
        fault = GONE if _means_gone(nvml, error) else faults.get(error.value, "")
        return Gpu(index, is_denied=error.value == nvml.NVML_ERROR_NO_PERMISSION, fault=fault)
    found: list[str | None] = []

    def ask(question: Callable[[], T]) -> T | None:
        try:
            return question()
        except nvml.NVMLError as error:  # most often, this GPU cannot tell, or may not under MIG
            found.append(faults.get(error.value))
        except AttributeError:  # nvidia-ml-py is too old for the question
            pass
        return None

    counter = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    uuid = ask(lambda: nvml.nvmlDeviceGetUUID(handle)) or ""
    model = ask(lambda: nvml.nvmlDeviceGetName(handle)) or ""
    errors = ask(lambda: nvml.nvmlDeviceGetTotalEccErrors(handle, *counter))
    users = ask(lambda: nvml.nvmlDeviceGetComputeRunningProcesses(handle)) or []
    action = ask(
        lambda: nvml.nvmlDeviceGetFieldValues(handle, [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])[0]
    )
    recovery = action.value.uiVal if action and not action.nvmlReturn else None
    found.append(_RECOVERIES.get(recovery or NO_RECOVERY))
    # The fourth value is the failure flag. A remapping that is only pending, the third, is no
    # fault: NVIDIA's manual lets new work start beside it.
    if ask(lambda: nvml.nvmlDeviceGetRemappedRows(handle)[3]):
        found.append("has failed to remap a bad row of its memory")
    memory = {user.pid: user.usedGpuMemory for user in users if user.usedGpuMemory}
    return Gpu(index, uuid, model, False, next(filter(None, found), ""), recovery, errors, memory)


def _ask() -> list[Gpu] | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return [_describe(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            with contextlib.suppress(pynvml.NVMLError):  # the answers hold all the same
                pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        debug.log("NVML does not start: %r", error)
        return [] if _means_gone(pynvml, error) else None


def gpus() -> list[Gpu] | None:
    """Returns the GPUs that the driver lists, or None if NVML cannot tell.

    Raises TimeoutError if the driver is too slow, or has yet to answer an earlier call.
    """
    global _asking
    if _asking and not _asking.wait(_ANSWER_SECONDS):  # more threads would only hang beside it
        raise TimeoutError(f"no answer in {_ANSWER_SECONDS:g} s")
    _asking = threads.Task(_ask, or_inline=True)
    try:
        return _asking.result(_ANSWER_SECONDS)
    except TimeoutError:
        raise
    except Exception as error:  # as a rule, the package is missing
        debug.log("NVML cannot be asked: %r", error)
        return None


def memory_by_pid() -> dict[int, int]:
    """Returns the bytes of GPU memory that each process uses, summed over all GPUs."""
    used: collections.Counter[int] = collections.Counter()
    with contextlib.suppress(TimeoutError):  # the caller shows no GPU memory
        for gpu in gpus() or ():
            used.update(gpu.memory_by_pid)
    return dict(used)
