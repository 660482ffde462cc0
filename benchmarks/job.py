"""The ranks of every launcher run this DDP job, which notes the time of each event in a file."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from injector import kill_self
from torch import nn


def note(event, attempt, value=None):
    with open(os.environ["BENCH_EVENTS"], "a") as file:
        file.write(f"{event} {attempt} {time.monotonic() if value is None else value}\n")


def die(attempt):
    """This rank notes the time from which the recovery is measured, and is killed."""
    note("fault", attempt)
    kill_self()


def faults_so_far():
    """The number of this attempt. Torchrun's own count of restarts differs from node to node."""
    with open(os.environ["BENCH_EVENTS"]) as events:
        return events.read().count("fault")


def make_net():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))


def wait_until_settled(attempt):
    """Until the benchmark has seen the job's processes go quiet, so that standbys are ready."""
    while not os.path.exists(f"{os.environ['BENCH_EVENTS']}.settled{attempt}"):
        time.sleep(0.05)


def train(attempt, steps=3, may_fail=True, after_first_step=bool, mode="early"):
    """Returns on the last attempt. On the others, rank 1 fails while the rest wait for it."""
    model = nn.parallel.DistributedDataParallel(make_net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    has_fault = may_fail and attempt < int(os.environ["BENCH_FAULTS"])
    for step in range(steps):
        if has_fault and dist.get_rank() == 1 and step == steps - 1:
            if mode == "killed":
                wait_until_settled(attempt)
                die(attempt)
            note("fault", attempt)
            raise RuntimeError("injected fault")
        model(torch.randn(16, 64)).sum().backward()
        optimizer.step()
        if step == 0:
            note("step", attempt)
            # So that no fault meets the last restart's aftermath.
            time.sleep(0.075 * dist.get_world_size() * may_fail)
            if has_fault and mode == "settled":
                wait_until_settled(attempt)
            dist.barrier()
            after_first_step()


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
    train(faults_so_far(), mode=mode)
    if mode in ("idle", "steady"):  # until the benchmark has looked at us
        note("ready", 0, os.getpid())
        seen = torch.zeros(1)
        while not seen:
            train(0, steps=200, may_fail=False) if mode == "steady" else time.sleep(0.5)
            if dist.get_rank() == 0:
                note("round", 0)
            seen += os.path.exists(os.environ["BENCH_EVENTS"] + ".seen")
            dist.all_reduce(seen)
    dist.destroy_process_group()


def run():
    main(sys.argv[1])
    os._exit(0)  # under torchrun, gloo now and then aborts during interpreter shutdown


if __name__ == "__main__":
    run()
