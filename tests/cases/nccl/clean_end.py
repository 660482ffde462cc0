"""A healthy job with subgroups, DDP and a forking loader, which opens its group twice.

Right: status 0, nothing from adjourn or torch, and (SIMGPU_LOG) one context for each rank.
"""

import sys

import gpus  # noqa: F401
import torch
import torch.distributed as dist

import adjourn

for turn in range(2):
    with adjourn.process_group(sys.argv[1]) as group:
        pair, _ = dist.new_subgroups(2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(group.device))
        for batch in torch.utils.data.DataLoader(torch.ones(8, 4), 2, num_workers=1):
            model(batch.to(group.device)).sum().backward()
        x = torch.ones(1, device=group.device)
        dist.all_reduce(x, group=pair)
        print(group, x.item())
