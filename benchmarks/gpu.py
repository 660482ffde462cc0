"""Times a CUDA context, NCCL's init, destroy and abort, and a restart, on two ranks."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist

import adjourn
from adjourn._launch import registry

ROUNDS = 3
STANDBY_SECONDS = 120
RESTART = "restart, from SIGKILL to the first all_reduce"
ABORT = "abort, from a peer's exception to the end of the block"


def note(name, began):
    if os.environ["RANK"] == "0":
        with open("times", "a") as file:
            file.write(f"{name}\t{time.monotonic() - began}\n")


def stamp():
    """The monotonic clock is the same for all processes of a machine."""
    Path("struck").write_text(str(time.monotonic()))


def first_collective(group):
    dist.all_reduce(total := torch.ones(1, device=group.device))
    assert total.item() == 2
    return total


def time_groups():
    began = time.monotonic()
    with adjourn.process_group() as group:
        first_collective(group)
        note("init, up to the first all_reduce", began)
        began = time.monotonic()
    note("destroy", began)
    with contextlib.suppress(ValueError, adjourn.PeerFailed), adjourn.process_group() as group:
        total = first_collective(group)
        if group.rank == 1:
            time.sleep(0.5)
            stamp()
            raise ValueError("a planned fault")
        dist.all_reduce(total)
        total.item()
    note(ABORT, float(Path("struck").read_text()))


def wait_for_standbys():
    due = time.monotonic() + STANDBY_SECONDS
    while sum(each.is_ready for each in registry.read_standbys(os.environ["ADJOURN_JOB"])) < 2:
        assert time.monotonic() < due, "the standbys did not get ready"
        time.sleep(0.1)


def rank_main():
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if torch.cuda.device_count() == 1:  # NCCL refuses two ranks on one device of one host
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    began = time.monotonic()
    torch.ones(1, device=rank % torch.cuda.device_count()).item()
    note("CUDA context", began)
    with adjourn.process_group() as group:
        first_collective(group)
        if attempt:
            note(RESTART, float(Path("struck").read_text()))
    if attempt == ROUNDS:
        return
    time_groups()
    with adjourn.process_group() as group:
        total = first_collective(group)
        if rank == 1:
            wait_for_standbys()
            stamp()
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(total)
        total.item()


def main():
    if not (torch.cuda.device_count() and dist.is_nccl_available()):
        sys.exit("This needs a GPU and a CUDA build of torch. `make test-nccl` simulates GPUs.")
    env = {"NCCL_SOCKET_IFNAME": "lo", **os.environ}
    if torch.cuda.device_count() == 1:
        env.setdefault("CUDA_VISIBLE_DEVICES", "0")
    flags = ["--nproc-per-node=2", f"--max-restarts={ROUNDS}"]
    command = [sys.executable, "-m", "adjourn", "run", *flags, Path(__file__).resolve(), "rank"]
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        job = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if job.returncode:
            sys.exit(f"{job.stdout}{job.stderr}The timed job failed.")
        for line in Path(folder, "times").read_text().splitlines():
            name, seconds = line.split("\t")
            times[name].append(float(seconds))
    print(
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    )
    for name, values in times.items():
        print(f"{statistics.median(values):7.3f} s  {name} (median of {len(values)})")


if __name__ == "__main__":
    rank_main() if sys.argv[1:] == ["rank"] else main()
