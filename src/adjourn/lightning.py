"""`keep()` for Lightning's `Trainer`: `Trainer(callbacks=[Keep()])`.

Lightning's own way to resume leaves out a validation that was due, and draws other random numbers.
So a resumed fit enters the kept epoch as if it were new. In place of its first batch, we put the
loop where the commit found it, and Lightning goes on from there.
"""

import contextlib
import copy
import functools
import importlib.util
import operator
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from adjourn._keep import rank_state
from adjourn._keep.api import State, keep
from adjourn._keep.context import RankContext
from adjourn._keep.loaders import Position
from adjourn._keep.stateful import Stateful
from adjourn._model.cause import AdjournError

if "lightning" in sys.modules or (
    "pytorch_lightning" not in sys.modules and importlib.util.find_spec("lightning")
):
    import lightning.pytorch as pl
else:
    import pytorch_lightning as pl  # type: ignore[no-redef, unused-ignore]

__all__ = ["Keep"]

_NEEDED = (  # of the trainer
    "fit_loop._load_combined_loader_states",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._data_fetcher",
    "fit_loop.on_iteration_done",
    "fit_loop.epoch_loop.advance",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._results",
    "_logger_connector._callback_metrics",
)
_LOG_OPTIONS = "fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx"
_LOG_VALUES = "value", "cumulated_batch_size", "_forward_cache", "has_reset"


class Keep(pl.Callback):  # type: ignore[misc]
    """Keeps the state of a fit across a restart. `every` and `folder` are those of `keep()`."""

    def __init__(
        self, every: int | None = None, folder: str | os.PathLike[str] | None = None
    ) -> None:
        self._every, self._folder = every, folder
        self._fit: _Fit | None = None
        self._surplus = 0  # of `global_step` over the commits, if a batch has several updates

    def state_dict(self) -> dict[str, int]:
        return {"surplus": self._surplus} if self._surplus else {}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._surplus = state_dict["surplus"]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._fit = _Fit(trainer, self)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        assert self._fit
        step = max(trainer.global_step - self._surplus, 0)
        self._fit.start(functools.partial(keep, step=step, every=self._every, folder=self._folder))

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._fit and not self._fit.commits_late:
            self._fit.commit()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self.teardown()

    def teardown(self, *_: Any, **__: Any) -> None:
        """The state is still kept, for a failure after the fit."""
        if self._fit:
            self._fit.patches.close()


