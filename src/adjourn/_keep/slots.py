"""Holds notes and copies in *slots*: memfds, which last as long as some process has them open.

A `Slot` has a header and then the data. A `Memory` is the set of slots of one training. Under
`adjourn run`, the launcher holds it (`_launch/agent/kept_state.py`), and passes the descriptors
over the job's socket to each rank's `LaunchersMemory`. That is how the state outlives the ranks.
Without a launcher, each rank holds its own.

The launcher and the ranks both run this, on several threads, so it imports no torch.
"""

import contextlib
import ctypes
import errno
import fcntl
import math
import mmap
import os
import resource
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from adjourn._control import messages, variables
from adjourn._control.channel import Channel
from adjourn._keep import catalog
from adjourn._keep.catalog import COPIES, HEADER_BYTES, PINNED, VOID, Header, Refused
from adjourn._os import clock, files, memory, sync, threads

T = TypeVar("T")

CHUNK_BYTES = 1 << 22
LOCK = "lock"
_SLOTS_EACH = 3
_LOCK_SECONDS = 15.0  # the longest wait for a holder of the lock that shows no progress
_MOST_THREADS, _BYTES_FOR_A_THREAD = 8, 1 << 24
_CLOSE_ON_EXEC = 1
_POPULATE_WRITE = 23  # for madvise, since Linux 5.14
_BLOCK_BYTES = 512


def for_each_in_parallel(
    items: Iterable[T], function: Callable[[T], object], size: Callable[[T], int]
) -> None:
    """Calls `function` for each item, on several threads if there are enough bytes to gain by it.

    `size` returns an item's bytes. The largest items go first.
    """
    work = sorted(items, key=size)

    def take_until_done() -> None:
        while True:
            try:
                item = work.pop()
            except IndexError:  # all are taken
                return
            function(item)

    worthwhile = sum(map(size, work)) // _BYTES_FOR_A_THREAD
    count = min(len(os.sched_getaffinity(0)), _MOST_THREADS, worthwhile)
    helpers = [threads.Task(take_until_done, or_inline=True) for _ in range(count - 1)]
    try:
        take_until_done()
    finally:
        work.clear()
        for helper in helpers:
            helper.result(None)


