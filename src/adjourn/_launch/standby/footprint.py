"""Tracks the files that a standby has read or made, and tells whether they have changed since.

This runs in the standby, and in the processes that it forks. A path's state is taken just before
the script looks at it, so a change at any later moment shows as a difference when the standby is
about to become a rank.
"""

import contextlib
import os
import pickle
import re
import shutil
import stat
import time
import zlib
from typing import NamedTuple

from adjourn._os import frames, source_code, sync

# The kinds of input: what the script has learnt about a path
STATUS = "status"  # what is there; for a file, also which version of it
CONTENTS = "contents"  # the same, by opening it
TIMES = "times"  # also when a folder or an empty file was last changed
LISTING = "listing"  # the names in a folder

# Why a path is the standby's own
MADE = "made"
TEMPORARY = "temporary"  # made by `tempfile`, with all that is in it
LOCK = "lock"  # an empty file that it has locked

# Some file systems keep whole seconds. A second change that soon would leave the same times.
_COARSEST_NANOSECONDS = 2 * 10**9
_CHECKSUM_UP_TO_BYTES = 1 << 24
_lstat = os.lstat  # the original, without the cost of an audit event
_CODE = re.compile(r"\.(py[ci]?|so[.\d]*)$|\.dist-info")


class _Input(NamedTuple):
    """A path that the script has relied on, with its state at that time."""

    kind: str
    path: str
    state: object
    is_recent: bool = False  # it had just been changed, so an equal state proves nothing
    digest: int | None = None  # of a folder's names, or of the bytes of a recent file


class _Ownership(NamedTuple):
    """A record that a path has become the standby's own, or has stopped being so."""

    path: str
    reason: str | None  # None once it has gone


def _can_change(path: str) -> bool:
    """True if a path needs watching. Kernel files do not, and `Standby` checks code itself."""
    if f"{path}/".startswith(("/proc/", "/sys/", "/dev/")):
        return path.startswith("/dev/shm")
    is_installed_code = _CODE.search(frames.installed_name(path) or "")
    return bool(path) and not is_installed_code and path not in source_code.stamps


def _state(kind: str, path: str) -> tuple[object, os.stat_result | None]:
    """Returns a value that changes when the path does, and its `stat` result if it has one."""
    link = None
    try:
        found = _lstat(path)
        if stat.S_ISLNK(found.st_mode):
            link = os.readlink(path)
            found = os.stat(path)
        if kind == CONTENTS and stat.S_ISREG(found.st_mode):
            # NFS answers `stat` from a cache, and asks the server only when a file is opened.
            with open(path, "rb", buffering=0) as file:
                found = os.fstat(file.fileno())
    except OSError:
        return link, None
    # A folder's times change with every file in it, and an empty lock file's with every user.
    if kind in (TIMES, LISTING) or (stat.S_ISREG(found.st_mode) and found.st_size):
        return (link, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns), found
    return (link, stat.S_IFMT(found.st_mode)), found


