"""attempts() after an exception, then after a mismatch, with the peers waiting for the device.

Right: the third attempt succeeds in the same processes, with status 0.
"""

import os
import sys
import time

import gpus  # noqa: F401
import torch
import torch.distributed as dist

import adjourn

faults = [*sys.argv[1:], None]
for attempt in adjourn.attempts(3):
    with attempt as group:
        x = torch.ones(1, device=group.device)
        dist.all_reduce(x)
        if group.rank == 1 and faults[group.attempt] == "exception":
            time.sleep(0.5)
            raise RuntimeError("a passing fault")
        if group.rank == 1 and faults[group.attempt] == "mismatch":
            dist.broadcast(x, 0)
        dist.all_reduce(x)
        print(f"pid {os.getpid()} attempt {group.attempt}: {x.item()}")