class _Fit:
    def __init__(self, trainer: Any, callback: Keep) -> None:
        try:
            operator.attrgetter(*_NEEDED)(trainer)
        except AttributeError as error:
            raise AdjournError(
                f"Keep does not work with Lightning {pl.__version__} ({error}). It works with 2.6."
            ) from None
        if "deepspeed" in type(trainer.strategy).__name__.lower():
            raise AdjournError("Keep cannot keep DeepSpeed's state. Use Lightning's checkpoints.")
        self._trainer, self._callback, self._loop = trainer, callback, trainer.fit_loop
        self._position = Position([])
        self._state: State | None = None
        self._kept: dict[str, Any] = {}
        self._metrics: dict[str, Any] = {}  # as they were before this batch
        self._set_again: Callable[[], None] | None = None  # until the loop is resumed
        # The module's hook runs after all callbacks, and often updates an average of the weights.
        own_hook = type(trainer.lightning_module).on_train_batch_end
        self.commits_late = own_hook is not pl.LightningModule.on_train_batch_end
        self.patches = contextlib.ExitStack()
        self._wrap(self._loop, "_load_combined_loader_states", self._on_new_loader)
        self._wrap(self._loop.epoch_loop, "advance", self._advance)
        if (fetcher := self._loop._data_fetcher) and self._loop._combined_loader is not None:
            self._on_new_loader(lambda: None)  # a data module has asked for the number of steps
            self._position.begin()
            fetcher.iterator = self._position.follow(fetcher.iterator)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        wrapped = functools.partial(wrapper, getattr(owner, name))
        self.patches.enter_context(patch.object(owner, name, wrapped))

    def _on_new_loader(self, load_states: Callable[[], None]) -> None:
        """The last moment before Lightning makes the first iterator."""
        load_states()
        combined, position = self._loop._combined_loader, self._position
        position.loaders, kind = combined.flattened, type(combined)
        self._start_epoch = start = functools.partial(kind.__iter__, combined)

        def iterate(_: Any) -> Iterator[Any]:
            position.begin()
            return position.follow(start())

        # `iter` looks at the class alone, and Lightning goes on with this very object.
        combined.__class__ = type(kind.__name__, (kind,), {"__iter__": iterate})
        self.patches.callback(setattr, combined, "__class__", kind)

    def start(self, keep: Callable[..., State]) -> None:
        trainer, loop = self._trainer, self._loop
        objects = {"model": trainer.strategy.model, "precision": trainer.precision_plugin}
        objects["scaler"] = getattr(trainer.precision_plugin, "scaler", None)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for name, things in ("optimizer", trainer.optimizers), ("scheduler", schedulers):
            objects |= {f"{name}{index or ''}": each for index, each in enumerate(things)}
        for name, get, is_shared in (
            ("loop", self._get_loop, True),
            ("callbacks", self._get_callbacks, True),
            ("metrics", self._get_metrics, True),
            ("data", self._get_data, False),
        ):
            objects[name] = Stateful(
                get, functools.partial(self._kept.__setitem__, name), is_shared
            )
        self._state = keep(**objects)
        self._global_step = trainer.global_step
        for each in *trainer.callbacks, trainer.lightning_module:
            hook = type(each).on_save_checkpoint
            if hook not in (pl.Callback.on_save_checkpoint, pl.LightningModule.on_save_checkpoint):
                RankContext().warn(f"what {hook.__qualname__}() adds to a checkpoint is not kept")
        if "loop" in self._kept:
            self._set_again = rank_state.setting_again(objects, [trainer.strategy.root_device])
            for each in loop, loop.epoch_loop, loop.epoch_loop.val_loop:
                each.on_iteration_done()  # forgets that `ckpt_path` was being resumed
            loop.epoch_progress.load_state_dict(self._kept["loop"]["progress"]["epoch_progress"])
            for tracker in loop.epoch_progress.total, loop.epoch_progress.current:
                tracker.ready, tracker.started = tracker.ready - 1, tracker.started - 1
            self._set_callbacks()

    def commit(self) -> None:
        if self._state and self._trainer.global_step != self._global_step:
            self._global_step = self._trainer.global_step
            self._callback._surplus = self._global_step - self._state.step - 1
            self._state.commit()

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if self._set_again:
            return self._resume(fetcher, self._set_again)
        self._metrics = dict(self._trainer._logger_connector._callback_metrics)
        advance(fetcher)
        self.commit()

    def _progress(self) -> dict[str, Any]:
        inner = self._loop.epoch_loop
        return {
            "epoch_progress": self._loop.epoch_progress,
            "batch_progress": inner.batch_progress,
            "scheduler_progress": inner.scheduler_progress,
            "optim_progress": inner.automatic_optimization.optim_progress,
            "optim_step_progress": inner.manual_optimization.optim_step_progress,
            "val_progress": inner.val_loop.batch_progress,
        }

    def _get_loop(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "progress": {name: each.state_dict() for name, each in self._progress().items()},
            "stepped": self._loop.epoch_loop._batches_that_stepped,
            "reloaded": self._loop._last_train_dl_reload_epoch,
            "should_stop": trainer.should_stop,
            "syncs_buffers": getattr(trainer.strategy.model, "require_forward_param_sync", None),
        }

    def _get_callbacks(self) -> dict[str, Any]:
        return {each.state_key: each.state_dict() for each in self._trainer.callbacks}

    def _set_callbacks(self) -> None:
        for callback in self._trainer.callbacks:
            if state := self._kept.get("callbacks", {}).get(callback.state_key):
                callback.load_state_dict(copy.deepcopy(state))

    def _get_metrics(self) -> dict[str, Any]:
        """What `self.log` has gathered, which a callback or a scheduler may monitor."""
        logged = {
            key: {
                "options": {name: getattr(each.meta, name) for name in _LOG_OPTIONS},
                "reduce_fx": each.meta.reduce_fx.__name__,
                "rank_zero_only": each.meta.sync.rank_zero_only,
                "sync_dist": each.meta.sync.should,
                "values": {name: vars(each)[name] for name in _LOG_VALUES if name in vars(each)},
            }
            for key, each in self._loop.epoch_loop._results.items()
            if each.is_tensor and each.meta.sync.group is None and not each.meta.enable_graph
        }
        return {"monitored": self._metrics, "logged": logged}

    def _set_metrics(self, state: dict[str, Any]) -> None:
        trainer, results = self._trainer, self._loop.epoch_loop._results
        trainer._logger_connector._callback_metrics.update(state["monitored"])
        for key, each in state["logged"].items():
            results.pop(key, None)
            results.log(
                **each["options"],
                value=each["values"]["value"],
                reduce_fx=each["reduce_fx"],
                rank_zero_only=each["rank_zero_only"],
                sync_dist_fn=trainer.strategy.reduce,
                batch_size=1,
            )
            results[key].meta.sync.should = each["sync_dist"]  # only now, or that was a collective
            vars(results[key]).update(each["values"])

    def _get_data(self) -> dict[str, Any]:
        fetcher, module = self._loop._data_fetcher, self._trainer.datamodule
        return self._position.get() | {
            "fetcher": fetcher and [fetcher.fetched, fetcher.done],
            "has_read_ahead": bool(getattr(fetcher, "batches", None)),
            "module": module and module.state_dict(),
        }

    def _set_data(self, state: dict[str, Any], fetcher: Any) -> None:
        if state["module"]:
            self._trainer.datamodule.load_state_dict(state["module"])
        self._position.load(state)
        fetcher.iterator, last = self._position.resume(self._start_epoch)
        fetcher.fetched, fetcher.done = state["fetcher"]
        fetcher.batches = last if state["has_read_ahead"] else []

    def _resume(self, fetcher: Any, set_again: Callable[[], None]) -> None:
        """The hooks for the start of the fit and of the epoch have run, and are overruled here."""
        trainer, inner, kept = self._trainer, self._loop.epoch_loop, self._kept["loop"]
        self._set_again = None
        for name, each in self._progress().items():
            each.load_state_dict(kept["progress"][name])
        self._global_step, trainer.should_stop = trainer.global_step, kept["should_stop"]
        inner._batches_that_stepped = kept["stepped"]
        self._loop._last_train_dl_reload_epoch = kept["reloaded"]
        if kept["syncs_buffers"] is not None:  # the sanity check has changed it
            trainer.strategy.model.require_forward_param_sync = kept["syncs_buffers"]
        self._set_callbacks()
        if "metrics" in self._kept:
            self._set_metrics(self._kept["metrics"])
        if "data" in self._kept:
            self._set_data(self._kept["data"], fetcher)
        else:  # another world size, so the rest of this epoch comes from its start
            batches, length = inner.batch_progress, fetcher.length
            if length and (batches.is_last_batch or batches.current.ready >= length):
                batches.current.increment_by(length - batches.current.ready)  # so it validates
                batches.is_last_batch = True
            fetcher.fetched += batches.current.ready
        set_again()
        # What Lightning does for a batch after the commit.
        trainer._logger_connector.on_batch_start(None)
        if inner.batch_progress.current.completed < inner.batch_progress.current.processed:
            for each in trainer.checkpoint_callbacks:
                each.on_train_batch_end(
                    trainer, trainer.lightning_module, None, None, inner.batch_idx
                )
            inner.batch_progress.increment_completed()
        trainer._logger_connector.on_batch_end()
