"""Files that are never seen half written."""

import contextlib
import gc
import io
import os
import stat
import sys
import uuid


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


def close_unclosed() -> None:
    """Do for open files what interpreter shutdown would, for a process that will skip it."""
    standard = {id(s) for s in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)}
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if io.IOBase.__base__ in kind.__mro__}
    files = [file for file in objects if type(file) in kinds and id(file) not in standard]
    # Wrappers go first, so that a compressor still has a file for its trailer.
    files.sort(key=lambda f: (not isinstance(f, io.TextIOBase), type(f).__module__ == "_io"))
    for file in files:
        with contextlib.suppress(Exception):
            if type(file).__module__ in ("gzip", "bz2", "lzma"):
                file.close()
            else:
                file.flush()
