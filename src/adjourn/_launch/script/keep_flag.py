"""`adjourn run --keep` in a rank: wraps each framework's trainer as its module is imported.

The adapters are imported only once a training begins, so that a job without one loads nothing more.
"""

import functools
from collections.abc import Callable
from typing import Any

from adjourn._control import variables
from adjourn._torch import patch


@functools.cache
def install() -> None:
    if variables.keep_config() is None:
        return
    from adjourn._keep import trackers

    def train(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from adjourn import transformers
        from adjourn._keep.adapter import KeepRequest

        return transformers.kept(KeepRequest(is_flag=True), own, *args, **kwargs)

    def fit(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from adjourn import lightning

        return lightning.kept(own, *args, **kwargs)

    trackers.follow_wandb()
    trackers.follow_lightning_logs()
    for module, method in variables.TRAINERS.items():
        around = train if method == "train" else fit
        patch.after_import(module, functools.partial(_wrap, method=method, around=around))


def _wrap(module: Any, method: str, around: Callable[..., Any]) -> None:
    if hasattr(getattr(module, "Trainer", None), method):  # or the launcher will say so
        patch.wrap(module.Trainer, method, around)
