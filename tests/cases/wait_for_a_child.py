"""A rank waits for a child process while an asynchronous collective is pending. Nothing is stuck."""

import subprocess
import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
side = dist.new_group()
a, b = torch.ones(1), torch.ones(1)
if rank == 0:
    work = dist.all_reduce(a, group=side, async_op=True)
    subprocess.Popen(["sleep", "6"])
    os.wait()  # for the child, not for the collective
    dist.all_reduce(b)
    work.wait()
else:
    dist.all_reduce(b)
    dist.all_reduce(a, group=side)
print(f"RESULT {a.item()} {b.item()}")
dist.destroy_process_group()
