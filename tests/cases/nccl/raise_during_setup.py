"""Rank 1 raises while its peer's host is inside NCCL's init, a split, or the first connection.

Right: the ValueError is the cause, and the job ends well within close_timeout (10 s).
"""

import os
import sys
import time

import gpus
import torch
import torch.distributed as dist

rank, where = int(os.environ["RANK"]), sys.argv[1]


def fail_here(place):
    if (rank, place) == (1, where):
        time.sleep(2)
        raise ValueError("no such data set")


torch.cuda.set_device(gpus.mine)
try:
    fail_here("eager")
    dist.init_process_group("nccl", device_id=None if where == "lazy" else gpus.mine)
    fail_here("lazy")
    fail_here("connect")
    dist.all_reduce(torch.ones(1, device="cuda"))
    fail_here("split")
    dist.new_group()
finally:
    print(f"rank {rank} finally:", sys.exc_info()[0])
