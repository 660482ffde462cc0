"""The slots of one kept state on one node: the launcher's, or else this process's own."""

import contextlib
import errno
import fcntl
import math
import os
import socket
import uuid
from collections.abc import Callable, Iterator

from adjourn._control import messages, variables
from adjourn._control.channel import Channel
from adjourn._keep import entries, slots
from adjourn._keep.entries import Entry, Label
from adjourn._keep.slots import Slot
from adjourn._os import sync, threads

LOCK = "lock"


class Memory:
    """There are two slots for each kind and rank. Writing goes to the one that is older."""

    is_launchers = False

    def __init__(self) -> None:
        self._slots: dict[str, Slot] = {}
        self._lock = sync.RLock()
        self.name = uuid.uuid4().hex  # equal in all ranks that share this memory

    def _open(self, name: str) -> int:
        return slots.new_file(name)

    def slot(self, name: str) -> Slot:
        with self._lock:
            if name not in self._slots:
                self._slots[name] = Slot(self._open(name))
            return self._slots[name]

    def pair(self, kind: str, rank: int) -> list[Slot]:
        return [self.slot(f"{kind}.{rank}.{index}") for index in range(2)]

    def entries(self, seconds: float | None = None) -> list[Entry]:
        with self._lock:
            return [entry for slot in self._slots.values() if (entry := slot.entry())]

    def find(self, wanted: Entry) -> Slot | None:
        """The slot with that kind, rank and label."""
        pair = self.pair(wanted.kind, wanted.rank)
        return next((slot for slot in pair if _label(slot) == wanted.label), None)

    def slot_for(self, entry: Entry) -> Slot:
        pair = self.pair(entry.kind, entry.rank)
        labels = [_label(slot) for slot in pair]
        return pair[labels.index(entry.label if entry.label in labels else min(labels))]

    def put(self, entry: Entry, data: bytes) -> Entry:
        entry = entry._replace(length=len(data))
        self.slot_for(entry).put(entry, data)
        return entry

    def discard(self, entry: Entry, frees_memory: bool) -> None:
        """`frees_memory` is only for a slot that no process has mapped."""
        if slot := self.find(entry):
            slot.clear()
            if frees_memory:
                os.ftruncate(slot.descriptor, 0)

    @contextlib.contextmanager
    def turn(self, while_waiting: Callable[[], object] = threads.never) -> Iterator[None]:
        """Among the ranks that share this memory. The turn of a rank that dies is over."""
        slot = self.slot(LOCK)

        def has_lock() -> bool:
            while_waiting()
            try:
                fcntl.lockf(slot.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return False
            return True

        try:
            threads.poll(has_lock, math.inf, 0.005)
            yield
        finally:
            fcntl.lockf(slot.descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        """Frees the memory, unless another process holds it."""
        with self._lock:
            while self._slots:
                self._slots.popitem()[1].close()


def _label(slot: Slot) -> Label:
    entry = slot.entry()
    return entry.label if entry else Label(-1, -1)


class LaunchersMemory(Memory):
    is_launchers = True

    def __init__(self, job_folder: str, folder: str) -> None:
        """`folder` is the one that `keep()` was given, or empty. It tells kept states apart."""
        super().__init__()
        self._folder, self._path = folder, variables.socket_path(job_folder)
        self._channel: Channel | None = None
        self.name = os.path.basename(job_folder)

    def _ask(self, request: messages.KeepRequest, seconds: float | None = None) -> int:
        with self._lock:
            channel, self._channel = self._channel or Channel.connect(self._path, None), None
            try:
                channel.send(request)
                channel.socket.settimeout(seconds)
                received = socket.recv_fds(channel.socket, 1, 1)[1]
            except BaseException:
                channel.close()  # or a late answer would be taken for the next request's
                raise
            self._channel = channel
        if not received:
            raise OSError(errno.EIO, "the launcher has given no memory")
        return received[0]

    def _open(self, name: str) -> int:
        return self._ask(messages.OpenSlot(self._folder, name))

    def entries(self, seconds: float | None = None) -> list[Entry]:
        with open(self._ask(messages.ListSlots(self._folder), seconds), "rb") as listing:
            listing.seek(0)
            return entries.unpack(listing.read())

    def free(self) -> None:
        """In the launcher too."""
        os.close(self._ask(messages.FreeSlots(self._folder)))

    def close(self) -> None:
        with self._lock:
            if self._channel:
                self._channel.close()
            self._channel = None
            super().close()
