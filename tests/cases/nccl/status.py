"""`adjourn status` while rank 0 waits for the device, and each rank holds 1 GiB.

Right: about 2,650 MiB of GPU memory (with two contexts), and rank 0 waiting in all_reduce.
"""

import json
import subprocess
import sys
import time

import gpus  # noqa: F401
import torch
import torch.distributed as dist

import adjourn

adjourn_command = sys.executable, "-m", "adjourn"
with adjourn.process_group() as group:
    held = torch.empty(1 << 28, device=group.device)
    dist.barrier()
    if group.rank == 1:
        time.sleep(3)
        subprocess.run([*adjourn_command, "status"])
        jobs = json.loads(subprocess.check_output([*adjourn_command, "status", "--json"]))["jobs"]
        subprocess.run([*adjourn_command, "status", str(jobs[0]["pid"])])
    dist.all_reduce(held[:1])
    held[0].item()
