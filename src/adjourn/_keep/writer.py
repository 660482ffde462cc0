"""Putting one rank's notes and copies into memory, here and on the ranks that mirror them."""

import contextlib
from collections.abc import Callable, Iterator

from adjourn._keep import mirror, serialize
from adjourn._keep.catalog import NOTES, PINNED, SHARD, WEIGHTS, Header, Refused, Version
from adjourn._keep.context import KeepGroup
from adjourn._keep.slots import LOCK, Memory, Slot
from adjourn._keep.tensors import ModelTensors
from adjourn._os import debug, threads
from adjourn._os.errors import is_from_signal_handler

_FOR_SOUND_PEER_SECONDS = 1.0


class Writer:
    def __init__(
        self,
        memory: Memory,
        peers: KeepGroup,
        tensors: ModelTensors,
        is_sharded: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._memory, self._peers, self._tensors = memory, peers, tensors
        self._is_sharded, self._warn = is_sharded, warn
        self._for_notes: list[mirror.Client] = []
        self._for_shards: mirror.Client | None = None
        self._sending: threads.Task[None] | None = None
        self._last_notes: dict[str, tuple[Version, Slot]] = {}
        self._pairs: dict[str, list[Slot]] = {}

    def open(self) -> None:
        """Before the first step, so that none waits for a launcher that is paused."""
        self._pairs = {kind: self._memory.pair(kind, self._peers.rank) for kind in NOTES}
        self._memory.pair(*self._copy_place)
        self._memory.slot(LOCK)

    @property
    def _copy_place(self) -> tuple[str, int]:
        return (SHARD, self._peers.rank) if self._is_sharded else (WEIGHTS, 0)

    def _copy_entry(self, note: Header) -> Header:
        kind, rank = self._copy_place
        return note._replace(kind=kind, rank=rank)

    def connect(self, is_moot: Callable[[], bool]) -> None:
        """Notes go to two other nodes, since a second may be lost before the first is replaced."""
        peers = self._peers
        if peers.mirrors:
            mirror = peers.mirrors[peers.rank]
            self._for_notes.append(peers.connect(mirror, is_moot))
            if self._is_sharded:
                self._for_shards = peers.connect(mirror, is_moot)
            if peers.leaders[second := peers.mirrors[mirror]] != peers.leader:
                self._for_notes.append(peers.connect(second, is_moot))

    def note(self, entry: Header, data: bytes) -> None:
        entry = entry._replace(length=len(data))
        # Only this rank writes its notes, so it looks at their headers just once.
        label, slot = self._last_notes.get(entry.kind, (None, None))
        if slot is None:
            slot = self._memory.slot_for(entry)
        elif label != entry.label:
            first, second = self._pairs[entry.kind]
            slot = second if slot is first else first
        slot.put(entry, data)
        self._last_notes[entry.kind] = entry.label, slot
        for client in self._for_notes:
            with self._mirroring(client):
                client.put_note(entry, data)

    @contextlib.contextmanager
    def _mirroring(self, client: mirror.Client | None) -> Iterator[None]:
        """A client closes itself at an error."""
        try:
            yield
        except (OSError, Refused) as error:
            self._for_notes = [each for each in self._for_notes if each is not client]
            if client is self._for_shards:
                self._for_shards = None
            if is_from_signal_handler(error):
                raise
            if isinstance(error, Refused):
                self._warn(f"a second copy of the state is no longer made, since {error}")
            else:  # that rank has finished or failed, or has said why it takes no more
                debug.log("the mirror has gone: %s", error)

    def pin(self, note: Header, data: bytes) -> None:
        self.note(note._replace(kind=PINNED), data)

    def snapshot(self, note: Header) -> None:
        """Of the committed state. A shard goes on to its mirror in the background."""
        entry = self._copy_entry(note)
        if not (self._is_sharded or self._peers.rank == self._peers.leader):
            return
        with self._locked(threads.never):
            if not (slot := self._memory.find(entry)):
                slot = self._memory.slot_for(entry)
                serialize.write_copy(slot, entry, self._tensors.contents())
        if (client := self._for_shards) and (written := slot.entry()):
            self._sending = threads.Task(lambda: client.put_shard(written, slot), or_inline=True)

    def wait_for_mirror(self) -> None:
        sending, self._sending = self._sending, None
        if sending and sending.wait(None):
            with self._mirroring(self._for_shards):
                sending.result(0)

    def save(self, note: Header, progress: Callable[[], None]) -> None:
        """After a failure. The ranks of a node take turns, and only a newer state is written."""
        memory, entry = self._memory, self._copy_entry(note)

        def is_saved() -> bool:
            held = filter(None, (slot.entry() for slot in memory.pair(entry.kind, entry.rank)))
            return any(each.label >= entry.label for each in held)

        has_peers_here = not self._is_sharded and self._peers.leaders.count(self._peers.leader) > 1
        if entry.is_suspect and has_peers_here:
            threads.poll(is_saved, _FOR_SOUND_PEER_SECONDS, 0.005)
        with self._locked(progress):
            if not is_saved():
                serialize.write_copy(
                    memory.slot_for(entry), entry, self._tensors.contents(), progress
                )
            elif (slot := memory.find(entry)) and (held := slot.entry()):
                if held.since <= entry.since <= held.turn < entry.turn:  # it is right there too
                    slot.set_header(held._replace(turn=entry.turn))

    def _locked(
        self, while_waiting: Callable[[], object]
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._is_sharded else self._memory.lock(while_waiting)

    def close(self) -> None:
        for client in filter(None, [*self._for_notes, self._for_shards]):
            client.close()
        self._for_notes, self._for_shards = [], None
