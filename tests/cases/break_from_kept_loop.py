"""Rank 0 breaks out of a loop that a variable still holds, and rank 1 then fails."""

import time
import adjourn
import torch.distributed as dist

loop = adjourn.attempts(3)
for attempt in loop:
    with attempt as group:
        dist.barrier()
        if group.rank == 1:
            time.sleep(0.3)
            raise ValueError("bad batch")
        break
print("rank", group.rank, "went on as if it had succeeded", flush=True)
