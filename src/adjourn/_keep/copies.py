"""Defines the layout of a copy, and loads tensors from copies that may be sharded in another way.

A copy holds the bytes of each tensor at an aligned offset, then a pickled `CopyTable`, and then the
table's length in 8 bytes. `capture.py` writes one. The ranks read them in `keep()`, and the
launcher does when it writes `folder=`.
"""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from adjourn._keep import serialize, slots, teamwork
from adjourn._keep.catalog import Header, Refused
from adjourn._keep.teamwork import SLICE_BYTES
from adjourn._os import threads
from adjourn._torch import sharding, transfers

T = TypeVar("T")
ReadInto = Callable[[int, memoryview], None]  # fills a view, from that offset on
Reader = Callable[[memoryview], None]  # fills a view with the next bytes of one piece

ALIGNMENT, _LENGTH_BYTES = 64, 8
_HUGE_PAGE_BYTES = 1 << 21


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
        return int(math.prod(self.sizes) * serialize.dtype_named(self.dtype).itemsize)

    @property
    def end(self) -> int:
        """The offset at which the next piece starts."""
        return self.start + math.ceil(self.length / ALIGNMENT) * ALIGNMENT

    @property
    def region(self) -> tuple[tuple[int, ...], ...]:
        """Which part it is of a tensor of its shape."""
        return self.shape, self.offsets, self.sizes


class CopyTable(NamedTuple):
    """The table of contents of a copy."""

    pieces: dict[str, Piece]
    aliases: dict[str, str]  # other names of tied parameters
    optimizers: dict[str, bytes]  # the pickled state of each, with names in place of its tensors
    found: tuple[str, ...] = ()  # the objects that `keep()` was not given
    # The tensors that were not finite from the start. None in format 1, which checked no tensor.
    unbounded: tuple[str, ...] | None = None

    def encode(self) -> bytes:
        return serialize.dumps(([tuple(each) for each in self.pieces.values()], *self[1:]))

    @classmethod
    def decode(cls, data: bytes) -> "CopyTable":
        pieces, *rest = serialize.loads(data)
        return cls({each[0]: Piece(*each) for each in pieces}, *rest)

    def tail_and_length(self) -> tuple[bytes, int]:
        """Returns the bytes with which its copy ends, and the length of that copy."""
        tail = (data := self.encode()) + len(data).to_bytes(_LENGTH_BYTES, "little")
        return tail, max((each.end for each in self.pieces.values()), default=0) + len(tail)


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


def laid_out(pieces: Iterable[Piece]) -> dict[str, Piece]:
    """Returns the pieces by name, each starting at the end of the one before."""
    placed, end = {}, 0
    for piece in pieces:
        placed[piece.name] = piece = piece._replace(start=end)
        end = piece.end
    return placed


def in_runs(items: Iterable[T], length: Callable[[T], int], most: int) -> list[list[T]]:
    """Splits the items into runs of up to `most` bytes. A larger item is a run of its own."""
    runs: list[list[T]] = []
    room = -1
    for item in items:
        if (needed := length(item)) > room:
            runs.append([])
            room = most
        runs[-1].append(item)
        room -= needed
    return runs


class Copy(Protocol):
    """A copy that can be read, from a slot or from files."""

    table: CopyTable

    def reader(self, piece: Piece) -> Reader:
        """Returns a function that gives the piece's bytes in order. Several threads may read."""

    def verify(self, piece: Piece) -> None:
        """Raises Refused if the piece is damaged where it is stored."""


def read_bytes(read_into: ReadInto, start: int, length: int) -> bytes:
    data = bytearray(length)
    read_into(start, memoryview(data))
    return bytes(data)


class SlotCopy:
    """A copy in a slot, of this node or of another."""

    def __init__(self, entry: Header, read_into: ReadInto) -> None:
        self._read_into, end = read_into, entry.length - _LENGTH_BYTES
        length = int.from_bytes(read_bytes(read_into, end, _LENGTH_BYTES), "little")
        if length > end:
            raise Refused("it is damaged")
        self.table = CopyTable.decode(read_bytes(read_into, end - length, length))

    def reader(self, piece: Piece) -> Reader:
        offset = piece.start

        def read(view: memoryview) -> None:
            nonlocal offset
            if view:
                self._read_into(offset, view)
            offset += len(view)

        return read

    def verify(self, piece: Piece) -> None:
        """Memory has no checksums, and the network's are checked as the piece is read."""


C = TypeVar("C", bound=Copy)


def joined(base_and_copy: list[C]) -> tuple[CopyTable, dict[str, C]]:
    """Returns the table of a copy together with any base, and which of them holds each piece."""
    holders = {name: each for each in base_and_copy for name in each.table.pieces}
    pieces = {name: each.table.pieces[name] for name, each in holders.items()}
    return base_and_copy[-1].table._replace(pieces=pieces), holders


class CopyWithBase:
    """A copy and its base, read as one."""

    def __init__(self, copy: Copy, base: Copy, base_run: int) -> None:
        self.base, self.base_run = base, base_run
        self.table, self._holders = joined([base, copy])

    def reader(self, piece: Piece) -> Reader:
        return self._holders[piece.name].reader(piece)

    def verify(self, piece: Piece) -> None:
        self._holders[piece.name].verify(piece)


