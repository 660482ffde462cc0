"""`keep()` for the `Trainer` of transformers: `train(trainer)` in place of `trainer.train()`.

A callback cannot do this, since the trainer finds its place in the data before any callback runs.
So we wrap a few of its methods for the time of the call.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from adjourn._keep import rank_state, serialize
from adjourn._keep.api import State, keep
from adjourn._keep.catalog import Refused
from adjourn._keep.loaders import Position
from adjourn._keep.stateful import Stateful
from adjourn._model.cause import AdjournError

__all__ = ["train"]

# The trainer's methods that we rely on, each with the arguments that we know by name.
_NEEDED = {
    "_prepare_for_training": "",
    "_run_epoch": "model epoch train_dataloader num_update_steps_per_epoch trial start_time "
    "ignore_keys_for_eval resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval "
    "start_time learning_rate",
    "_load_rng_state": "",
    "get_resumed_dataloader": "",
    "get_batch_samples": "",
}
_PROGRESS = (  # in `trainer.state`
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_TOTALS = "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"


def train(
    trainer: Any,
    every: int | None = None,
    folder: str | os.PathLike[str] | None = None,
    resume_from_checkpoint: str | bool | None = None,
    **options: Any,
) -> Any:
    """`trainer.train()`, with its state kept across a restart.

    `every` and `folder` are those of `keep()`, and the rest goes to `trainer.train()`.
    """
    for name, words in _NEEDED.items():
        methods = [vars(kind)[name] for kind in type(trainer).__mro__ if name in vars(kind)]
        if not methods or set(words.split()) - inspect.signature(methods[-1]).parameters.keys():
            raise AdjournError(
                f"adjourn.transformers.train() does not work with this Trainer, whose {name}() is "
                "missing or has other arguments. It works with transformers 5.27."
            )
    if trainer.is_deepspeed_enabled:
        raise AdjournError("train() cannot keep DeepSpeed's state. Use the Trainer's checkpoints.")
    run = _Run(trainer, functools.partial(keep, every=every, folder=folder))
    trainer._adjourn_run = run  # the state is still kept, for a failure after the training
    with contextlib.ExitStack() as stack:
        for owner, name, wrapper in (
            (trainer, "_prepare_for_training", run.prepare),
            (trainer, "_run_epoch", run.run_epoch),
            (trainer, "get_batch_samples", run.get_batches),
            (trainer, "_maybe_log_save_evaluate", run.commit_and_log),
            (trainer.accelerator, "backward", run.backward),
            (trainer.callback_handler, "on_epoch_begin", run.on_epoch_begin),
        ):
            wrapped = functools.partial(wrapper, getattr(owner, name))
            stack.enter_context(patch.object(owner, name, wrapped))
        return trainer.train(resume_from_checkpoint=resume_from_checkpoint, **options)


class _Run:
    """Each public method wraps one of the trainer's, which it gets first."""

    def __init__(self, trainer: Any, keep: Callable[..., State]) -> None:
        self._trainer, self._keep = trainer, keep
        self._kept: dict[str, Any] = {}  # until its epoch is resumed
        self._epoch = self._first_step = 0  # the epoch, and the steps before it
        self._batches: Iterator[Any] | None = None
        self._loss: Any = 0  # of the backward that runs, which the trainer has yet to add
        self._to_log: dict[str, Any] = {}
        self._history = 0, serialize.dumps([])

    def prepare(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, (model, loader) = self._trainer, prepare(*args, **kwargs)
        self._position = Position([loader])
        objects = {"model": model, "optimizer": trainer.optimizer}
        objects |= {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        for name, get, is_shared in (
            ("progress", self._get_progress, True),
            ("history", self._get_history, True),
            ("callbacks", self._get_callbacks, True),
            ("loss", lambda: getattr(trainer, "_tr_loss", 0) + self._loss, True),
            ("data", self._position.get, False),
        ):
            objects[name] = Stateful(
                get, functools.partial(self._kept.__setitem__, name), is_shared
            )
        self._state = self._keep(step=trainer.state.global_step, **objects)
        if self._kept:
            self._set_again = rank_state.setting_again(objects, [trainer.args.device])
            self._set_progress(self._kept)
        return model, loader

    def _callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if hasattr(each, "from_state")]  # `ExportableState`

    def _get_callbacks(self) -> list[dict[str, Any]]:
        return [each.state().get("attributes", {}) for each in self._callbacks()]

    def _get_history(self) -> bytes:
        history = self._trainer.state.log_history
        if len(history) != self._history[0]:  # it is long, and most steps add nothing
            self._history = len(history), serialize.dumps(history)
        return self._history[1]

    def _get_progress(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "place": [self._epoch, self._first_step],
            "state": {name: getattr(trainer.state, name) for name in _PROGRESS},
            "totals": {name: getattr(trainer, name, 0) for name in _TOTALS},
            "control": dict(vars(trainer.control)),
            "to_log": self._to_log,
        }

    def _set_progress(self, kept: dict[str, Any]) -> None:
        trainer, progress = self._trainer, kept["progress"]
        self._epoch, self._first_step = progress["place"]
        vars(trainer.state).update(progress["state"])
        vars(trainer).update(progress["totals"])
        if "history" in kept:
            with contextlib.suppress(Refused):  # it holds a class that is not allowed
                trainer.state.log_history = serialize.loads(kept["history"])
        for callback, attributes in zip(self._callbacks(), kept.get("callbacks", ()), strict=False):
            for name, value in attributes.items():
                setattr(callback, name, value)

    def on_epoch_begin(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._begin_epoch = functools.partial(begin, *args, **kwargs)
        return self._trainer.control if self._kept else self._begin_epoch()

    def run_epoch(self, run: Callable[..., None], **given: Any) -> None:
        trainer, self._batches = self._trainer, None
        if self._kept and given["epoch"] > self._epoch:  # the checkpoint is of that epoch's end
            self._resume(run, given | {"epoch": self._epoch})
            if trainer.control.should_training_stop:
                return
            trainer.control, self._batches = self._begin_epoch(), None
            given["resume_from_checkpoint"] = None
        if not self._kept:
            is_resumed = given["epoch"] == given["epochs_trained"]
            skipped = given["steps_trained_in_current_epoch"] if is_resumed else 0
            done = skipped // trainer.args.gradient_accumulation_steps
            self._epoch, self._first_step = given["epoch"], trainer.state.global_step - done
            self._position.begin(skipped)
            run(**given)
        elif given["epoch"] == self._epoch:
            self._resume(run, given)
        self._batches = None

    def _resume(self, run: Callable[..., None], given: dict[str, Any]) -> None:
        trainer, model, loader = self._trainer, given["model"], given["train_dataloader"]
        kept = self._kept.copy()
        self._kept.clear()
        trainer.control = self._begin_epoch()
        # The callbacks for the start of the training and of the epoch are overruled here.
        self._set_progress(kept)
        vars(trainer.control).update(kept["progress"]["control"])
        trainer._tr_loss += kept["loss"]
        if hasattr(model, "require_forward_param_sync"):  # `eval_on_start` may have changed it
            model.require_forward_param_sync = True
        done = trainer.state.global_step - self._first_step
        accumulated = trainer.args.gradient_accumulation_steps
        with contextlib.ExitStack() as stack:
            if "data" in kept:
                self._position.load(kept["data"])
                samplers = loader, getattr(getattr(loader, "batch_sampler", 0), "batch_sampler", 0)
                for each in samplers:
                    if hasattr(each, "set_epoch"):
                        each.set_epoch(given["epoch"])
                self._batches, _ = self._position.resume(lambda: iter(loader))
                stack.enter_context(patch.object(trainer, "get_resumed_dataloader", lambda *_: ()))
            else:  # another world size, so the trainer skips batches in its own way
                self._position.begin(done * accumulated)
            self._set_again()
            # What the trainer does for a step after the commit.
            names = "model", "trial", "epoch", "ignore_keys_for_eval", "start_time"
            arguments = {name: given[name] for name in names} | kept["progress"]["to_log"]
            trainer._maybe_log_save_evaluate(tr_loss=trainer._tr_loss, **arguments)
            if trainer.control.should_training_stop or trainer.control.should_epoch_stop:
                done = given["num_update_steps_per_epoch"]
            stack.enter_context(patch.object(trainer, "_load_rng_state", lambda *_: None))
            if trainer.args.ignore_data_skip:
                stack.enter_context(patch.object(trainer.args, "ignore_data_skip", False))
            given |= {"resume_from_checkpoint": "", "epochs_trained": given["epoch"]}
            run(**given | {"steps_trained_in_current_epoch": done * accumulated})

    def get_batches(self, get: Callable[..., Any], batches: Any, *args: Any, **kwargs: Any) -> Any:
        self._batches = self._batches or self._position.follow(batches)
        return get(self._batches, *args, **kwargs)

    def backward(self, backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        """A rank that is killed after this step's backward has then noted its whole loss."""
        self._loss = loss.detach()
        try:
            return backward(loss, *args, **kwargs)
        finally:
            self._loss = 0

    def commit_and_log(
        self, log: Callable[..., Any], tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._trainer.state.global_step > self._state.step:
            self._to_log = {"grad_norm": grad_norm, "learning_rate": kwargs.get("learning_rate")}
            self._state.commit()
        return log(tr_loss, grad_norm, *args, **kwargs)
