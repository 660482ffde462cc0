"""Every rank has issued the same collectives, and about 16 s of them are still queued at destroy."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
x = torch.ones(25_000_000)
t = time.time()
dist.all_reduce(x)
dist.all_reduce(x)
each = torch.tensor((time.time() - t) / 2)
dist.broadcast(each, 0)
works = [dist.all_reduce(x, op=dist.ReduceOp.MAX, async_op=True) for _ in range(int(16 / each))]
dist.destroy_process_group()  # about 16 s of traffic is still queued
for work in works:
    work.wait()
print("RESULT done")
