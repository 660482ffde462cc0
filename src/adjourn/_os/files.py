"""Writes output files, and looks after the files and descriptors that this process has open.

The first part writes to paths that the user has named, for the launcher and the commands. What it
creates is private, since arguments, tracebacks and weights may be secret. The rest is mostly for a
rank, which shares its process with the script: it flushes the script's files before an exit that
skips interpreter shutdown, and notices when the script has closed a descriptor of ours.
"""

import codecs
import contextlib
import errno
import fcntl
import gc
import io
import itertools
import os
import re
import resource
import stat
import sys
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import IO, Any

from adjourn._os import debug, internals

_SIGNATURE_WITHIN_BYTES = 1 << 16
_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"

_HIGH_DESCRIPTOR = 960  # `select` takes no descriptor above 1023


def _acl(path: str | int, kind: str) -> bytes | None:
    try:
        return os.getxattr(path, kind) if hasattr(os, "getxattr") else None
    except OSError:  # it has none, or the file system knows none
        return None


def _private_mode(path: str) -> int:
    """Returns the most that a new file or folder at `path` may allow.

    That includes the group only if the folder around it is set up for sharing: it has a default
    ACL, or is setgid and readable by its group. The umask or that ACL then takes its part away.
    """
    folder = os.path.dirname(os.path.realpath(path))
    shared = stat.S_ISGID | stat.S_IRGRP
    is_shared = os.stat(folder).st_mode & shared == shared or _acl(folder, _DEFAULT_ACL)
    return 0o770 if is_shared else 0o700


def open_private(path: str, flags: int) -> int:
    """Does what `os.open` does, but a file that it creates is private. It suits `open(opener=)`."""
    return os.open(path, flags, _private_mode(path) & 0o666)


def make_private_folder(path: str) -> None:
    """Creates the folder unless it exists. Missing parents follow the umask, as in `mkdir -p`."""
    path = os.path.abspath(path)
    if not os.path.lexists(parent := os.path.dirname(path)):
        os.makedirs(parent, exist_ok=True)
    os.makedirs(path, _private_mode(path), exist_ok=True)


def _copy_access(path: str, old: os.stat_result, draft: int) -> None:
    """Gives the draft the owner, the group, the ACL and the mode of `path`, as far as we may."""
    with contextlib.suppress(OSError):  # we are not in that group
        os.fchown(draft, -1, old.st_gid)
    mode, acl = stat.S_IMODE(old.st_mode), _acl(path, _ACL)
    if os.fstat(draft).st_gid != old.st_gid:  # another group gets no more than everybody has
        mode, acl = mode & (~0o070 | mode << 3), None
    # The file system may have no modes, and only root may give a file away.
    with contextlib.suppress(OSError):
        if acl:
            os.setxattr(draft, _ACL, acl)
        elif _acl(draft, _ACL):  # from its folder's default
            os.removexattr(draft, _ACL)
        os.fchmod(draft, mode)
        os.fchown(draft, old.st_uid, -1)


def open_draft(
    draft: str | os.PathLike[str], path: str | os.PathLike[str], is_private: bool = True
) -> IO[bytes]:
    """Creates a file that will be renamed to `path`, and is never more open than it will be there.

    If it replaces a file, it takes over who may use that. Otherwise it is private or, without
    `is_private`, as the umask has it. Raises FileExistsError if the draft exists.
    """
    try:
        old = os.stat(path)
    except FileNotFoundError:
        return open(draft, "xb", opener=open_private if is_private else None)

    def opener(name: str, flags: int) -> int:
        descriptor = os.open(name, flags, old.st_mode & 0o600)
        _copy_access(os.fspath(path), old, descriptor)
        return descriptor

    return open(draft, "xb", opener=opener)


def is_of_another_kind(path: str, signature: bytes) -> bool:
    """Whether writing to this path would spoil a file that is not one of our outputs.

    `signature` is a regular expression that matches near the start of every such output.
    """
    try:
        if _stream_at(path) is not None:
            return False
        with open(path, "rb") as file:
            start = file.read(_SIGNATURE_WITHIN_BYTES).removeprefix(codecs.BOM_UTF8)
    except OSError:
        return os.path.isfile(path)
    return bool(start.strip()) and not re.search(signature, start)


def write_output(
    path: str, text: Iterable[str], signature: bytes = b"", is_private: bool = True
) -> None:
    """Writes to a path that the user has named, which may be a stream such as /dev/stdout.

    With a `signature`, only an earlier output of the same kind is replaced. `text` may come in
    pieces, and `is_private` is as for `open_draft`.
    """
    if signature and is_of_another_kind(path, signature):
        raise FileExistsError(errno.EEXIST, "a file of another kind is there")
    if (target := _stream_at(path)) is None:
        return write_atomically(path, text, is_private)
    with open(target, "w", encoding="utf-8", closefd=target == path) as stream:
        stream.writelines([text] if isinstance(text, str) else text)


