"""Three copies of a model take steps in turns, and one is kept: `keep_step_job.py MODEL STEPS LOOP`.

The two that are not kept should take equally long, so their difference shows the noise.
"""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from job import make_net, note
from torch import nn

import adjourn

WARM_UP = 20
RANKS, RESUMES = int(os.environ["WORLD_SIZE"]), "resume" in sys.argv


def make_batchnorms():
    """ResNet-50 has as many, with about as many channels. Its convolutions would only add noise."""
    return nn.Sequential(nn.Linear(64, 512), *(nn.BatchNorm1d(512) for _ in range(53)))


def make_step(make_model, keeps):
    model = make_model()
    if RANKS > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    state = adjourn.keep(model=model, optimizer=optimizer, scheduler=scheduler) if keeps else None

    def step():
        optimizer.zero_grad()
        model(torch.randn(16, 64)).square().mean().backward()
        optimizer.step()
        scheduler.step()
        if keeps:
            state.commit()

    def under_resume():
        for _ in state.resume(itertools.count()):
            yield step()

    return under_resume().__next__ if keeps and RESUMES else step


def main(make_model, count):
    steps = {name: make_step(make_model, name == "kept") for name in ("plain", "control", "kept")}
    times = {name: [] for name in steps}
    orders = itertools.cycle(itertools.permutations(steps))  # each follows each equally often
    for order in itertools.islice(orders, WARM_UP + count):
        for name in order:
            if RANKS > 1:
                dist.barrier()  # or one rank's late end would count towards the next copy
            began = time.perf_counter()
            steps[name]()
            times[name].append(time.perf_counter() - began)
    if os.environ["RANK"] == "0":
        for name, values in times.items():
            for seconds in values[WARM_UP:]:
                note(name, 0, seconds)


if __name__ == "__main__":
    if RANKS > 1:
        dist.init_process_group("gloo")
    main({"small": make_net, "batchnorm": make_batchnorms}[sys.argv[1]], int(sys.argv[2]))
    if RANKS > 1:
        dist.destroy_process_group()
