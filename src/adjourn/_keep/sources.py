"""Reads the notes and copies of one state, from this node's memory, another node or the folder.

Each rank runs this inside `keep()`, with no collective. The copy that holds a rank's own tensors is
first *fetched* into the memory that its launcher holds, by all the ranks that need it together. So
its bytes reach each node once, however many ranks there load it, and however often.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

from adjourn._keep import catalog, copies, folder, mirror, serialize, slots, teamwork
from adjourn._keep.catalog import (
    BASE,
    FOLDER,
    SHARD,
    WEIGHTS,
    Candidate,
    Header,
    Located,
    Obstructed,
    Refused,
)
from adjourn._keep.context import KeepGroup
from adjourn._keep.copies import Copy, CopyWithBase, Piece, ReadInto, SlotCopy
from adjourn._keep.serialize import Note
from adjourn._keep.slots import Memory, Slot
from adjourn._keep.teamwork import SLICE_BYTES, Progress
from adjourn._model.cause import AdjournError
from adjourn._os import debug, threads

T = TypeVar("T")

OWN, PEERS = "memory", "a peer's memory"


def outwards(start: int, count: int) -> Iterator[int]:
    """Yields the numbers below `count`, by their distance from `start`."""
    pairs = itertools.zip_longest(range(start, count), range(start - 1, -1, -1))
    return (number for pair in pairs for number in pair if number is not None)


def search_order(wanted: Piece, nearest: int, count: int) -> Iterator[int]:
    """Yields the indices of `count` shards, first those that are likeliest to overlap `wanted`.

    Those are the ones around `nearest`, and around the one that has its start if the tensor was
    split among all shards, as `torch.chunk` does it. The two differ for a short dimension.
    """
    cut = zip(wanted.offsets, wanted.sizes, wanted.shape, strict=True)
    guesses = [offset // math.ceil(whole / count) for offset, size, whole in cut if size < whole]
    orders = (outwards(min(start, count - 1), count) for start in (nearest, *guesses[:1]))
    return (index for some in zip(*orders, strict=True) for index in some)


class Sources:
    """This rank's access to one candidate."""

    def __init__(
        self,
        state: Candidate,
        memory: Memory,
        peers: KeepGroup,
        directory: str,
        is_cancelled: Callable[[], bool],
    ) -> None:
        self.state, self._memory, self._peers = state, memory, peers
        self._folder, self._is_cancelled = directory, is_cancelled
        self._idle: dict[int, list[mirror.Client]] = {}  # the connections, by leader
        self._copies: dict[int, Copy] = {}
        self.origins: set[str] = set()  # of the copies
        self._ranks = state.shard_ranks
        self._nearest = self._own_index()

    def _own_index(self) -> int:
        """Returns the index of the shard that has this rank's tensors, or is likeliest to."""
        state, peers, ranks = self.state, self._peers, self._ranks
        owners = peers.placement.owners
        if state.size == peers.size:
            noted = (each.entry.shard for each in state.committed(peers.rank))
            rank = next(noted, owners[peers.rank]) if state.has_replicas else peers.rank
            if rank in ranks:
                return ranks.index(rank)
        now = sorted(set(owners))
        return now.index(owners[peers.rank]) * len(ranks) // len(now)

    def _read_from_peer(self, found: Located, start: int, view: memoryview) -> None:
        """Reads over an idle connection or a new one, so that several threads may call it."""
        idle = self._idle.setdefault(found.leader, [])
        try:
            client = idle.pop()
        except IndexError:
            client = self._peers.connect(found.leader, self._is_cancelled)
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(client).read_into(found.entry, start, view)
            on_error.pop_all()
        idle.append(client)

    def _reader(self, found: Located) -> ReadInto:
        if found.leader != self._peers.leader:
            return functools.partial(self._read_from_peer, found)
        if slot := self._memory.find(found.entry):
            return slot.read_into
        raise Refused("it is no longer in memory")

    @contextlib.contextmanager
    def _reading_folder(self) -> Iterator[None]:
        """Turns the `OSError` of a file into an AdjournError that ends the attempt.

        A file that cannot be read now may be whole, so the job must not go on without it.
        """
        try:
            yield
        except folder.FolderOutage as error:
            raise AdjournError(
                f"keep() cannot read {error.filename}: {error.strerror}. "
                "Every node must see that folder."
            ) from None

    def _file(self, found: Located) -> folder.File:
        return folder.File(folder.path_for(self._folder, found.entry))

    def _first(self, found: list[Located], read: Callable[[Located], T]) -> T:
        """Returns what `read` makes of the best source that works, or raises the last error."""
        *better, last = catalog.by_preference(found, self._peers.leader, self._peers.rank)
        for each in better:
            with contextlib.suppress(Refused, OSError), self._reading_folder():  # there is another
                return read(each)
        with self._reading_folder():
            return read(last)

    def note(self, found: list[Located]) -> Note:
        def read(each: Located) -> bytes:
            if each.leader == FOLDER:
                return self._file(each).read(folder.NOTE)
            return copies.read_bytes(self._reader(each), 0, each.entry.length)

        return self._first(found, lambda each: serialize.loads(read(each)))

    def _open(self, found: Located, is_own: bool) -> Copy:
        """Opens a copy or a base. It is fetched first if it has just this rank's tensors."""
        copy: Copy
        if found.leader == FOLDER:
            copy, origin = folder.FileCopy(self._file(found)), self._folder
        else:
            copy = SlotCopy(found.entry, self._reader(found))
            origin = OWN if found.leader == self._peers.leader else PEERS
        if is_own and origin != OWN and self._memory.is_launchers:
            try:
                copy = _fetch(copy, found.entry, self._memory)
            except Obstructed as reason:
                debug.log("%s is not fetched: %s", found.entry, reason)
        if base := found.entry.base:
            bases = [e for e in self.state.found[BASE, base.rank] if e.entry.label == base.label]
            opened = self._first(bases, lambda each: self._open(each, is_own))
            copy = CopyWithBase(copy, opened, base.run)
        self.origins.add(origin)
        return copy

    def _copy(self, index: int) -> Copy:
        if index not in self._copies:
            state = self.state
            is_own = index == self._nearest and (
                state.is_replicated or state.size == self._peers.size
            )
            found = state.found[WEIGHTS if state.is_replicated else SHARD, self._ranks[index]]
            self._copies[index] = self._first(found, lambda each: self._open(each, is_own))
        return self._copies[index]

    def first(self) -> Copy:
        """Returns the copy that is likeliest to have this rank's tensors."""
        return self._copy(self._nearest)

    def nearest(self, wanted: Piece) -> Iterator[Copy]:
        """Opens and yields the copies one by one, first the likeliest to overlap `wanted`."""
        return map(self._copy, search_order(wanted, self._nearest, len(self._ranks)))

    def verify(self, parameters: dict[str, object]) -> None:
        """Raises Refused if a file is damaged where this rank will read it."""
        if any(each.leader == FOLDER for some in self.state.found.values() for each in some):
            with self._reading_folder():
                copies.verify_for(parameters, self.first(), self.nearest)

    def close(self) -> None:
        folder.close_files()
        for idle in self._idle.values():
            while idle:
                idle.pop().close()


