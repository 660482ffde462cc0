"""A script that knows nothing of adjourn, on GPUs if there are any: `trainers.py transformers|lightning`.

It also resumes from its framework's own checkpoints.
"""

import glob
import os
import sys

import torch
from torch import nn

on_gpus = torch.cuda.is_available()
torch.manual_seed(0)
rows = torch.randn(20 * int(os.environ["WORLD_SIZE"]), 8)
layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def with_transformers():
    import transformers

    class Net(nn.Module):
        def forward(self, x, labels):
            return {"loss": (self.layers(x).squeeze(1) - labels).square().mean()}

    net, data = Net(), [{"x": row, "labels": row.sum()} for row in rows]
    net.layers = layers
    arguments = transformers.TrainingArguments(
        "out", max_steps=1000, per_device_train_batch_size=4, learning_rate=0.01, optim="adamw_torch",
        eval_strategy="epoch", save_strategy="epoch", report_to="none", disable_tqdm=True,
        dataloader_pin_memory=False, use_cpu=not on_gpus, ddp_backend="nccl" if on_gpus else "gloo",
    )
    trainer = transformers.Trainer(net, arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume_from_checkpoint=bool(glob.glob("out/checkpoint-*")))


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, x):
            return (self.layers(x) - x[:, :1]).square().mean()

        def validation_step(self, x):
            self.log("held_out", self.training_step(x), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    module, loader = Module(), torch.utils.data.DataLoader(rows, 4, shuffle=True)
    module.layers = layers
    trainer = lightning.Trainer(
        accelerator="cuda" if on_gpus else "cpu", devices=int(os.environ["WORLD_SIZE"]), strategy="ddp",
        max_epochs=100, logger=False, enable_progress_bar=False, enable_model_summary=False,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint("out", "newest", enable_version_counter=False),
    )
    saved = glob.glob("out/newest.ckpt")
    trainer.fit(module, loader, loader, ckpt_path=saved[0] if saved else None)


globals()[f"with_{sys.argv[1]}"]()
