"""A script that never destroys its group.

Right: status 0, and under adjourn the log shows each communicator destroyed.
"""

import gpus
import torch
import torch.distributed as dist

torch.cuda.set_device(gpus.mine)
dist.init_process_group("nccl")
x = torch.ones(1, device="cuda")
dist.all_reduce(x)
print("sum", x.item())