def new_memfd(name: str) -> int:
    """Creates a memfd and returns its descriptor.

    It calls libc, since conda's and uv's builds of Python lack `os.memfd_create`.
    """
    create = ctypes.CDLL(None, use_errno=True).memfd_create
    if (descriptor := create(f"adjourn-{name}".encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def free_bytes() -> int:
    return min(each.available for each in memory.limits())


def shortage(largest_file: int, more_bytes: int) -> str | None:
    """Returns why `more_bytes` cannot be kept, or None if they can.

    We check before we write, since running out of memory would get a process killed.
    """
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY and largest_file > limit:
        return f"a copy takes {megabytes(largest_file)}, and `ulimit -f` allows {megabytes(limit)}"
    left = free_bytes()
    if more_bytes > 0.9 * left:
        return f"the copies take {megabytes(more_bytes)} of memory, and {megabytes(left)} is free"
    return None


def megabytes(count: int) -> str:
    """Formats a number of bytes for a message."""
    if count < 1e5:
        return f"{math.ceil(count / 1e3)} kB"
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count / 1e6:.2f} MB"


def _populate(mapping: mmap.mmap) -> bool:
    """Allocates the mapping's pages on several threads, and returns whether it got them all.

    A plain write to a page that cannot be had would raise SIGBUS.
    """
    madvise, results = ctypes.CDLL(None).madvise, []

    def populate(chunk: memoryview) -> None:
        start = ctypes.byref(ctypes.c_char.from_buffer(chunk))
        results.append(madvise(start, ctypes.c_size_t(len(chunk)), _POPULATE_WRITE))

    view = memoryview(mapping)
    chunks = (view[start : start + CHUNK_BYTES] for start in range(0, len(view), CHUNK_BYTES))
    for_each_in_parallel(chunks, populate, size=len)
    return not any(results)


class Slot:
    """One memfd, with a header and then the data of one note, copy or record.

    The header is cleared first and written last, so a half-written slot counts as empty.
    """

    def __init__(self, descriptor: int) -> None:
        """Takes ownership of the descriptor, and moves it to a high number if it can."""
        with contextlib.suppress(OSError):  # the high numbers are used up
            low, descriptor = descriptor, files.high_copy(descriptor)
            os.close(low)
        os.set_inheritable(descriptor, False)
        self._file = files.WatchedDescriptor(descriptor)
        self._mapping: mmap.mmap | None = None

    @property
    def descriptor(self) -> int:
        if self._file.is_lost():  # the number may be one of the script's files by now
            raise Refused("the script has closed its file descriptors")
        return self._file.number

    def entry(self) -> Header | None:
        """Returns the header, or None if the slot is empty or half written."""
        return next(iter(catalog.unpack(os.pread(self.descriptor, HEADER_BYTES, 0))), None)

    def put(self, entry: Header, data: bytes) -> None:
        """Writes a header and its data through the mapping.

        Unlike `writing` and `write`, it needs no system call once the slot has held as much.
        """
        if self._mapping is None or len(self._mapping) < HEADER_BYTES + len(data):
            self.mapped(len(data) + mmap.PAGESIZE)
        mapping, header = self._mapping, entry.pack()
        assert mapping is not None
        mapping[0] = 0  # one byte marks it as empty, since a kill can cut any longer write
        mapping[1:HEADER_BYTES] = header[1:]
        mapping[HEADER_BYTES : HEADER_BYTES + len(data)] = data
        mapping[0] = header[0]

    def clear(self) -> None:
        os.pwrite(self.descriptor, bytes(HEADER_BYTES), 0)

    def _allocated(self) -> int:
        return os.fstat(self.descriptor).st_blocks * _BLOCK_BYTES

    @contextlib.contextmanager
    def writing(self, entry: Header) -> Iterator[None]:
        """Clears the header, and sets it to `entry` once the block has written the data.

        Raises Refused if there is too little memory.
        """
        more = entry.length - self._allocated()
        if more > CHUNK_BYTES and (reason := shortage(entry.length, more)):
            raise Refused(reason)
        self.clear()
        yield
        self.set_header(entry)

    def set_header(self, entry: Header) -> None:
        os.pwrite(self.descriptor, entry.pack(), 0)

    def require(self, entry: Header) -> None:
        """Raises Refused if the slot no longer has this entry. Call it after a long read.

        A writer clears the header first, so an unchanged header shows that the read was of this
        entry.
        """
        if not ((now := self.entry()) and now.label == entry.label):
            raise Refused("it was overwritten meanwhile")

    def mark(self, entry: Header, **flags: bool) -> None:
        """Changes the header's flags, if the slot still has that entry."""
        if (now := self.entry()) and now.label == entry.label:
            self.set_header(now._replace(**flags))  # type: ignore[arg-type]

    def write(self, offset: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            count = os.pwrite(self.descriptor, view, HEADER_BYTES + offset)
            view, offset = view[count:], offset + count

    def read(self, length: int) -> bytes:
        data = bytearray(length)
        self.read_into(0, memoryview(data))
        return bytes(data)

    def read_into(self, offset: int, view: memoryview) -> None:
        while view:
            if not (count := os.preadv(self.descriptor, [view], HEADER_BYTES + offset)):
                raise Refused("it is cut short")
            view, offset = view[count:], offset + count

    def mapped(self, length: int) -> memoryview:
        """Returns a writable view of at least `length` bytes behind the header.

        Writing through it is slower than `write` the first time, and twice as fast from then on.
        """
        length += HEADER_BYTES
        if self._mapping is None or len(self._mapping) < length:
            self._mapping = self._map(length)
        return memoryview(self._mapping)[HEADER_BYTES:]

    def _map(self, length: int) -> mmap.mmap:
        """Grows the file to `length`, allocates its pages, and maps it.

        New pages take most of a first snapshot's time. Fallocate gets them on one core, so it is
        used only for a small growth or if `_populate` fails.
        """
        if length - os.fstat(self.descriptor).st_size > CHUNK_BYTES:
            os.ftruncate(self.descriptor, length)
            if _populate(mapping := mmap.mmap(self.descriptor, length)):
                return mapping
        os.posix_fallocate(self.descriptor, 0, length)
        return mmap.mmap(self.descriptor, length, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def close(self) -> None:
        self._mapping = None
        if not self._file.is_lost():
            os.close(self._file.number)


class Memory:
    """The slots of one training, held by this process.

    Each kind and rank has two slots that are written alternately, and a third in reserve.
    """

    is_launchers = False

    def __init__(self) -> None:
        self._slots: dict[str, Slot] = {}
        self._lock = sync.RLock()
        self.name = uuid.uuid4().hex  # equal in all ranks that share this memory

    def _open(self, name: str) -> int:
        return new_memfd(name)

    def slot(self, name: str) -> Slot:
        """Returns the slot of that name, which is created if it is new."""
        with self._lock:
            if name not in self._slots:
                self._slots[name] = Slot(self._open(name))
            return self._slots[name]

    def group(self, kind: str, rank: int) -> list[Slot]:
        """Returns the three slots of that kind and rank."""
        return [self.slot(f"{kind}.{rank}.{index}") for index in range(_SLOTS_EACH)]

    def held(self, kind: str, rank: int) -> list[Header]:
        """Returns the headers in the slots of that kind and rank."""
        return [entry for slot in self.group(kind, rank) if (entry := slot.entry())]

    def entries(self, seconds: float | None = None) -> list[Header]:
        """Returns the headers of all slots. `seconds` limits the wait for a launcher's answer."""
        with self._lock:
            return [entry for slot in self._slots.values() if (entry := slot.entry())]

    def find(self, wanted: Header) -> Slot | None:
        """Returns the slot with the kind, rank and label of `wanted`, or None."""
        group = self.group(wanted.kind, wanted.rank)
        return next((s for s in group if (e := s.entry()) and e.label == wanted.label), None)

    def slot_for(self, entry: Header) -> Slot:
        """Returns the slot that a new entry should overwrite."""
        group = self.group(entry.kind, entry.rank)
        void = (
            [each.label for each in self.held(VOID, 0)] if entry.kind in (*COPIES, PINNED) else []
        )
        return group[catalog.slot_to_overwrite([s.entry() for s in group], entry.label, void)]

    def read(self, entry: Header) -> bytes:
        """Returns the data of a note or a record. Raises Refused if it has been overwritten."""
        if (slot := self.find(entry)) is None:
            raise Refused("it is no longer in memory")
        return slot.read(entry.length)

    def put(self, entry: Header, data: bytes) -> Header:
        """Writes a note or a record, and returns its header with the length filled in."""
        entry = entry._replace(length=len(data))
        self.slot_for(entry).put(entry, data)
        return entry

    def discard(self, entry: Header, frees_memory: bool) -> None:
        """Empties the entry's slot. Pass `frees_memory` only if no process has that slot mapped."""
        if slot := self.find(entry):
            slot.clear()
            if frees_memory:
                os.ftruncate(slot.descriptor, 0)

    @contextlib.contextmanager
    def lock(self, progress: Callable[[], object] = threads.never) -> Iterator[Callable[[], None]]:
        """Takes a lock that this memory's ranks share. The kernel releases it if its holder dies.

        It yields a function that the holder must call as it makes progress. The ranks that wait
        raise Refused if they see none for `_LOCK_SECONDS`, and call their own `progress` meanwhile.
        """
        slot, seen, due = self.slot(LOCK), b"", clock.now() + _LOCK_SECONDS

        def has_lock() -> bool:
            nonlocal seen, due
            progress()
            try:
                fcntl.lockf(slot.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                if (sign := os.pread(slot.descriptor, 8, HEADER_BYTES)) != seen:
                    seen, due = sign, clock.now() + _LOCK_SECONDS
                if clock.now() > due:
                    raise Refused("another rank is stuck in its save") from None
                return False
            return True

        def show_progress() -> None:
            slot.write(0, os.urandom(8))
            progress()

        try:
            threads.poll(has_lock, math.inf, 0.005)
            yield show_progress
        finally:
            fcntl.lockf(slot.descriptor, fcntl.LOCK_UN)

    def free(self) -> None:
        """Frees the slots, whichever process holds them."""
        self.close()

    def close(self) -> None:
        """Closes the slots, which frees their memory unless another process holds them."""
        with self._lock:
            while self._slots:
                self._slots.popitem()[1].close()


class LaunchersMemory(Memory):
    """A rank's access to the memory that its launcher holds."""

    is_launchers = True

    def __init__(self, job_folder: str, training: messages.TrainingName) -> None:
        super().__init__()
        self._training, self._path = training, variables.socket_path(job_folder)
        self._channel: Channel | None = None
        self.name = os.path.basename(job_folder)

    def _ask(self, request: messages.KeepRequest, seconds: float | None = None) -> int:
        """Sends a request to the launcher, and returns the descriptor with which it answers."""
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

    def take_over(self) -> None:
        """Makes this the rank's own memory, after the launcher has been killed.

        The slots that the rank has open live on, so it can still write them to the folder.
        """
        self.is_launchers = False

    def _open(self, name: str) -> int:
        if not self.is_launchers:
            return super()._open(name)
        return self._ask(messages.OpenSlot(self._training, name))

    def entries(self, seconds: float | None = None) -> list[Header]:
        if not self.is_launchers:
            return super().entries()
        with open(self._ask(messages.ListSlots(self._training), seconds), "rb") as listing:
            listing.seek(0)
            return catalog.unpack(listing.read())

    def free(self) -> None:
        """Frees the slots, in the launcher too."""
        os.close(self._ask(messages.FreeSlots(self._training)))
        super().close()

    def close(self) -> None:
        with self._lock:
            if self._channel:
                self._channel.close()
            self._channel = None
            super().close()
