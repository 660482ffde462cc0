"""Reads and writes the files in a `folder=`, of which each holds one copy or note.

The ranks read them in `keep()`, and `folder_writer.py` writes them. A file is written under a
draft's name and renamed once it is on disk, so a file under its own name is complete. A large
copy's tensors are in *parts*, which several nodes write, and its own file comes last. See
docs/keep-folder.md for the format.
"""

import contextlib
import errno
import functools
import io
import json
import os
import re
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from adjourn._keep import serialize
from adjourn._keep.catalog import Header, Refused, RepeatedFailure, Version
from adjourn._keep.copies import CopyTable, Piece, Reader, read_bytes
from adjourn._keep.teamwork import Progress
from adjourn._model import codec
from adjourn._model.cause import AdjournError
from adjourn._os import clock, files, sync, threads
from adjourn._os.crc import crc32
from adjourn._os.errors import is_from_signal_handler

FORMAT = 3
NOTE, TABLE = "note", "table"  # names of items, unlike any tensor's, which has a dot
VALUES = "values"  # the kind of a file with the small state again, which only DCP reads
_NAME = re.compile(r"adjourn-(\d+)-(\d+)-([a-z]+)-(\d+)\.(distcp|part-\w+-\d+)(\.\w+)?(\.tmp)?")
_FAILURE = "adjourn-failure.json"
_LENGTH_BYTES = 8
_PIECE_BYTES, _SYNC_BYTES = 1 << 22, 1 << 24  # so that even a slow disk shows progress often
_ABANDONED_SECONDS = 3.0  # we take over if another writer's draft has not grown for so long
_MOST_PATIENCE = 4  # times that
_ZIP = b"PK\3\4"
# The older of `torch.save`'s two formats takes no checksum of its own, and ends with the tensor's
# bytes as they are. Torch cannot load any other types from it.
_OLDER_TYPES = frozenset(
    getattr(torch, name)
    for name in "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
)
THREADS = 8  # that read or write files at once
_FILES_FOR_A_THREAD = 64


class FolderOutage(OSError):
    """A file of the folder cannot be read now, although it may be whole."""


class Name(NamedTuple):
    """What the name of a file says of it."""

    kind: str
    rank: int
    label: Version
    is_main: bool  # it is neither a part nor a draft

    @property
    def identity(self) -> tuple[str, int, Version]:
        """The identity of the header that the file belongs to."""
        return self.kind, self.rank, self.label


class Item(NamedTuple):
    """Where one item is in its file, with its CRC-32."""

    start: int
    length: int
    checksum: int


def path_for(folder: str, entry: Header) -> Path:
    return Path(folder, f"adjourn-{entry.run}-{entry.step}-{entry.kind}-{entry.rank}.distcp")


def part_path(path: Path, key: str, index: int) -> Path:
    """Returns the path of one part of the large copy whose own file is `path`."""
    return path.with_suffix(f".part-{key}-{index}")


def paths(folder: str) -> dict[Path, Name]:
    """Returns our files in the folder, parts and drafts included. It opens none."""
    found = filter(None, map(_NAME.fullmatch, sorted(os.listdir(folder))))
    return {
        Path(folder, each[0]): Name(
            each[3], int(each[4]), Version(int(each[1]), int(each[2])), each[0].endswith(".distcp")
        )
        for each in found
    }


def prepare(folder: str) -> None:
    """Creates the folder, and raises if it cannot be written or holds another checkpoint.

    Without this check in `keep()`, the problem would show only when it is too late.
    """
    files.make_private_folder(folder)
    tempfile.TemporaryFile(dir=folder).close()
    if Path(folder, ".metadata").exists() and not paths(folder):
        raise AdjournError(
            f"keep(): {folder} holds a checkpoint that keep() has not written. "
            "Give it a folder= of its own."
        )


def write_failure(folder: str, failure: RepeatedFailure) -> None:
    files.write_atomically(os.path.join(folder, _FAILURE), codec.encode(failure))


