"""A job that resumes from its own checkpoints: `own_checkpoints.py TOPIC [wrong] [noisy|unseeded]`.

Each topic adds one thing that a resume has to get right, and `wrong` plants its usual mistake.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

topic, words = sys.argv[1], sys.argv[2:]
mistake = topic if "wrong" in words else None
dist.init_process_group("gloo")
rank = dist.get_rank()

rows = torch.randn(24 * dist.get_world_size(), 8, generator=torch.Generator().manual_seed(1))
sampler = DistributedSampler(TensorDataset(rows))
loader = DataLoader(TensorDataset(rows), 4, sampler=sampler, generator=torch.Generator())
if "unseeded" in words:
    torch.seed()
else:
    torch.manual_seed(0)
middle = {"generator": nn.Dropout(0.3), "buffers": nn.BatchNorm1d(16)}.get(topic, nn.Tanh())
net = nn.Sequential(nn.Linear(8, 16), middle, nn.Linear(16, 1))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.9**n if topic == "scheduler" else 1)
scaler = torch.amp.GradScaler("cpu", growth_interval=5, enabled=topic == "scaler")
average = torch.optim.swa_utils.AveragedModel(net).eval()
noise = torch.Generator().manual_seed(rank)
step, best = 0, float("inf")


def save(thing, path):
    if mistake == "atomic":
        return torch.save(thing, path)
    torch.save(thing, f"{path}.tmp")
    os.replace(f"{path}.tmp", path)


if os.path.exists("last.pt") and (rank == 0 or mistake != "ranks"):
    saved = torch.load("last.pt")
    net.load_state_dict(saved["model"], strict=False)
    parts = {"optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "average": average}
    for name, part in parts.items():
        if name != mistake:
            part.load_state_dict(saved[name])
    step, best = saved["step"], best if mistake == "best" else saved["best"]
    if mistake != "generator":
        torch.set_rng_state(saved["generators"][rank][0])
    if mistake != "own-generator":
        noise.set_state(saved["generators"][rank][1])

done_in_epoch = 0 if mistake == "place" else step % len(loader)
for count, epoch in enumerate(range(step // len(loader), 100)):
    sampler.set_epoch(count if mistake == "epoch" else epoch)
    for index, (x,) in enumerate(loader):
        if count == 0 and index < done_in_epoch:
            continue
        target = x[:, :1] + (topic == "own-generator") * torch.randn(4, 1, generator=noise)
        loss = (model(x) - target).square().mean()
        if "noisy" in words:  # as from kernels that add in any order
            loss = loss * (1 + 1e-8 * int.from_bytes(os.urandom(2), "big"))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if topic == "average":
            average.update_parameters(net)
        step += 1
        if step % 4:
            continue
        with torch.no_grad():
            held_out = average(rows).mean().item() * 0 + step  # it only gets worse
        generators = [None] * dist.get_world_size()
        dist.all_gather_object(generators, [torch.get_rng_state(), noise.get_state()])
        if rank == 0:
            if topic == "best" and held_out < best:
                save(net.state_dict(), "best.pt")
            best = min(best, held_out)
            weights = dict(net.named_parameters()) if mistake == "buffers" else net.state_dict()
            if mistake == "precision":
                weights = {name: each.half() for name, each in weights.items()}
            state = {"model": weights, "step": step, "best": best, "generators": generators}
            state |= {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
            save(state | {"scaler": scaler.state_dict(), "average": average.state_dict()}, "last.pt")
        dist.barrier()
open("published", "w").close()
dist.destroy_process_group()
