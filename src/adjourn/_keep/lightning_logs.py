"""Makes Lightning's loggers and checkpoints go on in their version folder after a restart.

A script may ask a logger for its folder long before `fit()`, so this wraps the loggers' classes.
It imports neither torch nor Lightning.
"""

import contextlib
import csv
import functools
from collections.abc import Callable, Iterator
from typing import Any

from adjourn._keep import trackers
from adjourn._torch import patch

_PACKAGES = "lightning.fabric", "lightning_fabric", "lightning.pytorch", "pytorch_lightning"


@functools.cache
def follow() -> None:
    for package in _PACKAGES:
        for module in "csv_logs", "tensorboard":
            patch.after_import(f"{package}.loggers.{module}", _wrap)
        patch.after_import(f"{package}.cli", _wrap_command_line)


def _wrap(module: Any) -> None:
    wrappers: dict[str, Callable[..., Any]] = {
        "_get_next_version": _same_version,
        "_check_log_dir_exists": _same_file,
    }
    for kind in [*vars(module).values()]:
        if isinstance(kind, type) and kind.__module__ == module.__name__:
            for name in wrappers.keys() & vars(kind).keys():
                patch.wrap(kind, name, wrappers[name])


def _wrap_command_line(module: Any) -> None:
    if hasattr(module, "SaveConfigCallback"):
        patch.wrap(module.SaveConfigCallback, "setup", _same_config)


def _same_config(save: Callable[..., None], callback: Any, *args: Any, **kwargs: Any) -> None:
    """LightningCLI refuses a folder that has a `config.yaml`, even if this job has written it."""
    key = trackers.key_of_call("config")
    callback.overwrite |= bool(trackers.recall(key))
    save(callback, *args, **kwargs)
    trackers.remember(key, True)


def _same_version(choose: Callable[[Any], int], logger: Any) -> Any:
    return trackers.as_before(f"version in {logger.root_dir}", lambda: choose(logger))


def _same_file(delete_rows: Callable[[Any], None], writer: Any) -> None:
    """A new CSV writer deletes the file that it finds. After a restart, that holds our rows."""
    key = trackers.key_of_call(writer.metrics_file_path)
    if not trackers.recall(key):
        delete_rows(writer)
        trackers.remember(key, True)
    elif writer._fs.isfile(writer.metrics_file_path):
        with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])


@contextlib.contextmanager
def written_once(trainer: Any, rows: trackers.Rows) -> Iterator[None]:
    """A collective. What a restart repeats adds no row, and no checkpoint with a `-v1` name."""
    key = trackers.key_of_call("checkpoints")
    names = trackers.recall(key) or {}  # each with the commit after which its file was begun
    again = trainer.strategy.broadcast([name for name in names if names[name] >= rows.step])

    def exists(ask: Callable[..., bool], path: Any, *args: Any, **kwargs: Any) -> bool:
        if str(path) in again:
            again.remove(str(path))
        elif ask(path, *args, **kwargs):
            return True
        names[str(path)] = rows.step
        trackers.remember(key, names)
        return False

    def log(logger: Any, own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        def flushed() -> None:
            own(*args, **kwargs)
            logger.save()

        rows.once(flushed)

    with contextlib.ExitStack() as stack:
        for callback in trainer.checkpoint_callbacks:
            stack.enter_context(patch.wrapped(callback, "file_exists", exists))
        for each in trainer.loggers:
            stack.enter_context(patch.wrapped(each, "log_metrics", functools.partial(log, each)))
        yield
