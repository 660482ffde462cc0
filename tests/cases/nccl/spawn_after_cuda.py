"""spawn() from a parent that has used CUDA, with CUDA tensors as arguments and results.

Right: it prints two sums of 3, then the ValueError, then the sums again; status 0.
"""

import torch
import torch.distributed as dist

import adjourn


def add(rank, base, fails=False):
    total = base.to(f"cuda:{rank}") + rank
    dist.barrier()
    if fails and rank == 1:
        raise ValueError("bad batch")
    dist.all_reduce(total)
    return total


base = torch.ones(1, device="cuda")
print(adjourn.spawn(add, 2, args=(base,)))
try:
    adjourn.spawn(add, 2, args=(base, True))
except ValueError as error:
    print(repr(error))
print(adjourn.spawn(add, 2, args=(base,)))
