"""Lets the ranks that share a memory fill one slot together, each with the slices that it gets to.

Nobody is counted on, since any rank may be dead or late. A rank locks one byte of the *board*, a
small slot, while it works on a slice, and then marks that slice as done. The kernel releases the
locks of a rank that dies, so another takes its slice over. A rank that is alone does them all.

The ranks run this for a snapshot, for the save at a failure, and to fetch a copy at a restore. It
imports no torch.
"""

import contextlib
import fcntl
import hashlib
import math
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from adjourn._keep.catalog import HEADER_BYTES, Header, Obstructed, Version
from adjourn._keep.slots import Memory, Slot
from adjourn._os import clock, threads

Progress = Callable[[], object]

SLICE_BYTES = 1 << 25
_MOST_THREADS = 8
_STUCK_SECONDS = 15.0  # the longest wait for other ranks that show no progress
# The offsets in the board: a value that changes with any progress, the hash of the work's key, the
# index of its slot, and one byte for each task. The locks on the first two bytes have other uses.
_SIGN, _KEY, _SLOT, _TASKS = 0, 8, 24, 32
_JOINING, _WORKING = 0, 1


class Work(NamedTuple):
    """What has to be done to fill a slot. Ranks work together only if their keys are equal."""

    entry: Header  # with its length
    key: object  # all that must be equal for their slices to fit together
    slices: int
    fill: Callable[[int, Slot, Progress], None]  # writes one slice
    tail: bytes  # the end of the data, which no slice has
    # Raises if a slice must not be kept. All slices are checked before the slot is touched.
    check: Callable[[int], None] | None = None
    spared: Version | None = None  # a copy that must stay
    cores_each: int = 1  # that one thread uses, as torch's operators use several


def thread_count(cores_each: int = 1) -> int:
    return min(max(len(os.sched_getaffinity(0)) // cores_each, 1), _MOST_THREADS)


def board(memory: Memory, rank: int) -> Slot:
    """Returns the board for the copies that are filed under that rank."""
    return memory.slot(f"board.{rank}")


def fill(memory: Memory, work: Work, is_done: Callable[[], object], progress: Progress) -> None:
    """Takes part in the work, and returns once it is done. It does nothing if `is_done()` by then.

    Raises Obstructed if the others are stuck, or if there is too little memory.
    """
    entry, checked = work.entry, set[int]()
    team = _Team(board(memory, entry.rank), progress, thread_count(work.cores_each))
    group, slices = memory.group(entry.kind, entry.rank), range(work.slices)

    def check(index: int) -> None:
        if work.check and index not in checked:
            work.check(index)
            checked.add(index)

    def begin(_: int) -> None:
        (slot := memory.slot_for(entry, work.spared)).begin(entry.length)
        team.write(_SLOT, bytes([group.index(slot)]))

    def fill_slice(index: int) -> None:
        check(index)  # another rank has only checked its own tensors
        work.fill(index, slot, team.show_progress)

    def end(_: int) -> None:
        slot.write(entry.length - len(work.tail), work.tail)
        slot.set_header(entry)

    key = repr((entry.identity, entry.length, work.slices, work.key))
    with team.joined(key, 2 * work.slices + 2, is_done) as has_joined:
        if has_joined:
            team.share(check, list(slices))
            team.share(begin, [0])
            slot = group[team.read(_SLOT, 1)[0]]
            team.share(fill_slice, sorted(slices, key=lambda index: index not in checked))
            team.share(end, [0])


class _Team:
    """One rank's view of the board."""

    def __init__(self, slot: Slot, progress: Progress, count: int) -> None:
        """`count` is the number of threads that this rank works with."""
        self._slot, self._progress, self._count, self.write = slot, progress, count, slot.write
        self._thread, self._next_task = threads.own_id(), _TASKS

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._slot.descriptor, length, HEADER_BYTES + offset)

    def show_progress(self) -> None:
        self.write(_SIGN, os.urandom(_KEY - _SIGN))
        if threads.own_id() == self._thread:
            self._progress()

    def _lock(self, byte: int, kind: int = fcntl.LOCK_EX) -> bool:
        """Takes or releases the lock on one byte. Returns False if another process has it."""
        try:
            fcntl.lockf(self._slot.descriptor, kind | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _unlock(self, byte: int) -> None:
        fcntl.lockf(self._slot.descriptor, fcntl.LOCK_UN, 1, byte)

    def _wait(self, is_over: Callable[[], bool]) -> None:
        """Repeats `is_over` for as long as some rank shows progress."""
        seen, due = b"", clock.now() + _STUCK_SECONDS

        def look() -> bool:
            nonlocal seen, due
            if is_over():
                return True
            self._progress()
            if (sign := self.read(_SIGN, _KEY - _SIGN)) != seen:
                seen, due = sign, clock.now() + _STUCK_SECONDS
            if clock.now() > due:
                raise Obstructed("another rank is stuck in its save")
            return False

        threads.poll(look, math.inf, 0.002)

    @contextlib.contextmanager
    def joined(self, key: str, tasks: int, is_done: Callable[[], object]) -> Iterator[bool]:
        """Joins the ranks that work under this key, or else waits until nobody works and begins.

        Yields False if the work has been done meanwhile.
        """
        digest, has_joined = hashlib.sha256(key.encode()).digest()[: _SLOT - _KEY], False

        def try_to_join() -> bool:
            nonlocal has_joined
            if not self._lock(_JOINING):
                return False
            try:
                is_first = self._lock(_WORKING)
                if is_done():
                    return True
                if is_first:
                    self.write(_KEY, digest + bytes(_TASKS - _SLOT + tasks))
                if self.read(_KEY, len(digest)) == digest:
                    has_joined = self._lock(_WORKING, fcntl.LOCK_SH)
                return has_joined
            finally:
                self._unlock(_JOINING)

        try:
            self._wait(try_to_join)
            yield has_joined
        finally:
            self._unlock(_WORKING)

    def share(self, function: Callable[[int], None], order: list[int]) -> None:
        """Returns once some rank has called `function` for each number in `order`."""
        first, self._next_task = self._next_task, self._next_task + len(order)

        def try_task(index: int) -> None:
            try:
                if self._lock(first + index) and not self.read(first + index, 1)[0]:
                    function(index)
                    self.write(first + index, b"\1")
                    self.show_progress()
            finally:
                self._unlock(first + index)

        def take_over() -> bool:
            for index, is_done in enumerate(self.read(first, len(order))):
                if not is_done:
                    try_task(index)
            return all(self.read(first, len(order)))

        threads.for_each(order, try_task, self._count)
        self._wait(take_over)
