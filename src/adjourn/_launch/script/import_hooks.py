"""Installs what `--keep` and `adjourn drill` add to a rank, as the script imports its libraries.

The adapters for the trainers are imported only once a training begins, so that a job without one
loads nothing more.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from adjourn._control import variables
from adjourn._launch import registry
from adjourn._os import threads
from adjourn._torch import patch


@functools.cache
def install_keep() -> None:
    """Under `--keep`, wraps the Trainers of transformers and Lightning once they are imported."""
    if variables.keep_config() is None:
        return
    from adjourn._keep import trackers

    def train(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from adjourn import transformers
        from adjourn._keep.adapter import TrainerOptions

        return transformers.kept(TrainerOptions(is_flag=True), own, *args, **kwargs)

    def fit(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from adjourn import lightning

        return lightning.kept(own, *args, **kwargs)

    trackers.follow_wandb()
    trackers.follow_lightning_logs()
    for module, method in variables.TRAINERS.items():
        around = train if method == "train" else fit
        patch.after_import(module, functools.partial(_wrap_trainer, method=method, around=around))


def _wrap_trainer(module: Any, method: str, around: Callable[..., Any]) -> None:
    if hasattr(getattr(module, "Trainer", None), method):  # if not, the launcher warns of it
        patch.wrap(module.Trainer, method, around)


_STANDBYS_START_SECONDS = 3.0  # if none is listed by then, the job has none


@functools.cache
def install_drill() -> None:
    """Under `adjourn drill`, installs the drill's probe as soon as torch is imported."""
    if variables.DRILL_VARIABLE in os.environ:
        patch.after_import("torch", _install_probe)


def _install_probe(torch: Any) -> None:
    from adjourn._model import codec
    from adjourn._probe import probe, records, uploads

    if config := codec.decode(records.DrillConfig, os.environ[variables.DRILL_VARIABLE]):
        uploads.switch_off()
        probe.Probe(config, _wait_for_standbys).install()


def _wait_for_standbys(seconds: float) -> None:
    """Waits until the job's standbys are ready, if it has any, before a drill injects a fault.

    A real job's faults are hours apart, so its standbys are ready when one comes.
    """
    listed = functools.partial(registry.read_standbys, os.environ[variables.JOB_VARIABLE])
    if threads.poll(listed, min(seconds, _STANDBYS_START_SECONDS)):
        threads.poll(lambda: all(each.is_ready for each in listed()), seconds)
