"""Stops the two uploads that a variable in the environment does not switch off."""

from collections.abc import Callable
from typing import Any, NoReturn

from adjourn._torch import patch


def _disabled(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return init(*args, **kwargs | {"mode": "disabled"})


def _refuse(*_: object, **__: object) -> NoReturn:
    raise PermissionError("adjourn drill uploads nothing to the Hugging Face Hub")


def switch_off() -> None:
    """A `Trainer` with `push_to_hub` uploads each checkpoint, over the real run's."""
    patch.after_import("wandb", lambda module: patch.wrap(module, "init", _disabled))
    patch.after_import("huggingface_hub.hf_api", _guard_hub)


def _guard_hub(module: Any) -> None:
    # The module's own functions are methods that were bound as it was imported.
    for owner in module.HfApi, module:
        patch.wrap(owner, "create_commit", _refuse)
