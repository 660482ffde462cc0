"""The DDP job that every launcher is given. It notes the time of each event in a file."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn


def note(event, attempt):
    with open(os.environ["BENCH_EVENTS"], "a") as file:
        file.write(f"{event} {attempt} {time.monotonic()} {os.getpid()}\n")


def train(attempt, steps=3):
    """Returns on the last attempt. On the others, rank 1 raises while the rest wait for it."""
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        if step == steps - 1 and dist.get_rank() == 1 and attempt < int(os.environ["BENCH_FAULTS"]):
            time.sleep(float(os.environ.get("BENCH_PAUSE", "0.5")))
            note("fault", attempt)
            raise RuntimeError("injected fault")
        model(torch.randn(16, 64)).sum().backward()
        optimizer.step()
        if step == 0:
            note("step", attempt)


def main(mode):
    dist.init_process_group("gloo")
    if mode == "busy":  # the survivors compute, and shrug off SIGTERM
        signal.signal(signal.SIGTERM, lambda *_: None)
        dist.barrier()
        if dist.get_rank() == 1:
            time.sleep(0.5)
            note("fault", 0)
            raise RuntimeError("injected fault")
        while True:
            torch.randn(64, 64).square().sum()
    train(int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
    if mode == "linger":  # until the benchmark has looked at us
        note("idle", 0)
        while not os.path.exists(os.environ["BENCH_EVENTS"] + ".seen"):
            time.sleep(0.1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