class Footprint:
    """The paths that one standby has relied on, and the paths that it has made and so owns."""

    def __init__(self, journal: str) -> None:
        """Forked children append what they do to the file `journal`, for the standby to read."""
        self._pid, self._began = os.getpid(), time.time_ns()
        self._journal, self._journal_read, self._journal_lock = journal, 0, sync.RLock()
        self._inputs: dict[tuple[str, str], _Input] = {}
        self._own: dict[str, str] = {}  # the reason, by path
        self._as_left: dict[str, _Input] = {}  # the state at the pause of what it has made
        self.held_back = ""  # what another thread, or a child, is waiting to do

    def rely_on(self, kind: str, path: str) -> None:
        """Records the present state of a path, the first time that the script looks at it so."""
        if (kind, path) in self._inputs or not _can_change(path) or self.owns(path):
            return
        # Each input is checked during the restart, and only pip removes a package's folders.
        if kind == LISTING or not (frames.installed_name(path) and os.path.isdir(path)):
            self._record(self._take(kind, path))

    def rely_on_opened(self, path: str) -> None:
        """Records a file that native code has opened at an unknown time since the standby began.

        If the file has changed in that period, nobody knows which version was read. It then gets a
        state that never matches, so that it counts as changed.
        """
        if any((kind, path) in self._inputs for kind in (CONTENTS, STATUS, TIMES)):
            return
        found = _state(STATUS, path)[1]
        if found and found.st_size and found.st_ctime_ns > self._began and _can_change(path):
            self._record(_Input(CONTENTS, path, "a version that may have been replaced"))
        self.rely_on(CONTENTS, path)

    def own(self, path: str, reason: str) -> None:
        self._record(_Ownership(path, reason))

    def owns(self, path: str) -> bool:
        return path in self._own or self.is_temporary(path)

    def is_temporary(self, path: str) -> bool:
        """True if the standby has made this path, or a folder above it, through `tempfile`."""
        while self._own.get(path) != TEMPORARY:
            if not self._own or path == (path := os.path.dirname(path)):
                return False
        return True

    def move(self, source: str, target: str | None) -> None:
        """Updates the owned paths for a rename, or for a removal if `target` is None.

        A file that appears at `source` later is somebody else's.
        """
        inside = list(self._own) if target and os.path.isdir(source) else []
        for path in [each for each in inside if each.startswith(f"{source}/")]:
            self.own(f"{target}{path.removeprefix(source)}", self._own[path])
            self.move(path, None)
        if self._own.get(source, LOCK) != LOCK:
            self._record(_Ownership(source, None))

    def hold_back(self, effect: str) -> None:
        """Records that another thread or a forked child is blocked before `effect`."""
        self._record(effect)

    def _record(self, news: _Input | _Ownership | str) -> None:
        """Applies a record here. A forked child also appends it to the journal."""
        self._apply(news)
        if os.getpid() != self._pid:
            with open(self._journal, "ab", buffering=0) as file:
                file.write(pickle.dumps(news))

    def _apply(self, news: _Input | _Ownership | str) -> None:
        match news:
            case _Input(kind, path):
                self._inputs.setdefault((kind, path), news)
            case _Ownership(path, None):
                self._own.pop(path, None)
            case _Ownership(path, str(reason)):
                self._own[path] = reason
            case str():
                self.held_back = news

    def read_journal(self) -> None:
        """Applies the records that forked children have appended since the last call."""
        with (
            self._journal_lock,
            contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError),  # no more yet
            open(self._journal, "rb") as file,
        ):
            file.seek(self._journal_read)
            while True:
                self._apply(pickle.load(file))
                self._journal_read = file.tell()

    def on_fork(self) -> None:
        self._journal_lock = sync.RLock()  # another thread of the parent may have held it

    def _take(self, kind: str, path: str) -> _Input:
        """Returns a path's present state, with a digest for a listing or a small, recent file."""
        state, found = _state(kind, path)
        is_recent = bool(found and found.st_ctime_ns > time.time_ns() - _COARSEST_NANOSECONDS)
        is_small = found and stat.S_ISREG(found.st_mode) and found.st_size <= _CHECKSUM_UP_TO_BYTES
        digest = self._digest(kind, path) if kind == LISTING or (is_recent and is_small) else None
        return _Input(kind, path, state, is_recent, digest)

    def _digest(self, kind: str, path: str) -> int | None:
        """Returns a checksum of a file, or a hash of a folder's names without the standby's own."""
        with contextlib.suppress(OSError):  # it is not there
            if kind == LISTING:
                names = set(os.listdir(path)) - {"__pycache__"}
                return hash(frozenset(n for n in names if os.path.join(path, n) not in self._own))
            with open(path, "rb") as file:
                return zlib.crc32(file.read())
        return None

    def _has_changed(self, known: _Input) -> bool:
        kind, path = known.kind, known.path
        is_same = _state(kind, path)[0] == known.state
        if kind == LISTING:
            return (known.is_recent or not is_same) and self._digest(kind, path) != known.digest
        if is_same and known.digest is not None:
            return self._digest(kind, path) != known.digest
        return not is_same

    def record_pause(self) -> None:
        """Records the state of what the standby has made. Any later change is somebody else's."""
        self.read_journal()
        made = [path for path, reason in list(self._own.items()) if reason != LOCK]
        self._as_left = {path: self._take(STATUS, path) for path in made}

    def changed(self, installed_too: bool) -> list[str]:
        """Returns the paths at which a new process would not find what the standby has relied on.

        Those below site-packages are many and seldom change, so they need `installed_too`.
        """
        self.read_journal()
        inputs = [each for each in list(self._inputs.values()) if each.path not in self._own]
        return [
            each.path
            for each in (*inputs, *self._as_left.values())
            if (installed_too or not frames.installed_name(each.path)) and self._has_changed(each)
        ]

    def undo(self) -> None:
        """Removes what the standby has made, when it exits without becoming a rank.

        Apart from temporary files, it leaves whatever has changed since the pause, because the job
        may have written to it.
        """
        for path, reason in sorted(self._own.items(), reverse=True):
            left = self._as_left.get(path)
            is_folder = os.path.isdir(path) and not os.path.islink(path)
            with contextlib.suppress(OSError):  # it has gone, or others have put files in it
                if reason == TEMPORARY:
                    (shutil.rmtree if is_folder else os.remove)(path)
                elif left and not self._has_changed(left):
                    (os.rmdir if is_folder else os.remove)(path)
        self.close()

    def close(self) -> None:
        """Removes the journal."""
        with contextlib.suppress(FileNotFoundError):  # no child has written to it
            os.remove(self._journal)
