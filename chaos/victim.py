"""A real DDP job with checkpoints, which tells the storm where each of its ranks has got to.

It does not know when it will be hit. It opens and destroys its group again and again, and ends
once it has made its steps and the file `calm` exists.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

FOLDER = Path(sys.argv[1])
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
STEPS_PER_SAVE = 4


def at(phase):
    with open(FOLDER / "phases", "a") as file:
        file.write(f"{ATTEMPT} {RANK} {os.getpid()} {phase}\n")


class Storm(BaseException):
    """Not an Exception, which torch would here and there catch and log."""


def explode(*_):
    raise Storm


def train(until):
    at("init")
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    path, step = FOLDER / "checkpoint", 0
    if path.exists():
        state = torch.load(path)
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    for _ in range(3):
        at("training")
        for step in range(step + 1, min(step + STEPS_PER_SAVE, until) + 1):  # noqa: B020
            x = torch.randn(8, 16, generator=torch.Generator().manual_seed(step * 64 + RANK))
            optimizer.zero_grad()
            (model(x) - x[:, :1]).square().mean().backward()
            optimizer.step()
        at("checkpoint")
        if RANK == 0:
            state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, path.with_suffix(".tmp"))
            path.with_suffix(".tmp").replace(path)
        dist.barrier()
    finished = torch.tensor(int(step == until and (FOLDER / "calm").exists()))
    dist.broadcast(finished, 0)
    at("teardown")
    dist.destroy_process_group()
    return bool(finished)


signal.signal(signal.SIGUSR2, explode)
# If it goes off in a destructor, Python drops it. Then it must go off again.
signal.signal(signal.SIGALRM, explode)
sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 0.001)
at("start-up")
time.sleep(0.01)  # stands for reading a configuration
while not train(until=int(sys.argv[2])):
    pass
