"""An index out of range on rank 1's device breaks its context for good.

Right: the device-side assert on rank 1 is the cause; there is no retry in the process; the restart
succeeds, with status 0. With `unnoticed` the host is busy, so NCCL's watchdog sees the error first.
"""

import sys
import time

import gpus  # noqa: F401
import torch
import torch.distributed as dist

import adjourn

for attempt in adjourn.attempts(3):
    with attempt as group:
        dist.barrier()
        x = torch.ones(1, device=group.device)
        index = torch.tensor([7 if (group.rank, group.attempt) == (1, 0) else 0], device=x.device)
        torch.cuda._sleep(2 * 10**8)
        x = x.index_select(0, index)
        if sys.argv[1] == "noticed":
            x.item()
        dist.all_reduce(x)
        time.sleep(1)
        print(f"attempt {group.attempt}: {x.item()}")
