"""The script closes the descriptors that it inherited."""

import os

os.closerange(3, 1024)
import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
x = torch.ones(1)
dist.all_reduce(x)
time.sleep(1)
print(f"RESULT {x.item()}")
dist.destroy_process_group()
