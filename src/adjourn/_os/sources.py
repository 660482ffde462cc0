"""The user's files as this process read them, and whether they have changed on disk since."""

import contextlib
import importlib.util
import linecache
import os
import stat
import zlib
from dataclasses import dataclass

_stat = os.stat  # a standby wraps `os.stat`, and checks thousands of stamps during a restart


@dataclass(frozen=True)
class Stamp:
    path: str
    change_time: int
    size: int
    checksum: int | None = None  # with one, a file that was only touched has not changed

    @classmethod
    def of(cls, path: str, checksum: int | None = None) -> "Stamp":
        found = os.stat(path)
        return cls(path, found.st_ctime_ns, found.st_size, checksum)

    def has_changed(self) -> bool:
        try:
            found = _stat(self.path)
            if (found.st_ctime_ns, found.st_size) == (self.change_time, self.size):
                return False
            if self.checksum is None or not stat.S_ISREG(found.st_mode):
                return True
            with open(self.path, "rb") as file:
                return zlib.crc32(file.read()) != self.checksum
        except OSError:
            return True


texts: dict[str, bytes] = {}
stamps: dict[str, Stamp] = {}


def read(path: str) -> bytes:
    """Read a file that is about to run, and remember it."""
    before = Stamp.of(path)
    with open(path, "rb") as file:
        texts[path] = text = file.read()
    stamps[path] = Stamp(path, before.change_time, before.size, zlib.crc32(text))
    return text


def quote_what_ran() -> None:
    """Make tracebacks quote an edited file as it was read, and not as it is now."""
    for path, stamp in stamps.copy().items():
        if stamp.has_changed():
            with contextlib.suppress(SyntaxError, UnicodeError):  # then it never ran
                text = importlib.util.decode_source(texts[path])
                lines = [f"{line}\n" for line in text.split("\n")]
                # An entry without a modification time is never compared with the disk.
                linecache.cache[path] = stamp.size, None, lines, path
