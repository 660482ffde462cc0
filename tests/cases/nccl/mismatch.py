"""Ranks that disagree on a collective, which on NCCL hangs the device.

Right: a deadlock is diagnosed in a few seconds, with the lines of the collectives, and status 1.
"""

import os
import sys

import gpus
import torch
import torch.distributed as dist

rank, kind = int(os.environ["RANK"]), sys.argv[1]
torch.cuda.set_device(gpus.mine)
dist.init_process_group("nccl", device_id=gpus.mine)
x = torch.ones(4, device="cuda")
if kind != "first":
    dist.all_reduce(x)
print("the ranks part")
if rank != 1:
    dist.all_reduce(x)
elif kind == "size":
    dist.all_reduce(x[:2])
elif kind == "barrier":
    dist.barrier()
else:
    dist.broadcast(x, 0)
for _ in range(5000 if kind == "flood" else 0):
    dist.all_reduce(x)
torch.save(x, f"shard-{rank}.pt") if kind == "save" else x.sum().item()
dist.destroy_process_group()
