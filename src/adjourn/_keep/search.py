"""Finds the script's training state, by looking through its variables and into its own objects.

This runs in a rank. `keep()` calls `find` once, for the modules, optimizers, loaders and other
objects with a state. `variables.py` walks the same namespaces at every note, for plain values.
"""

import argparse
import collections
import contextlib
import gc
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from adjourn._keep import loaders, tensors
from adjourn._keep.script import CallFrame, Script, Site, is_ours, variables_of
from adjourn._os import frames

DEEPEST, MOST_ITEMS = 4, 256  # of the objects and containers that are looked into
PASSED = "state:"  # the path of the plain values that `keep()` was given

_MODULES_OWN = frozenset(name for name in vars(Module()) if name.startswith("_")) - {
    "_modules",
    "_buffers",
}
_NUMBERS_AND_TEXT = int, float, str, type(None)
_DATA = {*_NUMBERS_AND_TEXT, bool, list, tuple, dict, collections.deque, torch.Tensor}
_NOT_LOOKED_INTO = {*sys.stdlib_module_names, "torch", "numpy", "tqdm", "rich", "wandb"}


class Namespace(NamedTuple):
    """A frame's variables, an object's attributes, or a container's items."""

    path: str  # such as `main:saver.`; a name is appended to it
    names: Any  # a mapping
    depth: int = 0
    site: Site | None = None  # of the frame, if the names are one's variables
    items: list[Any] | None = None  # the list that `names` is a copy of
    reader: CodeType | None = None  # if this is a step's result, the code that may read it
    hidden: Collection[str] = ()  # the names to leave alone


def label(path: str, name: object) -> str:
    """Returns a variable's name for a message, as the script would write it."""
    return f"{path.rpartition(':')[2]}{name}".replace("._modules.", ".").replace("._buffers.", ".")


def _attributes(thing: object) -> dict[str, Any] | None:
    """Returns the object's `__dict__`, or None. Unlike `vars`, it runs none of its code."""
    try:
        found = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


def namespace_of(thing: Any, path: str, depth: int, script: Script) -> Namespace | None:
    """Returns the attributes or items of `thing`, or None if they cannot be the script's state."""
    kind = type(thing)
    if depth >= DEEPEST or issubclass(kind, type | ModuleType) or is_ours(thing):
        return None
    if issubclass(kind, dict) and not _attributes(thing):
        return Namespace(path, thing, depth + 1) if len(thing) <= MOST_ITEMS else None
    if issubclass(kind, list | tuple):
        is_short = len(thing) <= MOST_ITEMS
        items = thing if isinstance(thing, list) else []
        return Namespace(path, dict(enumerate(thing)), depth + 1, None, items) if is_short else None
    if kind is DataLoader:
        return Namespace(path, {"dataset": thing.dataset}, depth)
    if issubclass(kind, Module):
        thing = tensors.unwrapped(thing)
        is_metric = not type(thing).__module__.startswith("torch.") and not any(
            True for _ in thing.parameters()
        )
        is_wanted = is_metric or script.defines(type(thing))
        return Namespace(path, vars(thing), depth) if is_wanted else None
    if (names := _attributes(thing)) is None:
        return None
    is_wanted = script.defines(kind) or kind in (SimpleNamespace, argparse.Namespace)
    if not is_wanted and kind.__module__.partition(".")[0] not in _NOT_LOOKED_INTO:
        # A library's meter holds data alone, and its saver or wrapper holds what we keep.
        kinds = set(map(type, names.values()))
        is_wanted = kinds <= _DATA or loaders.is_accelerate_loader(thing)
        is_wanted = is_wanted or any(
            issubclass(each, Module | Optimizer | DataLoader) for each in kinds
        )
    return Namespace(path, names, depth + 1) if is_wanted else None


def is_internal(name: object) -> bool:
    """Whether the name belongs to Python or to the internals of `torch.nn.Module`."""
    return type(name) is str and (name[:2] == "__" or name in _MODULES_OWN)


