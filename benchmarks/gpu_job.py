"""The ranks that gpu.py times run this script: `gpu_job.py PART`. They may share a single GPU."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from injector import kill_self
from torch import nn

import adjourn
from adjourn._launch import registry

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
ROUNDS = 3
STANDBY_SECONDS = 120
# The simulated GPUs only show that these jobs work. They are slow, and have no random numbers.
IS_SIMULATED = "libsimgpu" in os.environ.get("LD_PRELOAD", "")
WIDTH, DROPOUT, DRAWN_ON = (32, 0.0, "cpu") if IS_SIMULATED else (2048, 0.1, "cuda")


def note(name: str, began: float, count: int = 1) -> None:
    if RANK == 0:
        with open("times", "a") as file:
            file.write(f"{name}\t{(time.monotonic() - began) / count}\n")


def stamp() -> None:
    """The monotonic clock is the same for all processes of a machine."""
    Path("struck").write_text(str(time.monotonic()))


def struck() -> float:
    return float(Path("struck").read_text())


def choose_gpu() -> torch.device:
    if torch.cuda.device_count() < RANKS:  # NCCL refuses two ranks on one device of one host
        os.environ["NCCL_HOSTID"] = f"rank-{RANK}"
    torch.cuda.set_device(device := torch.device("cuda", RANK % torch.cuda.device_count()))
    return device


def open_group() -> None:
    """Under torchrun, the attempts share a store, in which an old NCCL id would be found."""
    store, _, _ = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt-{ATTEMPT}", store)
    dist.init_process_group(
        "nccl", store=store, rank=RANK, world_size=RANKS, device_id=choose_gpu()
    )


def all_reduce() -> None:
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    assert total.item() == RANKS


def kill_when_standbys_are_ready() -> None:
    job, due = os.environ.get("ADJOURN_JOB"), time.monotonic() + STANDBY_SECONDS
    while job and sum(each.is_ready for each in registry.read_standbys(job)) < RANKS:
        assert time.monotonic() < due, "the standbys did not get ready"
        time.sleep(0.1)
    stamp()
    kill_self()


def lifecycle() -> None:
    began = time.monotonic()
    torch.ones(1, device=(device := choose_gpu())).item()
    note("a CUDA context", began)
    for _ in range(ROUNDS):
        began = time.monotonic()
        with adjourn.process_group(device_id=device):
            all_reduce()
            note("init, up to the first all_reduce", began)
            began = time.monotonic()
        note("destroy", began)
        with (
            contextlib.suppress(ValueError, adjourn.PeerFailed),
            adjourn.process_group(device_id=device),
        ):
            all_reduce()
            if RANK == 1:
                time.sleep(0.5)
                stamp()
                raise ValueError("a planned fault")
            all_reduce()
        note("abort, from a peer's exception to the end of the block", struck())


def restart() -> None:
    open_group()
    all_reduce()
    if ATTEMPT:
        note("from SIGKILL to the next attempt's first all_reduce", struck())
    all_reduce()  # so that the next kill comes after that note
    if RANK == 1 and ATTEMPT < ROUNDS:
        kill_when_standbys_are_ready()
    all_reduce()
    dist.destroy_process_group()


def make_training(
    keeps: bool, group: dist.ProcessGroup | None = None
) -> tuple[nn.Module, Callable[[], None], adjourn.State | None]:
    """A model of 34 million parameters with dropout, its step, and its kept state."""
    torch.manual_seed(0)
    layers = ((nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(DROPOUT)) for _ in range(8))
    net = nn.Sequential(*itertools.chain(*layers)).cuda()
    model = nn.parallel.DistributedDataParallel(net, process_group=group)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(RANK)
    state = adjourn.keep(model=model, optimizer=optimizer) if keeps else None

    def step() -> None:
        optimizer.zero_grad()
        x = torch.randn(16 * WIDTH, WIDTH, device=DRAWN_ON).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        if state:
            state.commit()

    return net, step, state


def kept_through_kills() -> None:
    open_group()
    net, step, state = make_training(keeps=True)
    assert state and state.step == 5 * ATTEMPT, f"attempt {ATTEMPT} has resumed at {state}"
    for number in state.resume(range(5 * (ROUNDS + 1))):
        if RANK == 1 and number == 5 * (ATTEMPT + 1):
            torch.cuda.synchronize()
            kill_when_standbys_are_ready()
        step()
        if ATTEMPT and number == 5 * ATTEMPT:
            torch.cuda.synchronize()
            note("from SIGKILL until the lost step is done", struck())
    undisturbed, step, _ = make_training(keeps=False)
    for _ in range(5 * (ROUNDS + 1)):
        step()
    assert all(map(torch.equal, net.parameters(), undisturbed.parameters())), "the weights differ"
    dist.destroy_process_group()


def steps() -> None:
    """Four copies take turns. `plain` and `control` differ only by noise."""
    open_group()
    copies = {name: make_training(name == "kept")[1] for name in ("plain", "control", "kept")}
    os.environ["TORCH_NCCL_ENABLE_TIMING"] = "1"  # a group reads it as it is made
    copies["with TORCH_NCCL_ENABLE_TIMING"] = make_training(False, dist.new_group())[1]
    names = list(copies)
    for turn in range(1 + len(names)):
        for name in names[turn:] + names[:turn]:
            all_reduce()
            began = time.monotonic()
            for _ in range(10):
                copies[name]()
            torch.cuda.synchronize()
            if turn:  # the first turn warms up
                note(f"a step, {name}", began, 10)
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
