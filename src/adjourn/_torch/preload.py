"""Importing torch in a process that will be forked, and making each fork a fresh process again."""

import atexit
import contextlib
import gc
import glob
import os
import sys
import tempfile
import threading
import weakref
from typing import Any

from adjourn._model.cause import UsageError
from adjourn._torch import patch


def load(compiler: bool) -> None:
    gc.disable()  # a tenth of the import's time, spent on objects that all stay
    try:
        import torch.distributed

        if not torch.distributed.is_available():
            raise ImportError("this build has no torch.distributed")
        patch.prepare()
        if compiler:
            import torch._dynamo  # the first optimizer would: over a second in each rank

            with contextlib.suppress(ImportError):
                import torch.profiler._cupti_monitor  # and so would its first step
    except ImportError as error:
        raise UsageError(f"cannot import torch ({error}). Install it beside adjourn.") from None
    finally:
        gc.freeze()
        gc.enable()


def obstacle() -> str | None:
    """Why a fork of this process would not be like a new one."""
    import torch

    # Even `cuda.is_available()` spoils a fork, and that shows only in the driver's open devices.
    devices = [os.path.realpath(path) for path in glob.glob("/proc/self/fd/*")]
    if torch.cuda.is_initialized() or torch.xpu.is_initialized() or "/dev/nvidia-uvm" in devices:
        return "an import has started the GPU driver"
    if threading.active_count() > 1:
        return "an import has started a thread"
    return None


def refresh() -> None:
    import torch

    torch.default_generator.seed()  # `torch.seed()` would also queue a seed for every GPU
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    # In 2.9 this module has a temporary folder, which the first rank to exit would remove for all.
    remote: Any = sys.modules.get("torch.distributed.nn.jit.instantiator")
    if hasattr(remote, "_TEMP_DIR") and remote._TEMP_DIR.name in sys.path:
        index = sys.path.index(remote._TEMP_DIR.name)
        remote._TEMP_DIR = tempfile.TemporaryDirectory()
        atexit.register(remote._TEMP_DIR.cleanup)
        sys.path[index] = remote.INSTANTIATED_TEMPLATE_DIR_PATH = remote._TEMP_DIR.name


def skip_operator_cleanup() -> None:
    """Before `os._exit`: torch's exit hook unregisters its operators, a third of a restart."""
    for finalizer, entry in list(vars(weakref.finalize)["_registry"].items()):
        if getattr(entry.func, "__module__", "") == "torch.library":
            finalizer.atexit = False


def count_devices(kind: str) -> int:
    """Counted in a child, because asking the driver would spoil this process for forking."""
    import torch

    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            module = (
                torch.accelerator
                if kind == "auto"
                else getattr(torch, {"gpu": "cuda"}.get(kind, kind))
            )
            os.write(writer, str(module.device_count() if module.is_available() else 0).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        count = int(answer.read() or 0)
    os.waitpid(pid, 0)
    return count
