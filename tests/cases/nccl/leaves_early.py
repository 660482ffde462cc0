"""Rank 1 has one batch fewer, and then destroys its group, returns, or exits with 0.

Right: within a few seconds, rank 1 is named as having finished while others needed it; status 1.
"""

import os
import sys

import gpus
import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(gpus.mine)
dist.init_process_group("nccl")
for step in range(3 - rank):
    x = torch.ones(1, device="cuda")
    dist.all_reduce(x)
    print(f"rank {rank} step {step}: {x.item()}")
if sys.argv[1] == "destroy":
    dist.destroy_process_group()
