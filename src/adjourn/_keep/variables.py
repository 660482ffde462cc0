"""Keeps the script's own variables: counters, best scores, meters, generators and small tensors.

A variable is kept once the loop has changed it. All others stay as the new process has made them,
so an edited setting or a new output folder is never overruled.

This runs in a rank at every note, so it must be quick. A value is *frozen* into the form that a
note holds: a scalar stays as it is, and anything else is pickled. A value's *sign* is a cheap
summary. While that stays the same, the value is not pickled again.
"""

import collections
import dataclasses
import enum
import inspect
import io
import itertools
import pathlib
import random
import sys
import time
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from adjourn._keep import deferred, optimizer_state, samples, search, serialize
from adjourn._keep.catalog import Refused
from adjourn._keep.script import Script, is_ours, variables_of
from adjourn._keep.search import Namespace
from adjourn._model.cause import AdjournError
from adjourn._os import frames
from adjourn._os.errors import is_from_signal_handler

MOST_BYTES = 1 << 20  # of one variable, since it is copied in every step

Key = tuple[str, Any]  # the path of a namespace, and a name in it

_SCALARS = frozenset({int, float, bool, str, type(None)})
_CONTAINERS = list, tuple, dict, set, frozenset, collections.deque
_NOT_STATE = type, types.ModuleType, types.FunctionType, types.MethodType, io.IOBase
# A larger container that has never changed is sampled at each note, and read whole now and then.
_ALWAYS_READ_BYTES, _SIGN_ITEMS, _THOROUGH_NOTES = 1 << 12, 1024, 128
_CLOCKS = time.time, time.monotonic
_UNSEEN = object()


class _HoldsObjects(Exception):
    """A value is not plain data, or holds something that is not, and so cannot be pickled whole."""


class _Unkept(NamedTuple):
    """Stands for a value that cannot be kept."""

    sign: Any  # changes when the value does
    reason: str


@dataclasses.dataclass
class _Variable:
    """What is remembered of one variable from note to note."""

    first: Any  # its value when it was first seen, as a note would hold it
    identity: int
    is_changed: bool
    is_first_object: bool = True  # so it changes in place, and other variables may refer to it
    is_clock: bool | None = None
    last: Any = None
    sign: Any = None  # while this stays, `last` is still its value


@dataclasses.dataclass
class _Scope:
    """What is remembered of a namespace from note to note.

    Most names never change. Those are `quiet`, and one comparison of their ids shows that they
    still are. Only the `active` ones are read at each note.
    """

    variables: dict[Any, _Variable] = dataclasses.field(default_factory=dict)
    size: int = -1
    quiet: list[Any] = dataclasses.field(default_factory=list)
    quiet_ids: list[int] = dataclasses.field(default_factory=list)
    active: list[Any] = dataclasses.field(default_factory=list)

    def is_as_before(self, names: Any) -> bool:
        same_size = len(names) == self.size
        return same_size and list(map(id, map(names.get, self.quiet))) == self.quiet_ids


