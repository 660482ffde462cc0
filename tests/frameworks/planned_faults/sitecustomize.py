"""On PYTHONPATH, this makes faults in a trainer whose script knows nothing of them.

FAULTS has a word for each attempt: the rank, the place and the steps done, as in `1:step:6`. The
rank is killed there, or raises if the word ends in `:raise`. With SKIP_SHUTDOWN, a rank ends
after its exit handlers, so that a run under plain torchrun can serve as a reference.
"""

import atexit
import os
import signal
import sys

from adjourn._os import files
from adjourn._torch import patch


def skip_shutdown():
    """Without a guard, gloo's threads sometimes abort a rank while its interpreter shuts down."""
    if "torch.distributed" in sys.modules:
        files.close_unclosed()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(int(hasattr(sys, "last_value")))


if "SKIP_SHUTDOWN" in os.environ and "RANK" in os.environ:
    atexit.register(skip_shutdown)  # before the script's handlers, so that it runs after them


def strike(place, step):
    attempt, rank = (
        int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
        os.environ.get("RANK", "0"),
    )
    for fault in os.environ.get("FAULTS", "").split()[attempt : attempt + 1]:
        if fault == f"{rank}:{place}:{step}:raise":
            raise OSError("a planned fault")
        if fault == f"{rank}:{place}:{step}":
            os.kill(os.getpid(), signal.SIGKILL)


def before(kind, name, place, step_of):
    def striking(own, self, *args, **kwargs):
        strike(place, step_of(self))
        return own(self, *args, **kwargs)

    patch.wrap(kind, name, striking)


def in_transformers(module):
    for name, place in {
        "training_step": "step",
        "_get_learning_rate": "update",  # between the optimizer's step and the commit
        "log": "log",
        "_save_optimizer_and_scheduler": "save",  # after the model's file
        "_determine_best_metric": "evaluated",
    }.items():
        before(module.Trainer, name, place, lambda trainer: trainer.state.global_step)
    handler = module.CallbackHandler
    for name, place in ("on_prediction_step", "evaluation"), ("on_epoch_end", "epoch"):

        def striking(own, self, args, state, *more, place=place):
            strike(place, state.global_step)
            return own(self, args, state, *more)

        patch.wrap(handler, name, striking)


def in_lightning(module):
    for name, place in {
        "training_step": "step",
        "validation_step": "evaluation",
        "save_checkpoint": "save",
        "remove_checkpoint": "saved",
    }.items():
        before(module.Strategy, name, place, lambda self: self.lightning_module.global_step)


patch.after_import("transformers.trainer", in_transformers)
for package in "lightning.pytorch", "pytorch_lightning":
    patch.after_import(f"{package}.strategies.strategy", in_lightning)


def let_deepspeed_use_cpus():
    """Accelerate opens no group for it there, it compiles for minutes, and it refuses fp16."""
    for module, change in {
        "accelerate.state": lambda m: setattr(
            m.PartialState, "_prepare_backend", lambda *_: ("gloo", m.DistributedType.MULTI_CPU)
        ),
        "deepspeed.comm.torch": lambda m: setattr(m, "build_shm_op", lambda: None),
        "deepspeed.accelerator.cpu_accelerator": lambda m: setattr(
            m.CPU_Accelerator, "is_fp16_supported", lambda _: True
        ),
    }.items():
        patch.after_import(module, change)


if os.environ.get("DS_ACCELERATOR") == "cpu":
    let_deepspeed_use_cpus()
