"""Finds the files that a process is in the middle of writing, and the time it gets to finish.

After a failure, neither an exception nor a kill should cut a checkpoint short. A rank watches
itself with this, for its exception and its deadline, and the launcher watches the rank for its
SIGKILL. It reads /proc, and finds no files where there is none.
"""

import math
import os
import re
import stat
from typing import NamedTuple

from adjourn._model.timeouts import CLEAN_UP_SECONDS, LONGEST_SAVE_SECONDS
from adjourn._os import clock
from adjourn._os.errors import suppress_system_errors

_IDLE_SECONDS = 10.0

_BETWEEN_FILES_SECONDS = 10.0


class _File(NamedTuple):
    """A file that is open for writing. Two of these differ if it was written in between."""

    path: str
    modified: int
    is_log: bool  # it is opened for appending


def _open_for_writing(pid: int | str) -> dict[tuple[int, int], _File]:
    """Returns the process's writable files by device and inode, without stdout's and stderr's."""
    found, consoles, names = {}, [], []
    with suppress_system_errors():  # it has exited or is setuid, or we are out of descriptors
        names = os.listdir(f"/proc/{pid}/fd")
    for name in names:
        link = f"/proc/{pid}/fd/{name}"
        with suppress_system_errors():  # it has been closed since
            if not os.lstat(link).st_mode & stat.S_IWUSR:
                continue
            file = os.stat(link)
            if name in ("1", "2"):
                consoles.append((file.st_dev, file.st_ino))
            elif stat.S_ISREG(file.st_mode) and file.st_nlink:
                with open(f"/proc/{pid}/fdinfo/{name}") as info:
                    flags = re.search(r"flags:\s*(\d+)", info.read())
                is_log = bool(flags and int(flags[1], 8) & os.O_APPEND)
                found[file.st_dev, file.st_ino] = _File(os.readlink(link), file.st_mtime_ns, is_log)
    return {key: file for key, file in found.items() if key not in consoles}


def is_overwriting() -> bool:
    """Whether this process has a file open for writing, other than to append to it."""
    return any(not file.is_log for file in _open_for_writing("self").values())


class Writers:
    """Tells which files a process is writing, from the moment of a failure on.

    A file that is opened after this object was made counts for as long as it stays open. One that
    was open before may be a log, so it counts only while it changes, and never if it is open for
    appending. With `all_are_new`, only files that are open for appending are taken for older ones.
    """

    def __init__(self, pid: int | str = "self", all_are_new: bool = False) -> None:
        self._pid = pid
        found = _open_for_writing(pid).items()
        self._older = {key: (f, -math.inf) for key, f in found if f.is_log or not all_are_new}

    def paths(self, only_new: bool = False) -> list[str]:
        """Returns the files that count now. With `only_new`, it leaves out the older ones."""
        now, files, paths = clock.now(), _open_for_writing(self._pid), []
        self._older = older = {key: seen for key, seen in self._older.items() if key in files}
        for key, file in files.items():
            if key in older and file != older[key][0] and not file.is_log:
                older[key] = file, now
            if key not in older or (not only_new and now < older[key][1] + _IDLE_SECONDS):
                paths.append(file.path)
        return paths


class CleanUpAllowance:
    """Works out `due`, the time until which a failed rank's own clean-up may run.

    Make it at the failure. The clean-up gets a fixed time, and more while it writes a file.
    """

    def __init__(self, pid: int | str = "self") -> None:
        self.writers = Writers(pid)
        self._limit = clock.now() + LONGEST_SAVE_SECONDS
        self.due = -math.inf  # on `clock`

    def begin(self) -> None:
        """Starts the clean-up's fixed time. The extra second is for an exception at its end."""
        self.due = max(self.due, clock.now() + CLEAN_UP_SECONDS + 1)

    def update(self) -> None:
        """Moves `due` on while a file is being written, up to `LONGEST_SAVE_SECONDS` in all.

        It works before `begin` too, since a rank whose save holds the GIL cannot tell its launcher.
        """
        if self.files():
            self.due = max(self.due, min(clock.now() + _BETWEEN_FILES_SECONDS, self._limit))

    def files(self) -> list[str]:
        return self.writers.paths()
