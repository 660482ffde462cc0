"""The DDP walk-through, 3: each rank's model spans two devices. Run with `python`."""

import torch
from basic import fit
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import adjourn

RANKS = 2


class SplitNet(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.front = nn.Linear(10, 32, device=first)
        self.back = nn.Linear(32, 1, device=second)

    def forward(self, x):
        return self.back(self.front(x).relu().to(self.back.weight.device))


def train(rank, devices):
    first, second = devices[2 * rank : 2 * rank + 2]
    net = SplitNet(first, second)
    fit(DistributedDataParallel(net), first)  # no device_ids: the model moves its own tensors
    return net.back.weight.detach().cpu()


if __name__ == "__main__":
    enough = torch.cuda.device_count() >= 2 * RANKS
    devices = [f"cuda:{index}" if enough else "cpu" for index in range(2 * RANKS)]
    # Gloo takes tensors from any device, so no rank is bound to a single GPU.
    weights = adjourn.spawn(train, RANKS, args=(devices,), backend="gloo")
    print("the ranks agree:", torch.equal(*weights))
