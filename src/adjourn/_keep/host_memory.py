"""Says how much host memory the copies take and whether they fit, and allocates it ahead.

`start.py` asks the first two in `keep()`. `snapshots.py` calls `HostMemory` after the first step,
by which the script has taken most of the memory that it needs, and after each snapshot.
"""

import contextlib
import sys

from adjourn._keep import slots
from adjourn._keep.catalog import BASE, Header, Refused
from adjourn._keep.context import KeepGroup, RankContext
from adjourn._keep.placement import Placement, Sizes
from adjourn._keep.slots import Memory
from adjourn._keep.writer import Writer
from adjourn._os import threads

_USUAL_SLOTS = 2
_TINY_BYTES = 1 << 24  # a copy up to this size needs no preparation, and its growth no word
_GROWTH = 1.05


def in_words(placement: Placement, sizes: list[Sizes]) -> str:
    """Returns the memory that the copies take on the fullest node, for a message."""
    usual, most = (
        slots.megabytes(max(placement.host_bytes(sizes, count).values()))
        for count in (_USUAL_SLOTS, slots.SLOTS_EACH)
    )
    return f"a node holds {usual} of copies, and at most {most}"


def problems(peers: KeepGroup, held: list[Header]) -> list[str]:
    """Returns why no copy fits into this host's memory, and why snapshots do not, or "" for each.

    A memory's leader calls this. `held` is what the memory has already, and so need not be
    allocated.
    """
    sizes = peers.sizes
    needed = peers.placement.host_bytes(sizes, _USUAL_SLOTS)[peers.hosts[peers.rank]]
    largest = max(max(sizes[owner]) for owner in peers.placement.held()[peers.rank])
    more, free, crowding = needed - sum(entry.length for entry in held), slots.free_bytes(), ""
    if more > slots.SHARE_UNASKED * free:
        crowding = (
            f"they need {slots.megabytes(more)}, and {slots.megabytes(free)} of memory is free"
        )
    return [slots.shortage(largest, more) or "", crowding]


class HostMemory:
    """Gets the pages for this rank's next copy in the background, and says if the copies grow."""

    def __init__(
        self,
        memory: Memory,
        peers: KeepGroup,
        writer: Writer,
        job: RankContext,
    ) -> None:
        self._memory, self._peers, self._writer = memory, peers, writer
        self._job = job
        self._stated, self._stated_for = peers.sizes[peers.rank], writer.placement
        self._allocating: threads.Task[None] | None = None
        self._allocations_left = _USUAL_SLOTS
        self._is_closed = False

    def has_pages(self) -> bool:
        """Whether the last allocation is over."""
        return self._allocating is not None and self._allocating.wait(0)

    def prepare(self, sizes: Sizes) -> None:
        """Prepares for a next copy of those sizes."""
        if sum(sizes) <= _TINY_BYTES:
            return
        stated, placement = self._stated, self._writer.placement
        if sizes.copy > _GROWTH * stated.copy + _TINY_BYTES or placement is not self._stated_for:
            self._stated, self._stated_for = sizes, placement
            grown = [Sizes(sizes.copy, stated.base + sizes.base)] * self._peers.size
            self._job.say_once(f"the copies have grown; {in_words(placement, grown)}")
        if self._allocations_left and not threads.is_running(self._allocating):
            self._allocations_left -= 1
            rank = self._peers.rank
            if self._writer.takes_snapshots() and placement.team(rank)[0] == rank:
                self._allocate(
                    Header(placement.kind, placement.owners[rank], 0, sys.maxsize, 0), sizes
                )

    def _allocate(self, later: Header, sizes: Sizes) -> None:
        """Allocates the slots that a copy with that header would take. One rank of a team does."""
        needed = [(self._memory.slot_for(later), sizes.copy)]
        if sizes.base and not self._memory.held(BASE, later.rank):
            needed.append((self._memory.slot_for(later._replace(kind=BASE)), sizes.base))

        def allocate() -> None:
            with contextlib.suppress(Refused, OSError):  # the copy itself will say so
                for slot, length in needed:
                    if slot.lacks(length) <= slots.SHARE_UNASKED * slots.free_bytes():
                        slot.allocate(length, lambda: self._is_closed)

        self._allocating = threads.Task(allocate, or_inline=True)

    def close(self, seconds: float) -> None:
        """Stops an allocation, and waits up to `seconds` for it to leave the slots."""
        self._is_closed = True
        if self._allocating:
            self._allocating.wait(seconds)
