"""Files in memory, each with one copy or note. They last while some process has them open.

The launcher and the ranks both run this, so it imports no torch.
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
_LOCK_SECONDS = 15.0  # in which the lock's holder has shown no progress
_MOST_THREADS, _BYTES_FOR_A_THREAD = 8, 1 << 24
_CLOSE_ON_EXEC = 1
_POPULATE_WRITE = 23  # for madvise, since Linux 5.14
_BLOCK_BYTES = 512


def for_each_in_parallel(
    items: Iterable[T], function: Callable[[T], object], size: Callable[[T], int]
) -> None:
    """`size` gives an item's bytes. The largest go first."""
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


def new_file(name: str) -> int:
    """Conda's and uv's builds of Python lack `os.memfd_create`."""
    create = ctypes.CDLL(None, use_errno=True).memfd_create
    if (descriptor := create(f"adjourn-{name}".encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def free_bytes() -> int:
    return min(each.available for each in memory.limits())


def shortage(largest_file: int, more_bytes: int) -> str | None:
    """Why this much more cannot be kept. Memory that runs out would kill a process."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY and largest_file > limit:
        return f"a copy takes {megabytes(largest_file)}, and `ulimit -f` allows {megabytes(limit)}"
    left = free_bytes()
    if more_bytes > 0.9 * left:
        return f"the copies take {megabytes(more_bytes)} of memory, and {megabytes(left)} is free"
    return None


def megabytes(count: int) -> str:
    if count < 1e5:
        return f"{math.ceil(count / 1e3)} kB"
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count / 1e6:.2f} MB"


def _populate(mapping: mmap.mmap) -> bool:
    """Whether all its pages could be had. A plain write to one that cannot would raise SIGBUS."""
    madvise, results = ctypes.CDLL(None).madvise, []

    def populate(chunk: memoryview) -> None:
        start = ctypes.byref(ctypes.c_char.from_buffer(chunk))
        results.append(madvise(start, ctypes.c_size_t(len(chunk)), _POPULATE_WRITE))

    view = memoryview(mapping)
    chunks = (view[start : start + CHUNK_BYTES] for start in range(0, len(view), CHUNK_BYTES))
    for_each_in_parallel(chunks, populate, size=len)
    return not any(results)


class Slot:
    """The header is cleared first and written last, so a half-written slot counts as empty."""

    def __init__(self, descriptor: int) -> None:
        """Takes over the descriptor."""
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
        return next(iter(catalog.unpack(os.pread(self.descriptor, HEADER_BYTES, 0))), None)

    def put(self, entry: Header, data: bytes) -> None:
        """As `writing` and `write`, with no system call once the slot has had as much."""
        if self._mapping is None or len(self._mapping) < HEADER_BYTES + len(data):
            self.mapped(len(data) + mmap.PAGESIZE)
        mapping, header = self._mapping, entry.pack()
        assert mapping is not None
        mapping[0] = 0  # one byte of its kind, since a kill can come between any two
        mapping[1:HEADER_BYTES] = header[1:]
        mapping[HEADER_BYTES : HEADER_BYTES + len(data)] = data
        mapping[0] = header[0]

    def clear(self) -> None:
        os.pwrite(self.descriptor, bytes(HEADER_BYTES), 0)

    def _allocated(self) -> int:
        return os.fstat(self.descriptor).st_blocks * _BLOCK_BYTES

    @contextlib.contextmanager
    def writing(self, entry: Header) -> Iterator[None]:
        more = entry.length - self._allocated()
        if more > CHUNK_BYTES and (reason := shortage(entry.length, more)):
            raise Refused(reason)
        self.clear()
        yield
        self.set_header(entry)

    def set_header(self, entry: Header) -> None:
        os.pwrite(self.descriptor, entry.pack(), 0)

    def require(self, entry: Header) -> None:
        """After a long read. A writer clears the header first, so that read was of this entry."""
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
        """Slower than `write` the first time, and twice as fast from then on."""
        length += HEADER_BYTES
        if self._mapping is None or len(self._mapping) < length:
            self._mapping = self._map(length)
        return memoryview(self._mapping)[HEADER_BYTES:]

    def _map(self, length: int) -> mmap.mmap:
        """New pages take most of a first snapshot's time, and fallocate gets them on one core."""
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
    """Each kind and rank has two slots that are written in turns, and a third in reserve."""

    is_launchers = False

    def __init__(self) -> None:
        self._slots: dict[str, Slot] = {}
        self._lock = sync.RLock()
        self.name = uuid.uuid4().hex  # equal in all ranks that share this memory

    def _open(self, name: str) -> int:
        return new_file(name)

    def slot(self, name: str) -> Slot:
        with self._lock:
            if name not in self._slots:
                self._slots[name] = Slot(self._open(name))
            return self._slots[name]

    def group(self, kind: str, rank: int) -> list[Slot]:
        return [self.slot(f"{kind}.{rank}.{index}") for index in range(_SLOTS_EACH)]

    def held(self, kind: str, rank: int) -> list[Header]:
        return [entry for slot in self.group(kind, rank) if (entry := slot.entry())]

    def entries(self, seconds: float | None = None) -> list[Header]:
        with self._lock:
            return [entry for slot in self._slots.values() if (entry := slot.entry())]

    def find(self, wanted: Header) -> Slot | None:
        """The slot with that kind, rank and label."""
        group = self.group(wanted.kind, wanted.rank)
        return next((s for s in group if (e := s.entry()) and e.label == wanted.label), None)

    def slot_for(self, entry: Header) -> Slot:
        group = self.group(entry.kind, entry.rank)
        void = (
            [each.label for each in self.held(VOID, 0)] if entry.kind in (*COPIES, PINNED) else []
        )
        return group[catalog.slot_to_overwrite([s.entry() for s in group], entry.label, void)]

    def read(self, entry: Header) -> bytes:
        """All of a note or a record."""
        if (slot := self.find(entry)) is None:
            raise Refused("it is no longer in memory")
        return slot.read(entry.length)

    def put(self, entry: Header, data: bytes) -> Header:
        entry = entry._replace(length=len(data))
        self.slot_for(entry).put(entry, data)
        return entry

    def discard(self, entry: Header, frees_memory: bool) -> None:
        """`frees_memory` is only for a slot that no process has mapped."""
        if slot := self.find(entry):
            slot.clear()
            if frees_memory:
                os.ftruncate(slot.descriptor, 0)

    @contextlib.contextmanager
    def lock(self, progress: Callable[[], object] = threads.never) -> Iterator[Callable[[], None]]:
        """A lock that this memory's ranks share. The kernel releases it if its holder dies.

        The holder gets a function to call as it makes progress. Without that, the others give up.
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
        self.close()

    def close(self) -> None:
        """Frees the memory, unless another process holds it."""
        with self._lock:
            while self._slots:
                self._slots.popitem()[1].close()


class LaunchersMemory(Memory):
    is_launchers = True

    def __init__(self, job_folder: str, training: messages.TrainingName) -> None:
        super().__init__()
        self._training, self._path = training, variables.socket_path(job_folder)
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

    def take_over(self) -> None:
        """The launcher has been killed. The slots that this rank has open live on with it."""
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
        """In the launcher too."""
        os.close(self._ask(messages.FreeSlots(self._training)))
        super().close()

    def close(self) -> None:
        with self._lock:
            if self._channel:
                self._channel.close()
            self._channel = None
            super().close()
