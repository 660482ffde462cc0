"""A job with a kill, a hang of all ranks, another kill, and then a slow rank. It takes 2 minutes.

adjourn run --nproc-per-node 3 --max-restarts 3 --progress-timeout 10 --log-dir logs bad_night.py
adjourn report logs
"""

import os
import signal
import time

import torch
import torch.distributed as dist

import adjourn

dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
state = adjourn.keep()

for step in state.resume(range(1600)):
    time.sleep(0.05)  # in place of real work
    if rank == 1 and (attempt, step) in [(0, 400), (2, 950)]:
        os.kill(os.getpid(), signal.SIGKILL)
    if (attempt, step) == (1, 650):
        time.sleep(3600)
    if rank == 2 and attempt == 3:
        time.sleep(0.015)
    optimizer.zero_grad()
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
    state.commit()

dist.destroy_process_group()
