"""The DDP walk-through, 4: the form for a launcher, which also serves on many machines.

adjourn run --nproc-per-node 2 examples/ddp/launched.py
"""

import torch.distributed as dist
from basic import fit, make_net
from torch.nn.parallel import DistributedDataParallel

import adjourn

with adjourn.process_group() as group:
    net = make_net().to(group.device)
    fit(DistributedDataParallel(net), group.device)
    sums = [None] * group.world_size
    dist.all_gather_object(sums, net[0].weight.sum().item())
    if group.is_main:
        print("the ranks agree:", len(set(sums)) == 1)
