"""The job of `kept.py` for Lightning. The arguments are those of `kept_job.py`.

KEPT_VARIANT may hold the words average, checkpoints, sampler, stateful, stream and workers.
"""

import os
import random
import signal
import sys
from traceback import walk_stack

import kept_faults
import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from adjourn.lightning import Keep

STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else None
VARIANT = os.environ.get("KEPT_VARIANT", "").split()
WORLD_SIZE = int(os.environ["WORLD_SIZE"])


class Noisy(Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return torch.arange(8.0).mul(index + 1).sin() + 0.1 * torch.randn(8) * random.random()


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in torch.randperm(80)[:28].tolist())


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = nn.Linear(8, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Dropout(0.2), nn.Linear(96, 7)
        self.net = nn.Sequential(*blocks)
        self.register_buffer("average", torch.zeros(7))

    def training_step(self, x):
        loss = (self.net(x) - x[:, :7]).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, x):
        self.log("held_out", (self.net(x) - x[:, :7]).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.99, patience=0)
        return [optimizer], [
            {"scheduler": lr_scheduler.StepLR(optimizer, 3, 0.999), "interval": "step"},
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.999), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


class Averaging(Module):
    def on_train_batch_end(self, *_):
        self.average.lerp_(self.net[-1].bias.detach(), 0.1)


class BeforeKeep(lightning.Callback):
    def on_train_start(self, trainer, module):
        if STEPS is None:
            kept_faults.before_restore()


class Faults(lightning.Callback):
    """Logs a step once Lightning has left its batch, by when it is committed."""

    logged = None  # by this process. On the instance, it would be kept.

    def on_train_start(self, trainer, module):
        loop = trainer.fit_loop.epoch_loop
        advance_end = loop.on_advance_end

        def on_advance_end(fetcher):
            if STEPS is None and Faults.logged is not None and trainer.global_step > Faults.logged:
                kept_faults.committed(trainer.global_step)
            self.note(trainer)
            advance_end(fetcher)

        loop.on_advance_end = on_advance_end

    def on_train_batch_start(self, trainer, *_):
        self.note(trainer)

    def note(self, trainer):
        if STEPS is None and Faults.logged is None:
            trainer.fit_loop.epoch_loop.max_steps = kept_faults.resumed(trainer.global_step)
        Faults.logged = trainer.global_step


def raise_where_it_is_seen(number, frame, seeded=kept_faults._raise):
    """Lightning swallows an exception around its broadcast before each batch.

    The rank would then go on a collective behind its peers.
    """
    if all(each.f_code.co_name != "_broadcast_sigterm_tensor" for each, _ in walk_stack(frame)):
        seeded()
    signal.setitimer(signal.ITIMER_REAL, 1e-3, 2.0)


def main():
    kept_faults._raise = raise_where_it_is_seen
    torch.manual_seed(0)
    module = Averaging() if "average" in VARIANT else Module()
    torch.manual_seed(kept_faults.RANK)
    random.seed(kept_faults.RANK)
    kind, workers = (
        StatefulDataLoader if "stateful" in VARIANT else DataLoader,
        "workers" in VARIANT,
    )
    data = Stream() if "stream" in VARIANT else Noisy()
    order = {"shuffle": "stream" not in VARIANT}
    if "sampler" in VARIANT:
        order = {"sampler": StatefulDistributedSampler(data, WORLD_SIZE, kept_faults.RANK)}
    loader = kind(data, 4, **order, num_workers=int(workers))
    stopping = EarlyStopping("held_out", patience=kept_faults.ENDLESS)
    callbacks = [BeforeKeep(), *[Keep()] * (STEPS is None), Faults(), stopping]
    if "checkpoints" in VARIANT:
        callbacks.append(ModelCheckpoint("out", "newest", every_n_train_steps=5))
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_steps=STEPS or kept_faults.ENDLESS,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing="checkpoints" in VARIANT,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    saved = "out/newest.ckpt" if os.path.exists("out/newest.ckpt") else None
    trainer.fit(module, loader, DataLoader(Noisy(), 16), ckpt_path=saved)
    counts = torch.tensor([stopping.wait_count, trainer.current_epoch, trainer.global_step])
    extras = {"counts": counts, "best": stopping.best_score}
    kept_faults.finish(module.state_dict() | extras)


main()
