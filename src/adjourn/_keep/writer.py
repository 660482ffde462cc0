"""Puts one rank's notes and copies into memory, on its own node and on those that mirror it.

The thread that trains calls all of this. `Writer` fills the slots of the rank's own memory, and
hands each note and shard to `SecondCopy`, which has a link to each mirror. The rank waits only
briefly for a connection: a broken one is made again in the background, and the newest notes and
shard are then sent again.
"""

import contextlib
import functools
import time
from collections.abc import Callable

from adjourn._keep import mirror, serialize
from adjourn._keep.catalog import (
    NOTES,
    PINNED,
    PLAN,
    SHARD,
    VOID,
    WEIGHTS,
    Header,
    Refused,
    Version,
)
from adjourn._keep.context import KeepGroup
from adjourn._keep.slots import LOCK, Memory, Slot
from adjourn._keep.tensors import ModelTensors
from adjourn._os import debug, threads
from adjourn._os.errors import is_from_signal_handler, reason_of

_FIRST_TRY_SECONDS, _RETRY_SECONDS = 1.0, 1.0
# A break is reported only after this long. If the peer has finished or failed, we soon end too.
_QUIET_SECONDS = 2.0
_PINS_RESENT = 2
_FOR_SOUND_PEER_SECONDS = 1.0

Connect = Callable[[], mirror.Client]


class _Link:
    """A connection to one other rank for one kind of data, and why it is broken, if it is."""

    def __init__(self, connect: Connect, rank: int) -> None:
        self._connect, self.rank = connect, rank
        self.problem, self.broken_at, self._retry_at = "", 0.0, 0.0

    def _record_break(self, error: Exception) -> None:
        if is_from_signal_handler(error):
            raise error
        debug.log("no second copy with rank %s: %s", self.rank, error)
        self.broken_at = self.broken_at if self.problem else time.monotonic()
        self.problem = reason_of(error)
        self._retry_at = time.monotonic() + _RETRY_SECONDS


class _NoteLink(_Link):
    """Sends notes over one lasting connection, and holds the newest in case that breaks."""

    def __init__(self, connect: Connect, rank: int) -> None:
        super().__init__(connect, rank)
        self._client: mirror.Client | None = None
        self._connecting: threads.Task[mirror.Client] | None = None
        self._newest: dict[str, list[tuple[Header, bytes]]] = {}  # by kind

    def put(self, entry: Header, data: bytes) -> None:
        earlier = self._newest.get(entry.kind, []) if entry.kind == PINNED else []
        self._newest[entry.kind] = [*earlier, (entry, data)][-_PINS_RESENT:]
        if self._client:
            try:
                return self._client.put_note(entry, data)
            except (OSError, Refused) as error:
                self._client = None
                if is_from_signal_handler(error):
                    raise
        self.mend()

    def mend(self) -> None:
        """Connects if that is needed and a try is due, and then sends the newest notes again."""
        if self._client or time.monotonic() < self._retry_at:
            return
        self._connecting = self._connecting or threads.Task(self._connect, or_inline=True)
        if not self._connecting.wait(0 if self.problem else _FIRST_TRY_SECONDS):
            return self._record_break(TimeoutError("it does not answer"))
        connecting, self._connecting = self._connecting, None
        try:
            client = connecting.result(0)
            for note in (each for some in self._newest.values() for each in some):
                client.put_note(*note)
        except (OSError, Refused) as error:
            return self._record_break(error)
        self._client, self.problem = client, ""

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = self._connecting = None


