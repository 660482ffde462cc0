"""Applies fixes to a file for `adjourn check --fix`, or shows them for `--diff`."""

import difflib
import os
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace

from adjourn._check.findings import Insertion, Unreadable
from adjourn._check.inputs.source import Source


def apply(source: Source, insertions: Iterable[Insertion]) -> bytes:
    """Returns the file's bytes with the insertions. Raises `Unreadable` if they would not parse."""
    text = source.saved
    for insertion in sorted(insertions, reverse=True):
        text = text[: insertion.offset] + insertion.text + text[insertion.offset :]
    replace(source, saved=text).tree()  # never write what does not parse
    return text.encode(source.encoding)


def diff(source: Source, new: bytes, name: str) -> bytes:
    """Returns a unified diff in the file's own encoding, so that `patch` accepts it."""
    old, label = source.saved.encode(source.encoding), os.fsencode(name)
    lines = difflib.diff_bytes(
        difflib.unified_diff, old.splitlines(True), new.splitlines(True), label, label
    )
    return b"".join(
        line if line.endswith((b"\n", b"\r")) else line + b"\n\\ No newline at end of file\n"
        for line in lines
    )


def write(source: Source, new: bytes) -> None:
    """Replaces the file atomically, and keeps its mode.

    Raises `Unreadable` if it has changed since it was read, is read-only, or cannot be written.
    """
    path = source.path.resolve()  # replace what a link points to, not the link
    try:
        if path.read_bytes() != source.saved.encode(source.encoding):
            raise Unreadable(
                "changed since it was read, or its encoding does not keep its bytes. "
                "Run --fix again, or add the destroy by hand."
            )
        if not path.stat().st_mode & 0o222:
            raise Unreadable("is read-only, so it was not fixed. Make it writable, or use --diff.")
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".adjourn-") as folder:
            draft = os.path.join(folder, "draft")
            with open(draft, "wb") as file:
                file.write(new)
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, draft)
            os.replace(draft, path)
    except OSError as error:
        raise Unreadable(f"cannot write: {error.strerror}. Fix that, or use --diff.") from error
