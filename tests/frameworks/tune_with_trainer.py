"""A fine-tuning script that knows nothing of adjourn. Its arguments override TrainingArguments'.

It has random numbers in its model, data and collator, and state in its subclass and its callback.
"""

import json
import os
import random
import sys

import torch
import transformers
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

OPTIONS = (
    {
        "use_cpu": True,
        "ddp_backend": "gloo",
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,  # an epoch has 7 batches, and so 4 steps
        "learning_rate": 0.01,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "eval_on_start": True,
        "save_steps": 3,
        "metric_for_best_model": "loss",
        "disable_tqdm": True,
        "report_to": [],
    }
    | json.loads(sys.argv[1] if sys.argv[1:] else "{}")
)


def collate(rows):
    tokens = torch.stack([row["input_ids"] for row in rows])[:, : random.randint(5, 8)]
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(tokens.shape) < 0.1, -100)}


class Replaying(Trainer):
    """As in GRPO, a batch serves three turns, which reach across the steps."""

    turn, batch = 0, None

    def training_step(self, model, inputs, *args, **kwargs):
        self.batch = inputs if self.turn % 3 == 0 else self.batch
        self.turn += 1
        return super().training_step(model, dict(self.batch), *args, **kwargs)


class Averaging(TrainerCallback):
    """Its table is too large for a note, and is replaced at each step. Its file is opened late."""

    is_open, file, epochs = False, None, 0

    def on_train_begin(self, args, state, control, **_):
        self.table = {"all": torch.zeros(300_000)}

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs += 1

    def on_step_end(self, args, state, control, **_):
        self.table = {"all": 0.9 * self.table["all"] + state.global_step}

    def on_log(self, args, state, control, logs, **_):
        if not self.is_open and state.is_world_process_zero:
            self.file, self.is_open = open("rows.jsonl", "a"), True
        if self.file:
            print(json.dumps(logs), file=self.file, flush=True)


arguments = TrainingArguments("out", **OPTIONS)
transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
model = transformers.GPT2LMHeadModel(config)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(1, 50, (72, 8))]
callbacks = [averaging := Averaging(), EarlyStoppingCallback(100)]
trainer = Replaying(model, arguments, collate, rows[:56], rows[56:], callbacks=callbacks)
trainer.train(get_last_checkpoint("out") if os.path.isdir("out") else None)
trainer.save_model("final")
if trainer.is_world_process_zero():
    torch.save([averaging.table, averaging.epochs, trainer.state.log_history], "final/rest.pt")