class _ShardLink(_Link):
    """Sends shards on a thread.

    Each shard gets a connection of its own, so that none is idle between snapshots.
    """

    def __init__(self, connect: Connect, rank: int) -> None:
        super().__init__(connect, rank)
        self._unsent: Slot | None = None
        self._sending: threads.Task[None] | None = None

    def put(self, slot: Slot) -> None:
        self._unsent, self._sending, self._retry_at = slot, None, 0.0
        self.mend()

    def _send(self, slot: Slot) -> None:
        with self._connect() as client:
            client.put_shard(slot)

    def mend(self, waits: bool = False) -> None:
        """Starts to send the pending shard if a try is due, and takes the result of a finished try.

        With `waits` it waits for that result, but never on a link that is known to be broken.
        """
        if self._unsent and not self._sending and time.monotonic() >= self._retry_at:
            self._sending = threads.Task(functools.partial(self._send, self._unsent), True)
        if self._sending and self._sending.wait(None if waits and not self.problem else 0):
            sending, self._sending = self._sending, None
            try:
                sending.result(0)
                self._unsent, self.problem = None, ""
            except (OSError, Refused) as error:
                self._record_break(error)


class SecondCopy:
    """Sends this rank's notes and shards to other nodes, and reports when that stops working."""

    def __init__(
        self, peers: KeepGroup, is_cancelled: Callable[[], bool], on_change: Callable[[str], None]
    ) -> None:
        """`on_change` is told why there is no second copy, and gets "" once there is again."""
        assert peers.mirrors
        self._is_cancelled, self._on_change, self._is_missing = is_cancelled, on_change, False
        first = peers.mirrors[peers.rank]
        # Notes go to two other nodes, since a second may be lost before the first is replaced.
        ranks = [r for r in (first, peers.mirrors[first]) if peers.leaders[r] != peers.leader]
        self._notes = [
            _NoteLink(functools.partial(peers.connect, r, is_cancelled), r) for r in ranks
        ]
        self._shards = _ShardLink(functools.partial(peers.connect, first, is_cancelled), first)
        self.put_shard = self._shards.put
        for link in self._notes:
            link.mend()

    def put_note(self, entry: Header, data: bytes) -> None:
        for link in self._notes:
            link.put(entry, data)

    def wait_for_shard(self) -> None:
        self._shards.mend(waits=True)

    def poll(self) -> None:
        """Retries an unsent shard, and reports a lasting break or its end, at each commit."""
        self._shards.mend()
        broken: list[_Link] = [self._shards] if self._shards.problem else []
        if all(link.problem for link in self._notes):
            broken += self._notes
        lasting = [each for each in broken if time.monotonic() > each.broken_at + _QUIET_SECONDS]
        if lasting and not (self._is_missing or self._is_cancelled()):
            self._is_missing = True
            self._on_change(f"rank {lasting[0].rank} does not take it ({lasting[0].problem})")
        elif self._is_missing and not broken:
            self._is_missing = False
            self._on_change("")

    def close(self) -> None:
        for link in self._notes:
            link.close()


