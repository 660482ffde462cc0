"""Keeps a drill's job away from the real run's trackers and from the Hugging Face Hub.

The `adjourn drill` command puts `variables()` into the job's environment. Each rank calls
`switch_off()` for what those do not stop.
"""

import concurrent.futures
from collections.abc import Callable
from pathlib import Path
from typing import Any

from adjourn._torch import patch

_HUB_WRITES = "create_commit", "upload_file", "upload_folder", "upload_large_folder"


def variables(scratch: Path) -> dict[str, str]:
    """Returns the environment variables that turn trackers off, or point them at local files."""
    return {
        "WANDB_MODE": "disabled",
        "COMET_MODE": "OFFLINE",
        "COMET_START_ONLINE": "0",
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch}/mlflow.db",
    }


def switch_off() -> None:
    """Disables W&B and the Hub's uploads in this process, as each is imported.

    A script may override W&B's mode itself, and `push_to_hub` would overwrite the real run's model.
    """
    patch.after_import("wandb", lambda module: patch.wrap(module, "init", _disabled))
    patch.after_import("huggingface_hub.hf_api", _guard_hub)


def _disabled(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return init(*args, **kwargs | {"mode": "disabled"})


def _guard_hub(module: Any) -> None:
    for owner in module.HfApi, module:  # the module's functions are methods that are bound already
        for name in filter(vars(owner).__contains__, _HUB_WRITES):
            patch.wrap(owner, name, _skip)


def _skip(*_: object, run_as_future: bool = False, **__: object) -> object:
    """Stands in for an upload, and does nothing."""
    done: concurrent.futures.Future[None] = concurrent.futures.Future()
    done.set_result(None)
    return done if run_as_future else None
