"""`keep()` for the `Trainer` of transformers: `train(trainer)` in place of `trainer.train()`.

`adjourn run --keep` runs the same code. It wraps methods that the loop calls, and never the loop,
which some tools rewrite. A restart lets the trainer's own resume find the epoch and the step, with
no file to load. In place of the first batch, it then sets the rest of the state.
"""

import contextlib
import functools
import glob
import inspect
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from adjourn._keep import adapter, serialize, trackers, wandb_runs
from adjourn._keep.adapter import Adapter, Elsewhere, Request
from adjourn._keep.catalog import Refused
from adjourn._keep.epochs import Epoch
from adjourn._keep.script import Owner
from adjourn._keep.stateful import Stateful
from adjourn._torch.patch import wrapped

__all__ = ["train"]

_OLDEST, _NEXT_MAJOR = (4, 57), (6, 0)
_NEEDED = {  # the trainer's methods that we wrap, each with its first arguments
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval",
    "_load_from_checkpoint": "",
    "get_batch_samples": "epoch_iterator",
    "set_initial_training_values": "args dataloader",
}
_STATE_FILE = "trainer_state.json"  # which is written last
_PROGRESS = (  # in `trainer.state`
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_TOTALS = "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"
_KEPT_OTHERWISE = frozenset(
    "args accelerator state control callback_handler model model_wrapped deepspeed optimizer "
    "lr_scheduler train_dataset eval_dataset processing_class current_flos _tr_loss".split()
)

wandb_runs.follow()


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
    import transformers

    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"train() takes a Trainer of transformers, not a {type(trainer).__name__}")
    with wrapped(transformers.Trainer, "train", functools.partial(kept, Request(every, folder))):
        return trainer.train(resume_from_checkpoint=resume_from_checkpoint, **options)