def read_failure(folder: str) -> RepeatedFailure | None:
    try:
        return codec.decode(RepeatedFailure, Path(folder, _FAILURE).read_bytes())
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def replacing(path: Path, draft: Path) -> Iterator[IO[bytes]]:
    """Opens `draft` for writing, and after the block syncs it and renames it to `path`.

    Raises FileExistsError if another process has made that draft.
    """
    with files.open_draft(draft, path) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.replace(draft, path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise


class _TorchSaveTarget:
    """The file object that `torch.save` writes to, which adds a checksum and reports progress.

    It copies nothing, and so hardly ever holds the GIL.
    """

    def __init__(self, file: IO[bytes], progress: Progress) -> None:
        self._file, self._progress, self.flush = file, progress, file.flush
        self.checksum = self._unsynced = 0
        self.error: BaseException | None = None  # saved, since torch would raise its own instead

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        try:
            for start in range(0, len(view), _PIECE_BYTES):
                self._write_piece(view[start : start + _PIECE_BYTES])
        except Exception as error:
            self.error = self.error or error
        return len(view)

    def _write_piece(self, piece: memoryview) -> None:
        if self.error:
            return
        self.checksum = crc32(piece, self.checksum)
        self._unsynced += self._file.write(piece)
        if len(piece) >= _PIECE_BYTES // 8:  # this sets the disk going, while we write the next
            start = self._file.tell() - len(piece)
            os.posix_fadvise(self._file.fileno(), start, len(piece), os.POSIX_FADV_DONTNEED)
        if self._unsynced >= _SYNC_BYTES:
            self._unsynced = 0
            os.fdatasync(self._file.fileno())
        self._progress()


def write_items(
    file: IO[bytes],
    entry: Header,
    items: Iterable[tuple[str, Any]],
    progress: Progress,
    parts: dict[str, list[str]] | None = None,
) -> dict[str, Item]:
    """Writes the items and their index, and returns where each is.

    A note and a table are written as they are, and all else by `torch.save`. `parts` has the names
    of the items that are in other files, by file.
    """
    index = {}
    output: Any = _TorchSaveTarget(file, progress)
    for name, thing in items:
        start, output.checksum = file.tell(), 0
        if name in (NOTE, TABLE):
            output.write(thing)
        else:
            is_older = isinstance(thing, torch.Tensor) and thing.dtype in _OLDER_TYPES
            torch.save(thing, output, _use_new_zipfile_serialization=not is_older)
        if output.error:
            raise output.error
        index[name] = Item(start, file.tell() - start, output.checksum)
    fields = {k: v for k, v in entry._asdict().items() if k not in ("is_aside", "is_held")}
    whole = {"format": FORMAT, "entry": fields, "items": index, "parts": parts or {}}
    text = json.dumps(whole).encode()
    file.write(text + len(text).to_bytes(_LENGTH_BYTES, "little"))
    return index


def add_file(
    path: Path, write: Callable[[IO[bytes]], object], progress: Progress, waits: bool = True
) -> bool:
    """Has `write` fill a file, unless it exists or another node writes it. Returns whether it has.

    Several nodes may hold an entry. One writes it, and the others wait if `waits` is set. If that
    draft stops growing, one of them makes the next, which then gets twice the time.
    """
    draft, number, seen = Path(f"{path}.tmp"), 0, None
    began = grown_at = clock.now()
    while not path.exists():
        try:
            with replacing(path, draft) as file:
                if path.exists():  # the other's draft was renamed just before we made ours
                    raise FileExistsError
                write(file)
            return True
        except FileExistsError:
            if not waits:
                break
            # The draft may be renamed by now. It is opened since NFS caches what `stat` returns.
            with contextlib.suppress(FileNotFoundError), open(draft, "rb") as other:
                status = os.fstat(other.fileno())
                if (now := (status.st_size, status.st_mtime_ns)) != seen:
                    seen, grown_at = now, clock.now()
            if clock.now() > grown_at + _ABANDONED_SECONDS * min(2**number, _MOST_PATIENCE):
                number += 1
                draft, grown_at = Path(f"{path}.{number}.tmp"), clock.now()
            progress()
            sync.sleep(min(max(clock.now() - began, 0.1) / 10, 0.5))
    return False


def keeping_claim(draft: IO[bytes], progress: Progress) -> Progress:
    """Returns `progress` for a writer with much to read first, so that no other node takes over."""
    touched_at = clock.now()

    def touch() -> None:
        nonlocal touched_at
        if clock.now() > touched_at + _ABANDONED_SECONDS / 6:
            touched_at = clock.now()
            os.utime(draft.fileno())
        progress()

    return touch


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_from_signal_handler(error):
            raise
        raise FolderOutage(error.errno, error.strerror, str(path)) from None


class _OpenFile:
    """A file that several threads read. It is closed once none refers to it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _reading(path):
            self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read_into(self, offset: int, view: memoryview) -> None:
        with _reading(self._path):
            while view and (count := os.preadv(self._descriptor, [view], offset)):
                view, offset = view[count:], offset + count


# Opening is slow on a shared file system, and a copy may have more parts than we may hold open.
_opened = functools.lru_cache(2 * THREADS)(_OpenFile)
close_files = _opened.cache_clear


class File:
    """One file of the folder, with its index read. Raises Refused if that is damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading(path), open(path, "rb") as file:
            try:
                end = file.seek(max(file.seek(0, os.SEEK_END) - _LENGTH_BYTES, 0))
                length = int.from_bytes(file.read(), "little")
                if length > end:
                    raise ValueError(length)
                file.seek(end - length)
                index = json.loads(file.read(length))
                if index["format"] not in range(1, FORMAT + 1):
                    raise AdjournError(
                        f"keep(): {path} has format {index['format']}, and this adjourn reads "
                        f"formats up to {FORMAT}. Upgrade adjourn."
                    )
                self.entry = Header(**index["entry"])
                self.entry.pack()  # which shows that each field has its type
                self.items = {name: Item(*each) for name, each in index["items"].items()}
                self.parts = {path.with_name(k): v for k, v in index.get("parts", {}).items()}
            except (ValueError, LookupError, TypeError, AttributeError, struct.error):
                raise self.damaged() from None
        if path.stem != path_for("", self.entry).stem:
            raise self.damaged()

    def damaged(self) -> Refused:
        return Refused(f"{self.path} is damaged")

    def item(self, name: str) -> Item:
        if name not in self.items:
            raise self.damaged()
        return self.items[name]

    def read(self, name: str) -> bytes:
        """Returns an item's bytes. Raises Refused if it is missing or its checksum is wrong."""
        item = self.item(name)
        with _reading(self.path), open(self.path, "rb") as file:
            file.seek(item.start)
            data = file.read(item.length)
        if crc32(data) != item.checksum:
            raise self.damaged()
        return data


class _TensorReader:
    """Reads a tensor's bytes in order, and raises Refused with the last if they are damaged."""

    def __init__(self, file: File, piece: Piece) -> None:
        self._file, self._item = file, file.item(piece.name)
        if self._item.length < piece.length:
            raise file.damaged()
        self._end = self._item.start + self._item.length
        self._offset, self._unzipped = self._end - piece.length, None
        self._read_into = _opened(file.path).read_into
        before = read_bytes(self._read_into, self._item.start, self._item.length - piece.length)
        self._checksum = crc32(before)
        if before.startswith(_ZIP):
            self._unzipped = torch.load(io.BytesIO(file.read(piece.name)), weights_only=True)
            self._offset = 0

    def __call__(self, view: memoryview) -> None:
        start, self._offset = self._offset, self._offset + len(view)
        if self._unzipped is not None:
            view[:] = serialize.bytes_of(self._unzipped)[start : self._offset]
            return
        for at in range(0, len(view), _PIECE_BYTES):
            self._read_into(start + at, chunk := view[at : at + _PIECE_BYTES])
            self._checksum = crc32(chunk, self._checksum)
        if self._offset >= self._end and self._checksum != self._item.checksum:
            raise self._file.damaged()


class FileCopy:
    """A copy that is read from a file of the folder, and from its parts if it is large."""

    def __init__(self, file: File) -> None:
        self._files = {file.path: file}
        self._paths = {name: path for path, names in file.parts.items() for name in names}
        self._main, self.table = file.path, CopyTable.decode(file.read(TABLE))

    def file_of(self, name: str) -> File:
        """Returns the file that holds that tensor. A part is opened only when it is needed."""
        if (path := self._paths.get(name, self._main)) not in self._files:
            self._files[path] = File(path)
        return self._files[path]

    def reader(self, piece: Piece) -> Reader:
        return _TensorReader(self.file_of(piece.name), piece)

    def verify(self, piece: Piece) -> None:
        read, buffer = self.reader(piece), memoryview(bytearray(min(piece.length, _PIECE_BYTES)))
        for start in range(0, piece.length, _PIECE_BYTES):
            read(buffer[: piece.length - start])


def entries_in(folder: str, progress: Progress) -> tuple[list[Header], list[str]]:
    """Returns the headers of the folder's complete files, and a message for each damaged one."""
    found, damage, listed = [], [], paths(folder)

    def read(path: Path) -> None:
        progress()
        try:
            file = File(path)
            if lost := [part for part in file.parts if part not in listed and not part.exists()]:
                raise Refused(f"{lost[0]} is missing")
            found.append(file.entry)
        except Refused as reason:
            damage.append(str(reason))
        except FolderOutage as error:  # a node that has written a newer state may have removed it
            if error.errno != errno.ENOENT:
                raise

    wanted = [path for path, name in listed.items() if name.is_main and name.kind != VALUES]
    threads.for_each(wanted, read, min(len(wanted) // _FILES_FOR_A_THREAD + 1, THREADS))
    return sorted(found), sorted(damage)
