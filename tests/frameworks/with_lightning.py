import os

import lightning
import torch
from common import STEPS, Data, Net, at_step, main, pace


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        at_step(self.global_step)
        pace()
        return self.net(**batch)["loss"]

    def on_train_batch_end(self, *_):
        if self.global_step == 3:
            self.trainer.save_checkpoint("saved")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def train():
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        max_steps=STEPS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    saved = "saved" if os.path.exists("saved") else None
    trainer.fit(Module(), torch.utils.data.DataLoader(Data()), ckpt_path=saved)


main(train)