def kept(request: Request, own: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `Trainer.train`, so that a subclass's `train` sees the script's own arguments."""
    given = dict(zip(("resume_from_checkpoint", "trial", "ignore_keys_for_eval"), args)) | kwargs
    if Adapter.running is trainer:  # `train()` under `--keep`
        return own(trainer, **given)
    if reason := _obstacle(trainer, given) or adapter.obstacle(trainer.args.world_size, request):
        adapter.decline(reason, request)
        return own(trainer, **given)
    step, checkpoint = _whole_checkpoint(trainer, given.pop("resume_from_checkpoint", None))
    keeper, arguments = Adapter(request, step, trainer.args.device), trainer.args
    settings = arguments.learning_rate, arguments.max_steps, arguments.num_train_epochs
    place = keeper.peek(settings, "progress", _place_in)
    with keeper.during_training(trainer):
        while True:
            try:
                run = _Run(trainer, keeper, place and _Place(*place), given)
                return run.train(functools.partial(own, trainer), checkpoint)
            except Elsewhere as elsewhere:
                place = _place_of(elsewhere.note)


def _obstacle(trainer: Any, given: dict[str, Any]) -> str:
    import transformers

    version = transformers.__version__
    is_known = _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _NEXT_MAJOR
    for name, first in _NEEDED.items():
        method = getattr(transformers.Trainer, name, None)
        names = [*inspect.signature(method).parameters][1:] if method else None
        is_known &= names is not None and " ".join(names).startswith(first)
    if not is_known:
        return f"adjourn does not know transformers {version} (it knows 4.57 to 5.27)"
    if given.get("trial") is not None:
        return "it is a trial of a hyperparameter search"
    return "auto_find_batch_size is set" if trainer.args.auto_find_batch_size else ""


def _whole_checkpoint(trainer: Any, given: Any) -> tuple[int, Any]:
    """The step of the script's own checkpoint, and that checkpoint, unless a fault has cut it."""
    if not given:
        return 0, given
    folder = trainer.args.output_dir if given is True else os.path.dirname(os.path.normpath(given))
    numbered = glob.glob(os.path.join(glob.escape(folder), "checkpoint-*[0-9]"))
    newest_first = sorted(numbered, key=lambda path: (len(path), path), reverse=True)
    is_newest = given is True or [os.path.normpath(given)] == newest_first[:1]
    for path in newest_first if is_newest else [given]:
        with contextlib.suppress(OSError, ValueError):  # it is half written
            return int(json.loads(Path(path, _STATE_FILE).read_bytes())["global_step"]), path
    return 0, None if is_newest and newest_first else given


class _Place(NamedTuple):
    step: int
    epoch: int
    first_step: int  # of that epoch
    # These count once the job has had another global batch.
    samples: int = 0  # that the epoch has used
    sizes: list[int] | None = None  # the ranks, the samples in a global batch, the accumulation
    shift: int = 0  # of the step, over what whole epochs of this size would give


def _place_in(progress: dict[str, Any]) -> list[Any]:
    return [progress["state"]["global_step"], *progress["place"]]


def _place_of(note: dict[str, bytes] | None) -> list[Any] | None:
    return _place_in(serialize.loads(note["progress"], on_cpu=True)) if note else None


class _Step(int):
    """The trainer divides its step by an epoch's length to find its place. This gives it ours.

    No number would do: after an epoch's last step, its evaluation and its end are still due.
    """

    epoch: int
    done: int

    def __floordiv__(self, length: int) -> int:
        return self.epoch

    def __mod__(self, length: int) -> int:
        return self.done


class _Run:
    """One call of `Trainer.train`. A method that wraps one of the trainer's gets that one first."""

    def __init__(
        self, trainer: Any, keeper: Adapter, place: _Place | None, options: dict[str, Any]
    ) -> None:
        self._trainer, self._keeper, self._options = trainer, keeper, options
        self._kept_at = self._resumed_at = place
        self._place = _Place(keeper.step, -1, 0)
        self._patches, self._until_arrival = contextlib.ExitStack(), contextlib.ExitStack()
        self._batches: Iterator[Any] | None = None
        self._loss: Any = 0  # since the last log
        self._carried: Any = None  # the same from before the restart, until the trainer has it
        self._inputs: Any = None  # of the training step that runs
        self._to_log: dict[str, Any] = {}
        self._has_ended_epoch = self._is_after_step = False
        self._history = 0, serialize.dumps([])

    def train(self, own: Callable[..., Any], checkpoint: Any) -> Any:
        trainer, handler = self._trainer, self._trainer.callback_handler
        with self._patches, self._until_arrival:
            for owner, name, wrapper in (
                (trainer, "set_initial_training_values", self._count_steps),
                (handler, "on_train_begin", self._begin),
                (handler, "on_epoch_begin", self._begin_epoch),
                (trainer, "get_batch_samples", self._get_batches),
                (trainer, "training_step", self._training_step),
                (trainer.accelerator, "backward", self._backward),
                (handler, "on_epoch_end", self._end_epoch),
                (trainer, "_maybe_log_save_evaluate", self._after_step),
                (trainer, "_evaluate", self._after_turn),
                (trainer, "_save_checkpoint", self._after_turn),
            ):
                self._patches.enter_context(wrapped(owner, name, wrapper))
            checkpoint = self._empty_checkpoint() if self._kept_at else checkpoint
            result = own(resume_from_checkpoint=checkpoint, **self._options)
        self._keeper.finish()
        return result

    def _empty_checkpoint(self) -> str:
        trainer, enter = self._trainer, self._until_arrival.enter_context
        folder = enter(
            tempfile.TemporaryDirectory(dir=os.path.dirname(trackers.path_for("")) or None)
        )
        Path(folder, _STATE_FILE).touch()
        for name in "_load_from_checkpoint", "_load_optimizer_and_scheduler":
            enter(wrapped(trainer, name, _nothing))
        enter(wrapped(sys.modules["transformers.trainer"], "deepspeed_load_checkpoint", _nothing))
        enter(wrapped(type(trainer.state), "load_from_json", lambda *_: self._state_at_place()))
        enter(patch.object(trainer.args, "ignore_data_skip", False))
        return str(folder)

    def _state_at_place(self) -> Any:
        state, place = self._trainer.state, self._resumed_at
        assert place
        state.global_step = step = _Step(place.step)
        step.epoch, step.done = place.epoch, place.step - place.first_step
        return state

    def _count_steps(self, count: Callable[..., Any], args: Any, loader: Any, *more: Any) -> Any:
        """With another global batch, the rest of the epoch has another number of steps."""
        epochs, self._length, *middle, steps = count(args, loader, *more)
        self._epoch = Epoch(loader, self._trainer.args.gradient_accumulation_steps)
        if (place := self._kept_at) and place.sizes not in (None, self._epoch.sizes):
            done = min(self._epoch.steps_for(place.samples), self._length)
            shift = place.step - done - place.epoch * self._length if epochs < sys.maxsize else 0
            place = self._resumed_at = place._replace(first_step=place.step - done, shift=shift)
        if place and place.shift and args.max_steps > 0:
            epochs = -(-(steps - place.shift) // self._length)
        elif place:
            steps += place.shift
        return epochs, self._length, *middle, steps

    def _begin(self, begin: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        trainer, self._began = self._trainer, time.time()
        state.global_step = int(state.global_step)
        if place := self._resumed_at:
            state.epoch = place.epoch
        self._epoch.follow(trainer.callback_handler.train_dataloader)
        with self._in_same_trackers():
            trainer.control = begin(args, state, control)
        callbacks = (c for c in trainer.callback_handler.callbacks if not _is_theirs(c))
        owners = {f"{type(c).__name__}{n}": Owner(vars(c)) for n, c in enumerate(callbacks)}
        owners = {"trainer": Owner(vars(trainer), _KEPT_OTHERWISE)} | owners
        owners["collator"] = Owner(getattr(trainer.data_collator, "__dict__", {}))
        objects = {"model": trainer.model_wrapped, "optimizer": trainer.optimizer}
        objects |= {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        objects |= {
            "progress": Stateful(self._get_progress, self._set_progress, True),
            "history": Stateful(self._get_history, self._set_history, True),
            "callbacks": Stateful(self._get_callbacks, self._set_callbacks, True),
            "loss": Stateful(
                lambda: self._loss, functools.partial(setattr, self, "_carried"), True
            ),
            "flos": Stateful(
                self._get_flos, functools.partial(setattr, trainer, "current_flos"), True
            ),
            "data": Stateful(self._epoch.get, self._epoch.set, False),
        }
        expected = self._kept_at and [each for each in self._kept_at[:3]]
        if self._keeper.start(
            objects, owners, lambda note: (_place_of(note) or [])[:3] == (expected or [])
        ):
            self._until_arrival.enter_context(patch.object(args, "eval_on_start", False))
        return trainer.control

    @contextlib.contextmanager
    def _in_same_trackers(self) -> Iterator[None]:
        """Around `on_train_begin`, in which TensorBoard's callback opens a folder named by the time."""
        callbacks = self._trainer.callback_handler.callbacks
        for each in callbacks:
            if type(each).__module__.startswith("transformers.integrations"):
                self._patches.enter_context(wrapped(each, "on_log", self._keeper.rows.once))
        key = trackers.key_of_call("tensorboard")
        board = next((c for c in callbacks if getattr(c, "tb_writer", True) is None), None)
        if board and (folder := trackers.recall(key)):
            board.tb_writer = board._SummaryWriter(log_dir=folder)
            self._patches.enter_context(wrapped(board, "on_train_begin", _nothing))
        yield
        if board and board.tb_writer:
            board.tb_writer.flush()
            trackers.remember(key, board.tb_writer.get_logdir())

    def _begin_epoch(self, begin: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        control, self._batches = begin(args, state, control), None
        if not self._resumed_at:
            epoch, done = self._place.epoch + 1, 0
            if epoch == 0:  # the script's own checkpoint may be further
                epoch, done = divmod(state.global_step, self._length)
                done *= not args.ignore_data_skip
            self._place = self._place._replace(epoch=epoch, first_step=state.global_step - done)
            self._has_ended_epoch = False
            self._epoch.begin(done)
        return control

    def _arrive(self, place: _Place) -> None:
        trainer, kept_at, self._resumed_at = self._trainer, self._kept_at, None
        self._until_arrival.close()
        is_resized = kept_at is not None and kept_at.sizes not in (None, self._epoch.sizes)
        done, samples = place.step - place.first_step, place.samples if is_resized else None
        self._batches = self._epoch.resume(place.epoch, done, samples)
        self._keeper.arrive()
        self._place = place
        if not self._has_ended_epoch:  # so the log, the evaluation and the save may still be due
            loss, self._carried = self._carried, None
            ignored = self._options.get("ignore_keys_for_eval")
            given = trainer.model_wrapped, None, place.epoch, ignored, self._began
            rate = self._to_log["learning_rate"]
            trainer._maybe_log_save_evaluate(
                loss, self._to_log["grad_norm"], *given, learning_rate=rate
            )
            self._carried = loss

    def _get_batches(self, get: Callable[..., Any], batches: Any, *args: Any, **kwargs: Any) -> Any:
        if self._resumed_at:
            self._arrive(self._resumed_at)
            control = self._trainer.control
            if control.should_training_stop or control.should_epoch_stop or self._has_ended_epoch:
                self._batches = iter(())
        if self._batches is None:
            self._batches = self._epoch.batches(batches)
        return get(self._batches, *args, **kwargs)

    def _training_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._inputs = inputs
        loss = step(model, inputs, *args, **kwargs)
        carried, self._carried, self._inputs = self._carried, None, None
        return loss if carried is None else carried + loss

    def _backward(self, backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        """A rank that is killed after this step's backward has then noted its whole loss."""
        self._loss = self._loss + loss.detach()
        return backward(loss, *args, **kwargs)

    def _end_epoch(self, end: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        if self._resumed_at:  # no step of this epoch was left
            self._arrive(self._resumed_at)
        has_ended, self._has_ended_epoch = self._has_ended_epoch, True
        return self._trainer.control if has_ended else end(args, state, self._trainer.control)

    def _after_step(
        self, own: Callable[..., Any], loss: Any, norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The trainer calls this after each step and each epoch, to log, evaluate and save."""
        control, keeper = self._trainer.control, self._keeper
        if self._carried is not None:
            loss += self._carried
        self._loss, self._carried = loss, None
        if self._trainer.state.global_step > keeper.step:
            self._to_log = {"grad_norm": norm, "learning_rate": kwargs.get("learning_rate")}
            keeper.commit()
        elif kwargs.get("learning_rate") is None and self._to_log:  # the step was before a restart
            norm, kwargs["learning_rate"] = self._to_log["grad_norm"], self._to_log["learning_rate"]
        has_work = control.should_log or control.should_evaluate or control.should_save
        self._is_after_step = True
        result = own(loss, norm, *args, **kwargs)
        self._is_after_step, self._loss = False, loss.clone()
        if has_work or self._has_ended_epoch:
            keeper.turn()
        if self._has_ended_epoch and self._trainer.control.should_training_stop:
            keeper.finish()  # before `load_best_model_at_end` replaces the weights
        return result

    def _after_turn(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A fault in an evaluation or a save does not repeat what came before it."""
        was_after_step, self._is_after_step = self._is_after_step, False
        if was_after_step:
            self._keeper.turn()
        result = work(*args, **kwargs)
        self._is_after_step = was_after_step
        return result

    def _get_progress(self) -> dict[str, Any]:
        trainer, place = self._trainer, self._place
        samples = self._epoch.samples_after(trainer.state.global_step - place.first_step)
        return {
            "place": [place.epoch, place.first_step, samples, self._epoch.sizes, place.shift],
            "state": {name: getattr(trainer.state, name) for name in _PROGRESS},
            "totals": {name: getattr(trainer, name, 0) for name in _TOTALS},
            "control": dict(vars(trainer.control)),
            "to_log": self._to_log,
            "has_ended_epoch": self._has_ended_epoch,
        }

    def _set_progress(self, progress: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(progress["state"])
        vars(trainer.control).update(progress["control"])
        vars(trainer).update(progress["totals"])
        self._to_log, self._has_ended_epoch = (
            progress["to_log"],
            "has_ended_epoch" in progress and progress["has_ended_epoch"],
        )

    def _get_flos(self) -> float:
        """With those of the step that runs, which the trainer counts only after its backward."""
        trainer, inputs = self._trainer, self._inputs
        return float(
            trainer.current_flos + (0 if inputs is None else trainer.floating_point_ops(inputs))
        )

    def _get_history(self) -> bytes:
        history = self._trainer.state.log_history
        if len(history) != self._history[0]:  # it is long, and most steps add nothing
            self._history = len(history), serialize.dumps(history)
        return self._history[1]

    def _set_history(self, data: bytes) -> None:
        with contextlib.suppress(Refused):  # it holds a class that is not allowed
            self._trainer.state.log_history = serialize.loads(data)

    def _exportable(self) -> list[Any]:
        return [
            each for each in self._trainer.callback_handler.callbacks if hasattr(each, "from_state")
        ]

    def _get_callbacks(self) -> list[dict[str, Any]]:
        return [each.state().get("attributes", {}) for each in self._exportable()]

    def _set_callbacks(self, states: list[dict[str, Any]]) -> None:
        for callback, attributes in zip(self._exportable(), states, strict=False):
            vars(callback).update(attributes)


def _is_theirs(callback: Any) -> bool:
    """Those of transformers hold progress bars and trackers, which belong to one process."""
    return any(
        k.__module__.startswith("transformers.")
        and k.__name__ not in ("TrainerCallback", "ExportableState")
        for k in type(callback).__mro__
    )


def _nothing(*_: Any, **__: Any) -> None:
    pass
