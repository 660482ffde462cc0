"""The public `adjourn.standby()`, which the user's script calls in ranks and in standbys."""

import sys
from collections.abc import Callable
from types import FrameType

from adjourn._group import process
from adjourn._model.cause import AdjournError
from adjourn._os import internals, threads

on_first_call: Callable[[FrameType], None] | None = None  # set under `adjourn run`


def standby() -> None:
    """Let everything before this call run ahead of a restart.

    A standby of `adjourn run` pauses here until it becomes a rank. In any other process the call
    returns at once. Open the group, use the GPU and read the checkpoint after it. Raises
    `AdjournError` if a process group has been opened already.
    """
    global on_first_call
    dist = sys.modules.get("torch.distributed")
    if process.has_opened or (dist and dist.is_available() and dist.is_initialized()):
        raise AdjournError(
            "adjourn.standby() was called after a process group had been opened, and a group "
            "cannot be opened ahead of a restart. Move the call above init_process_group()."
        )
    if on_first_call and threads.in_main_thread():
        callback, on_first_call = on_first_call, None
        callback(internals.frame(1))
