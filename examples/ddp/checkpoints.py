"""The DDP walk-through, 2: one rank saves, and all load. Run with `python`."""

import os
import tempfile

import torch
import torch.distributed as dist
from basic import fit, make_net
from torch.nn.parallel import DistributedDataParallel

import adjourn


def train(rank, path):
    with adjourn.process_group() as group:
        net = make_net().to(group.device)
        fit(DistributedDataParallel(net), group.device)
        if group.is_main:  # the weights are equal everywhere, so one copy will do
            torch.save(net.state_dict(), path)
        dist.barrier()  # nobody reads before the file is whole
        restored = make_net().to(group.device)
        restored.load_state_dict(torch.load(path, map_location=group.device))
        return torch.equal(restored[0].weight, net[0].weight)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        results = adjourn.spawn(train, nprocs=2, args=(os.path.join(folder, "net.pt"),))
    print("the ranks agree:", all(results))