class _Accessor(NamedTuple):
    """The functions that read and set a random generator's state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _generator_accessor(thing: Any) -> _Accessor | None:
    """Returns the accessor for a random generator of torch, NumPy or Python, and otherwise None."""
    kind, numpy = type(thing), sys.modules.get("numpy.random")
    if kind is torch.Generator or (numpy and kind is numpy.RandomState):
        return _Accessor(thing.get_state, thing.set_state)
    if numpy and kind is numpy.Generator:
        bits = thing.bit_generator
        return _Accessor(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return _Accessor(thing.getstate, thing.setstate) if kind is random.Random else None


def _is_array(thing: object) -> bool:
    """Whether it is a NumPy array or scalar of numbers."""
    numpy = sys.modules.get("numpy")
    is_array = numpy and (type(thing) is numpy.ndarray or issubclass(type(thing), numpy.generic))
    return bool(is_array and thing.dtype.kind in "biufc")  # type: ignore[attr-defined]


def _persistent_buffers(module: Any) -> list[Any]:
    buffers = module.named_buffers(recurse=False)
    return [each for name, each in buffers if name not in module._non_persistent_buffers_set]


def _is_slotted(thing: object) -> bool:
    """Whether it is a dataclass with no `__dict__` to look into, which is therefore kept whole."""
    return dataclasses.is_dataclass(type(thing)) and not type(thing).__dictoffset__


def is_plain(value: object) -> bool:
    """Whether `keep()` can be given it as a value."""
    is_data = type(value) in _SCALARS or isinstance(value, (*_CONTAINERS, torch.Tensor))
    return is_data or _is_array(value) or _generator_accessor(value) is not None


class ScriptVariables:
    """Watches the script's variables, reads the changed ones for a note, and sets them from one."""

    def __init__(self, script: Script, passed: dict[str, Any], known: list[Any]) -> None:
        """`passed` has the passed plain values, and `known` the objects kept otherwise."""
        self._script, self._passed = script, passed
        modules = [each for each in known if isinstance(each, torch.nn.Module)]
        optimizers = [each for each in known if isinstance(each, torch.optim.Optimizer)]
        owners = [each for module in modules for each in module.modules()]
        held = [t for each in owners for t in (*each.parameters(False), *_persistent_buffers(each))]
        held += [p for each in optimizers for p in optimizer_state.parameters_of(each)]
        self._known = {id(each): each for each in known if not isinstance(each, torch.nn.Module)}
        # The script may delete a model, to get its memory back.
        self._held = weakref.WeakValueDictionary({id(each): each for each in held + owners})
        self._addresses = weakref.WeakValueDictionary(
            {each.data_ptr(): each for each in held if serialize.is_ordinary(each)}
        )
        self.resumed: dict[int, type] = {}  # what `resume()` was given, by id
        self._scopes: dict[str, _Scope] = {}
        self._generators: dict[Key, _Accessor] = {}
        self._feeds: weakref.WeakSet[Any] = weakref.WeakSet()  # the script's generator objects
        self._restored: set[Key] = set()  # kept whether or not this process sees them change
        self._clocks = [clock() for clock in _CLOCKS]
        self._links: dict[str, str] = {}  # the path of the variable that each value was passed from
        with search.roots(script, passed) as spaces:
            for space in spaces[:-1]:
                own = (name for name in passed if space.names.get(name, _UNSEEN) is passed[name])
                self._links |= dict.fromkeys(own, space.path)
        self._restored |= {(search.PASSED, name) for name in passed}
        self._restored |= {(path, name) for name, path in self._links.items()}
        self.has_committed, self._is_first, self._count = False, True, itertools.count()
        self.get()
        self._is_first = False

    def get_generators(self) -> bytes:
        """Returns a pickle of the script's own random generators that notes have come across."""
        return serialize.dumps({key: each.get() for key, each in self._generators.items()})

    def set_generators(self, data: bytes) -> None:
        for key, state in serialize.loads(data).items():
            if key in self._generators:
                self._generators[key].set(state)

    def passed_value(self, name: str) -> Any:
        """Returns the present value of `state.<name>`."""
        with search.roots(self._script, self._passed) as spaces:
            self._follow_links(spaces)
        return self._passed[name]

    def unlink(self, name: str) -> None:
        """Stops `state.<name>` from following the script's variable, since it has been assigned."""
        self._links.pop(name, None)

    def _follow_links(self, spaces: list[Namespace]) -> None:
        """Updates each passed value from the script's variable of the same name.

        After `keep(best=best)`, `state.best` follows the variable `best` until it is assigned
        itself.
        """
        for name, path in self._links.items():
            for space in spaces:
                if space.path == path and name in space.names:
                    self._passed[name] = space.names[name]

    def get(self) -> dict[str, Any]:
        """Returns the variables' part of a note, and sets `warnings`.

        `values` has the changed variables, and `unkept` a sample of each that cannot be kept.
        `unmade` names those that only a run of the loop's body can make again, so a restart cannot
        go on at a turn while there are any.
        """
        state: dict[str, Any] = {"values": {}, "unkept": {}, "unmade": []}
        self.warnings: list[str] = []
        self._is_thorough = next(self._count) % _THOROUGH_NOTES == 0
        self._set_up = frozenset[str]() if self.has_committed else self._script.assigned_by_set_up()
        before, self._clocks = self._clocks, [clock() for clock in _CLOCKS]
        self._since = list(zip(before, self._clocks, strict=True))
        with search.roots(self._script, self._passed) as spaces:
            self._follow_links(spaces)
            for space, children in _depth_first(spaces, {}):
                self._read(space, state, children)
        return state

    def _read(self, space: Namespace, state: dict[str, Any], queue: list[Namespace]) -> None:
        """Adds one namespace's variables to `state`, and the namespaces inside it to `queue`."""
        names, site = space.names, space.site
        is_new = space.path not in self._scopes
        scope = self._scopes[space.path] = self._scopes.get(space.path) or _Scope()
        is_sorted = scope.is_as_before(names)
        quiet, active = list[Any](), list[Any]()
        for name in scope.active if is_sorted else list(names):
            if (value := names.get(name, _UNSEEN)) is _UNSEEN:
                scope.size = -1
            elif not is_sorted and (search.is_internal(name) or name in space.hidden):
                continue
            elif type(value) in _SCALARS:
                variable = self._update(scope, space, name, value, value, is_new)
                if variable.is_changed and not variable.is_clock:
                    state["values"][space.path, name] = value
                (active if variable.is_changed else quiet).append(name)
            elif site and name in site.assigned and name not in site.live:
                active.append(name)  # the loop assigns it before it reads it again
            elif self._read_object(scope, space, name, value, is_new, state, queue):
                active.append(name)
            else:
                quiet.append(name)
        if not is_sorted:
            scope.size, scope.quiet, scope.active = len(names), quiet, active
            scope.quiet_ids = list(map(id, map(names.get, quiet)))

    def _read_object(
        self,
        scope: _Scope,
        space: Namespace,
        name: Any,
        value: Any,
        is_new: bool,
        state: dict[str, Any],
        queue: list[Namespace],
    ) -> bool:
        """Reads a variable that is no scalar, and returns whether to read it at each note."""
        if issubclass(type(value), _NOT_STATE) or is_ours(value) or search.is_progress_bar(value):
            return False
        known = scope.variables.get(name)
        site, key = space.site, (space.path, name)
        frozen: Any
        try:
            if generator := _generator_accessor(value):
                self._generators[key] = generator
                frozen, sign = serialize.dumps(generator.get()), None
            else:
                frozen, sign = self._freeze(value, known)
        except _HoldsObjects:
            if id(value) in self._known:
                return False
            is_carried = site is not None and name in site.assigned_late
            if child := search.namespace_of(
                value, f"{space.path}{name}.", space.depth, self._script
            ):
                queue.append(child._replace(reader=site.code) if site and is_carried else child)
                if is_carried and not isinstance(value, DataLoader):
                    state["unmade"].append(name)
                return True
            is_followed = isinstance(value, DataLoader | torch.nn.Module) or hasattr(
                type(value), "__next__"
            )
            if not is_carried or is_followed or callable(value):
                return False
            frozen, sign = _Unkept(None, f"it changes and is a {type(value).__name__}"), None
        except Exception as error:  # it may be anything, and another thread may be changing it
            if isinstance(error, AdjournError) or is_from_signal_handler(error):
                raise
            frozen, sign = _Unkept(id(value), f"it cannot be read ({type(error).__name__})"), None
        is_unkept = type(frozen) is _Unkept
        if is_unkept and site and hasattr(type(value), "__next__") and name not in site.live:
            return True
        if (
            is_unkept
            and space.reader
            and name not in (*space.reader.co_names, *space.reader.co_consts)
        ):
            return True  # as a model's logits are, where the script reads only the loss beside them
        variable = self._update(scope, space, name, value, frozen, is_new)
        variable.sign = sign
        if is_unkept and (variable.is_changed or frozen.sign is None):
            state["unkept"][key] = samples.sample_of(value)
            if site and name in site.assigned_late:
                state["unmade"].append(name)
            self.warnings.append(f"{search.label(*key)} is not kept, since {frozen.reason}")
        elif variable.is_changed:
            if deferred.has_placeholder(frozen):
                frozen = serialize.dumps(value, read_device=deferred.bytes_or_placeholder)
            state["values"][key] = frozen, None if generator else variable.is_first_object
        return True

    def _update(
        self, scope: _Scope, space: Namespace, name: Any, value: Any, frozen: Any, is_new: bool
    ) -> _Variable:
        """Records a variable's present value, and decides whether the loop has changed it."""
        variable = scope.variables.get(name)
        is_set_up = name in self._set_up and space.path != search.PASSED
        # An object that is still the first has changed in place, which the loop may have done.
        is_set_up &= variable is None or type(frozen) in _SCALARS or variable.identity != id(value)
        if variable is None or is_set_up:
            is_changed = not is_set_up and self._is_made_by_loop(space, name, frozen, is_new)
            variable = scope.variables[name] = _Variable(frozen, id(value), is_changed, last=frozen)
            if type(frozen) is float and is_changed:
                variable.is_clock = self._is_time(frozen) or None
        elif frozen is not variable.last and not _is_same(frozen, variable.last):
            variable.is_changed = True
            if variable.is_clock is not False:
                variable.is_clock = type(frozen) is float and self._is_time(frozen)
            variable.last = frozen
        variable.is_first_object &= variable.identity == id(value)
        if not variable.is_changed:
            site = space.site
            is_assigned = site is not None and name in site.assigned
            variable.is_changed = is_assigned or (space.path, name) in self._restored
            if variable.is_changed and type(frozen) is float and variable.is_clock is None:
                variable.is_clock = self._is_time(frozen) or None
        return variable

    def _is_made_by_loop(self, space: Namespace, name: Any, frozen: Any, is_new: bool) -> bool:
        """Whether a name that is seen for the first time counts as changed by the loop.

        Not every new name does, since the script's set-up may go on below `keep()`.
        """
        if self._is_first:
            return False
        if space.site:  # a function that is one turn of its caller's loop has no loop of its own
            code = space.site.code
            is_turn = not space.site.loops and is_new and code.co_name != "<module>"
            return is_turn and name not in code.co_varnames[: code.co_argcount]
        if is_new:  # an object that was made below `keep()`, such as a meter, and may have changed
            is_imported = " module:" in space.path and not space.path.startswith("__main__")
            return type(frozen) is not str and not is_imported
        return space.depth > 0

    def _is_time(self, value: float) -> bool:
        """Whether the value could be a reading of a clock since the last note.

        Those are not kept, since they would mean nothing in another process.
        """
        return any(before <= value <= now for before, now in self._since)

    def _freeze(self, value: Any, known: _Variable | None) -> tuple[Any, Any]:
        """Returns the value's pickle or an `_Unkept`, and its sign, which may be None.

        The pickle has placeholders for a device's tensors. Raises _HoldsObjects if the value is not
        plain data, or is kept in another way.
        """
        kind = type(value)
        sign: Any = None
        if id(value) in self._known or id(value) in self._held:
            raise _HoldsObjects
        if issubclass(kind, torch.Tensor):
            if not serialize.is_ordinary(value) or self._is_view(value):
                raise _HoldsObjects
            sign = _sign_of_tensor(value)
        elif issubclass(kind, _CONTAINERS):
            sign = _sign_of_container(value)
            is_large = known and type(known.last) is _Unkept
            is_costly = known and type(known.last) is bytes and len(known.last) > _ALWAYS_READ_BYTES
            if known and not is_large and (known.is_changed or not is_costly or self._is_thorough):
                known.sign = None
        elif search.is_kept_whole(value):
            if isinstance(value, torch.nn.Module) and not [*value.parameters()]:
                raise _HoldsObjects
            if self._script.is_in_adapter:
                return _Unkept(None, "it was made after the training began"), None
            return _Unkept(None, "it was made after keep(). Call keep() below it"), None
        elif hasattr(kind, "__next__"):
            return self._freeze_iterator(value), None
        elif not (
            _is_array(value) or issubclass(kind, pathlib.PurePath | enum.Enum) or _is_slotted(value)
        ):
            raise _HoldsObjects
        if known and sign is not None and sign == known.sign:
            return known.last, sign
        try:
            check, read = self._require_plain, deferred.placeholder
            return serialize.dumps(value, limit=MOST_BYTES, check=check, read_device=read), sign
        except serialize.TooLarge:
            change = sign or (id(value), serialize.dumps(samples.sample_of(value)))
            return _Unkept(change, f"it changes and has over {MOST_BYTES >> 20} MiB"), sign

    def _is_view(self, tensor: Any) -> bool:
        """Whether it shares a kept tensor's memory, as the values of a `state_dict` do."""
        kept = self._addresses.get(address := tensor.data_ptr())
        return kept is not None and address != 0 and kept.data_ptr() == address

    def _require_plain(self, thing: Any) -> None:
        """Raises _HoldsObjects unless this part of a value is data that a restart can load."""
        kind = thing if isinstance(thing, type) else type(thing)
        if issubclass(kind, torch.Tensor):
            if id(thing) in self._held or not serialize.is_ordinary(thing):
                raise _HoldsObjects
        elif not (_is_array(thing) or serialize.is_allowed(thing) or serialize.is_allowed(kind)):
            if not (serialize.is_record(kind) and self._script.defines(kind)):
                raise _HoldsObjects

    def _freeze_iterator(self, iterator: Any) -> Any:
        """Returns the pickled counters of a generator over a loader, or else an `_Unkept`.

        Raises _HoldsObjects for one whose position is kept elsewhere, with its loader or by
        `resume()`.
        """
        if search.reads_loader(iterator) or self.resumed.get(id(iterator)) is type(iterator):
            raise _HoldsObjects
        reason = "it is an iterator. Loop over it with state.resume()"
        if type(iterator) is not types.GeneratorType:
            return _Unkept(None, reason)
        if (
            iterator.gi_frame is None
            or frames.owner_of(iterator.gi_code.co_filename) == frames.OURS
        ):
            raise _HoldsObjects
        self._feeds.add(iterator)
        inner = [each for each in search.held_by(iterator) if hasattr(type(each), "__next__")]
        if not all(map(search.reads_loader, inner)):
            return _Unkept(None, reason)
        with variables_of(iterator.gi_frame) as names:
            numbers = {name: each for name, each in names.items() if type(each) in (int, float)}
        return serialize.dumps(numbers) if search.loaders_of(iterator) else _Unkept(numbers, reason)

    def unstarted_over(self, loader: Any) -> Any:
        """Returns the script's unstarted generator over this loader, or None."""
        unstarted = (e for e in self._feeds if inspect.getgeneratorstate(e) == inspect.GEN_CREATED)
        return next((each for each in unstarted if loader in search.loaders_of(each)), None)

    def set(self, values: dict[Key, Any], skipped: Collection[Key] = ()) -> list[str]:
        """Sets all variables but `skipped`, and returns the names of any that it cannot set."""
        left = {key: frozen for key, frozen in values.items() if key not in skipped}
        self._restored |= values.keys()
        self._scopes = {path: dataclasses.replace(s, size=-1) for path, s in self._scopes.items()}
        with search.roots(self._script, self._passed, to_change=True) as spaces:
            for space, children in _depth_first(spaces, {}):
                for key in [key for key in left if key[0] == space.path]:
                    if self._set_one(space, key[1], left[key]):
                        del left[key]
                for name, value in list(space.names.items()):
                    path = f"{space.path}{name}."
                    if any(key[0].startswith(path) for key in left):
                        child = search.namespace_of(value, path, space.depth, self._script)
                        children.extend([child] if child else [])
        self._clocks = [clock() for clock in _CLOCKS]
        return [search.label(*key) for key in left]

    def _set_one(self, space: Namespace, name: Any, frozen: Any) -> bool:
        """Sets one variable from its frozen value, and returns False if that is not possible."""
        old = space.names.get(name)
        if space.site and not _has_variable(space, name):
            return True  # the script has been edited
        new = frozen
        if type(frozen) is tuple:
            data, is_in_place = frozen
            try:
                new = serialize.loads(data, allows=self._script.defines)
            except Refused:
                return False
            if is_in_place is None:  # it is a generator's state
                if generator := _generator_accessor(old):
                    generator.set(new)
                return generator is not None
            if type(old) is types.GeneratorType:
                with variables_of(old.gi_frame, to_change=True) as names:  # type: ignore[arg-type]
                    names.update(new)
                return True
            new = self._merged(old, new, is_in_place)
        if new is old and name in space.names:
            return True
        if space.items is None:
            space.names[name] = new
        elif name < len(space.items):
            space.items[name] = new
        else:
            return False
        return True

    def _merged(self, old: Any, new: Any, is_in_place: bool) -> Any:
        """Returns `old` with the contents of `new` if other code may refer to it, or else `new`."""
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            if not serialize.is_ordinary(old) or self._is_view(old):
                return old
            if (old.shape, old.dtype) == (new.shape, new.dtype) and not old.is_inference():
                if is_in_place and old.is_contiguous():
                    old.data.copy_(new)
                    return old
                if old.requires_grad:  # the script may yet run its backward
                    old.data = new.to(old.device)
                    return old
            return new.to(old.device) if old.device.type == new.device.type else new
        if type(old) is not type(new) or not is_in_place:
            return new
        if isinstance(old, dict):
            items = {k: self._inner(old.get(k), v) for k, v in new.items()}
            old.clear()
            for key, value in items.items():
                old[key] = value
        elif isinstance(old, list):
            old[:] = [*map(self._inner, old, new), *new[len(old) :]]
        elif isinstance(old, set | collections.deque):
            old.clear()
            (old.update if isinstance(old, set) else old.extend)(new)
        elif _is_slotted(old):
            for each in dataclasses.fields(old):
                object.__setattr__(old, each.name, getattr(new, each.name))
        elif _is_array(old) and old.ndim and old.shape == new.shape:
            old[...] = new
        else:
            return new
        return old

    def _inner(self, old: Any, new: Any) -> Any:
        return self._merged(old, new, is_in_place=isinstance(old, dict | list))


