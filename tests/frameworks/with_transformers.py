import os

from common import STEPS, Data, Net, at_step, main, pace
from transformers import Trainer, TrainerCallback, TrainingArguments


class Faults(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        at_step(state.global_step)
        pace()


def train():
    arguments = TrainingArguments(
        "saved",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=STEPS,
        per_device_train_batch_size=1,
        save_steps=3,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(Net(), arguments, train_dataset=Data(), callbacks=[Faults()])
    trainer.train(resume_from_checkpoint=os.path.exists("saved/checkpoint-3") or None)


main(train)
