"""The job of `kept.py`: dropout, BatchNorm, AdamW, a schedule, and a data position for each rank.

kept_job.py FORM STEPS    runs that many steps without `keep()`
kept_job.py FORM          runs with it, and suffers the faults of `kept_faults.py`
"""

import contextlib
import os
import random
import sys

import kept_faults
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import adjourn

FORM, STEPS = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else None
ON_GPU, IS_SHARDED = "gpu" in FORM, "fsdp2" in FORM or "hsdp" in FORM
MICRO_BATCHES = 2 if "accumulate" in FORM else 1


class Noisy(Dataset):
    def __len__(self):
        return 150

    def __getitem__(self, index):
        return torch.arange(8.0).mul(index + 1).sin() + 0.1 * torch.randn(8) * random.random()


class Dropout(nn.Module):
    """The simulated GPUs have no random numbers, so the mask is drawn on the CPU."""

    def forward(self, x):
        return x * (torch.rand(x.shape) > 0.2).to(x.device)


class Epoch:
    number = 0

    def state_dict(self):
        return {"number": self.number}

    def load_state_dict(self, state):
        self.number = state["number"]


def batches(loader, epoch):
    while True:
        loader.sampler.set_epoch(epoch.number)
        yield from loader
        epoch.number += 1


def build(device):
    torch.manual_seed(0)
    dropout = Dropout() if ON_GPU else nn.Dropout(0.2)
    blocks = nn.Linear(8, 96), nn.BatchNorm1d(96), nn.ReLU(), dropout, nn.Linear(96, 96), nn.Tanh()
    net = nn.Sequential(*blocks, nn.Linear(96, 7)).to(device)
    if not IS_SHARDED:
        return net, nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.01)
    from torch.distributed.fsdp import fully_shard

    shape = {"replica": 2} if "hsdp" in FORM else {}
    shape["shard"] = dist.get_world_size() // shape.get("replica", 1)
    mesh = dist.device_mesh.init_device_mesh(
        device.type, (*shape.values(),), mesh_dim_names=(*shape,)
    )
    for part in net[0], net[4], net:
        fully_shard(part, mesh=mesh)
    return net, net


def main():
    device = torch.device("cpu")
    if ON_GPU:
        if torch.cuda.device_count() == 1:  # NCCL refuses two ranks on one device of one host
            os.environ["NCCL_HOSTID"] = f"rank-{kept_faults.RANK}"
        device = torch.device("cuda", kept_faults.LOCAL_RANK % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    net, model = build(device)
    torch.manual_seed(dist.get_rank())
    random.seed(dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 20)
    loader = StatefulDataLoader(Noisy(), 4, sampler=DistributedSampler(Noisy()), drop_last=True)
    epoch, first, last = Epoch(), 0, STEPS
    if STEPS is None:
        kept_faults.before_restore()
        objects = {"optimizer": optimizer, "scheduler": scheduler, "loader": loader, "epoch": epoch}
        state = adjourn.keep(model=model, **objects, every=1 if "fsdp2" in FORM else None)
        first, last = state.step, kept_faults.resumed(state.step, runs_again=True)
    data = batches(loader, epoch)
    for step in range(first, last):
        optimizer.zero_grad()
        for left in reversed(range(MICRO_BATCHES)):
            x = next(data).to(device)
            with model.no_sync() if left else contextlib.nullcontext():
                (model(x) - x[:, :7]).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if STEPS is None:
            state.commit()
            kept_faults.committed(step + 1)
    tensors = {k: getattr(v, "to_local", lambda v=v: v)() for k, v in net.state_dict().items()}
    kept_faults.finish(tensors)
    dist.destroy_process_group()


main()
