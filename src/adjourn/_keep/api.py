"""`keep()` and the handle that it gives. Torch is imported on the first call."""

import os
import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adjourn._keep.current import Current


class State:
    """The training state that `keep()` has restored, and goes on keeping."""

    __module__ = "adjourn"

    def __init__(self, current: "Current") -> None:
        self._current = current
        weakref.finalize(self, current.on_dropped).atexit = False

    def __repr__(self) -> str:
        return f"<adjourn.State at step {self.step}>"

    @property
    def step(self) -> int:
        """How many steps are committed, and so the number of the next."""
        return self._current.step

    def commit(self) -> None:
        """End a step. Call it on every rank, straight after the step's last update."""
        self._current.commit()


def keep(
    *,
    step: int = 0,
    every: int | None = None,
    folder: str | os.PathLike[str] | None = None,
    **objects: Any,
) -> State:
    """Keep these objects across a restart, and restore them now if there has been one.

    Call it on every rank, after wrapping the model and after loading your own checkpoint, whose
    `step` you pass. `every` takes a snapshot at each so many steps, which sharded state needs.
    `folder` gets the state when the job ends without success, and the next job resumes from it.
    """
    import torch

    from adjourn._keep.current import Current
    from adjourn._keep.setup import Options

    if type(step) is not int or step < 0:
        raise ValueError(f"step= takes the number of steps done so far, not {step!r}")
    if every is not None and (type(every) is not int or every < 1):
        raise ValueError(f"every= takes a number of steps of at least 1, not {every!r}")
    objects = {name: each for name, each in objects.items() if each is not None}
    if not objects:
        raise TypeError("keep() needs what to keep, as in keep(model=model, optimizer=optimizer)")
    for name, each in objects.items():
        has_state = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        if not (has_state or isinstance(each, torch.Generator)):
            is_loader = isinstance(each, torch.utils.data.DataLoader)
            raise TypeError(
                f"keep() cannot keep {name}: a {type(each).__name__} has no state_dict() and "
                "load_state_dict(). "
                + (
                    "Use torchdata's StatefulDataLoader."
                    if is_loader
                    else "Wrap it in a class that has."
                )
            )
    path = "" if folder is None else os.path.abspath(os.path.expanduser(folder))
    return State(Current(Options(objects, step, every, path)))
