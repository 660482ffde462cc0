"""A DDP job with checkpoints and no call of adjourn's. SIGUSR2 makes it raise.

plain_script.py BACKEND STEPS

It opens and destroys its group again and again. It ends once it has made its steps and the file
`calm` exists.
"""

import copy
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from phases import at
from torch import nn

import adjourn

RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
BACKEND = sys.argv[1]
ON_GPU = BACKEND == "nccl"
DEVICE = torch.device("cuda", RANK) if ON_GPU else torch.device("cpu")
STEPS_PER_SAVE = 4


class Storm(BaseException):
    """Not an Exception, which torch would here and there catch and log."""

    def __del__(self):
        """Python drops one in a destructor, and 3.13 in an import. Then it must go off again."""
        signal.setitimer(signal.ITIMER_REAL, 0.001)


def explode(*_):
    raise Storm


def save(state):
    if RANK == 0 and state:
        draft = Path(f"draft-{threading.get_ident()}")
        torch.save(state, draft)
        draft.replace("checkpoint")


def train(until):
    at("init")
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group(BACKEND, device_id=DEVICE if ON_GPU and ATTEMPT % 2 else None)
    side = dist.new_group() if ON_GPU else None
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(DEVICE)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9, foreach=False)
    path, step, kept = Path("checkpoint"), 0, None
    if path.exists():
        state = torch.load(path, map_location="cpu")
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    try:
        for _ in range(3):
            at("training")
            for step in range(step + 1, min(step + STEPS_PER_SAVE, until) + 1):  # noqa: B020
                x = torch.randn(8, 16, generator=torch.Generator().manual_seed(step * 64 + RANK))
                x = x.to(DEVICE)
                if ON_GPU:  # so that the host runs ahead, with two groups' work queued
                    torch.cuda._sleep(10**7)
                    dist.all_reduce(x[0], group=side)
                optimizer.zero_grad()
                (model(x) - x[:, :1]).square().mean().backward()
                optimizer.step()
                state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                kept = copy.deepcopy(state)  # with no wait for the device
            at("checkpoint")
            if ON_GPU:
                (saver := threading.Thread(target=save, args=[kept])).start()
                saver.join()
            else:
                save(kept)
            dist.barrier()
    except adjourn.PeerFailed:
        save(kept)  # careless: on a GPU, the steps in it may never have been completed
        raise
    finished = torch.tensor(int(step == until and Path("calm").exists()), device=DEVICE)
    dist.broadcast(finished, 0)
    if finished:
        torch.save({k: v.cpu() for k, v in net.state_dict().items()}, f"weights-{RANK}")
    at("teardown")
    dist.destroy_process_group()
    return bool(finished)


signal.signal(signal.SIGUSR2, explode)
signal.signal(signal.SIGALRM, explode)
sys.unraisablehook = lambda _: None
at("start-up")
time.sleep(0.01)  # stands for reading a configuration
while not train(until=int(sys.argv[2])):
    time.sleep(0.05)  # leaves the cores to standbys and other jobs
