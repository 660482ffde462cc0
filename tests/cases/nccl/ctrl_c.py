"""Ctrl-C reaches an unchanged script while every rank's device waits for a message that never comes.

Right: `finally` runs on both ranks, and the job ends at once with status 130.
"""

import os
import sys
import threading

import gpus
import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(gpus.mine)
dist.init_process_group("nccl")
x = torch.ones(1, device="cuda")
for sender in 0, 1:
    dist.send(x, 1 - rank) if rank == sender else dist.recv(x, 1 - rank)
if rank == 0:
    threading.Timer(3, print, ["READY"]).start()
try:
    dist.recv(x, 1 - rank)
    print("goes on with", x.item())
finally:
    print("finally:", sys.exc_info()[0])
