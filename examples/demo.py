"""Train twice, once with a rank killed midway, and compare the weights."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

TRAIN = Path(__file__).with_name("train.py")


def train(title, *arguments):
    print(f"\n== {title}", flush=True)
    launcher = [sys.executable, "-m", "adjourn", "run", "--nproc-per-node=4", "--max-restarts=1"]
    launcher.append("--start-method=forkserver")  # this job fails before standbys could be ready
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "weights.pt")
        subprocess.run([*launcher, TRAIN, weights, *arguments], check=True)
        return torch.load(weights)


calm = train("Four ranks, undisturbed")
resumed = train("The same, with rank 1 killed at step 130 and no checkpoint", "--kill-at=130")
if not all(torch.equal(calm[name], resumed[name]) for name in calm):
    sys.exit("\nThe weights differ.")
print(f"\nAll {sum(map(torch.numel, calm.values()))} weights are equal, bit for bit.")
