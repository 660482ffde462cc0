"""Pickles of state that may come from another node or from disk, and their restricted loading."""

import collections
import copyreg
import ctypes
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from adjourn._keep.entries import Refused

Name = tuple[str, str]


def bytes_of(tensor: Any) -> memoryview:
    """The memory of a contiguous tensor on the CPU, which must outlive the view."""
    if tensor.nbytes and not tensor.data_ptr():
        raise Refused(f"a {type(tensor).__name__} has no memory of its own to read")
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def dtype_named(name: str) -> Any:
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise Refused(f"this torch has no {name}")
    return dtype


# Stored notes refer to the next three functions by their module and name.


def tensor_from(data: bytes, dtype: str, shape: tuple[int, ...], device: str) -> Any:
    tensor = torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
    bytes_of(tensor)[:] = data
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


def _name(thing: Any) -> Name:
    return thing.__module__, thing.__qualname__


_KNOWN = {
    _name(each): each
    for each in (
        *(bool, int, float, complex, str, list, tuple, dict, set, range, slice, bytearray, object),
        *(collections.OrderedDict, collections.Counter, collections.defaultdict, collections.deque),
        *(torch.Size, torch.device, vars(copyreg)["_reconstructor"]),
        *(tensor_from, array_from, tensors_from, dtype_named),
    )
}
# The classes and Python functions of which this process has seen its own state to be made.
_own: dict[Name, Any] = {}


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, (type, types.FunctionType)):
            _own[_name(thing)] = thing
        elif isinstance(thing, torch.Tensor):
            if hasattr(thing, "to_local"):
                raise pickle.PicklingError("only modules and optimizers may hold a DTensor")
            plain = thing.detach().cpu().contiguous()
            data = bytes(bytes_of(plain))
            return tensor_from, (data, str(thing.dtype), tuple(thing.shape), thing.device.type)
        elif isinstance(thing, torch.dtype):
            return dtype_named, (str(thing),)
        elif (numpy := sys.modules.get("numpy")) and isinstance(
            thing, numpy.ndarray | numpy.generic
        ):
            if thing.dtype.kind in "biufc":
                shape = thing.shape if isinstance(thing, numpy.ndarray) else None
                return array_from, (thing.tobytes(), thing.dtype.str, shape)
        return NotImplemented


class _Forbidden(Refused):
    pass


class _Unpickler(pickle.Unpickler):
    keeps_on_cpu = False

    def find_class(self, module: str, name: str) -> Any:
        marked = (
            e[0] if isinstance(e, tuple) else e for e in torch.serialization.get_safe_globals()
        )
        found = _KNOWN.get((module, name)) or _own.get((module, name))
        found = found or next((each for each in marked if _name(each) == (module, name)), None)
        if found is None:
            raise _Forbidden(
                f"it holds a {module}.{name}, which torch.serialization.add_safe_globals must allow"
            )
        if found is tensor_from and self.keeps_on_cpu:
            return lambda data, dtype, shape, device: tensor_from(data, dtype, shape, "cpu")
        return found


def dumps(thing: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(thing)
    return file.getvalue()


def loads(data: bytes, own_state: Callable[[], Any] | None = None, on_cpu: bool = False) -> Any:
    """`own_state` gives the state that this will replace, whose classes are allowed too."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.keeps_on_cpu = on_cpu
    try:
        return unpickler.load()
    except _Forbidden:
        if own_state is None:
            raise
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError, AttributeError) as error:
        raise Refused(f"it cannot be read ({error})") from None
    dumps(own_state())
    return loads(data, on_cpu=on_cpu)