class Writer:
    """Writes this rank's notes, its snapshots, and its copy after a failure."""

    def __init__(
        self, memory: Memory, peers: KeepGroup, tensors: ModelTensors, is_sharded: bool
    ) -> None:
        self._memory, self._peers, self._tensors = memory, peers, tensors
        self.is_sharded = is_sharded
        self.second_copy: SecondCopy | None = None
        self._last_notes: dict[str, tuple[Version, Slot]] = {}
        self._pairs: dict[str, list[Slot]] = {}
        # Without a launcher each rank has a memory, and one snapshot on each host is enough.
        first_here = peers.hosts.index(peers.hosts[peers.rank])
        self._takes_weights = peers.rank == (peers.leader if memory.is_launchers else first_here)

    def open(self) -> None:
        """Opens this rank's slots in advance, so that no step waits for a paused launcher."""
        memory = self._memory
        for kind in NOTES:
            group = memory.group(kind, self._peers.rank)
            self._pairs[kind] = [s for s in group if not ((e := s.entry()) and e.is_aside)][:2]
        for place in self._copy_place, (PLAN, 0), (VOID, 0):
            memory.group(*place)
        memory.slot(LOCK)

    @property
    def _copy_place(self) -> tuple[str, int]:
        """The kind and the rank under which this rank's copies are filed."""
        return (SHARD, self._peers.rank) if self.is_sharded else (WEIGHTS, 0)

    def _copy_entry(self, note: Header) -> Header:
        kind, rank = self._copy_place
        return note._replace(kind=kind, rank=rank)

    def write_note(self, entry: Header, data: bytes) -> None:
        """Writes a note and sends it to the mirrors. The last step's stays in another slot."""
        entry = entry._replace(length=len(data))
        # Only this rank writes its notes, so it looks at their headers just once.
        label, slot = self._last_notes.get(entry.kind, (None, None))
        if slot is None or entry.kind == PINNED:
            slot = self._memory.slot_for(entry)
        elif label != entry.label:
            first, second = self._pairs[entry.kind]
            slot = second if slot is first else first
        slot.put(entry, data)
        self._last_notes[entry.kind] = entry.label, slot
        if self.second_copy:
            self.second_copy.put_note(entry, data)

    def pin(self, note: Header, data: bytes) -> None:
        """Writes the note that belongs to a copy, where later steps do not overwrite it."""
        self.write_note(note._replace(kind=PINNED), data)

    def is_writing_folder(self) -> bool:
        """Whether an earlier snapshot of this rank is still being written to the folder."""
        held = self._memory.held(PINNED, self._peers.rank) + self._memory.held(*self._copy_place)
        return any(each.is_held for each in held)

    def snapshot(self, note: Header) -> None:
        """Copies the committed tensors into a slot, and sends a shard on in the background.

        Of replicated state, only one rank on each node makes the copy.
        """
        if not (self.is_sharded or self._takes_weights):
            return self._tensors.take_checksums()
        is_held = note.is_held and (self.is_sharded or self._peers.rank == 0)
        entry = self._copy_entry(note)._replace(is_held=is_held)
        with self._locked(threads.never):
            if not (slot := self._memory.find(entry)):
                contents = self._tensors.finite_contents()
                slot = self._memory.slot_for(entry)
                serialize.write_copy(slot, entry, contents)
        self._tensors.take_checksums()
        if self.is_sharded and self.second_copy:
            self.second_copy.put_shard(slot)

    def wait_for_mirror(self) -> None:
        if self.second_copy:
            self.second_copy.wait_for_shard()

    def save(self, note: Header, progress: Callable[[], None]) -> None:
        """Copies the tensors into a slot after a failure, unless the memory has a state as new.

        Ranks that share a copy take a lock in turn. The rank that raised first waits a moment for a
        peer to save, since its own state is suspect.
        """
        memory, entry = self._memory, self._copy_entry(note)

        def is_saved() -> bool:
            return any(each.label >= entry.label for each in memory.held(entry.kind, entry.rank))

        has_peers_here = not self.is_sharded and self._peers.leaders.count(self._peers.leader) > 1
        if entry.is_suspect and has_peers_here:
            threads.poll(is_saved, _FOR_SOUND_PEER_SECONDS, 0.005)
        with self._locked(progress) as show_progress:
            if not is_saved():
                self._tensors.require_unchanged()
                contents = self._tensors.finite_contents()
                serialize.write_copy(memory.slot_for(entry), entry, contents, show_progress)
            elif (slot := memory.find(entry)) and (held := slot.entry()):
                if (
                    held.since <= entry.since <= held.turn < entry.turn
                ):  # it fits our later turn too
                    slot.set_header(held._replace(turn=entry.turn))

    def _locked(
        self, progress: Callable[[], object]
    ) -> contextlib.AbstractContextManager[Callable[[], object]]:
        """Returns the memory's lock, or no lock for a shard, which only this rank writes."""
        return contextlib.nullcontext(progress) if self.is_sharded else self._memory.lock(progress)

    def close(self) -> None:
        if self.second_copy:
            self.second_copy.close()
