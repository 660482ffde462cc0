"""Putting one rank's notes and copies into memory, here and on the ranks that mirror them."""

import contextlib
from collections.abc import Callable

from adjourn._keep import serialize
from adjourn._keep.catalog import NOTES, PINNED, PLAN, SHARD, VOID, WEIGHTS, Header, Version
from adjourn._keep.context import KeepGroup
from adjourn._keep.second_copy import SecondCopy
from adjourn._keep.slots import LOCK, Memory, Slot
from adjourn._keep.tensors import ModelTensors
from adjourn._os import threads

_FOR_SOUND_PEER_SECONDS = 1.0


class Writer:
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
        """Before the first step, so that none waits for a launcher that is paused."""
        memory = self._memory
        for kind in NOTES:
            group = memory.group(kind, self._peers.rank)
            self._pairs[kind] = [s for s in group if not ((e := s.entry()) and e.is_aside)][:2]
        for place in self._copy_place, (PLAN, 0), (VOID, 0):
            memory.group(*place)
        memory.slot(LOCK)

    @property
    def _copy_place(self) -> tuple[str, int]:
        return (SHARD, self._peers.rank) if self.is_sharded else (WEIGHTS, 0)

    def _copy_entry(self, note: Header) -> Header:
        kind, rank = self._copy_place
        return note._replace(kind=kind, rank=rank)

    def note(self, entry: Header, data: bytes) -> None:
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
        self.note(note._replace(kind=PINNED), data)

    def is_writing_folder(self) -> bool:
        """Whether an earlier snapshot of this rank is still on its way there."""
        held = self._memory.held(PINNED, self._peers.rank) + self._memory.held(*self._copy_place)
        return any(each.is_held for each in held)

    def snapshot(self, note: Header) -> None:
        """Of the committed state. A shard goes on to its mirror in the background."""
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
        """After a failure. The ranks of a node take turns, and only a newer state is written."""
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
                if held.since <= entry.since <= held.turn < entry.turn:  # it is right there too
                    slot.set_header(held._replace(turn=entry.turn))

    def _locked(
        self, progress: Callable[[], object]
    ) -> contextlib.AbstractContextManager[Callable[[], object]]:
        return contextlib.nullcontext(progress) if self.is_sharded else self._memory.lock(progress)

    def close(self) -> None:
        if self.second_copy:
            self.second_copy.close()
