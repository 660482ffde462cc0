"""Rank 0 is saving data of the host's when rank 1 raises, and has queued a doomed all_reduce.

Right: the file is finished, since that save needs nothing from the GPU.
"""

import os
import time

import gpus  # noqa: F401
import torch
import torch.distributed as dist

import adjourn

with adjourn.process_group() as group:
    dist.barrier()
    if group.rank == 1:
        while not os.path.exists("notes.txt"):
            time.sleep(0.01)
        raise ValueError("bad batch")
    dist.all_reduce(torch.ones(1, device=group.device))
    with open("notes.txt", "w") as file:
        for _ in range(20):
            file.write("line\n")
            file.flush()
            time.sleep(0.1)
        print("SAVED")
    time.sleep(60)
