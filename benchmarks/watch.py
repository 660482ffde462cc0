"""What adjourn's threads cost a healthy rank, with the watch on progress and stragglers and without.

Run it under `adjourn run`. One rank of each pair has the watch turned off, so that both figures are
of the same seconds.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

from adjourn._group.activity import ActivityReporter
from adjourn._os import threads

SECONDS = 30

rank, device = int(os.environ["RANK"]), torch.device(*sys.argv[1:] or ["cpu"])
if rank % 2:
    ActivityReporter.open = lambda self: None
if device.type == "cuda":
    torch.cuda.set_device(rank)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))).to(device)
model = torch.nn.parallel.DistributedDataParallel(model)


def our_seconds():
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in threads.ours.copy())


def train(seconds, pause):
    ours, began, is_over = our_seconds(), time.monotonic(), torch.zeros(1, device=device)
    while not is_over.item():
        time.sleep(pause)
        model(torch.ones(256, 256, device=device)).sum().backward()
        dist.all_reduce(is_over.fill_(time.monotonic() > began + seconds))
    return (our_seconds() - ours) / (time.monotonic() - began)


train(3, 0)
if rank == 0:
    print("| The rank | All threads | Without the watch | The watch |\n|---|---|---|---|")
for name, pause in ("computes", 0), ("sleeps 50 ms a step", 0.05), ("sleeps 1 s a step", 1):
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, train(SECONDS, pause))
    if rank == 0:
        watched, plain = shares[:2]
        print(f"| {name} | {watched:.2%} | {plain:.2%} | {watched - plain:.2%} |")
dist.destroy_process_group()
