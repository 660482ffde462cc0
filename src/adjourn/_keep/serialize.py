"""Turns the small state into pickles and back, and compares such states.

The ranks run this, and so does the launcher when it writes `folder=`. The bytes may come from
another node or from disk, so pickles are loaded with a list of allowed classes. Tensors and arrays
are pickled as their raw bytes.
"""

import collections
import copyreg
import ctypes
import dataclasses
import enum
import io
import pathlib
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from adjourn._keep.catalog import Refused
from adjourn._torch import subclasses

Name = tuple[str, str]
Note = dict[str, bytes]  # one rank's small state, with a pickle for each object

_NONE: Mapping[Any, Any] = types.MappingProxyType({})


def bytes_of(tensor: Any) -> memoryview:
    """Returns a view of the memory of a contiguous CPU tensor, which must outlive the view."""
    if tensor.nbytes and not tensor.data_ptr():
        raise Refused(f"a {type(tensor).__name__} has no memory of its own to read")
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def is_ordinary(tensor: Any) -> bool:
    """Whether its bytes are its values, as they are not in a sparse or a quantised tensor."""
    is_plain = type(tensor) in subclasses.PLAIN and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def dtype_named(name: str) -> Any:
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise Refused(f"this torch has no {name}")
    return dtype


# Stored notes refer to the next four functions by their module and name.


def tensor_from(data: bytes, dtype: str, shape: tuple[int, ...], device: str) -> Any:
    tensor = torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
    bytes_of(tensor)[:] = memoryview(data)[: tensor.nbytes]  # a device's may have been padded
    return tensor.to(device)


def array_from(data: bytes, dtype: str, shape: tuple[int, ...] | None) -> Any:
    import numpy

    array = numpy.frombuffer(data, dtype)
    return array[0] if shape is None else array.reshape(shape).copy()


def tensors_from(data: bytes, layout: bytes) -> dict[str, Any]:
    return {
        name: tensor_from(data[start:end], dtype, shape, "cpu")
        for name, start, end, dtype, shape in loads(layout)
    }


def kept_object(name: str) -> Any:
    """Stands in a pickle for another kept object, such as a scheduler's optimizer.

    `loads` puts the live object in its place. This function runs only if there is none.
    """
    raise Refused(f"it refers to {name}")


# Pickles.


def _name(thing: Any) -> Name:
    return thing.__module__, thing.__qualname__


_KNOWN = {
    _name(each): each
    for each in (
        *(bool, int, float, complex, str, list, tuple, dict, set, range, slice, bytearray, object),
        *(collections.OrderedDict, collections.Counter, collections.defaultdict, collections.deque),
        *(torch.Size, torch.device, pathlib.PosixPath, vars(copyreg)["_reconstructor"]),
        *(tensor_from, array_from, tensors_from, dtype_named, kept_object),
    )
}
# Format 1 has our functions under the name that this module had then.
_KNOWN |= {("adjourn._keep.pickling", n): f for (m, n), f in _KNOWN.items() if m == __name__}
_KNOWN_IDS = set(map(id, _KNOWN.values()))
# The classes and Python functions that this process has pickled, and therefore also loads.
own_classes: dict[Name, Any] = {}


def is_allowed(thing: object) -> bool:
    """Whether every process may unpickle this class or function."""
    return id(thing) in _KNOWN_IDS


def is_record(kind: type) -> bool:
    """Whether the class only holds values: it is a named tuple, a dataclass or an enum."""
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)


class TooLarge(Exception):
    """A pickle would exceed the limit that `dumps` was given."""

    pass


