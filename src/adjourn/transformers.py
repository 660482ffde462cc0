"""`keep()` for the `Trainer` of transformers: `train(trainer)` in place of `trainer.train()`.

`adjourn run --keep` runs the same code, in each rank's main thread. It wraps methods that the
training loop calls, and never the loop itself, which some tools rewrite. After a restart, the
trainer's own resume finds the epoch and the step, from a checkpoint with nothing to load. In place
of the first batch, we then set the rest of the state.
"""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from adjourn._keep import adapter, trackers, transformers_state
from adjourn._keep.adapter import Adapter, OtherStateRestored, TrainerOptions
from adjourn._keep.transformers_state import EpochPlace, EpochTracker, TrainerParts
from adjourn._torch import contract
from adjourn._torch.patch import all_wrapped, wrapped

__all__ = ["train"]

Method = Callable[..., Any]

_OLDEST, _NEXT_MAJOR = (4, 57), (6, 0)

trackers.follow_wandb()


def train(
    trainer: Any,
    every: int | None = None,
    folder: str | os.PathLike[str] | None = None,
    resume_from_checkpoint: str | bool | None = None,
    **options: Any,
) -> Any:
    """Calls `trainer.train()`, and keeps the trainer's state across a restart.

    `every` and `folder` are those of `keep()`, and the rest goes to `trainer.train()`.
    """
    import transformers

    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"train() takes a Trainer of transformers, not a {type(trainer).__name__}")
    with wrapped(
        transformers.Trainer, "train", functools.partial(kept, TrainerOptions(every, folder))
    ):
        return trainer.train(resume_from_checkpoint=resume_from_checkpoint, **options)


def kept(request: TrainerOptions, own: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `Trainer.train`, which is `own`.

    The base class is wrapped, so that a subclass's `train` sees the script's own arguments. If the
    state that can be restored is not the expected one, `own` is called again for the new place.
    """
    names = "resume_from_checkpoint", "trial", "ignore_keys_for_eval"
    given, arguments = dict(zip(names, args, strict=False), **kwargs), trainer.args
    if Adapter.running is trainer:  # `train()` under `--keep`
        return own(trainer, **given)
    if reason := _obstacle(trainer, given) or adapter.obstacle(arguments.world_size, request):
        adapter.decline(reason, request)
        return own(trainer, **given)
    checkpoint = transformers_state.whole_checkpoint(
        given.pop(names[0], None), arguments.output_dir
    )
    keeper = Adapter(request, checkpoint.step, arguments.device)
    settings = arguments.learning_rate, arguments.max_steps, arguments.num_train_epochs
    place = keeper.peek(settings, transformers_state.place_in)
    with keeper.during_training(trainer):
        while True:
            if checkpoint.cut and not place:
                keeper.say(f"{checkpoint.cut} is half written, and so is passed over")
            try:
                run = _TrainCall(trainer, keeper, EpochPlace(*place) if place else None, given)
                return run.train(functools.partial(own, trainer), checkpoint.path)
            except OtherStateRestored as elsewhere:
                place = elsewhere.place


def _obstacle(trainer: Any, given: dict[str, Any]) -> str:
    """Returns why this trainer's state cannot be kept, or an empty text if it can."""
    import transformers

    version = tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2]))
    if not _OLDEST <= version < _NEXT_MAJOR:
        return contract.unknown_version("transformers")
    needed = [contract.TRANSFORMERS, contract.KEEP_ACCELERATE]
    if getattr(trainer, "is_deepspeed_enabled", False):
        needed.append(contract.TRANSFORMERS_DEEPSPEED)
    if lack := contract.obstacle(*needed, live=trainer):
        return lack
    if given.get("trial") is not None:
        return "it is a trial of a hyperparameter search"
    return "auto_find_batch_size is set" if trainer.args.auto_find_batch_size else ""


