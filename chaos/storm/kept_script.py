"""A DDP job with `standby()`, `attempts()`, `keep()` and `should_stop()`. SIGUSR2 makes it raise.

kept_script.py BACKEND              trains until it is asked to stop
kept_script.py BACKEND STEPS        trains that many steps
kept_script.py BACKEND STEPS bare   the same without `keep()`, for the weights to compare with
"""

import copy
import sys
import time

import phases
import raising
import torch
import torch._dynamo  # DDP would import it, and an exception there would spoil every retry
from torch import nn

import adjourn

BACKEND, STEPS = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else sys.maxsize
KEEPS = "bare" not in sys.argv
QUICK_STEPS = 8  # later ones sleep, and leave the cores to standbys and other jobs


def train(group):
    retries = phases.retries_before(group)
    net = copy.deepcopy(untrained).to(group.device)
    model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.002)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 20)
    torch.manual_seed(group.rank)
    phases.at("restore", retries)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    state = adjourn.keep(**objects, folder="kept") if KEEPS else None
    step = first = state.step if state else 0
    phases.at("resumed", retries, step)
    while step < STEPS and not group.should_stop():
        x = torch.randn(8, 16).to(group.device)
        optimizer.zero_grad()
        (model(x) - x[:, :4]).square().mean().backward()
        optimizer.step()
        scheduler.step()
        if state:
            state.commit()
        step += 1
        raising.fault.on_commit()
        phases.at("training", retries, step)
        if STEPS == sys.maxsize and step > first + QUICK_STEPS:
            time.sleep(0.05)
    torch.save({k: v.cpu() for k, v in net.state_dict().items()}, f"weights-{group.rank}")
    phases.at("stopped", retries, step)


torch.manual_seed(0)
untrained = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 4))

adjourn.standby()

raising.fault.listen()
phases.at("start-up")
time.sleep(0.01)  # stands for reading a configuration
phases.at("init")
for attempt in adjourn.attempts(3, backend=BACKEND):
    with attempt as group, raising.fault:
        train(group)
    if group.failed:
        phases.at("init", phases.retries_before(group) + 1)
