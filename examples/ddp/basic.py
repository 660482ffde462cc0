"""The DDP walk-through, 1: one model, trained by every rank. Run with `python`."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import adjourn


def make_net():
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))


def fit(model, device, steps=50):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(steps):
        x = torch.randn(32, 10, device=device)  # each rank draws its own batch
        prediction = model(x)
        loss = nn.functional.mse_loss(prediction, x[:, :1].to(prediction.device))
        optimizer.zero_grad()
        loss.backward()  # and here the gradients are averaged
        optimizer.step()
    return loss.item()


def train(rank):
    with adjourn.process_group() as group:  # joins the group that spawn() has opened
        net = make_net().to(group.device)
        fit(DistributedDataParallel(net), group.device)
        return net[0].weight.detach().cpu()


if __name__ == "__main__":
    weights = adjourn.spawn(train, nprocs=2)
    print("the ranks agree:", torch.equal(*weights))
