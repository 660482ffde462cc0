"""Turns state into bytes and back: pickles for the small state, and copies for the tensors.

The ranks run this, and so does the launcher when it writes `folder=`. The bytes may come from
another node or from disk, so pickles are loaded with a list of allowed classes. Tensors and arrays
are pickled as their raw bytes.

A copy holds the bytes of each tensor at an aligned offset, then a pickled `CopyTable`, and then the
table's length in 8 bytes. It can be loaded into tensors that are sharded in another way.
"""

import collections
import copyreg
import ctypes
import dataclasses
import enum
import io
import math
import mmap
import pathlib
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from adjourn._keep import slots
from adjourn._keep.catalog import Header, Refused
from adjourn._keep.slots import Slot
from adjourn._torch import sharding

Name = tuple[str, str]
Note = dict[str, bytes]  # one rank's small state, with a pickle for each object
ReadInto = Callable[[int, memoryview], None]

_NONE: Mapping[Any, Any] = types.MappingProxyType({})
_ALIGNMENT, _LENGTH_BYTES = 64, 8
_HUGE_PAGE_BYTES = 1 << 21


def bytes_of(tensor: Any) -> memoryview:
    """Returns a view of the memory of a contiguous CPU tensor, which must outlive the view."""
    if tensor.nbytes and not tensor.data_ptr():
        raise Refused(f"a {type(tensor).__name__} has no memory of its own to read")
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def dtype_named(name: str) -> Any:
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise Refused(f"this torch has no {name}")
    return dtype


# Stored notes refer to the next four functions by their module and name.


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
) -> bytes:
    """Pickles `thing`, and raises TooLarge if that takes over `limit` bytes.

    `names` has the names of the kept objects by id, and those are pickled as references. `check` is
    called for every object but Python's own kinds of data, and may raise.
    """
    output = io.BytesIO() if limit is None else _LimitedBuffer(limit)
    pickler = _Pickler(output, protocol=5)
    pickler.limit, pickler.names, pickler.check = limit, names, check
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


# Copies.


class Piece(NamedTuple):
    """Describes the part of one tensor that one rank has, and where it is in that rank's copy."""

    name: str
    dtype: str
    shape: tuple[int, ...]  # of the whole tensor
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    device: str
    start: int = 0  # the offset of its bytes in the copy

    @property
    def length(self) -> int:
        return int(math.prod(self.sizes) * dtype_named(self.dtype).itemsize)


class CopyTable(NamedTuple):
    """The table of contents of a copy."""

    pieces: dict[str, Piece]
    aliases: dict[str, str]  # other names of tied parameters
    optimizers: dict[str, bytes]  # the pickled state of each, with names in place of its tensors
    found: tuple[str, ...] = ()  # the objects that `keep()` was not given
    # The tensors that were not finite from the start. None in format 1, which checked no tensor.
    unbounded: tuple[str, ...] | None = None

    def encode(self) -> bytes:
        return dumps(([tuple(each) for each in self.pieces.values()], *self[1:]))

    @classmethod
    def decode(cls, data: bytes) -> "CopyTable":
        pieces, *rest = loads(data)
        return cls({each[0]: Piece(*each) for each in pieces}, *rest)


class CopyContents(NamedTuple):
    """The live tensors that go into a copy. The other fields are those of `CopyTable`."""

    tensors: dict[str, Any]
    aliases: dict[str, str]
    optimizers: dict[str, bytes]
    found: tuple[str, ...] = ()
    unbounded: tuple[str, ...] = ()


def piece_of(name: str, tensor: Any, start: int = 0) -> Piece:
    offsets, sizes = sharding.chunk(tensor)
    shape, device = tuple(tensor.shape), tensor.device.type
    return Piece(name, str(tensor.dtype), shape, offsets, sizes, device, start)


def write_copy(
    slot: Slot, entry: Header, contents: CopyContents, progress: Callable[[], object] | None = None
) -> Header:
    """Writes a copy into the slot, and returns its header with the length filled in.

    With `progress`, as after a failure, it writes one tensor at a time and calls that after each.
    Otherwise it writes through a mapping, which is faster for a slot that is used again.
    """
    pieces, end = {}, 0
    for name, tensor in contents.tensors.items():
        pieces[name] = piece = piece_of(name, tensor, end)
        end += math.ceil(piece.length / _ALIGNMENT) * _ALIGNMENT
    table = CopyTable(pieces, *contents[1:]).encode()
    entry = entry._replace(length=end + len(table) + _LENGTH_BYTES)
    parts = [(p, sharding.local(contents.tensors[p.name]).detach()) for p in pieces.values()]
    parts = [(piece, local) for piece, local in parts if local.numel()]
    with slot.writing(entry):
        if progress:
            for piece, local in parts:
                plain = local.cpu().contiguous()
                slot.write(piece.start, bytes_of(plain))
                progress()
        else:
            _copy_to(slot.mapped(entry.length), parts)
        slot.write(end, table + len(table).to_bytes(_LENGTH_BYTES, "little"))
    return entry


