"""Train twice, once with a rank killed midway, and compare the weights."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

TRAIN = Path(__file__).with_name("train.py")


def train(title, folder, *arguments):
    print(f"\n== {title}", flush=True)
    launcher = [sys.executable, "-m", "adjourn", "run", "--nproc-per-node=4", "--max-restarts=1"]
    launcher.append("--start-method=forkserver")  # this job fails before standbys could be ready
    quiet = {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # DDP warns that it found no unused parameters
    subprocess.run([*launcher, TRAIN, folder, *arguments], check=True, env=os.environ | quiet)
    return torch.load(Path(folder, "checkpoint.pt"))["net"]


with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
    calm = train("Four ranks, undisturbed", first)
    resumed = train("The same, with rank 1 killed at step 130", second, "--kill-at=130")
if not all(torch.equal(calm[name], resumed[name]) for name in calm):
    sys.exit("\nThe weights differ.")
print(f"\nAll {sum(map(torch.numel, calm.values()))} weights are equal, bit for bit.")
