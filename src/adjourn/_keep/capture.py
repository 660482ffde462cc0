"""Copies a rank's live tensors into a slot, slice by slice and together with its replicas.

A `Capture` is made on the thread that trains, and waits for no device. Any thread may then write
it. A device's bytes come through a pinned buffer, on a stream of our own.

A snapshot of tensors on a device *overlaps* the next forward and backward, which as a rule change
none of them. But a script may, so the device then takes a checksum of each segment at the commit,
and the bytes that reach the host must have that checksum.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from adjourn._group import accelerator
from adjourn._keep import copies, samples, teamwork
from adjourn._keep.catalog import Header, Refused, Version
from adjourn._keep.copies import ALIGNMENT, CopyContents, CopyTable, Piece
from adjourn._keep.slots import Memory, Slot
from adjourn._keep.teamwork import SLICE_BYTES, Progress
from adjourn._torch import transfers


class NotFinite(Refused):
    """A tensor has NaN or infinity, so this state must not replace one that is sound."""


class Overtaken(Refused):
    """The script has changed a tensor while a snapshot of it was being copied."""


class _Segment(NamedTuple):
    """A tensor, or a stretch of a large one."""

    name: str
    offset: int  # in bytes, from the start of the tensor
    tensor: Any
    checksum: Any  # at the commit, if the copy overlaps the next step


def _segments(name: str, tensor: Any, overlaps: bool) -> list[_Segment]:
    local = next(samples.plain_parts([tensor])).detach()
    stretches = [local] if local.numel() else []
    if isinstance(tensor, torch.nn.Parameter) and not local.dim():
        stretches = [local.view(1)]  # since `non_finite` lets only an optimizer's scalar be inf
    elif local.nbytes > SLICE_BYTES and local.is_contiguous():
        stretches = local.view(-1).split(SLICE_BYTES // local.element_size())
    return [
        _Segment(name, n * SLICE_BYTES, each, _checksum(each) if overlaps else None)
        for n, each in enumerate(stretches)
    ]


def _checksum(stretch: Any) -> Any:
    """Returns the checksum that the stretch will have in a copy, where it starts at a word."""
    is_aligned = not stretch.storage_offset() * stretch.element_size() % 8
    return samples.checksum(stretch if is_aligned else stretch.clone())


class Capture:
    """One rank's tensors as they are once the work that it has queued so far is done."""

    def __init__(self, contents: CopyContents, overlaps: bool = False) -> None:
        tensors = contents.tensors
        self.table = CopyTable(
            {n: copies.piece_of(n, e) for n, e in tensors.items()}, *contents[1:]
        )
        self.devices = {each.device for each in tensors.values() if not each.is_cpu}
        self.overlaps = overlaps and bool(self.devices)
        self._segments = {n: _segments(n, each, self.overlaps) for n, each in tensors.items()}
        transfers.follow_current_streams(self.devices)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Lets this thread read the tensors, which are sound even if collectives are aborted."""
        with accelerator.passing_fence(), transfers.on_own_streams(self.devices):
            yield

    def table_of(self, pieces: Iterable[Piece], is_base: bool = False) -> CopyTable:
        """Returns the table for a copy of some of the pieces. A base's has nothing else."""
        whole = CopyTable({}, {}, {}, (), ()) if is_base else self.table
        return whole._replace(pieces=copies.laid_out(pieces))

    def write(
        self,
        memory: Memory,
        entry: Header,
        table: CopyTable,
        is_done: Callable[[], object],
        progress: Progress,
        spared: Version | None = None,
    ) -> None:
        """Writes the table's tensors into a slot under that header, unless `is_done()` by then.

        Raises NotFinite before it has touched a slot.
        """
        placed = [
            (piece.start + segment.offset, segment)
            for piece in table.pieces.values()
            for segment in self._segments[piece.name]
        ]
        slices = copies.in_runs(placed, lambda e: e[1].tensor.nbytes + ALIGNMENT, SLICE_BYTES)

        def check(index: int) -> None:
            with self.reading():
                self._require_finite([segment for _, segment in slices[index]])

        def fill(index: int, slot: Slot, progress: Progress) -> None:
            with self.reading():
                self._copy(slices[index], slot)

        tail, length = table.tail_and_length()
        starts = [each[0][0] for each in slices]
        key = entry.since, entry.is_suspect, entry.base, [*table.pieces.values()], starts
        work = teamwork.Work(
            entry._replace(length=length), key, len(slices), fill, tail, check, spared
        )
        teamwork.fill(memory, work._replace(cores_each=torch.get_num_threads()), is_done, progress)

    def _require_finite(self, segments: list[_Segment]) -> None:
        if freed := [each.name for each in segments if not each.tensor.untyped_storage().nbytes()]:
            raise Refused(f"{freed[0]} has no memory of its own to read")
        exempt = self.table.unbounded or ()
        watched = {(e.name, e.offset): e.tensor for e in segments if e.name not in exempt}
        if spoiled := samples.non_finite(watched):
            raise NotFinite(f"{spoiled[0][0]} is not finite")

    def _copy(self, placed: list[tuple[int, _Segment]], slot: Slot) -> None:
        """Copies one slice, whose segments come with their offsets in the copy."""
        first, (last, final) = placed[0][0], placed[-1]
        length = last + final.tensor.nbytes - first
        used = {each.tensor.device for _, each in placed if not each.tensor.is_cpu}
        with slot.mapped(first, length, is_brief=bool(self.devices)) as view:
            mapped = torch.frombuffer(view, dtype=torch.uint8)
            buffer = transfers.pinned(max(length, SLICE_BYTES))[:length] if used else mapped
            pairs = [(buffer.narrow(0, at - first, e.tensor.nbytes), e) for at, e in placed]
            for target, (_, _, tensor, _) in pairs:
                target.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)
            transfers.Milestone(used).wait()
            for target, each in pairs if self.overlaps else ():
                if samples.checksum(target).item() != each.checksum.item():
                    raise Overtaken(f"{each.name} has changed while it was copied")
            if used:
                mapped.copy_(buffer)
