"""Replicas that wait until one of their nodes is replaced: `keep_replaced_job.py MEGABYTES`.

They have no gradients, so that eight of them fit into one machine.
"""

import sys
import time

import torch
import torch.distributed as dist
from job import faults_so_far, note
from keep_layers import checksum, make_state, timed

import adjourn

attempt = faults_so_far()
dist.init_process_group("gloo")
model, optimizer = make_state(int(sys.argv[1]), "weights")
seconds, state = timed(lambda: adjourn.keep(model=model, optimizer=optimizer))
note("restore", attempt, seconds)

optimizer.step()
with torch.no_grad():
    for weight in model.parameters():
        weight += 1
state.commit()  # after the restart, this ends the way back, and loads the state once more
note("checksum", attempt, checksum(model, optimizer))
dist.barrier()
if not attempt:
    note("held", attempt)
    time.sleep(600)
dist.destroy_process_group()