def _fetch(copy: Copy, entry: Header, memory: Memory) -> Copy:
    """Returns the copy as it is in this memory, after reading it there with the other ranks.

    Raises Obstructed if that would take much of the free memory, or erase a later step.
    """
    pieces = list(copy.table.pieces.values())
    tail, length = copy.table.tail_and_length()
    entry = entry._replace(length=length, is_aside=False, is_held=False)
    slices = copies.in_runs(pieces, lambda piece: piece.length, SLICE_BYTES)

    def fill(index: int, slot: Slot, progress: Progress) -> None:
        for piece in slices[index]:
            read = copy.reader(piece)
            for offset in range(0, piece.length, slots.CHUNK_BYTES):
                count = min(slots.CHUNK_BYTES, piece.length - offset)
                with slot.mapped(piece.start + offset, count, is_brief=True) as view:
                    read(view)
                progress()

    def is_there() -> bool:
        if memory.find(entry):
            return True
        slot = memory.slot_for(entry)
        if (held := slot.entry()) and held.kind != BASE and held.step > entry.step:
            raise Obstructed("it would replace a later step")
        if slot.lacks(length) > slots.SHARE_UNASKED * slots.free_bytes():
            raise Obstructed("it would take over half of the free memory")
        return False

    key = entry.since, entry.is_suspect, entry.base, pieces
    teamwork.fill(
        memory, teamwork.Work(entry, key, len(slices), fill, tail), is_there, threads.never
    )
    slot = memory.find(entry)
    held = slot.entry() if slot else None
    if not (slot and held and held.since == entry.since and held.base == entry.base):
        raise Obstructed("the memory has that step as it was at another place")
    return SlotCopy(held, slot.read_into)
