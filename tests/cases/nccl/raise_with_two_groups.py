"""Rank 1 raises while its peer's device waits in the world, and a used subgroup lies idle.

With `behind`, a collective of the subgroup is queued behind the one that waits.
Right: rank 0 runs `finally`, and the job ends well within close_timeout (10 s).
"""

import sys
import time

import gpus  # noqa: F401
import torch
import torch.distributed as dist

import adjourn

with adjourn.process_group() as group:
    x = torch.ones(1, device=group.device)
    sub = dist.new_group()
    dist.all_reduce(x, group=sub)
    dist.all_reduce(x)
    if group.rank == 1:
        time.sleep(1)
        raise ValueError("bad batch")
    try:
        dist.all_reduce(x)
        if sys.argv[1] == "behind":
            dist.all_reduce(x, group=sub)
        x.item()
    finally:
        print("finally:", sys.exc_info()[0])
