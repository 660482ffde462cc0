"""The same job, in a script that opens as Lightning scripts do."""

import logging
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
sys.path.insert(0, str(Path(__file__).resolve().parent))
warnings.filterwarnings("ignore", ".*does not have many workers.*")

import lightning
import torch
from job import run

try:
    import wandb
except ImportError:
    wandb = None

if TYPE_CHECKING:
    from torch import Tensor

torch.set_float32_matmul_precision("high")
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


class Model(lightning.LightningModule):
    @torch.no_grad()
    def predict_step(self, batch: "Tensor") -> "Tensor":
        return self(batch)


if __name__ == "__main__":
    run()
