"""Rank 1 raises while its peers wait for the device, in the way that the argument names.

Right: the ValueError is the cause; each peer runs `finally` with PeerFailed and never "goes on";
the job ends with status 1, well within close_timeout (10 s).
"""

import os
import sys
import time

import gpus
import torch
import torch.distributed as dist

rank, way = int(os.environ["RANK"]), sys.argv[1]
torch.cuda.set_device(gpus.mine)
dist.init_process_group("nccl")
x = torch.ones(1, device="cuda")
dist.all_reduce(x)
torch.empty(1 << 24, device="cuda")  # something for empty_cache to free
if way == "recv":
    dist.send(x, 0) if rank else dist.recv(x, 1)
if rank == 1:
    time.sleep(1)
    raise ValueError("bad batch")
try:
    dist.recv(x, 1) if way == "recv" else dist.all_reduce(x)
    if way == "synchronize":
        torch.cuda.synchronize()
    elif way == "barrier":
        dist.barrier()
    elif way == "tolist":
        x.tolist()
    elif way == "empty_cache":
        torch.cuda.empty_cache()
    elif way == "flood":  # until the launch queue is full
        for _ in range(5000):
            dist.all_reduce(x)
    else:
        x.item()
    print(f"rank {rank} goes on")
finally:
    print(f"rank {rank} finally:", sys.exc_info()[0])