class _TrainCall:
    """One call of `Trainer.train`, which resumes at `place` if there is one.

    A method that wraps one of the trainer's gets that one as its first argument.
    """

    def __init__(
        self, trainer: Any, keeper: Adapter, place: EpochPlace | None, options: dict[str, Any]
    ) -> None:
        self._trainer, self._keeper, self._options = trainer, keeper, options
        self._epoch = EpochTracker(place, trainer.args)
        self._state = TrainerParts(trainer, self._epoch)
        self._patches, self._until_arrival = contextlib.ExitStack(), contextlib.ExitStack()
        self._batches: Iterator[Any] | None = None
        self._has_fetched = self._is_after_step = False

    def train(self, own: Method, checkpoint: Any) -> Any:
        trainer, handler = self._trainer, self._trainer.callback_handler
        with self._patches, self._until_arrival:
            wrappers = (
                (trainer, "set_initial_training_values", self._epoch.count_steps),
                (handler, "on_train_begin", self._begin),
                (handler, "on_epoch_begin", self._begin_epoch),
                (trainer, "get_batch_samples", self._get_batches),
                (trainer, "training_step", self._state.training_step),
                (trainer, "floating_point_ops", self._state.count_flos),
                (trainer.accelerator, "backward", self._state.backward),
                (handler, "on_epoch_end", self._end_epoch),
                (trainer, "_maybe_log_save_evaluate", self._after_step),
                (trainer, "_evaluate", self._after_turn),
                (trainer, "_save_checkpoint", self._after_turn),
            )
            self._patches.enter_context(all_wrapped(wrappers))
            if self._epoch.is_resuming:
                empty = transformers_state.empty_checkpoint(trainer, lambda: self._epoch.place)
                checkpoint = self._until_arrival.enter_context(empty)
            result = own(resume_from_checkpoint=checkpoint, **self._options)
        self._keeper.finish()
        return result

    def _step_aside(self) -> None:
        """Removes our wrappers, since the loop has skipped a method that they depend on."""
        self._patches.close()
        self._keeper.give_up("its class has a training loop of its own")

    def _begin(self, begin: Method, args: Any, state: Any, control: Any, **more: Any) -> Any:
        """Wraps `on_train_begin`, and starts `keep()` after the script's callbacks have run."""
        trainer, epoch, self._began = self._trainer, self._epoch, time.time()
        if not epoch.length:
            self._step_aside()
            return begin(args, state, control, **more)
        if epoch.is_resuming:
            state.global_step, state.epoch = epoch.place.step, epoch.place.epoch
        epoch.follow(trainer.callback_handler.train_dataloader)
        with transformers_state.in_same_trackers(trainer, self._keeper.rows, self._patches):
            trainer.control = begin(args, state, control, **more)
        if self._keeper.start(self._state.objects(), self._state.owners()):
            self._until_arrival.enter_context(patch.object(args, "eval_on_start", False))
        return trainer.control

    def _begin_epoch(self, begin: Method, args: Any, state: Any, *more: Any, **named: Any) -> Any:
        control, self._batches = begin(args, state, *more, **named), None
        if not self._epoch.is_resuming:
            self._epoch.begin(state.global_step)
            self._state.has_ended_epoch = False
        return control

    def _arrive(self) -> None:
        """Sets the rest of the restored state, now that the loop is at the kept place."""
        trainer, state = self._trainer, self._state
        self._until_arrival.close()
        self._batches, self._has_fetched = self._epoch.resume(), True
        self._keeper.arrive()
        if not state.has_ended_epoch:  # so the log, the evaluation and the save may still be due
            loss, state.carried = state.carried, None
            ignored = self._options.get("ignore_keys_for_eval")
            more = trainer.model_wrapped, None, self._epoch.place.epoch, ignored, self._began
            trainer._maybe_log_save_evaluate(loss, None, *more)
            state.carried = loss

    def _get_batches(self, get: Method, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        """Wraps `get_batch_samples`, so that the batches come from an iterator that we follow."""
        if self._epoch.is_resuming:
            self._arrive()
            control = self._trainer.control
            is_stopped = control.should_training_stop or control.should_epoch_stop
            self._batches = iter(()) if is_stopped or self._state.has_ended_epoch else self._batches
        if self._batches is None:
            self._batches, self._has_fetched = self._epoch.batches(epoch_iterator), True
        return get(self._batches, *args, **kwargs)

    def _end_epoch(self, end: Method, args: Any, state: Any, control: Any, **more: Any) -> Any:
        """Wraps `on_epoch_end`, and skips it if it has run for this epoch before the restart."""
        if self._epoch.is_resuming:  # no step of this epoch was left
            self._arrive()
        has_ended, self._state.has_ended_epoch = self._state.has_ended_epoch, True
        control = self._trainer.control
        return control if has_ended else end(args, state, control, **more)

    def _after_step(
        self, own: Method, tr_loss: Any, grad_norm: Any, *args: Any, **more: Any
    ) -> Any:
        """Wraps `_maybe_log_save_evaluate`, and commits the step before it.

        The trainer calls that after each step and each epoch, to log, evaluate and save.
        """
        control, keeper, state = self._trainer.control, self._keeper, self._state
        if not self._has_fetched:
            self._step_aside()
            return own(tr_loss, grad_norm, *args, **more)
        state.follow_loss(tr_loss)
        if self._trainer.state.global_step > keeper.step:
            state.to_log = {"grad_norm": grad_norm, "learning_rate": more.get("learning_rate")}
            keeper.commit()
        elif state.to_log and more.get("learning_rate") is None:  # that step was before a restart
            grad_norm, more["learning_rate"] = map(state.to_log.get, ["grad_norm", "learning_rate"])
        has_work = control.should_log or control.should_evaluate or control.should_save
        self._is_after_step = True
        result = own(tr_loss, grad_norm, *args, **more)
        self._is_after_step = False
        state.follow_loss(tr_loss.clone())  # some versions add to it in place
        if has_work or state.has_ended_epoch:
            keeper.turn()
        if state.has_ended_epoch and self._trainer.control.should_training_stop:
            keeper.finish()  # before `load_best_model_at_end` replaces the weights
        return result

    def _after_turn(self, work: Method, *args: Any, **kwargs: Any) -> Any:
        """Wraps an evaluation or a save, and marks the place before it.

        A fault in there then does not repeat the logging or the evaluation that came earlier.
        """
        was_after_step, self._is_after_step = self._is_after_step, False
        if was_after_step:
            self._keeper.turn()
        result = work(*args, **kwargs)
        self._is_after_step = was_after_step
        return result
