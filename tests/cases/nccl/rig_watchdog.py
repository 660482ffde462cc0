"""No adjourn. Rank 1 never joins a collective.

Right: "Watchdog caught collective operation timeout", and rank 0 dies of SIGABRT.
"""

import os
import time
from datetime import timedelta

import gpus
import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(gpus.mine)
dist.init_process_group("nccl", timeout=timedelta(seconds=5))
x = torch.ones(1, device="cuda")
dist.all_reduce(x)
if rank == 0:
    dist.all_reduce(x)
time.sleep(90)
