"""A loop with `keep()`, on GPUs if there are any: `kept_loop.py ddp|fsdp2 [forgetful]`.

With `forgetful`, the loss depends on a counter that lives where `keep()` cannot find it.
"""

import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import adjourn

device = torch.device("cpu")
if torch.cuda.is_available():
    import gpus

    torch.cuda.set_device(device := torch.device("cuda", gpus.mine))
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
rows = torch.randn(20 * dist.get_world_size(), 8)
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 2)).to(device)
if "fsdp2" in sys.argv:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for part in model[0], model[3], model:
        fully_shard(part, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
loader = DataLoader(rows, 4, sampler=DistributedSampler(rows))

state = adjourn.keep(folder="kept")
for epoch in state.resume(itertools.count()):
    loader.sampler.set_epoch(epoch)
    model.train()
    for x in state.resume(loader):
        x = (x + 0.1 * torch.randn_like(x)).to(device)
        weight = 1
        if "forgetful" in sys.argv:
            weight = len(os.environ.setdefault("TALLY", "."))
            os.environ["TALLY"] += "."
        optimizer.zero_grad()
        (weight * model(x) - x[:, :2]).square().mean().backward()
        optimizer.step()
        state.commit()
    scheduler.step()
    model.eval()
    with torch.no_grad():
        result = model(rows.to(device)).mean()
    torch.save({"result": result}, f"epoch-{dist.get_rank()}.pt")
