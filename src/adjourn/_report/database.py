"""The temporary database in which `adjourn report` keeps all that grows with the log.

SQLite holds a few megabytes in memory, and the rest in private files that have no name. It sorts on
disk too. So a log of any size can be read, also on a login node with a limit on memory.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

from adjourn._model.cause import UsageError

if TYPE_CHECKING:
    from sqlite3 import Connection

T = TypeVar("T")


@contextlib.contextmanager
def temporary() -> Iterator["Connection"]:
    """Yields an empty database. Raises `UsageError` if it cannot be made or has no room."""
    try:
        import sqlite3  # Python can be built without it, and `adjourn drill` imports this file
    except ImportError:
        raise UsageError(
            "this Python was built without the sqlite3 module. Run `adjourn report` with another."
        ) from None
    try:
        with contextlib.closing(sqlite3.connect("")) as db:
            db.executescript("PRAGMA temp_store = FILE; PRAGMA journal_mode = OFF")
            yield db
    except sqlite3.OperationalError as error:
        raise UsageError(
            f"cannot use a temporary file ({error}). Set TMPDIR to a folder with more room."
        ) from None


def key(*values: object) -> bytes:
    """Returns a short key that is equal for equal values. SQLite refuses some strings as such."""
    return hashlib.blake2b(ascii(values).encode(), digest_size=16).digest()


class DiskRows(Generic[T]):
    """The objects that a query selects as pickles. Each loop reads them anew, one at a time."""

    def __init__(self, db: "Connection", query: str, *arguments: object) -> None:
        self._db, self._query, self._arguments = db, query, arguments

    def __iter__(self) -> Iterator[T]:
        return (pickle.loads(row[0]) for row in self._db.execute(self._query, self._arguments))

    def __len__(self) -> int:
        counted = self._db.execute(f"SELECT count(*) FROM ({self._query})", self._arguments)
        return int(counted.fetchone()[0])


class DiskList(DiskRows[T]):
    """A list in a table of its own."""

    def __init__(self, db: "Connection", name: str) -> None:
        super().__init__(db, f"SELECT item FROM {name} ORDER BY rowid")
        db.execute(f"CREATE TABLE {name} (item)")
        self._insert = f"INSERT INTO {name} VALUES (?)"

    def append(self, item: T) -> None:
        self._db.execute(self._insert, [pickle.dumps(item)])
