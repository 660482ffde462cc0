"""The README's script, on NCCL: rank 1 raises, and destroys its group in `finally`.

With `queued`, rank 1 has itself issued a collective that its peer has not.
Right: the ValueError is the cause, within a few seconds; status 1.
"""

import os
import sys
import time

import gpus
import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(gpus.mine)
dist.init_process_group("nccl")
try:
    dist.all_reduce(x := torch.ones(1, device="cuda"))
    print("begun")
    if rank == 1:
        if sys.argv[1] == "queued":
            dist.broadcast(x, 1)
        time.sleep(0.2)
        raise ValueError("corrupt sample")
    dist.all_reduce(x)
    print("rank 0 goes on with", x.item())
finally:
    dist.destroy_process_group()
