"""Steers a `Trainer` of transformers as it begins again: its checkpoint, and its trackers."""

import contextlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from adjourn._control import variables
from adjourn._keep import trackers
from adjourn._keep.epochs import Place
from adjourn._torch.patch import wrapped

_STATE_FILE = "trainer_state.json"  # which is written last
_NUMBERED = re.compile(r"checkpoint-(\d+)")


class Checkpoint(NamedTuple):
    path: Any  # for `resume_from_checkpoint`
    step: int = 0
    cut: str = ""  # a newer one that the script has asked for, and that a fault has cut short


def whole_checkpoint(given: Any, output_dir: str) -> Checkpoint:
    """The script's own checkpoint. If that is its newest and is half written, the one before."""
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


class _Step(int):
    """The trainer divides its step by an epoch's length to find its place. This gives it ours.

    No number would do: after an epoch's last step, its evaluation and its end are still due.
    """

    place: Place

    def __floordiv__(self, length: int) -> int:
        return self.place.epoch

    def __mod__(self, length: int) -> int:
        return self.place.step - self.place.first_step


@contextlib.contextmanager
def empty_checkpoint(trainer: Any, place: Callable[[], Place]) -> Iterator[str]:
    """A checkpoint from which the trainer loads nothing, but goes to that place in its loop."""

    def state_at_place(*_: Any) -> Any:
        trainer.state.global_step = step = _Step(place().step)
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
    """Around `on_train_begin`, where TensorBoard's callback opens a folder named by the time."""
    callbacks = trainer.callback_handler.callbacks
    for each in callbacks:
        if type(each).__module__.startswith("transformers.integrations"):
            patches.enter_context(wrapped(each, "on_log", rows.once))
    key = trackers.key_of_call("tensorboard")
    board = next((each for each in callbacks if getattr(each, "tb_writer", True) is None), None)
    if board and (folder := trackers.recall(key)):
        board.tb_writer = board._SummaryWriter(log_dir=folder)
        patches.enter_context(wrapped(board, "on_train_begin", _nothing))
    yield
    if board and board.tb_writer:
        board.tb_writer.flush()
        trackers.remember(key, os.fspath(board.tb_writer.file_writer.get_logdir()))


def _nothing(*_: Any, **__: Any) -> None:
    pass