# Loading.

Nearest = Callable[[Piece], Iterable[Copy]]  # yields all copies, first the likeliest to have that


def read_new(copy: Copy, piece: Piece) -> Any:
    """Reads a piece into a new tensor on the CPU."""
    tensor = torch.empty(piece.sizes, dtype=serialize.dtype_named(piece.dtype), device="cpu")
    use_huge_pages(tensor)
    copy.reader(piece)(serialize.bytes_of(tensor))
    return tensor


def use_huge_pages(new: Any) -> None:
    """Asks the kernel for huge pages for a large CPU tensor that has not been written yet.

    The first write to small pages takes several times as long as the copy itself. The range is
    rounded outwards, so that it joins its neighbours', and a huge page can span two tensors.
    """
    if new.is_cpu and new.nbytes >= _HUGE_PAGE_BYTES // 2:
        slots.advise(serialize.bytes_of(new), mmap.MADV_HUGEPAGE)


def overlap(wanted: Piece, piece: Piece) -> list[range]:
    """Returns, for each dimension, the indices into the whole tensor that both pieces have."""
    spans = zip(wanted.offsets, wanted.sizes, piece.offsets, piece.sizes, strict=True)
    return [range(max(a, b), min(a + m, b + n)) for a, m, b, n in spans]


def sources_of(wanted: Piece, copies: Iterable[Copy]) -> Iterator[tuple[Copy, Piece]]:
    """Yields the pieces that together cover `wanted`, and looks at no copy after the last of them.

    Raises Refused if some part is in none.
    """
    missing, seen = math.prod(wanted.sizes), set()
    for copy in copies if missing else ():
        piece = copy.table.pieces.get(wanted.name)
        if piece is not None and piece.region not in seen and all(spans := overlap(wanted, piece)):
            seen.add(piece.region)
            yield copy, piece
            if not (missing := missing - math.prod(map(len, spans))):
                return
    if missing:
        raise Refused(f"it lacks a part of {wanted.name}")


def verify_for(parameters: dict[str, Any], first: Copy, nearest: Nearest) -> None:
    """Raises Refused if a piece that this rank will read is damaged. It writes no tensor.

    The optimizers' tensors are not built yet, but each is whole or is sharded as a parameter is.
    """
    regions: dict[Copy, set[object]] = {first: set()}
    for name in parameters.keys() & first.table.pieces.keys():
        wanted = piece_of(name, parameters[name])
        for copy, piece in sources_of(wanted, nearest(wanted)):
            regions.setdefault(copy, set()).add(piece.region)
    needed = [
        (copy, piece)
        for copy, some in regions.items()
        for piece in copy.table.pieces.values()
        if piece.region in some or (copy is first and piece.sizes == piece.shape)
    ]
    _in_parallel(needed, lambda each: each[1].length, lambda each: each[0].verify(each[1]))


def load_all(tensors: dict[str, Any], nearest: Nearest) -> None:
    """Fills this rank's part of each tensor, on several threads."""
    reads = []
    for name, tensor in tensors.items():
        wanted, local = piece_of(name, tensor), sharding.local(tensor).detach()
        reads += [(*source, wanted, local) for source in sources_of(wanted, nearest(wanted))]
    used = {local.device for *_, local in reads if not local.is_cpu}
    transfers.follow_current_streams(used)

    def load(read: tuple[Copy, Piece, Piece, Any]) -> None:
        with transfers.on_own_streams(used):
            _load(*read)

    _in_parallel(reads, lambda each: each[1].length, load)


def _in_parallel(items: list[T], length: Callable[[T], int], call: Callable[[T], object]) -> None:
    def call_all(run: list[T]) -> None:
        for item in run:
            call(item)

    threads.for_each(in_runs(items, length, SLICE_BYTES), call_all, teamwork.thread_count())


def _load(copy: Copy, piece: Piece, wanted: Piece, local: Any) -> None:
    """Sets the part of `local` that the piece has. A device has it by the time this returns."""
    if piece.region != wanted.region or not local.is_contiguous():
        spans = overlap(wanted, piece)
        local[_slices(spans, wanted)].copy_(read_new(copy, piece)[_slices(spans, piece)])
    elif local.is_cpu:
        copy.reader(piece)(serialize.bytes_of(local))
    else:
        read, buffer = copy.reader(piece), transfers.pinned(SLICE_BYTES)
        data = local.as_subclass(torch.Tensor).view(-1).view(torch.uint8)
        for chunk in data.split(SLICE_BYTES):
            read(serialize.bytes_of(buffer)[: len(chunk)])
            chunk.copy_(buffer[: len(chunk)])
    if not local.is_cpu:
        transfers.Milestone([local.device]).wait()


def _slices(spans: list[range], piece: Piece) -> tuple[slice, ...]:
    return tuple(slice(s.start - o, s.stop - o) for s, o in zip(spans, piece.offsets, strict=True))