def _depth_first(
    spaces: list[Namespace], seen: dict[int | str, Any]
) -> Iterator[tuple[Namespace, list[Namespace]]]:
    """Yields each namespace once, with a list into which the caller puts its children.

    An object is named by the first path that leads to it. In depth-first order, that path is the
    same wherever the script is.
    """
    for space in spaces:
        identity, children = id(space.items or space.names), list[Namespace]()
        if identity not in seen and space.path not in seen:
            seen[identity] = seen[space.path] = space
            yield space, children
            if children:
                yield from _depth_first(children, seen)


def _has_variable(space: Namespace, name: str) -> bool:
    """Whether the frame's function has a variable of that name. A module can take any."""
    assert space.site
    code = space.site.code
    return code.co_name == "<module>" or name in (
        *code.co_varnames,
        *code.co_cellvars,
        *code.co_freevars,
    )


def _is_same(first: Any, second: Any) -> bool:
    is_nan = type(first) is float and first != first and second != second
    return type(first) is type(second) and (first == second or is_nan)


def _sign_of_tensor(tensor: Any) -> tuple[Any, ...]:
    """Returns a value that changes with the tensor: its identity, its version and a sample.

    The version misses a change through `.data` or by a collective. The sample shows those, but is
    taken only on the CPU.
    """
    is_readable = tensor.is_cpu and serialize.is_ordinary(tensor) and tensor.is_contiguous()
    data = serialize.bytes_of(tensor) if is_readable else memoryview(b"")
    sample = data[:: len(data) // _SIGN_ITEMS | 1].tobytes()
    return _TensorIdentity(tensor), samples.version_of(tensor), sample


def _sign_of_container(container: Any) -> tuple[Any, ...]:
    """Returns a value that changes with the container's length, or with a sample of its items."""
    items = container.values() if isinstance(container, dict) else container
    if isinstance(items, list | tuple):
        some = items[:: len(items) // _SIGN_ITEMS + 1]
    else:
        some = list(itertools.islice(items, _SIGN_ITEMS))
    first = [_sign_of_tensor(each) for each in some[:4] if isinstance(each, torch.Tensor)]
    # Numbers go by their value, since a new one often gets the address of the one it replaces.
    marks = some if some and {*map(type, some)} <= _SCALARS else list(map(id, some))
    return id(container), len(container), first, list(marks)


class _TensorIdentity:
    """Compares equal to another that was made for the same tensor.

    It keeps no tensor alive, and unlike an id it is not fooled by a new tensor at the same address.
    """

    def __init__(self, tensor: Any) -> None:
        self._reference = weakref.ref(tensor)

    def __eq__(self, other: object) -> bool:
        tensor = self._reference()
        return (
            isinstance(other, _TensorIdentity)
            and tensor is not None
            and tensor is other._reference()
        )
