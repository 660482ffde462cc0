"""What a `Trainer` of transformers holds beside its model and optimizer, as parts of a note."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from adjourn._keep import serialize
from adjourn._keep.catalog import Refused
from adjourn._keep.epochs import Epoch
from adjourn._keep.script import Owner
from adjourn._keep.serialize import Note
from adjourn._keep.stateful import Stateful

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
    """The fields of a `Place`. A note of format 1 has only the first three."""
    if note is None:
        return None
    progress = serialize.loads(note["progress"], on_cpu=True)
    return [progress["state"]["global_step"], *progress["place"]]


def _is_the_scripts(callback: Any) -> bool:
    """The callbacks of transformers hold progress bars and trackers, which are one process's."""
    theirs = {
        k.__name__ for k in type(callback).__mro__ if k.__module__.startswith("transformers.")
    }
    return theirs <= {"TrainerCallback", "ExportableState"}


class TrainerState:
    def __init__(self, trainer: Any, epoch: Epoch) -> None:
        self._trainer, self._epoch = trainer, epoch
        self.to_log: dict[str, Any] = {}  # of the last step
        self.has_ended_epoch = False
        self._loss: Any = 0  # since the last log
        self.carried: Any = None  # the same from before a restart, until the trainer has it
        self._inputs: Any = None  # of the training step that runs
        self._counted: tuple[Any, Any] = None, 0  # those inputs, and their operations
        self._history = 0, serialize.dumps([])

    def objects(self) -> dict[str, Any]:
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
        trainer = self._trainer
        owners = {"trainer": Owner(vars(trainer), _KEPT_OTHERWISE)}
        owners["collator"] = Owner(getattr(trainer.data_collator, "__dict__", {}))
        for number, each in enumerate(filter(_is_the_scripts, trainer.callback_handler.callbacks)):
            owners[f"{type(each).__name__}{number or ''}"] = Owner(vars(each))
        return owners

    def follow_loss(self, loss: Any) -> None:
        """`loss` is the trainer's sum, which in some versions is a local variable of its loop."""
        if self.carried is not None:
            loss += self.carried
        self._loss, self.carried = loss, None

    def training_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._inputs = inputs
        loss = step(model, inputs, *args, **kwargs)
        carried, self.carried, self._inputs = self.carried, None, None
        return loss if carried is None else carried + loss

    def backward(self, backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        """A rank that is killed after this step's backward has then noted its whole loss."""
        self._loss = self._loss + loss.detach()
        return backward(loss, *args, **kwargs)

    def _get_flos(self) -> float:
        """With those of the step that runs, which the trainer counts only after its backward."""
        if (inputs := self._inputs) is None:
            return float(self._trainer.current_flos)
        self._counted = inputs, self._trainer.floating_point_ops(inputs)
        return float(self._trainer.current_flos + self._counted[1])

    def count_flos(self, count: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The count walks through the whole model, so the trainer gets the note's."""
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
