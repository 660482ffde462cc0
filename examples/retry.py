"""Retry in the process: the data and the last good weights outlive the group.

adjourn run --nproc-per-node 4 examples/retry.py
"""

import copy

import torch
import torch.distributed as dist
from torch import nn

import adjourn

torch.manual_seed(0)
inputs = torch.randn(4096, 16)  # stands for a data set that is slow to load
targets = inputs @ torch.randn(16, 1)
net = nn.Linear(16, 1)
good = {"step": 0, "weights": copy.deepcopy(net.state_dict())}


def train(group):
    # Ranks may have got a step apart before the failure, so all go back to rank 0's copy.
    shared = [good]
    dist.broadcast_object_list(shared, src=0)
    net.to(group.device).load_state_dict(shared[0]["weights"])
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    mine = slice(group.rank, None, group.world_size)
    x, y = inputs[mine].to(group.device), targets[mine].to(group.device)
    for step in range(shared[0]["step"], 60):
        if (group.attempt, group.rank, step) == (0, group.world_size - 1, 25):
            raise RuntimeError("a passing fault")
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with group.uninterrupted():
            good.update(step=step + 1, weights=copy.deepcopy(net.state_dict()))
    return loss.item()


for attempt in adjourn.attempts(3, on=RuntimeError):
    with attempt as group:
        if group.is_main and group.last_cause:
            print(f"going on from step {good['step']} after: {group.last_cause}")
        loss = train(group)
if group.is_main:
    print(f"finished on attempt {group.attempt} with loss {loss:.6f}")
