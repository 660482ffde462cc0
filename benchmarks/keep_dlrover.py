"""The snapshots of keep_copy_job.py, by DLRover's flash checkpoint: `keep_dlrover.py MEGABYTES`."""

import os
import shutil
import sys
from pathlib import Path

# DLRover names its sockets and its shared memory after the run.
RUN = os.environ["TORCHELASTIC_RUN_ID"] = f"adjourn-bench-{os.getpid()}"
os.environ["DLROVER_EVENT_FILE_DIR"] = os.getcwd()

from dlrover.python.common.multi_process import SOCKET_TMP_DIR
from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType
from keep_layers import Memcpy, checksum, make_state, update

STEADY_SNAPSHOTS = 9


def snapshots(megabytes):
    checkpointer = DdpCheckpointer(os.getcwd())  # it forks, so it comes before the tensors
    model, optimizer = make_state(megabytes, "adamw")
    memcpy = Memcpy(megabytes)

    def save():
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        checkpointer.save_checkpoint(step, state, storage_type=StorageType.MEMORY)

    for step in range(1, 2 + STEADY_SNAPSHOTS):
        update(model, optimizer)
        memcpy.compare("new" if step == 1 else "snapshot", 0, save)

    # It skips a save without an error if its memory is locked.
    expected, state = checksum(model, optimizer), checkpointer.load_checkpoint()
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    if checksum(model, optimizer) != expected:
        raise RuntimeError("DLRover does not hold the last snapshot")


if __name__ == "__main__":
    try:
        snapshots(int(sys.argv[1]))
    finally:
        shutil.rmtree(Path(SOCKET_TMP_DIR, RUN), ignore_errors=True)
        for memory in Path("/dev/shm").glob(f"{RUN}_*"):
            memory.unlink()
