"""A DDP job with `standby()`, `attempts()`, `keep()` and `should_stop()`. SIGUSR2 makes it raise.

kept_script.py BACKEND              trains until it is asked to stop
kept_script.py BACKEND STEPS        trains that many steps
kept_script.py BACKEND STEPS bare   the same without `keep()`, for the weights to compare with
"""

import copy
import signal
import sys
import time

import phases
import torch
import torch._dynamo  # DDP would import it, and an exception there would spoil every retry
from torch import nn

import adjourn

BACKEND, STEPS = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else sys.maxsize
KEEPS = "bare" not in sys.argv
QUICK_STEPS = 8  # later ones sleep, and leave the cores to standbys and other jobs


class Fault:
    """Raises at any instruction inside `with`, and after the step if something swallows that."""

    def __init__(self):
        self.is_armed = self.is_due = self.has_committed = False
        for number in signal.SIGUSR2, signal.SIGALRM:
            signal.signal(number, self._go_off)

    def _go_off(self, *_):
        can_raise = self.is_armed and sys.exc_info()[1] is None
        self.is_due = True
        signal.setitimer(signal.ITIMER_REAL, 0 if can_raise else 0.002)
        if can_raise:
            # `keep()` would take two RuntimeErrors in one step for a sign of a spoiled state.
            raise (RuntimeError if self.has_committed else TimeoutError)("a seeded fault")

    def on_commit(self):
        """Raise a swallowed fault now. Once it sees new steps, the storm expects no more."""
        self.has_committed = True
        if self.is_due:
            self._go_off()

    def __enter__(self):
        self.is_armed, self.has_committed = True, False

    def __exit__(self, *_):
        self.is_armed = self.is_due = False
        signal.setitimer(signal.ITIMER_REAL, 0)


def train(group, retries):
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
        fault.on_commit()
        phases.at("training", retries, step)
        if STEPS == sys.maxsize and step > first + QUICK_STEPS:
            time.sleep(0.05)
    torch.save({k: v.cpu() for k, v in net.state_dict().items()}, f"weights-{group.rank}")
    phases.at("stopped", retries, step)


torch.manual_seed(0)
untrained = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 4))

adjourn.standby()

fault = Fault()
phases.at("start-up")
time.sleep(0.01)  # stands for reading a configuration
phases.at("init")
for retries, attempt in enumerate(adjourn.attempts(3, backend=BACKEND)):
    with attempt as group, fault:
        train(group, retries)
    if group.failed:
        phases.at("init", retries + 1)