@contextlib.contextmanager
def roots(
    script: Script, passed: dict[str, Any], to_change: bool = False
) -> Iterator[list[Namespace]]:
    """Yields the namespaces to search first: the script's modules and frames, outermost first.

    The last one is `passed`. If `keep()` was called in a method, `self` is named by its class, so
    that its attributes have the same path in `__init__` and in the method that trains. Under an
    adapter, the roots are the objects that it has named.
    """
    if script.is_in_adapter:
        owned = (Namespace(f"{n}.", e.names, 1, hidden=e.hidden) for n, e in script.owners.items())
        yield [*owned, Namespace(PASSED, passed)]
        return
    selves, others, modules = [], [], {}
    with contextlib.ExitStack() as stack:
        for call in script.calls():
            frame, site, shared = call.frame, call.site, call.frame.f_globals
            names = stack.enter_context(variables_of(frame, to_change))
            if names is shared:
                modules[id(shared)] = Namespace(_path_of_module(frame), shared, 0, site)
                continue
            modules.setdefault(id(shared), Namespace(_path_of_module(frame), shared))
            others.append(Namespace(path_of(call), names, 0, site))
            if (kind := type(names.get("self"))) in script.classes:
                selves.append(namespace_of(names["self"], f"{kind.__name__}:self.", 0, script))
        yield [*filter(None, selves), *modules.values(), *others, Namespace(PASSED, passed)]


def path_of(call: CallFrame) -> str:
    """Returns the path of the namespace that has this call's variables."""
    is_module = call.frame.f_code.co_name == "<module>"
    return _path_of_module(call.frame) if is_module else f"{call.name}:"


def _path_of_module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')} module:"


def has_state_dict(thing: object) -> bool:
    kind = type(thing)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


def is_kept_whole(thing: Any) -> bool:
    """Whether the object is kept as one: a module, an optimizer, or one with a safe `state_dict`.

    A `state_dict` is called twice a step. One that gathers a model's or an optimizer's state may
    run a collective, or even a step, so we look into such an object instead.
    """
    if issubclass(type(thing), Module | Optimizer):
        return True
    if not has_state_dict(thing):
        return False
    if issubclass(type(thing), DataLoader) or loaders.is_accelerate_loader(thing):
        return not loaders.is_accelerate_loader(thing)
    held = list((_attributes(thing) or {}).values())
    held += [item for each in held if type(each) is list for item in each[:1]]
    if any(issubclass(type(each), Module) for each in held):
        return False
    has_optimizer = any(issubclass(type(each), Optimizer) for each in held)
    return not has_optimizer or hasattr(type(thing), "step")  # a scheduler has one


@dataclass
class FoundState:
    """What the search has found in the script."""

    objects: dict[str, Any] = field(default_factory=dict)  # to keep, beside those that were passed
    loaders: dict[str, Any] = field(default_factory=dict)  # that have no state of their own
    iterators: list[Any] = field(default_factory=list)  # over loaders, made above `keep()`
    known: list[Any] = field(default_factory=list)  # all objects, even parts of another


