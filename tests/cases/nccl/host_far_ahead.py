"""A healthy job: the hosts finish 15 s before the devices, of which one is slower.

Right: status 0, the sum is right, and adjourn says nothing. No single wait is as long as 5 s.
"""

import os

import gpus
import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(gpus.mine)
dist.init_process_group("nccl", device_id=gpus.mine)
sub = dist.new_group()
total = torch.zeros(1, device="cuda")
for step in range(10):
    torch.cuda._sleep(15 * 10**8 * rank)
    dist.all_reduce(x := torch.ones(1, device="cuda"), group=sub if step % 2 else None)
    total += x
print("host done")
dist.destroy_process_group()
print("sum", total.item())
