"""Fine-tunes distilgpt2 with transformers' Trainer, and resumes from its last checkpoint.

It knows nothing of adjourn. The callback only notes the times, and makes the fault.
"""

import os

import keep_training as training
import torch
from job import faults_so_far, note
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


class Notes(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        note("loaded", attempt)
        model.register_forward_hook(
            lambda *_: training.die_if_due(attempt, state.global_step, args.process_index)
        )

    def on_step_begin(self, args, state, control, **_):
        if not began:
            began.append(True)
            note("restored", attempt)
            note("first", attempt, state.global_step)
        training.hold_before_fault(attempt, state.global_step)
        note(f"began{state.global_step}", attempt)

    def on_step_end(self, args, state, control, **_):
        note(f"ended{state.global_step - 1}", attempt)
        control.should_save = state.global_step % training.INTERVAL == 1


attempt, began = faults_so_far(), []
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    max_steps=training.STEPS,
    per_device_train_batch_size=training.BATCH[0],
    ddp_find_unused_parameters=False,
    report_to=[],
)
note("built", attempt)
set_seed(0)
model = training.make_model()
rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (200, training.BATCH[1]))]
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Notes()])
note("wrapped", attempt)
trainer.train(get_last_checkpoint("out") if os.path.isdir("out") else None)
training.note_weights(model, attempt)
torch.distributed.barrier()
os._exit(0)  # under torchrun, gloo now and then aborts during interpreter shutdown
