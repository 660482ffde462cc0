"""Sorts the events of a log into runs, for `adjourn report`.

A run is one start of the job, with a launcher on each node. A job that a scheduler requeues has
several runs in one log, and all the launchers may write to that log. Its lines need not be in the
order of their times, so they are sorted in the database.
"""

import pickle
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from adjourn._model import events
from adjourn._report.database import DiskRows, key
from adjourn._report.reading import LoggedEvent

if TYPE_CHECKING:
    from sqlite3 import Connection

# `began` and `latest` are the times of the first and the last line. Lines that say the same have
# one `topic`, and its teller is the launcher that has logged it first.
_TABLES = """
CREATE TABLE lines (launcher INTEGER, at, topic, is_end, is_aside, event);
CREATE INDEX lines_by_launcher ON lines (launcher);
CREATE TABLE launchers (id INTEGER PRIMARY KEY, name, job, began, latest, is_over, has_ranks, run);
CREATE INDEX launchers_by_name ON launchers (name);
CREATE INDEX launchers_by_run ON launchers (run);
CREATE TABLE runs (id INTEGER PRIMARY KEY, job, began, latest, is_left_out DEFAULT 0);
CREATE INDEX runs_by_job ON runs (job);
CREATE TABLE tellers (topic PRIMARY KEY, name) WITHOUT ROWID;
"""


def _add_line(db: "Connection", event: LoggedEvent) -> None:
    """Stores an event with the launcher process that has logged it.

    A start event always begins a new launcher, because in a container every start has the same pid.
    """
    name, at = key(event.launcher), event.at.timestamp()
    query = "SELECT id, is_over FROM launchers WHERE name = ? ORDER BY id DESC LIMIT 1"
    launcher, is_over = db.execute(query, [name]).fetchone() or (None, False)
    if event.event == events.START or launcher is None:
        query = "INSERT INTO launchers (name, job, began, has_ranks) VALUES (?, ?, ?, 0)"
        launcher = db.execute(query, (name, key(event.run_id), at)).lastrowid
    elif is_over:  # a warning about its last alert may follow
        return
    is_end = event.event == events.END
    db.execute(
        "UPDATE launchers SET latest = ?, is_over = ?, has_ranks = has_ranks OR ? WHERE id = ?",
        (at, is_end, event.event == events.ATTEMPT and not event.aside, launcher),
    )
    is_periodic = event.event in (events.PROGRESS, events.HANG)
    topic = key(event.attempt) if is_periodic else key(event.attempt, event.event, event.text)
    db.execute(
        "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)",
        (launcher, at, topic, is_end, event.aside, pickle.dumps(event)),
    )


def _assign_runs(db: "Connection") -> None:
    """Puts each launcher into the run that has its run id, if it starts before that run is over."""
    launchers = db.execute("SELECT id, job, began, latest FROM launchers ORDER BY began, id")
    for launcher, job, began, latest in launchers:
        query = "SELECT id, latest FROM runs WHERE job = ? ORDER BY id DESC LIMIT 1"
        run, until = db.execute(query, [job]).fetchone() or (None, None)
        if run is None or until < began:
            query = "INSERT INTO runs (job, began, latest) VALUES (?, ?, ?)"
            run = db.execute(query, (job, began, latest)).lastrowid
        db.execute("UPDATE runs SET latest = max(latest, ?) WHERE id = ?", (latest, run))
        db.execute("UPDATE launchers SET run = ? WHERE id = ?", (run, launcher))


def _leave_out_overlaps(db: "Connection") -> int:
    """Marks the runs that overlap a later run, and returns their number."""
    count, next_began = 0, float("inf")
    for run, began, latest in db.execute("SELECT id, began, latest FROM runs ORDER BY id DESC"):
        if latest <= next_began:
            next_began = began
        else:
            db.execute("UPDATE runs SET is_left_out = 1 WHERE id = ?", [run])
            count += 1
    return count


def _told_once(db: "Connection", run: int) -> Iterator[LoggedEvent]:
    """Merges the events of a run's launchers by time, without duplicates.

    Every launcher logs the same failure, so only the first launcher to log something is kept for
    it. The result has an end event only if that is the run's last event.
    """
    query = "SELECT count(*) > 1 AND max(has_ranks) FROM launchers WHERE run = ?"
    (skips_aside,) = db.execute(query, [run]).fetchone()  # a spare's end is not the job's
    lines = db.execute(
        "SELECT lines.rowid, name, topic, is_end FROM launchers JOIN lines ON launcher = id "
        "WHERE run = ? AND NOT (is_aside AND ?) ORDER BY at, began, id, lines.rowid",
        (run, skips_aside),
    )
    db.execute("DELETE FROM tellers")
    event_of, end = "SELECT event FROM lines WHERE rowid = ?", None
    for line, name, topic, is_end in lines:
        # Only the last end counts: the launcher of a node that has left ends before the job does.
        end = line if is_end else None
        db.execute("INSERT OR IGNORE INTO tellers VALUES (?, ?)", (topic, name))
        (teller,) = db.execute("SELECT name FROM tellers WHERE topic = ?", [topic]).fetchone()
        if teller == name and not is_end:
            yield from DiskRows(db, event_of, line)
    yield from DiskRows(db, event_of, end)


def split(
    db: "Connection", log: Iterable[LoggedEvent]
) -> tuple[Iterator[Iterator[LoggedEvent]], int]:
    """Returns the runs in order, and the number left out because they overlap a later run.

    Each run must be read to its end before the next.
    """
    db.executescript(_TABLES)
    for event in log:
        _add_line(db, event)
    _assign_runs(db)
    left_out = _leave_out_overlaps(db)
    shown = db.execute("SELECT id FROM runs WHERE NOT is_left_out ORDER BY id")
    return (_told_once(db, run) for (run,) in shown), left_out
