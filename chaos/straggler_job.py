"""A job of some form, with a slow rank or none. It trains until a file `stop` exists.

straggler_job.py FORM [--device cuda] [--slow RANK,...] [--by 0.3] [--from-second 0]
"""

import argparse
import itertools
import os
import random
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

STEP_SECONDS = 0.05
HEALTHY_STEPS = 30


def extra():
    """The seconds that this rank adds to a step."""
    is_slow = str(rank) in given.slow.split(",") and time.monotonic() > began + given.from_second
    return given.by * healthy_seconds if is_slow else 0.0


def forward_and_backward(model):
    model(torch.ones(8, 64, device=device)).sum().backward()


def code(step):
    time.sleep(STEP_SECONDS)
    if extra():
        time.sleep(extra())  # the slow line
    forward_and_backward(model)


def compute(step):
    x = torch.ones(200, 200)
    for _ in range(100):
        x @ x
    until = time.monotonic() + extra()
    while time.monotonic() < until:
        x @ x
    forward_and_backward(model)


def uneven(step):
    """As with sequences of different lengths."""
    time.sleep(STEP_SECONDS * random.uniform(0.5, 1.5) + extra())
    forward_and_backward(model)


def gpu(step):
    torch.cuda._sleep(int(1e9 * (STEP_SECONDS + extra())))
    forward_and_backward(model)


class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(healthy_seconds + extra() if extra() else STEP_SECONDS / 2)
            yield 0


def loader(step):
    next(batches)
    time.sleep(STEP_SECONDS)
    forward_and_backward(model)


def saver(step):
    code(step)
    if step % 20 == 19:
        if rank == 0:
            time.sleep(20 * STEP_SECONDS)
        dist.barrier()


def pipeline(step):
    """The last stage has twice the work."""
    x, last = torch.ones(8, device=device), dist.get_world_size() - 1
    for _ in range(4):
        if rank:
            dist.recv(x, rank - 1)
        time.sleep(STEP_SECONDS / (4 if rank == last else 8))
        if rank < last:
            dist.send(x, rank + 1)


FORMS = {each.__name__: each for each in (code, compute, uneven, gpu, loader, saver, pipeline)}
FORMS["fsdp"] = code

parser = argparse.ArgumentParser()
parser.add_argument("form", choices=FORMS)
parser.add_argument("--device", default="cpu")
parser.add_argument("--slow", default="")
parser.add_argument("--by", type=float, default=0.3)
parser.add_argument("--from-second", type=float, default=0)
given = parser.parse_args()

rank, device = int(os.environ["RANK"]), torch.device(given.device)
if device.type == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).to(device)
if given.form == "fsdp":
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in *model, model:
        fully_shard(module, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.03)
began, healthy_seconds, batches = time.monotonic(), 0.0, itertools.repeat(0)

times = []
for step in itertools.count():
    if step == HEALTHY_STEPS:
        healthy_seconds = statistics.median(b - a for a, b in itertools.pairwise(times))
        if given.form == "loader":
            batches = iter(torch.utils.data.DataLoader(Data(), num_workers=1))
    times.append(time.monotonic())
    FORMS[given.form](step)
    stop = torch.tensor(float(os.path.exists("stop")), device=device)
    dist.all_reduce(stop)
    if stop.item():
        break
if rank == 0 and healthy_seconds:
    last = statistics.median(b - a for a, b in itertools.pairwise(times[-100:]))
    print(f"the last steps took {last / healthy_seconds - 1:.0%} longer")
dist.destroy_process_group()
