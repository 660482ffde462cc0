"""Watching backward: for the moment before the last gradient leaves, and for DDP's bucket order."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from adjourn._group.signals import async_raise
from adjourn._torch import missing, reducer


class Backward:
    """The first backward has a hook on every parameter. Later ones have one, on the last."""

    def __init__(self, parameters: list[Any], models: list[Any]) -> None:
        self._parameters, self._models = parameters, models
        self._may_skip_some = any(each.find_unused_parameters for each in models)
        self._hooks: dict[int, Any] = {}
        self._seen: dict[int, None] = {}  # in order
        self._is_first = True
        self.order: list[int] = []  # of the parameters, in the job's first backward
        self.has_run = False  # in this step
        self._is_unfinished = False  # it has raised, and the gradients may not be reduced

    def watch(self, on_last_gradient: Callable[[], None]) -> None:
        self._on_last_gradient = on_last_gradient
        for index, parameter in enumerate(self._parameters):
            self._hooks[index] = parameter.register_hook(
                functools.partial(self._on_gradient, index)
            )

    def _on_gradient(self, index: int, gradient: Any) -> None:
        if self._may_skip_some:  # so the last one is not known, and the first must do
            if index in self._seen or not self._is_unfinished:
                self._seen = {}
            is_due = not self._seen
            self._seen[index] = None
        elif self._is_first:
            if index in self._seen:  # another backward, which accumulates
                self._seen = {}
            self._seen[index] = None
            if is_due := len(self._seen) == len(self._parameters):
                self.order = self.order or list(self._seen)
        else:
            is_due = True
        if is_due:
            self.has_run = self._is_unfinished = True
            reducer.after_reduction(self._on_finished)
            if all(model.require_backward_grad_sync for model in self._models):
                self._on_last_gradient()

    def _on_finished(self) -> None:
        self._is_unfinished = False

    def has_failed(self) -> bool:
        """In the reduction, or earlier by a peer's failure, which the script may have caught."""
        return self._is_unfinished or async_raise.has_interrupted(torch.autograd.backward)

    def end_step(self) -> None:
        self.has_run = False
        if self._is_first and self._seen and not self._may_skip_some:
            self._is_first = False
            self.order = self.order or list(self._seen)
            for index in self._hooks.keys() - {list(self._seen)[-1]}:
                self._hooks.pop(index).remove()

    def make_interruptible(self) -> None:
        """After a failure. Python handles a signal in a hook, but not in the rest of a backward.

        Any thread may call this: each parameter has had a hook, so torch only adds to a dict.
        """
        for index, parameter in enumerate(() if self._is_first else self._parameters):
            if index not in self._hooks and parameter.is_cpu and parameter.requires_grad:
                self._hooks[index] = parameter.register_hook(lambda gradient: None)

    def replay(self, order: list[int]) -> list[str]:
        """A collective. Gives what is not exact."""
        self.order, inexact = order, []
        ids = [id(self._parameters[index]) for index in order if index < len(self._parameters)]
        for model in filter(reducer.changes_layout, self._models):
            numbers = {id(each): n for n, each in enumerate(reducer.reduced_parameters(model))}
            replayed = [numbers[each] for each in ids if each in numbers]
            if len(replayed) == len(numbers) and not model.static_graph:
                with missing.tolerated("DDP reducer", "a resumed run is not exact"):
                    reducer.replay(model, replayed)
            if reducer.changes_layout(model):
                inexact.append("DDP adds the first gradients in another order")
        return inexact

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._on_last_gradient = lambda: None