def find(script: Script, objects: dict[str, Any], values: dict[str, Any]) -> FoundState:
    """Searches the script for state to keep, beside the `objects` and `values` that were passed."""
    found, names = FoundState(known=list(objects.values())), set(objects)
    seen = set(map(id, objects.values()))

    def free_name(path: str, name: object) -> str:
        is_telling = isinstance(name, str) and name.isidentifier() and name not in names
        wanted = (
            str(name) if is_telling else re.sub(r"\W", "_", label(path, name).removeprefix("self."))
        )
        while wanted in names:
            wanted += "_"
        names.add(wanted)
        return wanted

    plain = {name: each for name, each in values.items() if issubclass(type(each), DataLoader)}
    with roots(script, values) as queue:
        queue[:] = [Namespace(PASSED, plain), *reversed(queue)]  # those nearest to the call first
        for space in queue:  # breadth first, so that an object gets its shortest name
            for name, thing in list(space.names.items()):
                is_part = is_internal(name) or name in ("_modules", "_buffers")
                if type(thing) in _NUMBERS_AND_TEXT or id(thing) in seen or is_part:
                    continue
                if name in space.hidden:
                    continue
                seen.add(id(thing))
                if is_kept_whole(thing):
                    found.objects[free_name(space.path, name)] = thing
                    found.known.append(thing)
                    continue
                if issubclass(type(thing), DataLoader):
                    found.loaders[free_name(space.path, name)] = thing
                if child := namespace_of(thing, f"{space.path}{name}.", space.depth, script):
                    queue.append(child)
                else:
                    found.iterators += filter(loaders.is_iterator, [thing, *held_by(thing)])
    # A loader's position covers its sampler's and its dataset's. Both together would skip twice.
    every_loader = [*found.loaders.values(), *(e for e in found.known if isinstance(e, DataLoader))]
    covered = {id(part) for each in every_loader for part in loaders.sources_of(each)}
    uncovered = {name: each for name, each in found.objects.items() if id(each) not in covered}
    if script.is_in_adapter:  # which follows the data itself
        uncovered = {n: e for n, e in uncovered.items() if not _is_data(e)}
    found.objects = _without_parts(uncovered, objects)
    return found


def _is_data(thing: object) -> bool:
    return hasattr(type(thing), "__iter__") and not isinstance(thing, Module)


def held_by(iterator: Any) -> list[Any]:
    """Returns what a generator holds and is iterating over, or what an iterator wraps."""
    if type(iterator) is GeneratorType and sys.version_info < (3, 11):
        return gc.get_referents(iterator.gi_frame)
    return gc.get_referents(iterator) if hasattr(type(iterator), "__next__") else []


def reads_loader(iterator: Any) -> bool:
    """Whether it is a loader's iterator, or an `enumerate` around one."""
    is_numbering = type(iterator) is enumerate
    return (
        reads_loader(loaders.numbered(iterator)[0])
        if is_numbering
        else loaders.is_iterator(iterator)
    )


def loaders_of(generator: Any) -> list[Any]:
    """Returns the loaders that a generator names, and those that its named objects hold."""
    with variables_of(frame := generator.gi_frame) as names:
        things = [*names.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    things += [
        each
        for thing in things
        for each in (_attributes(thing) or {}).values()
        if not isinstance(thing, ModuleType)
    ]
    return [each for each in things if issubclass(type(each), DataLoader)]


def is_progress_bar(thing: object) -> bool:
    """Whether it is a progress bar of tqdm or rich, or the iterator of one."""
    code = getattr(thing, "gi_code", None) if type(thing) is GeneratorType else None
    home = frames.installed_name(code.co_filename) if code else type(thing).__module__
    return str(home).startswith(("tqdm", "rich.", "rich/"))


def _without_parts(found: dict[str, Any], passed: dict[str, Any]) -> dict[str, Any]:
    """Returns the found objects, but none that is empty, unreadable or a part of another."""
    wholes = [_contents(each) for each in passed.values()]
    sizes = {name: _contents(each) for name, each in found.items()}
    chosen = set()
    for name in sorted(found, key=lambda name: -len(sizes[name])):
        if not any(sizes[name] <= whole for whole in [set(), *wholes]):
            if not isinstance(found[name], Module) or tensors.is_readable(found[name]):
                wholes.append(sizes[name])
                chosen.add(name)
    return {name: each for name, each in found.items() if name in chosen}


def _contents(thing: Any) -> set[int]:
    """Returns the ids of what an object consists of, by which one is seen to be part of another."""
    if isinstance(thing, Module):
        return set(map(id, [*thing.parameters(), *thing.buffers()]))
    if isinstance(thing, Optimizer):
        return set(map(id, tensors.optimizers_in("", thing).values()))
    if type(thing).__name__ == "AcceleratedScheduler":
        return {id(thing.scheduler)}
    return {id(thing)}
