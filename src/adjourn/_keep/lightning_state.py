"""Names the objects of a Lightning fit for `keep()`, and keeps its callbacks and metrics.

The adapter in `adjourn/lightning.py` calls this in each rank, and keeps the loop and the data
itself.
"""

import copy
import inspect
from typing import Any

import torch

from adjourn._keep import deferred, serialize
from adjourn._keep.script import Owner
from adjourn._keep.stateful import Stateful
from adjourn._keep.variables import MOST_BYTES

_LOG_OPTIONS = "fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx"
_LOG_VALUES = "value", "cumulated_batch_size", "_forward_cache", "has_reset"
_TINY = 256  # characters of a text, and items of a dict: far below MOST_BYTES even together


def _is_tiny(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return bool(value.numel() == 1)
    if type(value) is str:
        return len(value) <= _TINY
    return value is None or type(value) in (bool, int, float)


def _is_large(value: Any) -> bool:
    """Whether its pickle has over MOST_BYTES. The usual values are judged without pickling them.

    This runs for every note, which pickles them again.
    """
    is_table = type(value) is dict and len(value) <= _TINY  # such as the best checkpoints' scores
    if all(map(_is_tiny, [*value, *value.values()] if is_table else [value])):
        return False
    try:
        serialize.dumps(value, limit=MOST_BYTES, read_device=deferred.placeholder)
    except serialize.TooLarge:
        return True
    return False


class FitState:
    """The state of one call of `Trainer.fit`, apart from its loop and its data."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._metrics: dict[str, Any] = {}  # as they were before this batch
        self._large: set[tuple[str, Any]] = set()  # in the callbacks' `state_dict`

    def objects(self) -> dict[str, Any]:
        """Returns the objects to pass to `keep()`, by name."""
        trainer, precision = self._trainer, self._trainer.precision_plugin
        objects = {"model": trainer.strategy.model, "scaler": getattr(precision, "scaler", None)}
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for name, things in ("optimizer", trainer.optimizers), ("scheduler", schedulers):
            objects |= {f"{name}{index or ''}": each for index, each in enumerate(things)}
        # Lightning's own plugins have no state but their scaler's, and wait for the GPU to read it.
        is_lightnings = "lightning" in type(precision).state_dict.__module__.partition(".")[0]
        if objects["scaler"] is None or not is_lightnings:
            objects["precision"] = Stateful(precision.state_dict, precision.load_state_dict, True)
        return objects | {"callbacks": Stateful(self._get_callbacks, self._set_callbacks, True)}

    def owners(self, package: Any, ours: type) -> dict[str, Owner]:
        """Returns the objects whose attributes are kept: the module, its metrics and the callbacks.

        What their `on_save_checkpoint` hooks read is included. `package` is the Lightning that the
        trainer is from, and `ours` is the class of our own callback, which is left out.
        """
        module = self._trainer.lightning_module
        theirs = {*vars(package.LightningModule()), "_hparams", "_hparams_initial"} - {"_modules"}
        of_process = ours, package.callbacks.ProgressBar, package.callbacks.Timer
        callbacks = (each for each in self._trainer.callbacks if not isinstance(each, of_process))
        things = {f"{type(each).__name__}{n or ''}": each for n, each in enumerate(callbacks)}
        owners = {"module": Owner(vars(module), frozenset(theirs))}
        owners |= {name: Owner(vars(each)) for name, each in things.items()}
        for name, each in module.named_modules(prefix="module"):
            if any(kind.__module__.startswith("torchmetrics.") for kind in type(each).__mro__):
                owners[name] = Owner(vars(each))
        # The hook itself may write files or run collectives, so we keep what it reads instead.
        for name, thing in (things | {"module": module}).items():
            hook = inspect.unwrap(type(thing).on_save_checkpoint)
            if inspect.isfunction(hook) and not hook.__module__.startswith(package.__name__):
                read, shared = {*hook.__code__.co_names}, hook.__globals__
                owners[f"{name}'s globals"] = Owner(shared, frozenset(shared.keys() - read))
                for key in sorted(read & vars(thing).keys() - theirs):
                    if type(inner := getattr(vars(thing)[key], "__dict__", None)) is dict:
                        owners[f"{name}.{key}"] = Owner(inner)
        return owners

    def begin_batch(self) -> None:
        self._metrics = dict(self._trainer._logger_connector._callback_metrics)

    def _get_callbacks(self) -> dict[str, Any]:
        """Returns the callbacks' states without large values, such as an average of the weights.

        Those are kept as attributes.
        """
        states = {each.state_key: each.state_dict() for each in self._trainer.callbacks}
        for name, state in states.items():
            for key, value in state.items():
                if (name, key) not in self._large and _is_large(value):
                    self._large.add((name, key))
        return {
            name: {key: each for key, each in state.items() if (name, key) not in self._large}
            for name, state in states.items()
        }

    def _set_callbacks(self, states: dict[str, Any]) -> None:
        for callback in self._trainer.callbacks:
            if state := states.get(callback.state_key):
                callback.load_state_dict(callback.state_dict() | copy.deepcopy(state))

    def get_metrics(self) -> dict[str, Any]:
        """Returns what `self.log` has gathered, which a callback or a scheduler may monitor."""
        logged = {
            key: {
                "options": {name: getattr(each.meta, name) for name in _LOG_OPTIONS},
                "reduce_fx": each.meta.reduce_fx.__name__,
                "rank_zero_only": each.meta.sync.rank_zero_only,
                "sync_dist": each.meta.sync.should,
                "metric": not each.is_tensor and each.meta.metric_attribute,
                "values": {
                    name: vars(each)[name]
                    for name in _LOG_VALUES
                    if name in vars(each) and (each.is_tensor or name != "value")
                },
            }
            for key, each in self._loop.epoch_loop._results.items()
            if each.meta.sync.group is None and not each.meta.enable_graph
        }
        return {"monitored": self._metrics, "logged": logged}

    def set_metrics(self, state: dict[str, Any]) -> None:
        """Logs each kept metric again, so that Lightning makes its record, and sets its values."""
        trainer, results = self._trainer, self._loop.epoch_loop._results
        trainer._logger_connector._callback_metrics.update(state["monitored"])
        for key, each in state["logged"].items():
            path = each.get("metric") or None
            results.pop(key, None)
            results.log(
                **each["options"],
                value=trainer.lightning_module.get_submodule(path)
                if path
                else each["values"]["value"],
                metric_attribute=path,
                reduce_fx=each["reduce_fx"],
                rank_zero_only=each["rank_zero_only"],
                sync_dist_fn=trainer.strategy.reduce,
                batch_size=1,
            )
            results[key].meta.sync.should = each[
                "sync_dist"
            ]  # set late, or `log` would synchronise
            vars(results[key]).update(each["values"])
