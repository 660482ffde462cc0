"""This program times init, destroy, abort, a restart and `keep()` on GPUs, with gpu_job.py."""

import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "chaos"))
from runner import CHAOS, Runner, python_path

JOB = Path(__file__).resolve().with_name("gpu_job.py")
ADJOURN, TORCHRUN = ("adjourn", "run"), ("torch.distributed.run", "--standalone")
JOB_SECONDS = 240
RUNS = {
    "lifecycle": (ADJOURN, 2, "lifecycle"),
    "restart": (ADJOURN, 2, "restart"),
    "torchrun": (TORCHRUN, 2, "restart"),
    "kept": (ADJOURN, 2, "kept_through_kills"),
    "steps-alone": (ADJOURN, 1, "steps"),
    "steps": (ADJOURN, 2, "steps"),
}


def measure(launcher: tuple[str, ...], ranks: int, part: str) -> bool:
    """Prints the median of each time that the job has noted. Returns whether it succeeded."""
    flags = [f"--nproc-per-node={ranks}", "--max-restarts=3"]
    command = [sys.executable, "-m", *launcher, *flags, JOB, part]
    env = {"NCCL_SOCKET_IFNAME": "lo", **os.environ, "PYTHONPATH": python_path(CHAOS)}
    times = defaultdict(list)
    print(f"{part}, {ranks} ranks, under {launcher[0]}")
    with Runner() as runner:
        if (status := runner.start(command, env).wait(JOB_SECONDS)) != 0:
            ending = "timed out" if status is None else f"failed with status {status}"
            print(f"{runner.output}The job {ending}.")
            return False
        for line in (runner.folder / "times").read_text().splitlines():
            name, seconds = line.split("\t")
            times[name].append(float(seconds))
    for name, values in times.items():
        print(f"{statistics.median(values):9.4f} s  {name} (median of {len(values)})", flush=True)
    return True


def main() -> None:
    if not (torch.cuda.device_count() and torch.distributed.is_nccl_available()):
        sys.exit("This needs a GPU and a CUDA build of torch. `make test-nccl` simulates GPUs.")
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    print(f"{gpus}, torch {torch.__version__}, NCCL {torch.cuda.nccl.version()}")
    succeeded = [measure(*RUNS[name]) for name in sys.argv[1:] or RUNS]
    sys.exit(not all(succeeded))


if __name__ == "__main__":
    main()
