"""Train twice, once with a rank killed midway, and compare the weights."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

TRAIN = Path(__file__).with_name("train.py")
ADJOURN = sys.executable, "-m", "adjourn"
RANKS = 3


def start(title, *arguments):
    print(f"\n== {title}", flush=True)
    flags = f"--nproc-per-node={RANKS}", "--max-restarts=1"
    return subprocess.Popen([*ADJOURN, "run", *flags, TRAIN, *arguments])


def ready_standbys(job):
    status = subprocess.run([*ADJOURN, "status", str(job.pid), "--json"], capture_output=True)
    standbys = json.loads(status.stdout)["standbys"] if status.returncode == 0 else []
    return sum(each["ready"] for each in standbys)


def weights(job, path):
    if job.wait():
        sys.exit("\nThe job has failed.")
    return torch.load(path)


with tempfile.TemporaryDirectory() as folder:
    output, go = Path(folder, "weights.pt"), Path(folder, "go")
    calm = weights(start(f"{RANKS} ranks, undisturbed", output), output)

    title = "The same, with rank 1 killed at step 130 and no checkpoint"
    job = start(title, output, "--kill-at=130", f"--wait-for={go}")
    # A real job has its standbys long before its first fault. This one gets there in a second.
    due = time.monotonic() + 120
    while (count := ready_standbys(job)) < RANKS and job.poll() is None and time.monotonic() < due:
        time.sleep(1)
    print(f"({count} standbys are ready, and now rank 1 dies)", flush=True)
    go.touch()
    resumed = weights(job, output)

if not all(torch.equal(calm[name], resumed[name]) for name in calm):
    sys.exit("\nThe weights differ.")
print(f"\nAll {sum(map(torch.numel, calm.values()))} weights are equal, bit for bit.")
