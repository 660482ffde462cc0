"""Keeps the state of a `Trainer` of transformers, and has it resume at the kept place.

The adapter in `adjourn/transformers.py` calls this in each rank. It has three parts:

- `EpochTracker` keeps the place in the data. With the same global batch, `LoaderPosition` repeats
  the epoch's random numbers. With another, the samples that are left are shared out anew, so that
  none comes twice.
- `TrainerParts` names the objects to keep, and keeps the trainer's counters, loss and callbacks.
- The last part finds the script's own checkpoint, and makes an empty one that steers the trainer's
  own resume to the kept place.
"""

import contextlib
import functools
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from adjourn._control import variables
from adjourn._keep import context, loaders, serialize, trackers
from adjourn._keep.catalog import Refused
from adjourn._keep.loaders import LoaderPosition
from adjourn._keep.script import Owner
from adjourn._keep.serialize import Note
from adjourn._keep.stateful import Stateful
from adjourn._torch import contract
from adjourn._torch.patch import wrapped


class EpochPlace(NamedTuple):
    """Where the trainer is in its epochs, at one step."""

    step: int
    epoch: int
    first_step: int  # of that epoch
    # The rest is for a job that resumes with another global batch.
    samples: int = 0  # that the epoch has used
    sizes: list[int] | None = None  # the ranks, the samples in a global batch, the accumulation
    shift: int = 0  # how far the step is ahead of what whole epochs of this size would give


class EpochTracker:
    """Tracks the epoch that the trainer is in, and resumes the kept one."""

    def __init__(self, kept: EpochPlace | None, arguments: Any) -> None:
        self.place, self.is_resuming = kept or EpochPlace(0, -1, 0), kept is not None
        self.length = 0  # in steps, once the trainer has counted them
        self._arguments, self._accumulation = arguments, arguments.gradient_accumulation_steps
        self._is_resized = False
        self._rest: _RemainingBatches | None = None
        self._kept: dict[str, Any] = {}
        self._swap = contextlib.ExitStack()

    def count_steps(
        self, count: Callable[..., Any], args: Any, dataloader: Any, *more: Any, **named: Any
    ) -> Any:
        """Wraps `set_initial_training_values`, and learns the length of an epoch from it.

        If the kept steps had another global batch, it corrects the place and the total of steps or
        epochs.
        """
        epochs, self.length, *others, steps = count(args, dataloader, *more, **named)
        self.follow(dataloader)
        ranks, place = context.rank_and_size()[1], self.place
        self._batch = ranks * (getattr(dataloader, "batch_size", None) or 1)
        with contextlib.suppress(AttributeError, TypeError):  # not Accelerate's, or of no one size
            self._batch = int(dataloader.total_batch_size)
        sizes = [ranks, self._batch, self._accumulation]
        if place.sizes not in (None, sizes):
            self._is_resized, done = True, min(self._steps_for(place.samples), self.length)
            shift = place.step - done - place.epoch * self.length if epochs < sys.maxsize else 0
            place = place._replace(first_step=place.step - done, shift=shift)
        self.place = place._replace(sizes=sizes)
        if place.shift and args.max_steps > 0:
            return math.ceil((steps - place.shift) / self.length), self.length, *others, steps
        return epochs, self.length, *others, steps + place.shift

    def _steps_for(self, samples: int) -> int:
        """Returns how many of the epoch's steps count as done, once so many samples are used."""
        steps, sampler = samples / (self._batch * self._accumulation), _plain_sampler(self._loader)
        return math.floor(steps) if sampler and samples < len(sampler) else math.ceil(steps)

    def follow(self, loader: Any) -> None:
        """Tracks this loader from now on. The trainer may wrap its own after counting the steps."""
        self._loader, self._position = loader, LoaderPosition([loader])

    def get(self) -> dict[str, Any]:
        return self._position.get() | {"rest": self._rest.first if self._rest else None}

    def set(self, state: dict[str, Any]) -> None:
        self._kept = state

    def place_after(self, step: int) -> EpochPlace:
        """Returns the place that the trainer has once `step` steps are done."""
        batches = (step - self.place.first_step) * self._accumulation
        samples = self._rest.samples_after(batches) if self._rest else batches * self._batch
        return self.place._replace(step=step, samples=samples)

    def begin(self, step: int) -> None:
        """Records that a new epoch begins, with `step` steps done."""
        epoch, done, self._rest = self.place.epoch + 1, 0, None
        if epoch == 0:  # the script's own checkpoint may be further
            epoch, done = divmod(step, self.length)
            done = 0 if self._arguments.ignore_data_skip else done
        self.place = self.place._replace(epoch=epoch, first_step=step - done)
        self._swap.close()
        self._position.begin(done * self._accumulation)

    def batches(self, iterator: Iterator[Any]) -> Iterator[Any]:
        return self._position.follow(iterator)

    def resume(self) -> Iterator[Any] | None:
        """Returns the rest of the kept epoch, or None if the trainer must skip batches itself."""
        loader, place, self.is_resuming = self._loader, self.place, False
        for each in loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(place.epoch)
        skipped = (place.step - place.first_step) * self._accumulation
        first = [place.samples, skipped] if self._is_resized else self._kept.get("rest")
        if first and (sampler := _plain_sampler(loader)):
            self._rest = _RemainingBatches(loader.batch_sampler, sampler, first)
            swapped = loaders.swapped(loader.base_dataloader, {"batch_sampler": self._rest})
            self._swap.enter_context(swapped)
        if self._kept and not self._is_resized:
            self._position.load(self._kept)
            return self._position.resume(lambda: iter(loader))[0]
        self._position.begin(0 if self._rest else skipped)
        return self.batches(iter(loader)) if self._rest else None