class _LimitedBuffer(io.BytesIO):
    """Raises TooLarge as soon as it is full, so that a large value is never copied whole."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self._limit:
            raise TooLarge
        return super().write(data)


class _Pickler(pickle.Pickler):
    """Pickles tensors and arrays as raw bytes and kept objects by name, and fills `own_classes`."""

    limit: int | None
    names: Mapping[int, str]
    check: Callable[[Any], None] | None
    read_device: Callable[[Any], bytes] | None

    def reducer_override(self, thing: Any) -> Any:
        if name := self.names.get(id(thing)):
            return kept_object, (name,)
        if self.check:
            self.check(thing)
        if isinstance(thing, (type, types.FunctionType)):
            own_classes[_name(thing)] = thing
        elif isinstance(thing, torch.Tensor):
            if hasattr(thing, "to_local"):
                raise pickle.PicklingError("only modules and optimizers may hold a DTensor")
            self._require_room(thing.nbytes)
            if self.read_device and not thing.is_cpu and thing.numel() and is_ordinary(thing):
                data = self.read_device(thing)
            else:
                plain = thing.detach().cpu().contiguous()
                data = bytes(bytes_of(plain))
            return tensor_from, (data, str(thing.dtype), tuple(thing.shape), thing.device.type)
        elif isinstance(thing, torch.dtype):
            return dtype_named, (str(thing),)
        elif (numpy := sys.modules.get("numpy")) and isinstance(
            thing, numpy.ndarray | numpy.generic
        ):
            if thing.dtype.kind in "biufc":
                self._require_room(thing.nbytes)
                shape = thing.shape if isinstance(thing, numpy.ndarray) else None
                return array_from, (thing.tobytes(), thing.dtype.str, shape)
        return NotImplemented

    def _require_room(self, count: int) -> None:
        if self.limit is not None and count > self.limit:
            raise TooLarge


class _Forbidden(Refused):
    """A pickle names a class or a function that is not allowed."""

    pass


class _Unpickler(pickle.Unpickler):
    """Loads only the allowed classes and functions."""

    keeps_on_cpu: bool
    objects: Mapping[str, Any]
    classes: Mapping[Name, Any]
    allows: Callable[[type], bool] | None

    def find_class(self, module: str, name: str) -> Any:
        marked = (
            e[0] if isinstance(e, tuple) else e for e in torch.serialization.get_safe_globals()
        )
        found = _KNOWN.get((module, name)) or self.classes.get((module, name))
        found = found or next((each for each in marked if _name(each) == (module, name)), None)
        if found is None and self.allows and module in sys.modules:
            kind = vars(sys.modules[module]).get(name)
            if isinstance(kind, type) and is_record(kind) and self.allows(kind):
                found = kind
        if found is None:
            raise _Forbidden(
                f"it holds a {module}.{name}, which torch.serialization.add_safe_globals must allow"
            )
        if found is tensor_from and self.keeps_on_cpu:
            return lambda data, dtype, shape, device: tensor_from(data, dtype, shape, "cpu")
        if found is kept_object:
            return lambda name: self.objects[name] if name in self.objects else kept_object(name)
        return found


def pack(note: Note) -> bytes:
    """Pickles a note. It is quicker than `dumps`, whose hooks a dict of bytes does not need."""
    return pickle.dumps(note, protocol=5)


def dumps(
    thing: Any,
    names: Mapping[int, str] = _NONE,
    limit: int | None = None,
    check: Callable[[Any], None] | None = None,
    read_device: Callable[[Any], bytes] | None = None,
) -> bytes:
    """Pickles `thing`, and raises TooLarge if that takes over `limit` bytes.

    `names` has the names of the kept objects by id, and those are pickled as references. `check` is
    called for every object but Python's own kinds of data, and may raise. `read_device` gives
    the bytes of a tensor on a device, in place of a copy for which the host would wait.
    """
    output = io.BytesIO() if limit is None else _LimitedBuffer(limit)
    pickler = _Pickler(output, protocol=5)
    pickler.limit, pickler.names, pickler.check = limit, names, check
    pickler.read_device = read_device
    pickler.dump(thing)
    return output.getvalue()


def loads(
    data: bytes,
    own_state: Callable[[], object] | None = None,
    on_cpu: bool = False,
    objects: Mapping[str, Any] = _NONE,
    classes: Mapping[Name, Any] = own_classes,
    allows: Callable[[type], bool] | None = None,
) -> Any:
    """Unpickles `data`. Raises Refused if it is damaged or names a class that is not allowed.

    If a class is unknown, `own_state` is called and the load is tried again. That function pickles
    the state which this one will replace, and so allows its classes. `objects` has the kept objects
    by name. `allows` says which other records, such as dataclasses, are the script's own.
    """
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.keeps_on_cpu, unpickler.objects = on_cpu, objects
    unpickler.classes, unpickler.allows = classes, allows
    try:
        return unpickler.load()
    except _Forbidden:
        if own_state is None:
            raise
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError, AttributeError) as error:
        raise Refused(f"it cannot be read ({error})") from None
    own_state()
    return loads(data, None, on_cpu, objects, classes, allows)


def map_leaves(tree: Any, path: str, function: Callable[[str, Any], Any]) -> Any:
    """Returns a tree of dicts and lists with each leaf replaced by `function(path, leaf)`.

    A path has dots between its keys.
    """
    if type(tree) is list:
        return [map_leaves(each, f"{path}.{n}", function) for n, each in enumerate(tree)]
    if isinstance(tree, dict):
        return {key: map_leaves(each, f"{path}.{key}", function) for key, each in tree.items()}
    return function(path, tree)


def equal(first: Any, second: Any) -> bool:
    """Whether two states have the same values.

    Containers are compared item by item, since two pickles of equal dicts differ if only one of
    them shares its strings.
    """
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and type(first) is type(second):
        return len(first) == len(second) and all(map(equal, first, second))
    if type(first) in (int, str, bytes):
        return type(first) is type(second) and first == second
    return dumps(first) == dumps(second)


def finish_step(own: Any, before: Any, after: Any) -> tuple[Any, bool]:
    """Returns a rank's state at a commit that it never reached, and whether that is certain.

    `own` is its state during backward. A peer has gone from `before` to `after` since then. The
    result is uncertain if the peer has changed a value in which the two ranks differed.
    """
    if equal(before, after):
        return own, True
    if equal(own, before):
        return after, True
    trees = own, before, after
    if all(isinstance(each, dict) and each.keys() == own.keys() for each in trees):
        keys = list(own)
    elif all(type(each) is list and len(each) == len(own) for each in trees):
        keys = list(range(len(own)))
    else:
        return own, False
    merged, is_certain = own.copy(), True
    for key in keys:
        merged[key], is_part_certain = finish_step(own[key], before[key], after[key])
        is_certain &= is_part_certain
    return merged, is_certain
