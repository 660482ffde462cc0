"""After a failure, no torch_* file of the loader may stay in /dev/shm."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.multiprocessing.set_sharing_strategy("file_system")
batches = iter(torch.utils.data.DataLoader([torch.ones(100_000)] * 64, num_workers=2, prefetch_factor=4))
batch = next(batches)
pids = [os.getpid(), *(child.pid for child in torch.multiprocessing.active_children())]
os.write(1, f"{pids}\n".encode())
time.sleep(1)
dist.barrier()
if rank == 1:
    raise ValueError("x")
dist.barrier()
