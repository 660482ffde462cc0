"""`adjourn run --keep` in a rank: wraps each framework's trainer as its module is imported.

The adapters are imported only once a training begins, so that a job without one loads nothing more.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from adjourn._control import variables
from adjourn._control.variables import KeepConfig
from adjourn._model import codec
from adjourn._torch import patch


@functools.cache
def install() -> None:
    if (config := codec.decode(KeepConfig, os.environ.get(variables.KEEP_VARIABLE, ""))) is None:
        return
    from adjourn._keep import lightning_logs, trackers, wandb_runs

    def train(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from adjourn import transformers

        return transformers.kept(_request(config), own, *args, **kwargs)

    def fit(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from adjourn import lightning

        return lightning.kept(_request(config), own, *args, **kwargs)

    trackers.folder_of_flag = config.folder
    wandb_runs.follow()
    lightning_logs.follow()
    for module, method in variables.TRAINERS.items():
        around = train if method == "train" else fit
        patch.after_import(module, functools.partial(_wrap, method=method, around=around))


def _wrap(module: Any, method: str, around: Callable[..., Any]) -> None:
    if hasattr(getattr(module, "Trainer", None), method):  # or the launcher will say so
        patch.wrap(module.Trainer, method, around)


def _request(config: KeepConfig) -> Any:
    from adjourn._keep.adapter import Request

    return Request(config.every, config.folder or None, is_flag=True)
