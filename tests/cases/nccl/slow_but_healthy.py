"""Healthy jobs that are slow to end or to start.

`teardown`: each of six communicators takes 2 s to destroy. `late`: rank 0 saves for 15 s after its
peer has called destroy. `start`: contexts and communicators are slow to make.
Right: status 0, as under torchrun.
"""

import os
import sys
import time

import gpus
import torch
import torch.distributed as dist

rank, way = int(os.environ["RANK"]), sys.argv[1]
torch.cuda.set_device(gpus.mine)
dist.init_process_group("nccl", device_id=gpus.mine)
for group in [None] + [dist.new_group() for _ in range(5 if way == "teardown" else 1)]:
    dist.all_reduce(torch.ones(1, device="cuda"), group=group)
if way == "late" and rank == 0:
    time.sleep(15)
print(f"rank {rank} destroys")
dist.destroy_process_group()
print(f"rank {rank} is done")
