"""The job of `kept.py` for Accelerate. The arguments are those of `kept_job.py`.

KEPT_VARIANT may hold the words seedable, stateful and workers.
"""

import os
import random
import sys

import kept_faults
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader, Dataset

import adjourn

STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else None
VARIANT = os.environ.get("KEPT_VARIANT", "").split()


class Noisy(Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return torch.arange(8.0).mul(index + 1).sin() + 0.1 * torch.randn(8) * random.random()


def main():
    settings = DataLoaderConfiguration(
        use_stateful_dataloader="stateful" in VARIANT, use_seedable_sampler="seedable" in VARIANT
    )
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=settings)
    torch.manual_seed(0)
    blocks = nn.Linear(8, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Dropout(0.2), nn.Linear(96, 7)
    net = nn.Sequential(*blocks)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 20)
    loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=int("workers" in VARIANT))
    model, optimizer, scheduler, loader, held_out = accelerator.prepare(
        net, optimizer, scheduler, loader, DataLoader(Noisy(), 16)
    )
    torch.manual_seed(accelerator.process_index)
    random.seed(accelerator.process_index)
    step, last = 0, STEPS
    if STEPS is None:
        kept_faults.before_restore()
        loaders = {"loader": loader, "held_out": held_out if "stateful" in VARIANT else None}
        state = adjourn.keep(model=model, optimizer=optimizer, scheduler=scheduler, **loaders)
        step, last = state.step, kept_faults.resumed(state.step, runs_again=True)
    for _ in range(loader.iteration, kept_faults.ENDLESS):
        model.train()
        for x in loader:
            with accelerator.accumulate(model):
                accelerator.backward((model(x) - x[:, :7]).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                step += 1
                if STEPS is None:
                    state.commit()
                    kept_faults.committed(step)
                if step == last:
                    kept_faults.finish(net.state_dict())
                    return accelerator.end_training()
        model.eval()
        with torch.no_grad():
            for x in held_out:
                accelerator.gather(model(x))


main()
