"""Files that are never seen half written."""

import contextlib
import fcntl
import gc
import io
import itertools
import os
import stat
import sys
import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import Any


def write_atomically(path: str, text: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "w", encoding="utf-8") as stream:  # /dev/stdout, or a pipe
                stream.write(text)
            return
    path = os.path.realpath(path)
    draft = f"{path}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        with open(draft, "x", encoding="utf-8") as file:
            file.write(text)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def has_open_for_writing(apart_from: Collection[int]) -> bool:
    """Whether any other descriptor writes to a file, or to a pipe that leads out of the process."""
    writes, reads = set(), set()
    for descriptor in set(map(int, os.listdir("/dev/fd"))).difference(apart_from):
        with contextlib.suppress(OSError):  # the listing's own, which is closed by now
            found = os.fstat(descriptor)
            is_pipe, identity = stat.S_ISFIFO(found.st_mode), (found.st_dev, found.st_ino)
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                reads.update([identity] if is_pipe else [])  # gloo wakes itself through one
            elif is_pipe or stat.S_ISREG(found.st_mode):
                writes.add(identity)
    return bool(writes - reads)


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in type.__subclasses__(kind):
        yield from _with_subclasses(subclass)


def close_unclosed(objects: Sequence[Any] | None = None) -> None:
    """Do for open files what interpreter shutdown would, for a process that will skip it.

    Without `objects`, this looks at all that there are. Torch alone brings 300,000.
    """
    standard = {id(s) for s in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)}
    objects = gc.get_objects() if objects is None else objects
    kinds = set(_with_subclasses(io.IOBase.__base__))
    found = itertools.compress(objects, map(kinds.__contains__, map(type, objects)))
    files = [file for file in found if id(file) not in standard]
    # Wrappers go first, so that a compressor still has a file for its trailer.
    files.sort(key=lambda f: (not isinstance(f, io.TextIOBase), type(f).__module__ == "_io"))
    for file in files:
        with contextlib.suppress(Exception):
            if type(file).__module__ in ("gzip", "bz2", "lzma"):
                file.close()
            else:
                file.flush()
