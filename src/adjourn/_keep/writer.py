"""Puts one rank's notes and copies into memory, on its own node and on those that mirror it.

The thread that trains calls this, and on a GPU so do those that finish its notes and snapshots.
`Writer` fills the slots of the rank's own memory, and hands each note and shard to `SecondCopy`,
which has a link to each mirror. The rank waits only briefly for a connection: a broken one is made
again in the background, and the newest notes and shard are then sent again.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from adjourn._keep import frozen, mirror, teamwork
from adjourn._keep.capture import Capture
from adjourn._keep.catalog import (
    BASE,
    COPIES,
    NOTES,
    PINNED,
    PLAN,
    VOID,
    Header,
    Refused,
    Version,
)
from adjourn._keep.context import KeepGroup
from adjourn._keep.deferred import NoteQueue
from adjourn._keep.placement import Sizes
from adjourn._keep.samples import Checksums
from adjourn._keep.slots import Memory, Slot
from adjourn._keep.teamwork import Progress
from adjourn._keep.tensors import ModelTensors
from adjourn._os import debug, threads
from adjourn._os.errors import is_from_signal_handler, reason_of
from adjourn._torch.transfers import Milestone

_FIRST_TRY_SECONDS, _RETRY_SECONDS = 1.0, 1.0
# A break is reported only after this long. If the peer has finished or failed, we soon end too.
_QUIET_SECONDS = 2.0
_PINS_RESENT = 2
_FOR_SOUND_PEER_SECONDS = 1.0

Connect = Callable[[], mirror.Client]


class Captured(NamedTuple):
    """A rank's tensors for one copy, and the checksums that its untrained ones had then."""

    capture: Capture
    checksums: Checksums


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
        self._unsent: tuple[Slot, Slot | None] | None = None  # a shard and its base
        self._sending: threads.Task[None] | None = None

    def put(self, slot: Slot, base: Slot | None) -> None:
        self._unsent, self._sending, self._retry_at = (slot, base), None, 0.0
        self.mend()

    def _send(self, slot: Slot, base: Slot | None) -> None:
        with self._connect() as client:
            for each in filter(None, (base, slot)):
                if not ((entry := each.entry()) and client.has(entry)):
                    client.put_shard(each)

    @property
    def is_sending(self) -> bool:
        return threads.is_running(self._sending) and not self.problem

    def mend(self, waits: bool = False) -> None:
        """Starts to send the pending shard if a try is due, and takes the result of a finished try.

        With `waits` it waits for that result, but never on a link that is known to be broken.
        """
        if self._unsent and not self._sending and time.monotonic() >= self._retry_at:
            self._sending = threads.Task(functools.partial(self._send, *self._unsent), True)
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
        # Rank 0 must see a replica's notes, to notice if their shards come to differ.
        if peers.placement.shared_shards and peers.placement.replicas(0)[1:2] == [peers.rank]:
            ranks += [0] * (0 not in (peers.leader, *(peers.leaders[r] for r in ranks)))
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

    @property
    def is_sending_shard(self) -> bool:
        return self._shards.is_sending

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
        self, memory: Memory, peers: KeepGroup, tensors: ModelTensors, queue: NoteQueue
    ) -> None:
        self._memory, self._peers, self._tensors, self.queue = memory, peers, tensors, queue
        self.placement = peers.placement
        self.second_copy: SecondCopy | None = None
        self._last_notes: dict[str, tuple[Version, Slot]] = {}
        self._pairs: dict[str, list[Slot]] = {}
        self._sampled_at = -1
        self._snapshot: Version | None = None  # the last that this rank has taken
        self.last_bytes = Sizes(0, 0)  # of the last copy
        self._fingerprints: dict[str, Any] = {}  # the fields of a header

    def open(self) -> None:
        """Opens this rank's slots in advance, so that no step waits for a paused launcher."""
        memory = self._memory
        for kind in NOTES:
            group = memory.group(kind, self._peers.rank)
            self._pairs[kind] = [s for s in group if not ((e := s.entry()) and e.is_aside)][:2]
        for place in (self.placement.kind, self._owner), (PLAN, 0), (VOID, 0):
            memory.group(*place)
        for kind in (BASE, *COPIES) if self._peers.sizes[self._peers.rank].base else ():
            memory.group(kind, self._owner)
        teamwork.board(memory, self._owner)

    @property
    def _owner(self) -> int:
        return self.placement.owners[self._peers.rank]

    def keep_apart(self) -> None:
        """Has this rank keep its own tensors from now on, since the replicas differ."""
        if not self.placement.is_apart:
            self.placement = self.placement.apart()

    def take_fingerprints(self, step: int) -> None:
        """Samples the parameters at a commit, for the headers of the notes from here on."""
        if step != self._sampled_at:
            whole, shard = self._tensors.fingerprints(bool(self.placement.shared_shards))

            def stamp() -> None:
                values = {"fingerprint": whole.value(), "shard_fingerprint": shard.value()}
                self._fingerprints = {"checked_at": step, **values}

            self._sampled_at = step
            self.queue.add(stamp, Milestone(self._tensors.devices), is_safe=True)

    def stamped(self, entry: Header) -> Header:
        """Returns the header with the last fingerprints, and with any shard that is shared."""
        shards = self.placement.shared_shards
        shard = self._owner if shards else -1
        return entry._replace(**self._fingerprints, shards=shards, shard=shard)

    def _copy_entry(self, note: Header) -> Header:
        return self.stamped(note)._replace(kind=self.placement.kind, rank=self._owner)

    def write_note(self, entry: Header, pack: Callable[[], bytes]) -> None:
        """Writes a note and sends it to the mirrors, once its tensors have reached the host."""
        self.queue.add(lambda: self._write_note(self.stamped(entry), pack()))

    def _write_note(self, entry: Header, data: bytes) -> None:
        """Writes a note now. The last step's stays in another slot."""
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

    def pin(self, note: Header, pack: Callable[[], bytes]) -> None:
        """Writes the note that belongs to a copy, where later steps do not overwrite it."""
        self.write_note(note._replace(kind=PINNED), pack)

    def is_writing_folder(self, but_for: Version | None = None) -> bool:
        """Whether a snapshot of this rank is still being written to the folder."""
        places = (PINNED, self._peers.rank), (self.placement.kind, self._owner)
        held = (each for place in places for each in self._memory.held(*place))
        return any(each.is_held and each.label != but_for for each in held)

    def takes_snapshots(self) -> bool:
        """Without a launcher each rank has a memory, and one replica on each host is enough."""
        return self._memory.is_launchers or self.placement.is_first_on_host(self._peers.rank)

    def capture(self, overlaps: bool) -> Captured | None:
        """Begins a snapshot on the thread that trains. Returns None if this rank writes none."""
        checksums = self._tensors.take_checksums()
        if not self.takes_snapshots():
            return None
        return Captured(Capture(self._tensors.contents(), overlaps), checksums)

    def snapshot(self, note: Header, captured: Captured | None, progress: Progress) -> None:
        """Copies the captured tensors into a slot, and sends a shard on in the background."""
        if captured is None:
            return
        memory, entry = self._memory, self._copy_entry(note)
        self._write(entry, captured, lambda: memory.find(entry), progress)
        self._snapshot = entry.label
        if self.second_copy and self.placement.sends_shard(self._peers.rank):
            if (slot := memory.find(entry)) and (held := slot.entry()):
                self.second_copy.put_shard(slot, held.base and memory.find(held.base))

    def _write(
        self, entry: Header, captured: Captured, is_done: Callable[[], object], progress: Progress
    ) -> None:
        """Writes a copy together with the team, and before it any base that the memory lacks."""
        (capture, checksums), memory = captured, self._memory
        pieces = dict(capture.table.pieces)
        if base := self._tensors.frozen.base(pieces, checksums):
            key = frozen.key_of(base, (entry.kind, entry.shards))
            entry = entry._replace(base_run=self._tensors.frozen.run, base_key=key)
            table = capture.table_of((pieces.pop(each.name) for each in base), is_base=True)
            own = Header(
                BASE, entry.rank, entry.size, entry.base_run, key, is_suspect=entry.is_suspect
            )
            capture.write(memory, own, table, lambda: is_done() or memory.find(own), progress)
        spared = self._snapshot if self.placement.shared_shards else None
        capture.write(memory, entry, capture.table_of(pieces.values()), is_done, progress, spared)
        self.last_bytes = Sizes(*(sum(e.length for e in some) for some in (pieces.values(), base)))

    def wait_for_mirror(self) -> None:
        if self.second_copy:
            self.second_copy.wait_for_shard()

    def save(self, note: Header, progress: Progress) -> None:
        """Copies the tensors into a slot after a failure, unless the memory has a state as new.

        The replicas that have survived each copy some slices. The rank that raised first waits a
        moment for them to begin, since its own state is suspect. Replicas of a shard that are a
        step apart both save, since it is not known at which step the other shards will be.
        """
        memory, entry = self._memory, self._copy_entry(note)

        def is_saved() -> bool:
            labels = [each.label for each in memory.held(entry.kind, entry.rank)]
            if self.placement.shared_shards:
                return entry.label in labels
            return any(label >= entry.label for label in labels)

        if entry.is_suspect and len(self.placement.team(self._peers.rank)) > 1:
            threads.poll(is_saved, _FOR_SOUND_PEER_SECONDS, 0.005)
        if not is_saved():
            checksums = self._tensors.require_unchanged()
            self._write(
                entry, Captured(Capture(self._tensors.contents()), checksums), is_saved, progress
            )
        if (slot := memory.find(entry)) and (held := slot.entry()):
            if held.since <= entry.since <= held.turn < entry.turn:  # it fits our later turn too
                slot.set_header(held._replace(turn=entry.turn))

    def close(self) -> None:
        if self.second_copy:
            self.second_copy.close()
