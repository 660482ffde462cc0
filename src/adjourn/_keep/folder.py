"""The files in a `folder=`, one for each copy or note. See docs/keep-folder.md for the format."""

import contextlib
import io
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from adjourn._keep.catalog import Header, Refused, Version
from adjourn._keep.serialize import Piece, Table
from adjourn._model.cause import AdjournError

FORMAT = 2
NOTE, TABLE = "note", "table"  # items; a tensor's name has a dot
_NAME = re.compile(r"adjourn-(\d+)-(\d+)-[a-z]+-\d+\.distcp(\.tmp)?")
_LENGTH_BYTES = 8


class Item(NamedTuple):
    start: int
    length: int
    checksum: int


def path_for(folder: str, entry: Header) -> Path:
    return Path(folder, f"adjourn-{entry.run}-{entry.step}-{entry.kind}-{entry.rank}.distcp")


def paths(folder: str) -> dict[Path, Version]:
    """Ours, and drafts of ours."""
    found = filter(None, map(_NAME.fullmatch, sorted(os.listdir(folder))))
    return {Path(folder, each[0]): Version(int(each[1]), int(each[2])) for each in found}


def prepare(folder: str) -> None:
    """Now, since a folder that cannot be written would otherwise show when it is too late."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        is_foreign = Path(folder, ".metadata").exists() and not paths(folder)
    except OSError as error:
        raise AdjournError(
            f"keep() cannot write in {folder}: {error.strerror}. Give another folder=."
        ) from None
    if is_foreign:
        raise AdjournError(
            f"keep(): {folder} holds a checkpoint that keep() has not written. "
            "Give it a folder= of its own."
        )


def saved(thing: Any) -> bytes:
    file = io.BytesIO()
    torch.save(thing, file)
    return file.getvalue()


@contextlib.contextmanager
def replacing(path: Path, draft: Path) -> Iterator[IO[bytes]]:
    """Raises FileExistsError if another process is writing that draft."""
    with open(draft, "xb") as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.replace(draft, path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise


def write_file(path: Path, entry: Header, items: Iterable[tuple[str, bytes]]) -> dict[str, Item]:
    index = {}
    with replacing(path, path.with_name(f"{path.name}.tmp")) as file:
        for name, data in items:
            index[name] = Item(file.tell(), len(data), zlib.crc32(data))
            file.write(data)
        text = json.dumps({"format": FORMAT, "entry": entry._asdict(), "items": index}).encode()
        file.write(text + len(text).to_bytes(_LENGTH_BYTES, "little"))
    return index


class File:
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
    is_local = False

    def __init__(self, file: File) -> None:
        self._file = file
        self.table = Table.decode(file.read(TABLE))

    def read(self, piece: Piece, into: Any) -> None:
        into.copy_(torch.load(io.BytesIO(self._file.read(piece.name)), weights_only=True))


def entries_in(folder: str) -> tuple[list[Header], list[str]]:
    """Those of the whole files, and what is wrong with the others."""
    found, damage = [], []
    for path in paths(folder):
        try:
            if path.suffix != ".tmp":
                found.append(File(path).entry)
        except Refused as reason:
            damage.append(str(reason))
        except FileNotFoundError:  # a node that has written a newer state has removed it
            continue
    return found, damage
