"""Keeps the attributes of a framework's objects, in place of a script's variables.

An adapter names those objects: a trainer's subclass, a `LightningModule`, their callbacks and their
metrics. As with variables, an attribute is kept once the loop has changed it. Tensors that are too
large for a note go into the copies instead. This runs in a rank.
"""

import functools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from adjourn._keep import search, serialize
from adjourn._keep.script import Owner, Script
from adjourn._keep.variables import MOST_BYTES, ScriptVariables, is_plain

_LARGE = "tensors"  # the name under which `_LargeTensors` is kept


def _tensors_in(value: Any) -> dict[Any, Any]:
    """Returns the tensors by key, if the value is a tensor or a container of nothing else."""
    if isinstance(value, torch.Tensor):
        return {"": value}
    if not (isinstance(value, dict | list | tuple) and value):
        return {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    is_alike = all(map(_is_tensor, value.values() if isinstance(value, dict) else value))
    return dict(items) if is_alike else {}


def _is_tensor(thing: object) -> bool:
    return isinstance(thing, torch.Tensor) and serialize.is_ordinary(thing)


class _LargeTensors(torch.nn.Module):  # type: ignore[misc]
    """A module whose parameters are the tensor attributes that are too large for a note.

    They then go into copies, and only if they change. Constructing it hides them in `owners`.
    """

    def __init__(self, owners: dict[str, Owner], modules: list[Any]) -> None:
        super().__init__()
        kept = {t.data_ptr() for m in modules for t in (*m.parameters(), *m.buffers())}
        self._places: dict[str, tuple[Callable[[], Any], dict[Any, Any]]] = {}
        for path, owner in owners.items():
            for name in [*owner.names.keys() - owner.hidden - {"_buffers", "_parameters"}]:
                found = _tensors_in(owner.names[name])
                own = [t for t in found.values() if _is_tensor(t) and t.data_ptr() not in kept]
                if len(own) == len(found) and sum(each.nbytes for each in own) > MOST_BYTES:
                    held = {key: each.detach() for key, each in found.items()}
                    self._places[f"{path}.{name}"] = functools.partial(owner.names.get, name), held
                    owners[path] = owner = owner._replace(hidden=owner.hidden | {name})
        for path, (_, held) in sorted(self._places.items(), key=operator.itemgetter(0)):
            self._parameters |= {re.sub(r"\W", "_", f"{path}_{k}"): t for k, t in held.items()}

    def follow(self) -> Iterator[str]:
        """Points our parameters at any tensors that the script has put in their place.

        Yields the attributes for which that is impossible, since their keys, shape, type or device
        changed.
        """
        for path, (get, held) in self._places.items():
            now = _tensors_in(get())
            if list(map(_form, now.items())) != list(map(_form, held.items())):
                yield path
                continue
            for key, each in now.items():
                if each.data_ptr() != held[key].data_ptr():
                    held[key].data = each.detach()


def _form(item: tuple[Any, Any]) -> tuple[Any, ...]:
    key, tensor = item
    return key, tensor.shape, tensor.dtype, tensor.device


class Attributes:
    """Reads and sets the changed attributes of the objects that an adapter has named."""

    def __init__(self, script: Script, found: search.FoundState) -> None:
        """Adds a module with the large tensors to `found`, if there are any."""
        self._script, self._known = script, found.known
        modules = [each for each in found.known if isinstance(each, torch.nn.Module)]
        self._large = _LargeTensors(script.owners, modules)
        if any(True for _ in self._large.parameters()):
            found.objects[_LARGE] = self._large
        self.inexact: list[str] = []

    def watch(self, warn: Callable[[str], None]) -> None:
        """Records the present values, so that what changes from now on is kept."""
        self._warn, self._variables = warn, ScriptVariables(self._script, {}, self._known)
        self._variables.has_committed = True  # no set-up follows
        owners = self._script.owners.items()
        self._made = {path: {k for k, v in e.names.items() if v is not None} for path, e in owners}

    def _lazy_owners(self) -> set[str]:
        """Returns the paths of the owners that have made an object since `watch`, such as a file.

        A restart must make that object again. A flag of its owner may say that it has been made, so
        such an owner's flags are not kept.
        """
        return {
            f"{path}."
            for path, owner in self._script.owners.items()
            for name in owner.names.keys() - self._made[path] - owner.hidden
            if not is_plain(owner.names.get(name))
        }

    def follow_large(self) -> list[str]:
        """Follows replaced large tensors, and returns the attributes that cannot be followed.

        Call it before the tensors are read.
        """
        return list(self._large.follow())

    def get(self) -> dict[str, Any]:
        state, reshaped = self._variables.get(), self.follow_large()
        for text in self._variables.warnings:
            self._warn(text)
        for name in reshaped:
            self._warn(f"{name} is not kept, since it is large and changes its shape")
        unkept = [search.label(*key) for key in state["unkept"]] + reshaped
        lazy, values = self._lazy_owners(), state["values"].items()
        values = {key: each for key, each in values if not (type(each) is bool and key[0] in lazy)}
        return {"values": values, "unkept": unkept}

    def set(self, state: dict[str, Any]) -> None:
        self.follow_large()
        self.inexact = [f"{name} could not be set" for name in self._variables.set(state["values"])]
        self.inexact += [f"{name} was not kept" for name in state["unkept"]]
