"""Rank 1 sleeps while rank 0 waits for the device.

Right: the job ends soon after the limit (3 s, or the group's 4 s), and rank 1's line is named.
With `interrupt` it ends at once with status 130, and shows who waits for whom.
"""

import contextlib
import sys
import time
from datetime import timedelta

import gpus  # noqa: F401
import torch
import torch.distributed as dist

import adjourn

way = sys.argv[1]
options = {"timeout": timedelta(seconds=4)} if way in ("group-timeout", "attempts") else {}
with contextlib.ExitStack() as stack:
    loop = adjourn.attempts(1, **options) if way == "attempts" else None
    group = stack.enter_context(next(loop) if loop else adjourn.process_group(**options))
    x = torch.ones(1, device=group.device)
    dist.all_reduce(x)
    if group.rank == 1:
        time.sleep(2)
        print("READY" if way == "interrupt" else "rank 1 sleeps on")
        time.sleep(100)
    dist.all_reduce(x)
    print("rank 0 goes on with", x.item())