def _plain_sampler(loader: Any) -> Any:
    """Returns the sampler of Accelerate's loader, or None if we cannot batch its samples anew."""
    batches: Any = loader.batch_sampler if hasattr(loader, "synchronized_generator") else None
    if context.rank_and_size()[1] > 1:
        batches = None if getattr(batches, "split_batches", True) else batches.batch_sampler
    if type(batches) is not BatchSampler or batches.drop_last:
        return None
    return (
        batches.sampler if isinstance(batches.sampler, RandomSampler | SequentialSampler) else None
    )


class _RemainingBatches:
    """A batch sampler for the rest of an epoch, after the global batch has changed.

    They fill the epoch's last batches evenly.
    """

    def __init__(self, batches: Any, sampler: Any, first: list[int]) -> None:
        self._batches, self._sampler, self.first = batches, sampler, first
        self._rank, self._ranks = context.rank_and_size()
        self._used, self._skipped = first  # samples, and the batches that count as done
        self._left = max(len(sampler) - self._used, 0)
        self._count = min(len(batches) - self._skipped, self._left // self._ranks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __len__(self) -> int:
        return len(self._batches)

    def _end_of(self, parts: int) -> int:
        """Returns how many samples are used after so many of the remaining batches of all ranks."""
        return self._used + parts * self._left // max(self._count * self._ranks, 1)

    def samples_after(self, batches: int) -> int:
        """Returns how many samples are used once each rank has had that many batches."""
        return self._end_of((batches - self._skipped) * self._ranks)

    def __iter__(self) -> Iterator[list[int]]:
        order = list(self._sampler)
        for part in range(self._rank, self._count * self._ranks, self._ranks):
            yield order[self._end_of(part) : self._end_of(part + 1)]


# The trainer's own state.

_PROGRESS = (  # in `trainer.state`
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
# The trainer sets these anew when it resumes, so they are kept even before the loop changes them.
_TOTALS = "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"
_KEPT_OTHERWISE = frozenset(
    "args accelerator state control callback_handler model model_wrapped deepspeed optimizer "
    "lr_scheduler train_dataset eval_dataset processing_class current_flos _tr_loss".split()
)


def place_in(note: Note | None) -> list[Any] | None:
    """Returns the fields of a note's `EpochPlace`. A note of format 1 has only the first three."""
    if note is None:
        return None
    progress = serialize.loads(note["progress"], on_cpu=True)
    return [progress["state"]["global_step"], *progress["place"]]


def _is_the_scripts(callback: Any) -> bool:
    """Whether a callback is the script's own, and derives from none of those that transformers has.

    Theirs hold progress bars and trackers, which belong to one process.
    """
    theirs = {
        k.__name__ for k in type(callback).__mro__ if k.__module__.startswith("transformers.")
    }
    return theirs <= {"TrainerCallback", "ExportableState"}


class TrainerParts:
    """Keeps what the trainer holds beside its model and optimizer. This is not `trainer.state`."""

    def __init__(self, trainer: Any, epoch: EpochTracker) -> None:
        self._trainer, self._epoch = trainer, epoch
        self.to_log: dict[str, Any] = {}  # of the last step
        self.has_ended_epoch = False
        self._loss: Any = 0  # the sum of the losses since the last log
        self.carried: Any = None  # the same from before a restart, until the trainer has it
        self._inputs: Any = None  # of the training step that runs
        self._counted: tuple[Any, Any] = None, 0  # those inputs, and their operations
        self._history = 0, serialize.dumps([])

    def objects(self) -> dict[str, Any]:
        """Returns the objects to pass to `keep()`, by name."""
        trainer = self._trainer
        set_flos = functools.partial(setattr, trainer, "current_flos")
        return {
            "model": trainer.model_wrapped,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "progress": Stateful(self._get_progress, self._set_progress, True),
            "history": Stateful(self._get_history, self._set_history, True),
            "callbacks": Stateful(self._get_callbacks, self._set_callbacks, True),
            "loss": Stateful(lambda: self._loss, functools.partial(setattr, self, "carried"), True),
            "flos": Stateful(self._get_flos, set_flos, True),
            "data": Stateful(self._epoch.get, self._epoch.set, False),
        }

    def owners(self) -> dict[str, Owner]:
        """Returns the objects whose attributes are kept: trainer, collator and the callbacks."""
        trainer = self._trainer
        owners = {"trainer": Owner(vars(trainer), _KEPT_OTHERWISE)}
        owners["collator"] = Owner(getattr(trainer.data_collator, "__dict__", {}))
        for number, each in enumerate(filter(_is_the_scripts, trainer.callback_handler.callbacks)):
            owners[f"{type(each).__name__}{number or ''}"] = Owner(vars(each))
        return owners

    def follow_loss(self, loss: Any) -> None:
        """Tracks the trainer's sum of losses, and adds a restored sum to it in place.

        In some versions that sum is a local variable of the trainer's loop, so we cannot set it.
        """
        if self.carried is not None:
            loss += self.carried
        self._loss, self.carried = loss, None

    def training_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps `training_step`, to see its inputs and to add the carried loss to its result."""
        self._inputs = inputs
        loss = step(model, inputs, *args, **kwargs)
        carried, self.carried, self._inputs = self.carried, None, None
        return loss if carried is None else carried + loss

    def backward(self, backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        """Wraps the accelerator's `backward`, and adds the loss to our sum first.

        The note from backward then has the whole loss, in case the rank is killed before its
        commit.
        """
        self._loss = self._loss + loss.detach()
        return backward(loss, *args, **kwargs)

    def _get_flos(self) -> float:
        """Returns the count of floating-point operations, with those of the step that is running.

        The trainer counts those only after its backward.
        """
        if (inputs := self._inputs) is None:
            return float(self._trainer.current_flos)
        self._counted = inputs, self._trainer.floating_point_ops(inputs)
        return float(self._trainer.current_flos + self._counted[1])

    def count_flos(self, count: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Wraps `floating_point_ops`, to reuse the note's count, since each walks the model."""
        (last, flos), self._counted = self._counted, (None, 0)
        return flos if inputs is last else count(inputs, *args, **kwargs)

    def _get_progress(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "place": [*self._epoch.place_after(trainer.state.global_step)[1:]],
            "state": {name: getattr(trainer.state, name) for name in _PROGRESS},
            "totals": {name: getattr(trainer, name, 0) for name in _TOTALS},
            "control": dict(vars(trainer.control)),
            "to_log": self.to_log,
            "has_ended_epoch": self.has_ended_epoch,
        }

    def _set_progress(self, progress: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(progress["state"])
        vars(trainer.control).update(progress["control"])
        vars(trainer).update(progress["totals"])
        self.to_log = progress["to_log"]
        self.has_ended_epoch = progress.get("has_ended_epoch", False)

    def _get_history(self) -> bytes:
        history = self._trainer.state.log_history
        if len(history) != self._history[0]:  # it is long, and most steps add nothing
            self._history = len(history), serialize.dumps(history)
        return self._history[1]

    def _set_history(self, data: bytes) -> None:
        with contextlib.suppress(Refused):  # it holds a class that is not allowed
            self._trainer.state.log_history = serialize.loads(data)

    def _exportable(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if hasattr(each, "from_state")]

    def _get_callbacks(self) -> list[dict[str, Any]]:
        return [each.state().get("attributes", {}) for each in self._exportable()]

    def _set_callbacks(self, states: list[dict[str, Any]]) -> None:
        for callback, attributes in zip(self._exportable(), states, strict=False):
            vars(callback).update(attributes)


# Checkpoints.

_STATE_FILE = "trainer_state.json"  # the last file of a checkpoint to be written
_NUMBERED = re.compile(r"checkpoint-(\d+)")


class Checkpoint(NamedTuple):
    """The script's own checkpoint, from which the trainer resumes if no newer state is kept."""

    path: Any  # for `resume_from_checkpoint`
    step: int = 0
    cut: str = ""  # a newer one that the script has asked for, and that a fault has cut short


def whole_checkpoint(given: Any, output_dir: str) -> Checkpoint:
    """Returns the script's checkpoint or, if that is half written, the last whole one.

    `given` is the script's `resume_from_checkpoint`. Only the newest checkpoint is ever passed
    over.
    """
    if not given:
        return Checkpoint(given)
    folder = Path(output_dir) if given is True else Path(given).parent
    matches = filter(None, (_NUMBERED.fullmatch(path.name) for path in folder.glob("checkpoint-*")))
    paths = [folder / each[0] for each in sorted(matches, key=lambda each: -int(each[1]))]
    if not (paths and (given is True or Path(given) == paths[0])):
        return Checkpoint(given, 0 if given is True else _step_of(Path(given)) or 0)
    if (step := _step_of(paths[0])) is not None:
        return Checkpoint(given, step)
    whole = next((path for path in paths if _step_of(path) is not None), None)
    return Checkpoint(whole and str(whole), (_step_of(whole) or 0) if whole else 0, str(paths[0]))


def _step_of(checkpoint: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError, KeyError):  # it is half written
        return int(json.loads((checkpoint / _STATE_FILE).read_bytes())["global_step"])
    return None


class _SteeredStep(int):
    """A step number whose `//` and `%` return the kept epoch and the steps done in it.

    The trainer divides its step by an epoch's length to find its place. No plain number would do:
    after an epoch's last step, its evaluation and its end are still due.
    """

    place: EpochPlace

    def __floordiv__(self, length: int) -> int:
        return self.place.epoch

    def __mod__(self, length: int) -> int:
        return self.place.step - self.place.first_step


@contextlib.contextmanager
def empty_checkpoint(trainer: Any, place: Callable[[], EpochPlace]) -> Iterator[str]:
    """Yields a checkpoint from which the trainer loads nothing, but resumes at that place."""

    def state_at_place(*_: Any) -> Any:
        trainer.state.global_step = step = _SteeredStep(place().step)
        step.place = place()
        return trainer.state

    with contextlib.ExitStack() as stack:
        enter, module = stack.enter_context, sys.modules["transformers.trainer"]
        folder = enter(tempfile.TemporaryDirectory(dir=os.environ.get(variables.JOB_VARIABLE)))
        Path(folder, _STATE_FILE).touch()
        enter(wrapped(type(trainer.state), "load_from_json", state_at_place))
        enter(wrapped(trainer, "_load_from_checkpoint", _nothing))
        if trainer.is_deepspeed_enabled:  # only then is a missing file an error in these
            enter(wrapped(trainer, "_load_optimizer_and_scheduler", _nothing))
            enter(wrapped(module, "deepspeed_load_checkpoint", _nothing))
        enter(patch.object(trainer.args, "ignore_data_skip", False))
        yield folder


@contextlib.contextmanager
def in_same_trackers(
    trainer: Any, rows: trackers.Rows, patches: contextlib.ExitStack
) -> Iterator[None]:
    """Has the trainer's trackers log each row once, and TensorBoard go on in its earlier folder.

    Use it around `on_train_begin`, where TensorBoard's callback opens a folder named by the time.
    """
    contract.check(contract.TRANSFORMERS_LOGS)
    callbacks = trainer.callback_handler.callbacks
    for each in callbacks:
        if type(each).__module__.startswith("transformers.integrations"):
            patches.enter_context(
                contract.wrapped(contract.TRANSFORMERS_LOGS, each, "on_log", rows.once)
            )
    key = trackers.key_of_call("tensorboard")
    board = next((each for each in callbacks if getattr(each, "tb_writer", True) is None), None)
    if board and hasattr(board, "_SummaryWriter") and (folder := trackers.recall(key)):
        board.tb_writer = board._SummaryWriter(log_dir=folder)
        patches.enter_context(wrapped(board, "on_train_begin", _nothing))
    yield
    if board and board.tb_writer:
        board.tb_writer.flush()
        trackers.remember(key, os.fspath(board.tb_writer.file_writer.get_logdir()))


def _nothing(*_: Any, **__: Any) -> None:
    pass