def append_line(path: str, line: str) -> None:
    """Appends a line, after a line break if the file's last line was cut off.

    The file is opened each time, so that it may be moved away, or read on another machine.
    """
    data = f"{line}\n".encode()
    if (target := _stream_at(path)) is not None:
        with open(target, "ab", closefd=target == path) as stream:
            stream.write(data)
        return
    with open(path, "a+b", opener=open_private) as file:
        # On NFS, appends from two machines overwrite each other unless they take a lock.
        with contextlib.suppress(OSError):  # the file system has no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        size = os.fstat(file.fileno()).st_size
        is_cut = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" + data if is_cut else data)


def _stream_at(path: str) -> int | str | None:
    """Returns what to write to if `path` must not be replaced by a new file, or else None.

    That is a descriptor which this process has open on it, or the path of a pipe or a device.
    """
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    # Replacing the file that stdout is redirected to would lose the job's whole log.
    descriptor = next((fd for fd, each in open_descriptors() if _writes_to(fd, each, found)), None)
    if descriptor is not None:
        return descriptor
    return None if stat.S_ISREG(found.st_mode) else path


def open_descriptors() -> Iterator[tuple[int, os.stat_result]]:
    """Yields each file descriptor of this process, with the status of its file."""
    for descriptor in sorted(map(int, os.listdir("/dev/fd"))):
        try:
            found = os.fstat(descriptor)
        except OSError:  # the listing's own, which is closed by now
            continue
        yield descriptor, found


def _is_read_only(descriptor: int) -> bool:
    try:
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    except OSError:  # another thread has closed it
        return True


def _writes_to(descriptor: int, opened: os.stat_result, file: os.stat_result) -> bool:
    return os.path.samestat(opened, file) and not _is_read_only(descriptor)


def copies_of(descriptor: int) -> list[int]:
    """Returns every descriptor that is open on the same file, itself included."""
    file = os.fstat(descriptor)
    return [other for other, found in open_descriptors() if os.path.samestat(found, file)]


def write_atomically(path: str, text: Iterable[str], is_private: bool = True) -> None:
    """Replaces the file by a rename, so that no reader sees a part of it. Links are followed."""
    path = os.path.realpath(path)
    draft = f"{path}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        with io.TextIOWrapper(open_draft(draft, path, is_private), "utf-8") as file:
            file.writelines([text] if isinstance(text, str) else text)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):  # it has been renamed
            os.unlink(draft)


def has_open_for_writing(apart_from: Collection[int]) -> bool:
    """Whether any other descriptor writes to a file, or to a pipe that leads out of the process."""
    writes, reads = set(), set()
    for descriptor, found in open_descriptors():
        is_pipe, identity = stat.S_ISFIFO(found.st_mode), (found.st_dev, found.st_ino)
        is_file = stat.S_ISREG(found.st_mode) and found.st_nlink  # an unlinked one is lost anyway
        if descriptor in apart_from or not (is_pipe or is_file):
            continue
        if not _is_read_only(descriptor):
            writes.add(identity)
        elif is_pipe:  # gloo wakes itself through one
            reads.add(identity)
    return bool(writes - reads)


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in type.__subclasses__(kind):
        yield from _with_subclasses(subclass)


def close_unclosed(objects: Sequence[Any] | None = None) -> None:
    """Flushes open files as interpreter shutdown would, for a process that will skip it.

    Compressed and temporary files are closed. Without `objects`, this searches all that the garbage
    collector knows, which is slow: torch alone brings 300,000.
    """
    standard = {id(s) for s in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)}
    objects = gc.get_objects() if objects is None else objects
    kinds = {*_with_subclasses(io.IOBase.__base__), internals.TemporaryFile}
    found = itertools.compress(objects, map(kinds.__contains__, map(type, objects)))
    files = [file for file in found if id(file) not in standard]
    # Wrappers go first, so that a compressor still has a file for its trailer.
    files.sort(key=lambda f: (not isinstance(f, io.TextIOBase), internals.is_native_file(f)))
    for file in files:
        try:
            if type(file).__module__ in ("gzip", "bz2", "lzma", "tempfile"):
                file.close()
            else:
                file.flush()
        except ValueError:
            pass  # it is closed already
        except Exception:  # any class can be a file, and one that fails must not stop the rest
            debug.log("could not flush a %s", type(file), exc_info=True)


def high_copy(descriptor: int) -> int:
    """Returns a duplicate with a number that the script's next files are unlikely to get."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return fcntl.fcntl(
        descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR if limit > _HIGH_DESCRIPTOR + 32 else 3
    )


class WatchedDescriptor:
    """Remembers which file a descriptor refers to, in case the script closes it behind our back."""

    def __init__(self, number: int) -> None:
        self.number, self._file = number, os.fstat(number)

    def is_lost(self) -> bool:
        """Whether the descriptor has been closed, or its number now refers to another file."""
        try:
            return not os.path.samestat(os.fstat(self.number), self._file)
        except OSError as error:
            if error.errno is None:  # from one of the script's signal handlers
                raise
            return True
