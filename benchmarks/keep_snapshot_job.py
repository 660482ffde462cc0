"""distilgpt2 under `keep(folder=)` with its default snapshots: `keep_snapshot_job.py STEPS`."""

import sys
import time

import keep_training as training
import torch.distributed as dist
from job import note
from torch.nn.parallel import DistributedDataParallel

import adjourn

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DistributedDataParallel(training.make_model(), gradient_as_bucket_view=True)
optimizer, scheduler = training.make_optimizer(model)
state = adjourn.keep(folder="kept")
note("began", rank)
for step in state.resume(range(int(sys.argv[1]))):
    optimizer.zero_grad(set_to_none=False)
    training.loss_of(model, step, rank).backward()
    optimizer.step()
    scheduler.step()
    before = time.monotonic()
    state.commit()
    note("commit", rank, time.monotonic() - before)
    note("ended", rank)
dist.barrier()
dist.destroy_process_group()
