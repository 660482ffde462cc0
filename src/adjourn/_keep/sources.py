"""Reading the parts of one kept state, from this node, from another, or from the folder."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

from adjourn._keep import choice, copies, pickling, stored, transfer
from adjourn._keep.choice import FOLDER, Candidate, Found
from adjourn._keep.copies import Copy, ReadInto
from adjourn._keep.entries import SHARD, WEIGHTS, Refused
from adjourn._keep.memory import Memory
from adjourn._keep.peers import Peers
from adjourn._model.cause import AdjournError

T = TypeVar("T")
Note = dict[str, bytes]

OWN, PEERS = "memory", "a peer's memory"


class Sources:
    def __init__(
        self,
        state: Candidate,
        memory: Memory,
        peers: Peers,
        folder: str,
        is_moot: Callable[[], bool],
    ) -> None:
        self.state, self._memory, self._peers = state, memory, peers
        self._folder, self._is_moot = folder, is_moot
        self._clients: dict[int, transfer.Client] = {}
        self._copies: dict[int, Copy] = {}
        self.origins: set[str] = set()  # of the copies

    def _client(self, holder: int) -> transfer.Client:
        if holder not in self._clients:
            self._clients[holder] = self._peers.connect(holder, self._is_moot)
        return self._clients[holder]

    def _reader(self, found: Found) -> ReadInto:
        if found.holder != self._peers.holder:
            return functools.partial(self._client(found.holder).read_into, found.entry)
        if slot := self._memory.find(found.entry):
            return slot.read_into
        raise Refused("it is no longer in memory")

    @contextlib.contextmanager
    def _file(self, found: Found) -> Iterator[stored.File]:
        """A file that cannot be read now may be whole, so the job must not go on without it."""
        path = stored.path_for(self._folder, found.entry)
        try:
            yield stored.File(path)
        except OSError as error:
            raise AdjournError(
                f"keep() cannot read {path}: {error.strerror}. Every node must see that folder."
            ) from None

    def _first(self, found: list[Found], read: Callable[[Found], T]) -> T:
        *better, last = choice.by_preference(found, self._peers.holder, self._peers.rank)
        for each in better:
            with contextlib.suppress(Refused, OSError):  # there is another source
                return read(each)
        return read(last)

    def note(self, found: list[Found]) -> Note:
        def read(each: Found) -> Note:
            if each.holder != FOLDER:
                return pickling.loads(copies.read_bytes(self._reader(each), 0, each.entry.length))
            with self._file(each) as file:
                return pickling.loads(file.read(stored.NOTE))

        return self._first(found, read)

    def _open(self, found: Found) -> Copy:
        if found.holder == FOLDER:
            with self._file(found) as file:
                file.verify()  # before any parameter is overwritten
                copy: Copy = stored.FileCopy(file)
            self.origins.add(self._folder)
        else:
            is_local = found.holder == self._peers.holder
            copy = copies.SlotCopy(found.entry, self._reader(found), is_local)
            self.origins.add(OWN if is_local else PEERS)
        return copy

    def copies(self) -> Iterator[Copy]:
        """The likeliest to have this rank's part comes first. Each is opened when it is needed."""
        state = self.state
        nearest = self._peers.rank * state.size // self._peers.size
        kind, count = (WEIGHTS, 1) if state.is_replicated else (SHARD, state.size)
        for index in range(count):
            rank = (nearest + index) % count
            if rank not in self._copies:
                self._copies[rank] = self._first(state.found[kind, rank], self._open)
            yield self._copies[rank]

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
