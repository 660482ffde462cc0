"""The script applies gevent's monkey patch first."""

from gevent import monkey

monkey.patch_all()
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
x = torch.ones(1)
dist.all_reduce(x)
time.sleep(1)
dist.all_reduce(x)
print(f"RESULT {x.item()}")
dist.destroy_process_group()
