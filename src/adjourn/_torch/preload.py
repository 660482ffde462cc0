"""Importing torch in a process that will be forked, and making each fork a fresh process again."""

import atexit
import contextlib
import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from adjourn._model.cause import UsageError
from adjourn._os import internals
from adjourn._torch import patch

# Importing these brings in the whole guard, and all of `keep()`.
OURS = "adjourn._group.exit_hooks", "adjourn._keep.adapter"


@contextlib.contextmanager
def frozen() -> Iterator[None]:
    """Around imports. The collector would write to every object, and so copy it in each fork."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def load() -> None:
    try:
        with frozen():
            import torch.distributed

        if not torch.distributed.is_available():
            raise ImportError("this build has no torch.distributed")
    except ImportError as error:
        raise UsageError(f"cannot import torch ({error}). Install it beside adjourn.") from None
    patch.prepare()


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
    for finalizer, function in internals.finalizers():
        if getattr(function, "__module__", "") == "torch.library":
            finalizer.atexit = False


def count_devices(kind: str) -> int:
    """Counted in a child, since a fork of a process that has asked the driver can use no GPU."""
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
