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
import math
import mmap
import os
import resource
import socket
import uuid
from collections.abc import Callable, Iterator

from adjourn._control import messages, variables
from adjourn._control.channel import Channel
from adjourn._keep import catalog
from adjourn._keep.catalog import (
    BASE,
    COPIES,
    HEADER_BYTES,
    PINNED,
    VOID,
    Header,
    Obstructed,
    Refused,
    Version,
)
from adjourn._os import files, memory, sync

CHUNK_BYTES = 1 << 22
SLOTS_EACH = 3
SHARE_UNASKED = 0.5  # of the free memory, for copies that are not needed yet. The job may grow.
_CLOSE_ON_EXEC = 1
_POPULATE = 22  # MADV_POPULATE_READ, since Linux 5.14. It allocates a memfd's pages too.
_LIBC = ctypes.CDLL(None, use_errno=True)
_BLOCK_BYTES = 512


def new_memfd(name: str) -> int:
    """Creates a memfd and returns its descriptor.

    It calls libc, since conda's and uv's builds of Python lack `os.memfd_create`.
    """
    if (descriptor := _LIBC.memfd_create(f"adjourn-{name}".encode(), _CLOSE_ON_EXEC)) < 0:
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


def advise(view: memoryview, advice: int) -> bool:
    """Calls madvise for all pages that the view touches, and returns whether that has worked.

    Unlike the method of `mmap`, this releases the GIL.
    """
    start = ctypes.addressof(ctypes.c_char.from_buffer(view))
    before = start % mmap.PAGESIZE
    length = ctypes.c_size_t(before + len(view))
    return not _LIBC.madvise(ctypes.c_void_p(start - before), length, advice)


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
        self._present: set[tuple[int, int]] = set()  # the ranges whose pages are mapped
        self._put_bytes = 0  # how much `put` has had pages allocated for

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

        Unlike `write`, it needs no system call once the slot has held as much.
        """
        if self._mapping is None or self._put_bytes < HEADER_BYTES + len(data):
            length = HEADER_BYTES + len(data) + mmap.PAGESIZE
            os.posix_fallocate(self.descriptor, 0, length)
            self._mapping = mmap.mmap(self.descriptor, length, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self._put_bytes, self._present = length, set()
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

    def lacks(self, length: int) -> int:
        """Returns how many bytes of new memory it would need for `length` bytes of data."""
        return max(length - self._allocated(), 0)

    def begin(self, length: int) -> None:
        """Clears the header and makes room for `length` bytes. End the write with `set_header`.

        Raises Obstructed if there is too little memory.
        """
        if (more := self.lacks(length)) > CHUNK_BYTES and (reason := shortage(length, more)):
            raise Obstructed(reason)
        self.clear()
        self.grow(length)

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

    def grow(self, length: int) -> None:
        """Makes room for `length` bytes of data. It allocates one page, and never shrinks."""
        os.posix_fallocate(self.descriptor, HEADER_BYTES + length - 1, 1)

    def allocate(self, length: int, is_cancelled: Callable[[], bool]) -> None:
        """Gets the pages for `length` bytes of data, and changes none that is there.

        New pages would take most of a copy's time, so this is done ahead, in the background.
        """
        self.grow(length)
        if self.lacks(length):
            for start in range(0, length, CHUNK_BYTES):
                if is_cancelled():
                    return
                with self.mapped(start, min(CHUNK_BYTES, length - start), is_brief=True):
                    pass

    @contextlib.contextmanager
    def mapped(self, start: int, length: int, is_brief: bool = False) -> Iterator[memoryview]:
        """Yields a writable view of a range of the data, which the slot must have grown to hold.

        The range stays mapped for the next time, unless `is_brief` is set. That makes a copy half
        again as fast, but counts towards the process's resident size and slows its exit.
        """
        first, mapping = HEADER_BYTES + start, self._mapping
        if mapping is None or len(mapping) < first + length:
            self._mapping = mapping = mmap.mmap(self.descriptor, 0)
            self._present = set()
        view = memoryview(mapping)[first : first + length]
        if len(view) < length:
            raise Refused("it is cut short")
        # A plain access to a page that cannot be had would raise SIGBUS.
        if length and (start, length) not in self._present and not advise(view, _POPULATE):
            os.posix_fallocate(self.descriptor, first, length)
        try:
            yield view
        finally:
            if is_brief and length:
                advise(view, mmap.MADV_DONTNEED)
            else:
                self._present.add((start, length))

    def free_pages(self) -> None:
        """Empties the slot and frees its memory. A process that has it mapped then reads zeros."""
        self.clear()
        with mmap.mmap(self.descriptor, 0) as mapping:
            mapping.madvise(mmap.MADV_REMOVE)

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
        return [self.slot(f"{kind}.{rank}.{index}") for index in range(SLOTS_EACH)]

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

    def slot_for(self, entry: Header, spared: Version | None = None) -> Slot:
        """Returns the slot that a new entry should overwrite, if possible not that of `spared`."""
        group = self.group(entry.kind, entry.rank)
        if entry.kind == BASE:
            copies = [each for kind in COPIES for each in self.held(kind, entry.rank)]
            held = [slot.entry() for slot in group]
            return group[catalog.base_slot_to_overwrite(held, entry.label, copies)]
        void = (
            [each.label for each in self.held(VOID, 0)] if entry.kind in (*COPIES, PINNED) else []
        )
        held = [slot.entry() for slot in group]
        return group[catalog.slot_to_overwrite(held, entry.label, void, spared)]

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
        """Empties the entry's slot, which keeps its pages unless `frees_memory` is set."""
        if slot := self.find(entry):
            (slot.free_pages if frees_memory else slot.clear)()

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
