"""Rank 1 is killed twice while its peers wait for the device.

Right: SIGKILL is the cause, each restart is warm and can use the GPU, and the status is 0.
In SIMGPU_LOG only ranks, and the child that counts the GPUs, start the driver.
"""

import os
import signal
import time

import numpy  # noqa: F401  (makes the launcher keep standbys)
import gpus
import torch
import torch.distributed as dist

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
torch.cuda.set_device(gpus.mine)
dist.init_process_group("nccl")
x = torch.ones(1, device="cuda")
dist.all_reduce(x)
print(f"attempt {attempt}: {x.item()}")
if rank == 1 and attempt < 2:
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)
dist.all_reduce(x)
x.item()
dist.destroy_process_group()
