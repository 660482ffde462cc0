"""The job of `kept.py` for the Trainer of transformers. The arguments are those of `kept_job.py`.

KEPT_VARIANT may hold the words checkpoints, stream and workers.
"""

import glob
import os
import random
import sys

import kept_faults
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

import adjourn.transformers

STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else None
VARIANT = os.environ.get("KEPT_VARIANT", "").split()


class Noisy(Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        x = torch.arange(8.0).mul(index + 1).sin() + 0.1 * torch.randn(8) * random.random()
        return {"x": x, "labels": x[:7]}


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in torch.randperm(80)[:72].tolist())


class Net(nn.Sequential):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


class Faults(TrainerCallback):
    last = STEPS

    def on_train_begin(self, args, state, control, **kwargs):
        torch.manual_seed(args.process_index)
        random.seed(args.process_index)
        if STEPS is None:
            self.last = kept_faults.resumed(state.global_step)
        self.logged = state.global_step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.last

    def after_commit(self, step):
        if STEPS is None and step > self.logged:
            self.logged = step
            kept_faults.committed(step)


class Watched(Trainer):
    def _maybe_log_save_evaluate(self, *args, **kwargs):
        """No callback runs straight after the commit."""
        faults.after_commit(self.state.global_step)
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, *args, **kwargs):
        """A checkpoint is marked once it is whole."""
        super()._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()
        open(f"{self.args.output_dir}/checkpoint-{self.state.global_step}/whole", "w").close()


def main():
    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo" if os.environ["WORLD_SIZE"] != "1" else None,
        ddp_find_unused_parameters=False,
        max_steps=10_000,  # for a stream, each epoch idles through so many
        per_device_train_batch_size=4,
        per_device_eval_batch_size=16,
        gradient_accumulation_steps=2,
        dataloader_num_workers=int("workers" in VARIANT),
        learning_rate=0.01,
        warmup_steps=50,
        logging_steps=3,
        eval_strategy="epoch",
        metric_for_best_model="loss",
        save_strategy="steps" if "checkpoints" in VARIANT else "no",
        save_steps=2,
        disable_tqdm=True,
        report_to=[],
    )
    torch.manual_seed(0)
    net = Net(nn.Linear(8, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Dropout(0.2), nn.Linear(96, 7))
    stopping = EarlyStoppingCallback(kept_faults.ENDLESS)
    data = {"train_dataset": Stream() if "stream" in VARIANT else Noisy(), "eval_dataset": Noisy()}
    trainer = Watched(net, arguments, **data, callbacks=[faults, stopping])
    if STEPS is None:
        saved = map(os.path.dirname, glob.glob("out/*/whole"))
        newest = max(saved, key=lambda path: int(path.rpartition("-")[2]), default=None)
        kept_faults.before_restore()
        adjourn.transformers.train(trainer, resume_from_checkpoint=newest)
    else:
        trainer.train()
    names = "step", "loss", "eval_loss", "learning_rate", "grad_norm", "train_loss"
    history = [[each.get(name, 0) for name in names] for each in trainer.state.log_history]
    patience = stopping.early_stopping_patience_counter
    logs = {"history": torch.tensor(history), "patience": torch.tensor(patience)}
    kept_faults.finish(net.state_dict() | logs)


faults = Faults()
main()
