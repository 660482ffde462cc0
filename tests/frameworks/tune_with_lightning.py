"""A LightningCLI script that knows nothing of adjourn. PACKAGE names the package to import.

It has metrics, a list of outputs, a frozen backbone, and a value for its checkpoints alone.
"""

import importlib
import os

import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

pl = importlib.import_module(os.environ.get("PACKAGE", "lightning.pytorch"))
LightningCLI = importlib.import_module(f"{pl.__name__}.cli").LightningCLI
SEEN = {"batches": 0}


class Tuned(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, 600), nn.Dropout(0.2), nn.Linear(600, 600))
        self.head, self.losses = nn.Linear(600, 1), []
        errors = [torchmetrics.MeanAbsoluteError(), torchmetrics.MeanSquaredError()]
        self.errors = nn.ModuleDict({"of_training": torchmetrics.MetricCollection(errors)})

    def training_step(self, batch):
        guess, wanted = self.head(self.backbone(batch)), batch[:, :1]
        self.losses.append(loss := (guess - wanted).square().mean())
        SEEN["batches"] += 1
        self.errors["of_training"](guess, wanted)
        self.log_dict(self.errors["of_training"], on_step=False, on_epoch=True)
        self.log("loss", loss)
        return loss

    def on_train_epoch_end(self):
        self.log("worst", torch.stack(self.losses).max(), sync_dist=True)
        self.losses.clear()

    def validation_step(self, batch):
        self.log("held_out", self.head(self.backbone(batch)).square().mean(), sync_dist=True)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = dict(SEEN)

    def train_dataloader(self):
        return DataLoader(torch.arange(256.0).view(32, 8).sin(), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(torch.ones(16, 8), 4)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.head.parameters(), lr=0.001)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


callbacks = [
    pl.callbacks.BackboneFinetuning(3),  # DDP does not reduce it, so the ranks then differ
    pl.callbacks.LearningRateMonitor(),
    pl.callbacks.ModelCheckpoint(monitor="held_out", save_top_k=2, save_last=True),
    pl.callbacks.ModelCheckpoint(filename="at-{step}", every_n_train_steps=3),
    *([pl.callbacks.WeightAveraging()] if hasattr(pl.callbacks, "WeightAveraging") else []),
]
defaults = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "callbacks": callbacks}
defaults |= {"max_epochs": 4, "log_every_n_steps": 1, "enable_progress_bar": False}
command_line = LightningCLI(Tuned, seed_everything_default=0, trainer_defaults=defaults)
if command_line.trainer.is_global_zero:
    torch.save(command_line.model.state_dict(), "final.pt")
