"""Two ranks, of which one is killed while the other waits: `keep_failure_job.py MEGABYTES MODE`.

With the mode "keep", the survivor saves the state. The kill comes once the job has gone quiet, and
so after the pages for a copy have been allocated. No snapshot is due by then.
"""

import os
import sys

from job import die, faults_so_far, note, wait_until_settled

attempt = faults_so_far()
note("started", attempt)

import torch.distributed as dist
from keep_layers import Memcpy, make_state, update
from torch.nn.parallel import DistributedDataParallel

import adjourn

STEPS = 2  # in each attempt

megabytes, keeps = int(sys.argv[1]), sys.argv[2] == "keep"
dist.init_process_group("gloo")
net, optimizer = make_state(megabytes, "adamw")
model = DistributedDataParallel(net, gradient_as_bucket_view=True)
if keeps:
    state = adjourn.keep(model=model, optimizer=optimizer)
    if attempt:
        state.commit()  # the way back, with nothing to compute on it
    note("lost", attempt, STEPS * attempt - state.step)

if attempt < int(os.environ["BENCH_FAULTS"]):
    for _ in range(STEPS):
        update(model, optimizer)
        if keeps:
            state.commit()
    if dist.get_rank() == 1:
        memcpy = Memcpy(megabytes)
        note("held", attempt)
        wait_until_settled(attempt)
        note("memcpy", attempt, sorted(memcpy.seconds() for _ in range(3))[1])
        del memcpy
        die(attempt)
    update(model, optimizer)
dist.destroy_process_group()
