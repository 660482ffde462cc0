"""Files in memory, each with one copy or note. They last while some process has them open."""

import contextlib
import ctypes
import mmap
import os
import resource
from collections.abc import Iterator

from adjourn._keep import entries, parallel
from adjourn._keep.entries import HEADER_BYTES, Entry, Refused
from adjourn._os import descriptors, memory

CHUNK_BYTES = 1 << 22
_CLOSE_ON_EXEC = 1
_POPULATE_WRITE = 23  # for madvise, since Linux 5.14
_BLOCK_BYTES = 512


def new_file(name: str) -> int:
    """Conda's and uv's builds of Python lack `os.memfd_create`."""
    create = ctypes.CDLL(None, use_errno=True).memfd_create
    if (descriptor := create(f"adjourn-{name}".encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def shortage(largest_file: int, more_bytes: int) -> str | None:
    """Why this much more cannot be kept. Memory that runs out would kill a process."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY and largest_file > limit:
        return (
            f"a copy takes {_megabytes(largest_file)}, and `ulimit -f` allows {_megabytes(limit)}"
        )
    left = min(each.available for each in memory.limits())
    if more_bytes > 0.9 * left:
        return f"the copies take {_megabytes(more_bytes)} of memory, and {_megabytes(left)} is free"
    return None


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count / 1e6:.2f} MB"


def _populate(mapping: mmap.mmap) -> bool:
    """Whether all its pages could be had. A plain write to one that cannot would raise SIGBUS."""
    madvise, results = ctypes.CDLL(None).madvise, []

    def populate(chunk: memoryview) -> None:
        start = ctypes.byref(ctypes.c_char.from_buffer(chunk))
        results.append(madvise(start, ctypes.c_size_t(len(chunk)), _POPULATE_WRITE))

    view = memoryview(mapping)
    chunks = (view[start : start + CHUNK_BYTES] for start in range(0, len(view), CHUNK_BYTES))
    parallel.for_each(chunks, populate, size=len)
    return not any(results)


class Slot:
    """The header is cleared first and written last, so a half-written slot counts as empty."""

    def __init__(self, descriptor: int) -> None:
        """Takes over the descriptor."""
        with contextlib.suppress(OSError):  # the high numbers are used up
            low, descriptor = descriptor, descriptors.high_copy(descriptor)
            os.close(low)
        os.set_inheritable(descriptor, False)
        self._file = descriptors.Watched(descriptor)
        self._mapping: mmap.mmap | None = None

    @property
    def descriptor(self) -> int:
        if self._file.is_lost():  # the number may be one of the script's files by now
            raise Refused("the script has closed its file descriptors")
        return self._file.number

    def entry(self) -> Entry | None:
        return next(iter(entries.unpack(os.pread(self.descriptor, HEADER_BYTES, 0))), None)

    def put(self, entry: Entry, data: bytes) -> None:
        """As `writing` and `write`, with no system call once the slot has had as much."""
        if self._mapping is None or len(self._mapping) < HEADER_BYTES + len(data):
            self.mapped(len(data) + mmap.PAGESIZE)
        mapping, header = self._mapping, entry.pack()
        assert mapping is not None
        mapping[0] = 0  # one byte of its kind, since a kill can come between any two
        mapping[1 : HEADER_BYTES + len(data)] = header[1:] + data
        mapping[0] = header[0]

    def clear(self) -> None:
        os.pwrite(self.descriptor, bytes(HEADER_BYTES), 0)

    def _allocated(self) -> int:
        return os.fstat(self.descriptor).st_blocks * _BLOCK_BYTES

    @contextlib.contextmanager
    def writing(self, entry: Entry) -> Iterator[None]:
        more = entry.length - self._allocated()
        if more > CHUNK_BYTES and (reason := shortage(entry.length, more)):
            raise Refused(reason)
        self.clear()
        yield
        os.pwrite(self.descriptor, entry.pack(), 0)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            count = os.pwrite(self.descriptor, view, HEADER_BYTES + offset)
            view, offset = view[count:], offset + count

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
