"""NCCL, whose collectives are queued on the GPU."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from adjourn._torch import devices
from adjourn._torch.backends.base import Backend

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Nccl(Backend):
    runs_on_device = True

    def includes(self, native: Any) -> bool:
        return "nccl" in type(native).__name__.lower()  # 2.16 has two classes

    def drain(self, device: torch.device | None) -> None:
        """NCCL's shutdown would wait too, but under locks that abort needs."""
        devices.synchronize(device)

    @contextlib.contextmanager
    def aborting(self, natives: Sequence[Any]) -> Iterator[None]:
        """As one NCCL group call, or each communicator may wait for another."""
        native = next((each for each in natives if hasattr(each, "_group_start")), None)
        if native is not None:
            native._group_start()
        try:
            yield
        finally:
            if native is not None:
                native._group_end()

    @contextlib.contextmanager
    def retry_settings(self) -> Iterator[None]:
        before = dict(os.environ)
        # A dump request makes the heartbeat monitor kill the process, and its key has no prefix.
        wanted = {_ERROR_HANDLING: "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
        changed = {name: value for name, value in wanted.items() if name not in before}
        if _error_handling_came_from_launcher():
            changed[_ERROR_HANDLING] = "0"
        if "NCCL_ASYNC_ERROR_HANDLING" in before:  # the user's choice, under its older name
            changed.pop(_ERROR_HANDLING, None)
        os.environ.update(changed)
        try:
            yield
        finally:
            for name in changed:
                os.environ.pop(name, None)
            os.environ.update({name: before[name] for name in changed if name in before})

    def enforces_timeout(self) -> bool:
        return os.environ.get(_ERROR_HANDLING) != "0"


def _error_handling_came_from_launcher() -> bool:
    """torchrun and `adjourn run` both set it to 1 if the user did not."""
    if os.environ.get(_ERROR_HANDLING) != "1" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    if "ADJOURN_RANK" in os.environ:
        return "ADJOURN_NCCL_DEFAULT" in os.environ
    import psutil

    try:
        return any(_ERROR_HANDLING not in p.environ() for p in psutil.Process().parents()[:1])
    except psutil.Error:
        return False
