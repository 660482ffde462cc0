"""adjourn.transformers.train() with an older transformers, as fine-tuning frameworks pin it. Rank 1 is killed
at step 7 of 12, in the middle of an epoch.

Right: it trains, repeats at most two steps, and ends with the weights of an undisturbed run.
"""

import os
import signal
from pathlib import Path

import torch
import transformers

from adjourn.transformers import train

ATTEMPT, RANK = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]


class Fault(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        with open(f"steps-{ATTEMPT}-{RANK}", "a") as file:
            file.write(".")
        if (state.global_step, RANK, ATTEMPT) == (7, "1", "0"):
            os.kill(os.getpid(), signal.SIGKILL)


def make(*callbacks):
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1, 50, (80, 8))]
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    args = transformers.TrainingArguments("out", use_cpu=True, ddp_backend="gloo", max_steps=12, **quiet)
    return transformers.Trainer(transformers.GPT2LMHeadModel(config), args, train_dataset=rows, callbacks=list(callbacks))


train(kept := make(Fault()))
(plain := make()).train()
if RANK == "1":
    is_equal = all(map(torch.equal, kept.model.parameters(), plain.model.parameters()))
    repeated = len(Path("steps-0-1").read_text() + Path("steps-1-1").read_text()) - 12
    print("RIGHT" if is_equal and repeated <= 2 else "WRONG", f"equal weights: {is_equal}; {repeated} steps repeated")
