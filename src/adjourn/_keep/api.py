"""The public `keep()`, and the `State` that it returns.

This runs in a rank. It checks the arguments and leaves the work to `active.py`. Torch is imported
at the first call, so `import adjourn` does not need it.
"""

import os
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from adjourn._keep.active import ActiveState

T = TypeVar("T")


class State:
    """The training state that `keep()` has restored, and goes on keeping.

    Each plain value that `keep()` was given is an attribute, which you may assign.
    """

    __module__ = "adjourn"
    _active: "ActiveState"
    _names: frozenset[str] = frozenset()

    def __init__(self, active: "ActiveState", names: Iterable[str]) -> None:
        self._active, self._names = active, frozenset(names)
        weakref.finalize(self, active.on_dropped).atexit = False

    def __repr__(self) -> str:
        return f"<adjourn.State at step {self.step}>"

    def __getattr__(self, name: str) -> Any:
        if name not in self._names:
            raise AttributeError(f"keep() was given no plain value named {name}")
        return self._active.value(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._names:
            self._active.set_value(name, value)
        else:
            super().__setattr__(name, value)

    @property
    def step(self) -> int:
        """How many steps are committed, and so the number of the next.

        After a restart it may begin one lower, since the way to `commit()` leads through a step.
        """
        return self._active.step

    def commit(self) -> None:
        """End a step. Call it on every rank, straight after the step's last update."""
        self._active.commit()

    def resume(self, iterable: Iterable[T]) -> Iterable[T]:
        """Yield the items of `iterable`, and after a restart go on where this loop was.

        Use it in the head of every `for` loop around `commit()`, outside `enumerate`.
        """
        return self._active.resume(iterable)


def keep(
    *,
    step: int = 0,
    every: int | None = None,
    folder: str | os.PathLike[str] | None = None,
    **objects: Any,
) -> State:
    """Keep the script's training state across a restart, and restore it if there has been one.

    Call it on every rank, above the loop, after wrapping the model and after loading your own
    checkpoint, whose `step` you pass. It finds the models, optimizers, loaders and counters in the
    script's variables, so `objects` is for what you want to name or what it cannot find.

    Snapshots are taken as often as 1% of the time allows, or else at `every` so many steps.
    `folder` gets the state about every ten minutes and when the job ends without success, and the
    next job resumes from it.
    """
    import torch

    from adjourn._group import exceptions
    from adjourn._keep import variables
    from adjourn._keep.active import ActiveState
    from adjourn._keep.script import Script
    from adjourn._keep.start import Options

    if type(step) is not int or step < 0:
        raise ValueError(f"step= takes the number of steps done so far, not {step!r}")
    every, path = checked_options(every, folder)
    values = {}
    for name, each in list(objects.items()):
        has_state = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        if has_state or isinstance(each, torch.Generator):
            continue
        if not (variables.is_plain(each) or isinstance(each, torch.utils.data.DataLoader)):
            raise TypeError(
                f"keep() cannot keep {name}: a {type(each).__name__} is no plain value, and has no "
                "state_dict() and load_state_dict(). Give its class those, or leave it out for "
                "keep() to look into."
            )
        if hasattr(State, name):
            raise TypeError(f"State has a {name} of its own. Pass that value under another name.")
        values[name] = objects.pop(name)
    exceptions.has_used_library = True
    return State(ActiveState(Options(objects, values, step, every, path), Script()), values)


def checked_options(
    every: int | None, folder: str | os.PathLike[str] | None
) -> tuple[int | None, str]:
    """Returns `every` and the folder, with `--keep-every` and `--keep-folder` as their defaults.

    The folder is an absolute path, or empty if there is none.
    """
    from adjourn._control import variables

    if every is not None and (type(every) is not int or every < 1):
        raise ValueError(f"every= takes a number of steps of at least 1, not {every!r}")
    flags = variables.keep_config() or variables.KeepConfig()
    path = flags.folder if folder is None else os.path.abspath(os.path.expanduser(folder))
    return every or flags.every, path