def _copy_to(mapped: memoryview, parts: list[tuple[Piece, Any]]) -> None:
    def copy_bytes(piece: Piece, local: Any) -> None:
        start = ctypes.byref(ctypes.c_char.from_buffer(mapped, piece.start))
        ctypes.memmove(start, local.data_ptr(), local.nbytes)

    plain = []
    for piece, local in parts:
        if local.is_cpu and local.is_contiguous() and local.data_ptr():
            plain.append((piece, local))
        else:  # torch copies it on this thread, whose stream has the update queued
            place = {"count": local.numel(), "offset": piece.start}
            torch.frombuffer(mapped, dtype=local.dtype, **place).view(local.shape).copy_(local)
    _in_parallel(copy_bytes, plain)


class Copy(Protocol):
    """A copy that can be read, from a slot or from a file."""

    table: CopyTable
    is_local: bool  # in this node's memory

    def read(self, piece: Piece, into: Any) -> None:
        """Reads a piece into a tensor, which must be contiguous and on the CPU."""


def read_bytes(read_into: ReadInto, start: int, length: int) -> bytes:
    data = bytearray(length)
    read_into(start, memoryview(data))
    return bytes(data)


class SlotCopy:
    """A copy in a slot, of this node or of another."""

    def __init__(self, entry: Header, read_into: ReadInto, is_local: bool = True) -> None:
        self.is_local = is_local
        self._read_into, end = read_into, entry.length - _LENGTH_BYTES
        length = int.from_bytes(read_bytes(read_into, end, _LENGTH_BYTES), "little")
        if length > end:
            raise Refused("it is damaged")
        self.table = CopyTable.decode(read_bytes(read_into, end - length, length))

    def read(self, piece: Piece, into: Any) -> None:
        if piece.length:
            self._read_into(piece.start, bytes_of(into))


def read_new(copy: Copy, piece: Piece) -> Any:
    """Reads a piece into a new tensor on the CPU."""
    tensor = torch.empty(piece.sizes, dtype=dtype_named(piece.dtype), device="cpu")
    use_huge_pages(tensor)
    copy.read(piece, tensor)
    return tensor


def use_huge_pages(new: Any) -> None:
    """Asks the kernel for huge pages for a large CPU tensor that has not been written yet.

    The first write to small pages takes several times as long as the copy itself.
    """
    if new.is_cpu and new.nbytes >= 2 * _HUGE_PAGE_BYTES and sys.platform == "linux":
        skipped = -new.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(new.data_ptr() + skipped), new.nbytes - skipped
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def overlap(wanted: Piece, piece: Piece) -> list[range]:
    """Returns, for each dimension, the indices into the whole tensor that both pieces have."""
    spans = zip(wanted.offsets, wanted.sizes, piece.offsets, piece.sizes, strict=True)
    return [range(max(a, b), min(a + m, b + n)) for a, m, b, n in spans]


def load_all(tensors: dict[str, Any], first: Copy, every: Callable[[], Iterable[Copy]]) -> None:
    """Fills the tensors from `first`, or from the copies that `every` yields.

    What goes straight from this node's memory into a CPU tensor is read by several threads.
    """
    reads = []
    for name, tensor in tensors.items():
        piece, local = first.table.pieces.get(name), sharding.local(tensor)
        is_direct = first.is_local and local.is_cpu and local.is_contiguous()
        if piece and is_direct and (piece.offsets, piece.sizes) == sharding.chunk(tensor):
            reads.append((piece, local))
        else:
            load_tensor(name, tensor, every())
    _in_parallel(first.read, reads)


def _in_parallel(function: Callable[[Piece, Any], object], work: list[tuple[Piece, Any]]) -> None:
    slots.for_each_in_parallel(work, lambda each: function(*each), size=lambda each: each[1].nbytes)


def load_tensor(name: str, tensor: Any, copies: Iterable[Copy]) -> None:
    """Fills this rank's part of `tensor` from the copies, which may be sharded in another way."""
    wanted, local, done = piece_of(name, tensor), sharding.local(tensor).detach(), set()
    missing = local.numel()
    for copy in copies if missing else ():
        piece = copy.table.pieces.get(name)
        if piece is None or (piece.offsets, piece.sizes) in done:
            continue
        done.add((piece.offsets, piece.sizes))
        is_same = (piece.offsets, piece.sizes) == (wanted.offsets, wanted.sizes)
        if is_same and local.is_cpu and local.is_contiguous():
            return copy.read(piece, local)
        if all(spans := overlap(wanted, piece)):
            part = read_new(copy, piece)[_slices(spans, piece)]
            local[_slices(spans, wanted)].copy_(part)
            if not (missing := missing - part.numel()):
                return None
    if missing:
        raise Refused(f"it lacks a part of {name}")


def _slices(spans: list[range], piece: Piece) -> tuple[slice, ...]:
    return tuple(slice(s.start - o, s.stop - o) for s, o in zip(spans, piece.offsets, strict=True))
