"""Lets a note be made without waiting for the device, and written once its tensors have arrived.

A tensor on a device is pickled as a *placeholder* of the same length. All such tensors of one note
are then sent to pinned memory together. `NoteQueue` puts their bytes in the placeholders' place and
writes the note, as soon as the device gets there and in the order in which the notes were made.

The thread that trains, or that of its backward, makes the notes. A thread of ours waits for them.
"""

import collections
import contextlib
import contextvars
import dataclasses
import itertools
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from adjourn._group import accelerator, exceptions
from adjourn._keep import samples, serialize
from adjourn._model.cause import AdjournError
from adjourn._os import debug, sync, threads
from adjourn._torch import devices, gpu_context
from adjourn._torch.transfers import Download, Milestone

SHORTEST_BYTES = 16  # of a placeholder. A device's shorter tensor is padded to that.

_MARK = os.urandom(8)  # begins each placeholder
_numbers = itertools.count()


@dataclasses.dataclass
class _Token:
    """Begins a tensor's placeholder, and stays the same until the tensor is seen to change."""

    version: tuple[int, int]
    text: bytes
    checksum: int | None = None  # of the bytes that have last arrived
    is_outdated: bool = False  # they differed from those before, as after a change through `.data`


_tokens = WeakIdKeyDictionary()
_Wanted = dict[bytes, tuple[_Token, Any]]
_wanted: contextvars.ContextVar[_Wanted | None] = contextvars.ContextVar("wanted", default=None)


def placeholder(tensor: Any) -> bytes:
    """Returns bytes that stand for the tensor's, and that are equal for as long as those are."""
    version = samples.version_of(tensor), tensor.data_ptr()
    token = _tokens.get(tensor)
    if token is None or token.version != version or token.is_outdated:
        token = _tokens[tensor] = _Token(version, _MARK + next(_numbers).to_bytes(8, "little"))
    if (wanted := _wanted.get()) is not None:
        wanted[token.text] = token, tensor
    return bytes(token.text.ljust(tensor.nbytes, b"\0"))


def has_placeholder(pickled: object) -> bool:
    return type(pickled) is bytes and _MARK in pickled


def _raw(tensor: Any) -> bytes:
    return bytes(serialize.bytes_of(tensor))


def bytes_or_placeholder(tensor: Any) -> bytes:
    """Returns a placeholder while a note is made, and otherwise the bytes, for which it waits."""
    if _wanted.get() is not None:
        return placeholder(tensor)
    return _raw(tensor.detach().cpu().contiguous()).ljust(SHORTEST_BYTES, b"\0")


class _Arrival:
    """The tensors of one note on their way to the host, joined by device and type."""

    def __init__(self, wanted: _Wanted) -> None:
        groups = collections.defaultdict(list)
        for token, tensor in wanted.values():
            groups[tensor.device, tensor.dtype].append((token, tensor.detach()))
        self._lengths = [[(token, e.nbytes) for token, e in some] for some in groups.values()]
        join = torch._utils._flatten_dense_tensors
        self.download = Download([join([e for _, e in some]) for some in groups.values()])

    def fill_in(self, note: dict[str, bytes]) -> None:
        arrived = {}
        for joined, lengths in zip(self.download.result(), self._lengths, strict=True):
            data, start = _raw(joined), 0
            for token, length in lengths:
                own, start = data[start : start + length], start + length
                arrived[token.text], checksum = own.ljust(SHORTEST_BYTES, b"\0"), zlib.crc32(own)
                token.is_outdated |= token.checksum not in (None, checksum)
                token.checksum = checksum
        for name, pickled in list(note.items()):
            if (at := pickled.find(_MARK)) >= 0:
                filled = bytearray(pickled)
                while at >= 0:
                    own = arrived[pickled[at : at + SHORTEST_BYTES]]
                    filled[at : at + len(own)] = own
                    at = pickled.find(_MARK, at + len(own))
                note[name] = bytes(filled)


class _Item(NamedTuple):
    work: Callable[[], object]
    milestone: Milestone | None
    is_safe: bool  # no collective that an abort could release comes before the milestone


class NoteQueue:
    """Does the work on a rank's notes in order, each piece once the device has got far enough.

    Work that needs no device is done at once if none is waiting, as it always is on a CPU. Once an
    abort may have spoiled what a piece waits for, that piece and all later ones are dropped.
    """

    def __init__(self, used: set[Any], raise_if_aborted: Callable[[], None]) -> None:
        self._devices, self._raise_if_aborted = used, raise_if_aborted
        self._items = collections.deque[_Item]()
        self._lock = sync.RLock()
        self._worker: threads.Worker | None = None
        self._error: BaseException | None = None
        self._is_closed = False

    @contextlib.contextmanager
    def making(self, note: dict[str, bytes], is_safe: bool) -> Iterator[None]:
        """Lets the block put placeholders into `note`, which are filled in before later work."""
        wanted: _Wanted = {}
        before = _wanted.set(wanted if self._devices else None)
        try:
            yield
        finally:
            _wanted.reset(before)
        if wanted:
            arrival = _Arrival(wanted)
            self.add(lambda: arrival.fill_in(note), arrival.download.milestone, is_safe)

    def add(
        self, work: Callable[[], object], milestone: Milestone | None = None, is_safe: bool = False
    ) -> None:
        """Queues work, and raises the error of any earlier work. Any thread may call this."""
        waits = milestone is not None and bool(milestone.events)
        with self._lock:
            if not self._is_closed:
                self._items.append(_Item(work, milestone if waits else None, is_safe))
            if milestone and waits and not self._is_closed:
                self._worker = self._worker or threads.Worker(self._fail)
                self._worker.add(lambda: self._run_at(milestone))
        self.run_ready()

    def _fail(self, error: BaseException) -> None:
        self._error, self._is_closed = error, True
        self._items.clear()

    def _run_at(self, milestone: Milestone) -> None:
        devices.adopt_thread()
        with accelerator.passing_fence(), gpu_context.beside_capture():
            if not self._is_closed:
                milestone.wait()
                self._run_ready()

    def run_ready(self) -> None:
        """Does the work whose time has come, and raises the error of any earlier work."""
        if error := self._error:
            self._error = None
            raise error
        self._run_ready()

    def _run_ready(self) -> None:
        with self._lock:
            while self._items:
                work, milestone, is_safe = self._items[0]
                if milestone and not milestone.is_reached():
                    return
                if milestone and not is_safe and self._is_aborted():
                    self._is_closed = True
                    return self._items.clear()
                work()
                self._items.popleft()

    def _is_aborted(self) -> bool:
        try:
            self._raise_if_aborted()
        except (AdjournError, exceptions.Stopped) as error:
            debug.log("the notes that wait for the device are dropped: %s", error)
            return True
        return False

    def flush(self) -> None:
        """Waits for the device, and does all the work that is queued."""
        for item in list(self._items):
            if item.milestone:
                item.milestone.wait()
        self.run_ready()

    def close(self, seconds: float) -> None:
        """Drops what is queued, and waits up to `seconds` for the thread to leave torch."""
        self._is_closed = True
        with self._lock:
            self._items.clear()
        if self._worker:
            self._worker.finish(seconds)
