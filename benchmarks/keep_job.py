"""A plain DDP loop over distilgpt2. With BENCH_KEEP set, it calls `standby()`, `keep()` and `resume()`."""

import os

import keep_training as training
import torch.distributed as dist
from job import faults_so_far, note
from torch.nn.parallel import DistributedDataParallel

import adjourn

KEEPS = bool(os.environ.get("BENCH_KEEP"))

net = training.make_model()
optimizer, scheduler = training.make_optimizer(net)
if KEEPS:
    adjourn.standby()
attempt = faults_so_far()
note("built", attempt)

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DistributedDataParallel(net, gradient_as_bucket_view=True)
note("wrapped", attempt)

parts = {"model": net, "optimizer": optimizer, "scheduler": scheduler}
first = training.load_checkpoint(parts)
note("loaded", attempt)

if KEEPS:
    state = adjourn.keep(model=model, optimizer=optimizer, scheduler=scheduler, step=first)
    first = state.step
note("restored", attempt)
note("first", attempt, first)

steps = range(first, training.STEPS)
for step in state.resume(steps) if KEEPS else steps:
    training.hold_before_fault(attempt, step)
    note(f"began{step}", attempt)
    optimizer.zero_grad(set_to_none=False)
    loss = training.loss_of(model, step, rank)
    training.die_if_due(attempt, step, rank)
    loss.backward()
    optimizer.step()
    scheduler.step()
    if KEEPS:
        state.commit()
    note(f"ended{step}", attempt)
    if step % training.INTERVAL == 0 and rank == 0:
        training.save_checkpoint(parts, step + 1)

training.note_weights(net, attempt)
dist.barrier()
dist.destroy_process_group()
os._exit(0)  # under torchrun, gloo now and then aborts during interpreter shutdown
