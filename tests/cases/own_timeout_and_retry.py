"""The script gets over a fault with a short timeout and a retry of its own."""

import datetime

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for attempt in range(2):
    group = dist.new_group(timeout=datetime.timedelta(seconds=6))
    try:
        if attempt == 0 and rank == 1:
            raise MemoryError("a passing fault")
        dist.all_reduce(torch.ones(1), group=group)
        ok = 1
    except (RuntimeError, MemoryError):
        ok = 0
    flag = torch.tensor(ok)
    dist.all_reduce(flag, op=dist.ReduceOp.MIN)
    if flag:
        break
print(f"RESULT recovered at attempt {attempt}")
dist.destroy_process_group()
