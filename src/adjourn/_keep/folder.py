"""Reads and writes the files in a `folder=`, of which each holds one copy or note.

The ranks read them in `keep()`, and `folder_writer.py` writes them. A file is written under a
draft's name and renamed once it is on disk, so a file under its own name is complete. See
docs/keep-folder.md for the format.
"""

import contextlib
import io
import json
import os
import re
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from adjourn._keep.catalog import Header, Refused, RepeatedFailure, Version
from adjourn._keep.serialize import CopyTable, Piece
from adjourn._model import codec
from adjourn._model.cause import AdjournError
from adjourn._os import clock, files, sync

FORMAT = 2
NOTE, TABLE = "note", "table"  # names of items, unlike any tensor's, which has a dot
_NAME = re.compile(r"adjourn-(\d+)-(\d+)-[a-z]+-\d+\.distcp(\.\w+)?(\.tmp)?")
_FAILURE = "adjourn-failure.json"
_LENGTH_BYTES = 8
_PIECE_BYTES, _SYNC_BYTES = 1 << 22, 1 << 26  # so that even a slow disk shows progress often
_ABANDONED_SECONDS = 3.0  # we take over if another writer's draft has not grown for so long


class Item(NamedTuple):
    """Where one item is in its file, with its CRC-32."""

    start: int
    length: int
    checksum: int


def path_for(folder: str, entry: Header) -> Path:
    return Path(folder, f"adjourn-{entry.run}-{entry.step}-{entry.kind}-{entry.rank}.distcp")


def paths(folder: str) -> dict[Path, Version]:
    """Returns our files in the folder, drafts included, each with its state's label."""
    found = filter(None, map(_NAME.fullmatch, sorted(os.listdir(folder))))
    return {Path(folder, each[0]): Version(int(each[1]), int(each[2])) for each in found}


def prepare(folder: str) -> None:
    """Creates the folder, and raises if it cannot be written or holds another checkpoint.

    Without this check in `keep()`, the problem would show only when it is too late.
    """
    os.makedirs(folder, exist_ok=True)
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
    with open(draft, "xb") as file:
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

    def __init__(self, file: IO[bytes], progress: Callable[[], None]) -> None:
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
        self.checksum = zlib.crc32(piece, self.checksum)
        self._unsynced += self._file.write(piece)
        if self._unsynced >= _SYNC_BYTES:
            self._unsynced = 0
            os.fdatasync(self._file.fileno())
        self._progress()


def write_file(
    path: Path,
    entry: Header,
    items: Iterable[tuple[str, Any]],
    progress: Callable[[], None],
    draft: str = "tmp",
) -> dict[str, Item]:
    """Writes a file of the items, and returns its index.

    A note and a table are written as they are, and all else by `torch.save`.
    """
    index = {}
    with replacing(path, Path(f"{path}.{draft}")) as file:
        output: Any = _TorchSaveTarget(file, progress)
        for name, thing in items:
            start, output.checksum = file.tell(), 0
            if name in (NOTE, TABLE):
                output.write(thing)
            else:
                torch.save(thing, output)
            if output.error:
                raise output.error
            index[name] = Item(start, file.tell() - start, output.checksum)
        fields = {k: v for k, v in entry._asdict().items() if k not in ("is_aside", "is_held")}
        text = json.dumps({"format": FORMAT, "entry": fields, "items": index}).encode()
        file.write(text + len(text).to_bytes(_LENGTH_BYTES, "little"))
    return index


def add_file(
    folder: str, entry: Header, items: Iterable[tuple[str, Any]], progress: Callable[[], None]
) -> None:
    """Writes an entry's file, unless it exists or another node completes it meanwhile.

    Several nodes may hold the entry. One writes it, and another takes over if that draft stops
    growing.
    """
    path, draft = path_for(folder, entry), "tmp"
    size, grown_at = -1, clock.now()
    while not path.exists():
        try:
            write_file(path, entry, items, progress, draft)
        except FileExistsError:
            # The draft may be renamed by now. It is opened since NFS caches what `stat` returns.
            with contextlib.suppress(FileNotFoundError), open(f"{path}.tmp", "rb") as other:
                if (now := other.seek(0, os.SEEK_END)) != size:
                    size, grown_at = now, clock.now()
            if clock.now() > grown_at + _ABANDONED_SECONDS:
                draft = f"{uuid.uuid4().hex}.tmp"
            progress()
            sync.sleep(0.02)


class File:
    """One file of the folder, with its index read. Raises Refused if that is damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open(path, "rb") as file:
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
                self.items = {name: Item(*each) for name, each in index["items"].items()}
            except (ValueError, LookupError, TypeError):
                raise Refused(f"{path} is damaged") from None
        if path != path_for(str(path.parent), self.entry):
            raise Refused(f"{path} is damaged")

    def read(self, name: str) -> bytes:
        """Returns an item's bytes. Raises Refused if it is missing or its checksum is wrong."""
        item = self.items.get(name, Item(0, 0, -1))
        with open(self.path, "rb") as file:
            file.seek(item.start)
            data = file.read(item.length)
        if zlib.crc32(data) != item.checksum:
            raise Refused(f"{self.path} is damaged")
        return data

    def verify(self) -> None:
        for name in self.items:
            self.read(name)


class FileCopy:
    """A copy that is read from a file of the folder."""

    is_local = False

    def __init__(self, file: File) -> None:
        self._file = file
        self.table = CopyTable.decode(file.read(TABLE))

    def read(self, piece: Piece, into: Any) -> None:
        into.copy_(torch.load(io.BytesIO(self._file.read(piece.name)), weights_only=True))


def entries_in(folder: str, progress: Callable[[], None]) -> tuple[list[Header], list[str]]:
    """Returns the headers of the folder's readable files, and a message for each damaged one."""
    found, damage = [], []
    for path in paths(folder):
        progress()
        try:
            if path.suffix != ".tmp":
                found.append(File(path).entry)
        except Refused as reason:
            damage.append(str(reason))
        except FileNotFoundError:  # a node that has written a newer state has removed it
            continue
    return found, damage
