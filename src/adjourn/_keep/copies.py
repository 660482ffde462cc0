"""Writing a rank's tensors to a slot, and reading a copy back into tensors."""

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch

from adjourn._keep import parallel, pickling
from adjourn._keep.entries import Entry, Refused
from adjourn._keep.slots import Slot
from adjourn._torch import sharding

ReadInto = Callable[[int, memoryview], None]

_ALIGNMENT, _LENGTH_BYTES = 64, 8
_HUGE_PAGE_BYTES = 1 << 21


class Piece(NamedTuple):
    """What one rank has of one tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]  # of the whole
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    device: str
    start: int = 0  # in the copy

    @property
    def length(self) -> int:
        return int(math.prod(self.sizes) * pickling.dtype_named(self.dtype).itemsize)


class Table(NamedTuple):
    pieces: dict[str, Piece]
    aliases: dict[str, str]  # other names of tied parameters
    optimizers: dict[str, bytes]  # the pickled state of each, with names in place of its tensors

    def encode(self) -> bytes:
        return pickling.dumps(([tuple(each) for each in self.pieces.values()], *self[1:]))

    @classmethod
    def decode(cls, data: bytes) -> "Table":
        pieces, aliases, optimizers = pickling.loads(data)
        return cls({each[0]: Piece(*each) for each in pieces}, aliases, optimizers)


class Contents(NamedTuple):
    tensors: dict[str, Any]
    aliases: dict[str, str]
    optimizers: dict[str, bytes]


def piece_of(name: str, tensor: Any, start: int = 0) -> Piece:
    offsets, sizes = sharding.chunk(tensor)
    shape, device = tuple(tensor.shape), tensor.device.type
    return Piece(name, str(tensor.dtype), shape, offsets, sizes, device, start)


def write(
    slot: Slot, entry: Entry, contents: Contents, progress: Callable[[], None] | None = None
) -> Entry:
    """The tensors, then their table, then its length. Without `progress`, through a mapping."""
    pieces, end = {}, 0
    for name, tensor in contents.tensors.items():
        pieces[name] = piece = piece_of(name, tensor, end)
        end += math.ceil(piece.length / _ALIGNMENT) * _ALIGNMENT
    table = Table(pieces, contents.aliases, contents.optimizers).encode()
    entry = entry._replace(length=end + len(table) + _LENGTH_BYTES)
    parts = [(p, sharding.local(contents.tensors[p.name]).detach()) for p in pieces.values()]
    parts = [(piece, local) for piece, local in parts if local.numel()]
    with slot.writing(entry):
        if progress:
            for piece, local in parts:
                plain = local.cpu().contiguous()
                slot.write(piece.start, pickling.bytes_of(plain))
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
        else:  # on this thread, whose stream has the update
            place = {"count": local.numel(), "offset": piece.start}
            torch.frombuffer(mapped, dtype=local.dtype, **place).view(local.shape).copy_(local)
    _in_parallel(copy_bytes, plain)


class Copy(Protocol):
    table: Table
    is_local: bool  # in this node's memory

    def read(self, piece: Piece, into: Any) -> None:
        """`into` is contiguous, and on the CPU."""


def read_bytes(read_into: ReadInto, start: int, length: int) -> bytes:
    data = bytearray(length)
    read_into(start, memoryview(data))
    return bytes(data)


class SlotCopy:
    """In a slot of this node or of another."""

    def __init__(self, entry: Entry, read_into: ReadInto, is_local: bool = True) -> None:
        self.is_local = is_local
        self._read_into, end = read_into, entry.length - _LENGTH_BYTES
        length = int.from_bytes(read_bytes(read_into, end, _LENGTH_BYTES), "little")
        if length > end:
            raise Refused("it is damaged")
        self.table = Table.decode(read_bytes(read_into, end - length, length))

    def read(self, piece: Piece, into: Any) -> None:
        if piece.length:
            self._read_into(piece.start, pickling.bytes_of(into))


def read_new(copy: Copy, piece: Piece) -> Any:
    tensor = torch.empty(piece.sizes, dtype=pickling.dtype_named(piece.dtype), device="cpu")
    use_huge_pages(tensor)
    copy.read(piece, tensor)
    return tensor


def use_huge_pages(new: Any) -> None:
    """The first write to small pages takes several times as long as the copy itself."""
    if new.is_cpu and new.nbytes >= 2 * _HUGE_PAGE_BYTES and sys.platform == "linux":
        skipped = -new.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(new.data_ptr() + skipped), new.nbytes - skipped
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def overlap(wanted: Piece, piece: Piece) -> list[range]:
    """For each dimension, the indices into the whole tensor that both have."""
    spans = zip(wanted.offsets, wanted.sizes, piece.offsets, piece.sizes, strict=True)
    return [range(max(a, b), min(a + m, b + n)) for a, m, b, n in spans]


def load_all(tensors: dict[str, Any], first: Copy, every: Callable[[], Iterable[Copy]]) -> None:
    """What goes straight from this node's memory into a tensor is read by several threads."""
    reads = []
    for name, tensor in tensors.items():
        piece, local = first.table.pieces.get(name), sharding.local(tensor)
        is_direct = first.is_local and local.is_cpu and local.is_contiguous()
        if piece and is_direct and (piece.offsets, piece.sizes) == sharding.chunk(tensor):
            reads.append((piece, local))
        else:
            load(name, tensor, every())
    _in_parallel(first.read, reads)


def _in_parallel(function: Callable[[Piece, Any], object], work: list[tuple[Piece, Any]]) -> None:
    parallel.for_each(work, lambda each: function(*each), size=lambda each: each[1].nbytes)


def load(name: str, tensor: Any, copies: Iterable[Copy]) -> None:
    """Fill this rank's part of `tensor` from the copies, which may be sharded in another way."""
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
