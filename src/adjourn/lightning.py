"""`keep()` for Lightning's `Trainer`: `Trainer(callbacks=[Keep()])`, or `adjourn run --keep`.

This runs in each rank's main thread. Lightning's own way to resume leaves out a validation that was
due, and draws other random numbers. So a resumed fit enters the kept epoch as if it were new. In
place of its first batch, we put the loop where the state was taken, and Lightning goes on from
there.
"""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from adjourn._control import variables
from adjourn._keep import adapter, trackers
from adjourn._keep.adapter import Adapter, TrainerOptions
from adjourn._keep.lightning_state import FitState
from adjourn._keep.loaders import LoaderPosition
from adjourn._keep.stateful import Stateful
from adjourn._torch import contract
from adjourn._torch.patch import wrapped

if "lightning" in sys.modules or (
    "pytorch_lightning" not in sys.modules and importlib.util.find_spec("lightning")
):
    import lightning.pytorch as pl
else:
    import pytorch_lightning as pl  # type: ignore[no-redef, unused-ignore]

__all__ = ["Keep"]

trackers.follow_lightning_logs()
trackers.follow_wandb()


class _Hooks:
    """The hooks of `Keep`, without a base class.

    Lightning exists under two package names. Under `--keep`, the callback takes its base class from
    the package that the trainer is from.
    """

    _request = TrainerOptions()
    _fit: "_Fit | None" = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if reason := _obstacle(trainer) or adapter.obstacle(trainer.world_size, self._request):
            return adapter.decline(reason, self._request)
        # The commit follows each callback that may change the state, and precedes the checkpoints.
        last = [self, *trainer.checkpoint_callbacks]
        trainer.callbacks = [each for each in trainer.callbacks if each not in last] + last
        contract.check(_in_its_package(contract.LIGHTNING_LOGS, trainer))
        self._fit = _Fit(trainer, self._request)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._fit and not self._fit.commits_late:
            self._fit.commit()

    def on_exception(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._fit and self._fit.keeper and self._fit.keeper.is_stopping():
            # Every rank would copy its model and optimizers to the CPU, and then exit.
            trainer.strategy.teardown = lambda: None
        self.teardown()

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._fit:
            self._fit.patches.close()
        self._fit = None


class Keep(_Hooks, pl.Callback):  # type: ignore[misc]
    """Keeps the state of a fit across a restart. `every` and `folder` are those of `keep()`."""

    def __init__(
        self, every: int | None = None, folder: str | os.PathLike[str] | None = None
    ) -> None:
        self._request = TrainerOptions(every, folder)


def kept(own: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `Trainer.fit` for `--keep`, and adds the callback for the length of that call."""
    request = TrainerOptions(is_flag=True)
    if any(isinstance(each, _Hooks) for each in trainer.callbacks):
        return own(trainer, *args, **kwargs)
    if hasattr(getattr(trainer.strategy, "launcher", None), "_start_method"):
        adapter.decline("its strategy starts processes of its own", request)
        return own(trainer, *args, **kwargs)
    callback = type("Keep", (_Hooks, _package_of(trainer).Callback), {"_request": request})()
    trainer.callbacks = [*trainer.callbacks, callback]
    try:
        return own(trainer, *args, **kwargs)
    finally:
        trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


def _package_of(trainer: Any) -> Any:
    """Returns `lightning.pytorch` or `pytorch_lightning`, whichever the trainer is from."""
    is_old = any(each.__module__.startswith("pytorch_lightning.") for each in type(trainer).__mro__)
    return sys.modules["pytorch_lightning" if is_old else "lightning.pytorch"]


def _in_its_package(feature: contract.Feature, trainer: Any) -> contract.Feature:
    is_old = _package_of(trainer).__name__ == "pytorch_lightning"
    return contract.for_pytorch_lightning(feature) if is_old else feature


def _obstacle(trainer: Any) -> str:
    """Returns why this trainer's state cannot be kept, or an empty text if it can."""
    if lack := contract.obstacle(_in_its_package(contract.LIGHTNING, trainer), live=trainer):
        return lack
    if sum(isinstance(each, _Hooks) for each in trainer.callbacks) > 1:
        return "it has another Keep callback"
    is_deepspeed = "deepspeed" in type(trainer.strategy).__name__.lower()
    return "it uses DeepSpeed under Lightning" if is_deepspeed else ""


class _Fit:
    """One call of `Trainer.fit`, whose loop stays wrapped until `patches` is closed.

    A method that wraps one of Lightning's gets that one as its first argument.
    """

    def __init__(self, trainer: Any, request: TrainerOptions) -> None:
        self._trainer, self._request, self._loop = trainer, request, trainer.fit_loop
        self.keeper: Adapter | None = None
        self._position = LoaderPosition([])
        self._kept: dict[str, Any] = {}  # the restored parts, until the loop is resumed
        self._state = FitState(trainer)
        self._committed: Any = None  # `_work()` at the commit, until the next batch
        self._is_turn = False
        # The module's hook runs after all callbacks, and often updates an average of the weights.
        own_hook = type(trainer.lightning_module).on_train_batch_end
        self.commits_late = own_hook is not _package_of(trainer).LightningModule.on_train_batch_end
        self.patches = contextlib.ExitStack()
        self._wrap(self._loop, "_load_combined_loader_states", self._on_new_loader)
        self._wrap(trainer.strategy, "on_train_start", self._start)
        on_sigterm = _in_its_package(contract.LIGHTNING_SIGTERM, trainer)
        if variables.own_config() and contract.check(on_sigterm, live=trainer):
            self._wrap(trainer._signal_connector, "_sigterm_notifier_fn", self._on_sigterm)
        if (fetcher := self._loop._data_fetcher) and self._loop._combined_loader is not None:
            self._on_new_loader(lambda: None)  # a data module has asked for the number of steps
            self._position.begin()
            fetcher.iterator = self._position.follow(fetcher.iterator)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self.patches.enter_context(wrapped(owner, name, wrapper))

    def _on_sigterm(self, *_: Any) -> None:
        """Has Lightning stop after this batch, without the broadcast in its own handler.

        That would meet whichever collective the other ranks are in. The launcher tells all ranks.
        """
        self._trainer._signal_connector.received_sigterm = True

    def _on_new_loader(self, load_states: Callable[[], None]) -> None:
        """Follows a new training loader, just before Lightning makes its first iterator."""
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

    def _start(self, start: Callable[[], None]) -> None:
        """Starts `keep()`, after all other hooks for the start of the training.

        If it restores a state, the loop is set back to the start of the kept epoch.
        """
        start()
        trainer, loop = self._trainer, self._loop
        if not any(isinstance(each, _Hooks) for each in trainer.callbacks):
            return  # the tuner has put the callbacks aside, for a few steps that it will undo
        # A batch with several updates is one step.
        step = min(trainer.global_step, loop.epoch_loop._batches_that_stepped + 1)
        self.keeper = keeper = Adapter(self._request, step, trainer.strategy.root_device)
        self.patches.enter_context(keeper.during_training(trainer))
        objects = self._state.objects()
        for name, get, is_shared in (
            ("loop", self._get_loop, True),
            ("metrics", self._state.get_metrics, True),
            ("data", self._get_data, False),
        ):
            set_later = functools.partial(self._kept.__setitem__, name)
            objects[name] = Stateful(get, set_later, is_shared)
        self._global_step = trainer.global_step
        if keeper.start(objects, self._state.owners(_package_of(trainer), _Hooks)):
            for each in loop, loop.epoch_loop, loop.epoch_loop.val_loop:
                each.on_iteration_done()  # forgets that `ckpt_path` was being resumed
            loop.epoch_progress.load_state_dict(self._kept["loop"]["progress"]["epoch_progress"])
            for tracker in loop.epoch_progress.total, loop.epoch_progress.current:
                tracker.ready, tracker.started = tracker.ready - 1, tracker.started - 1
        self._wrap(loop.epoch_loop, "advance", self._advance)
        self._wrap(loop, "on_run_end", self._end)
        self.patches.enter_context(trackers.written_once(trainer, keeper.rows))

    def _end(self, end: Callable[[], None]) -> None:
        """Finishes `keep()` before the last hooks, which may put an average in the model."""
        assert self.keeper
        self.keeper.finish()
        end()

    def _work(self) -> list[Any]:
        """Returns a value that changes with each epoch's end, validation and checkpoint."""
        trainer, validation = self._trainer, self._loop.epoch_loop.val_loop.batch_progress
        saves = (getattr(c, "_last_global_step_saved", 0) for c in trainer.checkpoint_callbacks)
        return [trainer.current_epoch, validation.total.ready, *saves]

    def commit(self) -> None:
        """Commits the step, if an optimizer has stepped since the last commit."""
        if self.keeper and self._trainer.global_step != self._global_step:
            self._global_step, self._committed = self._trainer.global_step, self._work()
            self.keeper.commit()

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        """Wraps one batch. The first call after a restore resumes the loop instead."""
        assert self.keeper
        if self._kept and not self._resume(fetcher):
            return
        self._state.begin_batch()
        if self._committed not in (None, self._work()):  # so a restart does not repeat that work
            self._is_turn = True
            self.keeper.turn()
        self._committed, self._is_turn = None, False
        advance(fetcher)
        self.commit()

    def _progress(self) -> dict[str, Any]:
        """Returns Lightning's progress counters, by their names in the kept state."""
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
        return {
            "progress": {name: each.state_dict() for name, each in self._progress().items()},
            "stepped": self._loop.epoch_loop._batches_that_stepped,
            "reloaded": self._loop._last_train_dl_reload_epoch,
            "should_stop": self._trainer.should_stop,
            "is_turn": self._is_turn,
        }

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

    def _resume(self, fetcher: Any) -> bool:
        """Puts the loop at the kept place, whatever the hooks for the epoch's start have done.

        Returns True if a batch begins there. Otherwise it finishes the kept batch as Lightning
        would, and a validation may follow.
        """
        assert self.keeper
        trainer, inner, kept = self._trainer, self._loop.epoch_loop, self._kept["loop"]
        for name, each in self._progress().items():
            each.load_state_dict(kept["progress"][name])
        self._global_step, trainer.should_stop = trainer.global_step, kept["should_stop"]
        inner._batches_that_stepped = kept["stepped"]
        self._loop._last_train_dl_reload_epoch = kept["reloaded"]
        if "metrics" in self._kept:
            self._state.set_metrics(self._kept["metrics"])
        if "data" in self._kept:
            self._set_data(self._kept["data"], fetcher)
        else:  # another world size, so the rest of this epoch comes from its start
            batches, length = inner.batch_progress, fetcher.length
            if length and (batches.is_last_batch or batches.current.ready >= length):
                batches.current.increment_by(length - batches.current.ready)  # so it validates
                batches.is_last_batch = True
            fetcher.fetched += batches.current.ready
        self.keeper.arrive()
        self._kept.clear()
        if kept.get("is_turn") and not inner.batch_progress.is_last_batch:
            return True
        # What Lightning does for a batch after the commit.
        self._committed, logs = self._work(), trainer._logger_connector
        logs.on_batch_start(None)
        batches = inner.batch_progress.current
        if is_due := batches.completed < batches.processed:
            for each in trainer.checkpoint_callbacks:
                each.on_train_batch_end(
                    trainer, trainer.lightning_module, None, None, inner.batch_idx
                )
            inner.batch_progress.increment_completed()
        logs.on_batch_end()
        if is_due:
            logs.update_train_step_metrics()
        return False
