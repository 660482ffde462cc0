"""Holds a job's failures in the database, and finds those that repeat, for `adjourn report`."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING

from adjourn._model import restarts
from adjourn._model.cause import Cause
from adjourn._report.database import DiskList, DiskRows, key

if TYPE_CHECKING:
    from sqlite3 import Connection

# `id` is the failure's row in the list. Failures have the same `what` if their messages differ only
# in numbers, and the same `what_where` if they also have the same ranks and hosts. `number` counts
# those with one `what`, from 1.
_TABLES = """
CREATE TABLE likeness (id INTEGER PRIMARY KEY, what, what_where, number);
CREATE INDEX likeness_by_what ON likeness (what, number);
CREATE TABLE blamed (id INTEGER, host_key, is_alone, host);
"""
_COUNT_ALIKE = "SELECT max(number) FROM likeness WHERE what = ?"


@dataclass(frozen=True)
class StoryFailure:
    """One failure of the job, with the hosts that it is blamed on."""

    at: datetime | None
    attempt: int | None
    cause: Cause
    hosts: tuple[str, ...]

    @property
    def what(self) -> str:
        """The failure's message and location on one line, without the rank and the host."""
        first_line = self.cause.message.partition("\n")[0]
        return f"{first_line} at {self.cause.location}" if self.cause.location else first_line


@dataclass(frozen=True)
class Repeats:
    """A group of failures whose messages differ only in numbers."""

    first: StoryFailure
    last: StoryFailure
    count: int
    every: DiskRows[StoryFailure]
    hosts: DiskRows[str]  # each once


class FailureList(DiskList[StoryFailure]):
    """All failures of the job, in order."""

    def __init__(self, db: "Connection") -> None:
        super().__init__(db, "failures")
        db.executescript(_TABLES)

    def append(self, item: StoryFailure) -> None:
        super().append(item)
        what = key(restarts.signature(replace(item.cause, detail="")))
        row = self._db.execute(
            f"INSERT INTO likeness VALUES (NULL, ?, ?, ifnull(({_COUNT_ALIKE}), 0) + 1)",
            (what, key(what, item.cause.ranks, item.hosts), what),
        ).lastrowid
        self._db.executemany(
            "INSERT INTO blamed VALUES (?, ?, ?, ?)",
            ((row, key(host), len(item.hosts) == 1, pickle.dumps(host)) for host in item.hosts),
        )

    def numbered(self) -> Iterator[tuple[StoryFailure, int, int]]:
        """Yields each failure, its number among those that are alike, and how many those are."""
        likeness = self._db.execute("SELECT what, number FROM likeness ORDER BY id")
        for failure, (what, number) in zip(self, likeness, strict=True):
            yield failure, number, self._db.execute(_COUNT_ALIKE, [what]).fetchone()[0]

    def newest_repeats(self, most: int) -> list[Repeats]:
        """Returns the `most` groups that have failed last, in order of first occurrence.

        Failures of other ranks or hosts get groups of their own, if there is room for them all.
        """
        for column in "what_where", "what":
            groups = self._db.execute(
                f"SELECT min(id), max(id), count(*), {column} FROM likeness "
                f"GROUP BY {column} ORDER BY max(id) DESC LIMIT {most + 1}"
            ).fetchall()
            if len(groups) <= most:
                break
        members = f"IN (SELECT id FROM likeness WHERE {column} = ?)"
        every = f"SELECT item FROM failures WHERE rowid {members}"
        hosts = f"SELECT host FROM blamed WHERE id {members} GROUP BY host_key ORDER BY min(rowid)"
        return [
            Repeats(
                self._in_row(first),
                self._in_row(last),
                count,
                DiskRows(self._db, every, group),
                DiskRows(self._db, hosts, group),
            )
            for first, last, count, group in sorted(groups[:most])
        ]

    def _in_row(self, row: int) -> StoryFailure:
        (failure,) = DiskRows[StoryFailure](
            self._db, "SELECT item FROM failures WHERE rowid = ?", row
        )
        return failure

    def repeated_hosts(self) -> Iterator[tuple[str, int]]:
        """Yields each host that has failed more than once, with its number of failures.

        A failure of several hosts at once is not counted, since it points to none of them.
        """
        for host, count in self._db.execute(
            "SELECT host, count(*) FROM blamed WHERE is_alone GROUP BY host_key "
            "HAVING count(*) > 1 ORDER BY count(*) DESC, min(id)"
        ):
            yield pickle.loads(host), count
