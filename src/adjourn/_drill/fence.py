"""Starts a command so that it cannot change the user's files.

The drill runs this file by its path, as `python -I -S fence.py KIND SCRATCH COMMAND`, so it may
import only the standard library.

There are two kinds of fence, and the kernel enforces both.

- With *layers*, the command gets a root of its own, in which each folder is an overlay of the real
  one. It may write wherever it could before, and all of that lands in the scratch folder. This
  needs a mount namespace, which a user who is not root gets inside a user namespace.
- Many containers forbid namespaces. There the command runs in a *copy* of the working folder, and
  Landlock refuses every write outside of the scratch folder.
"""

import collections
import contextlib
import ctypes
import hashlib
import os
import re
import shutil
import signal
import stat
import struct
import sys
from collections.abc import Iterable, Iterator

LAYERS, COPY = "layers", "copy"
SHARED = "shared"  # the one folder in the scratch folder that the drill and the job both see

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _MAKE_SOCKET, _TRUNCATE = (1 << n for n in (1, 5, 8, 9, 14))
_ALL_WRITES = _WRITE_FILE | sum(1 << bit for bit in range(4, 15))

_SHM = "/dev/shm"
_TRANSIENT = re.compile(r"torch_|nccl-|sem\.|cuda\.shm\.|__KMP_|psm_|pym-")  # in /dev/shm
_COPIED_BYTES, _COPIED_ENTRIES = 1 << 20, 20_000
_CACHES = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "HF_DATASETS_CACHE"

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> int:
    """Calls a function of the C library, and raises `OSError` if it fails."""
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(getattr(_libc, name)(*words))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    source_, target_, kind_, options_ = map(os.fsencode, (source, target, kind, options))
    _call("mount", source_, target_, kind_, flags, options_)


def _bind_read_only(source: str, target: str) -> None:
    _mount(source, target, flags=_MS_BIND | _MS_REC)
    change = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    path = os.fsencode(target)
    _call("syscall", _MOUNT_SETATTR, _AT_FDCWD, path, _AT_RECURSIVE, change, len(change))


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:  # the user may not look into it, so neither may the job
        return []


def _ancestors(path: str) -> Iterator[str]:
    while path != "/":
        yield (path := os.path.dirname(path))


def _places(words: Iterable[str]) -> list[str]:
    """Returns the real folders that the job is likely to use, with the working folder first.

    The others are the home folder, and the nearest existing folder for each word of the command.
    """
    values = (os.path.expanduser(each.rpartition("=")[2]) for each in [".", "~", *words])
    paths = (os.path.realpath(each) for each in values if "\0" not in each)
    return [*dict.fromkeys(next(filter(os.path.isdir, [p, *_ancestors(p)])) for p in paths)]


def _mount_points() -> set[str]:
    with open("/proc/self/mountinfo", "rb") as lines:
        escaped = [line.split(b" ")[4] for line in lines]
    return {
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), each))
        for each in escaped
    }


def _sockets() -> set[str]:
    """Returns the paths of the machine's Unix sockets, such as that of a cluster's user service."""
    with open("/proc/net/unix", "rb") as lines:
        names = [os.fsdecode(line.rstrip(b"\n").split(maxsplit=7)[-1]) for line in lines]
    return {os.path.realpath(each) for each in names if each.startswith("/")}


def _enter_namespaces() -> bool:
    """Moves this process into a private mount namespace, by way of a user namespace if need be.

    Returns True if the process is then in a user namespace, which does not know all users and
    groups.
    """
    user, group = os.getuid(), os.getgid()
    try:
        _call("unshare", _CLONE_NEWNS)
    except PermissionError:
        _call("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("", "/", flags=_MS_REC | _MS_PRIVATE)  # so nobody else sees our mounts
    with open("/proc/self/uid_map") as file:
        return file.read().split()[:3] != ["0", "0", "4294967295"]


class _Layers:
    """The fence of overlays. The constructor enters the namespaces, and `enter` does the rest."""

    def __init__(self, scratch: str, places: list[str]) -> None:
        self._scratch, self._root = scratch, f"{scratch}/root"
        self._places = places
        self._is_user = _enter_namespaces()
        # A user namespace may not overlay a folder that has mounts below it.
        self._split = {above for each in _mount_points() for above in _ancestors(each)}

    def enter(self) -> None:
        """Builds the new root and changes into it, with the same working folder as before."""
        here, root, shared = os.getcwd(), self._root, f"{self._scratch}/{SHARED}"
        self._add("/")
        for each in "/proc", "/dev":
            _mount(each, root + each, flags=_MS_BIND | _MS_REC)
        # The overlay of /dev/shm is backed by a tmpfs, since GPUs cannot pin memory that lies on a
        # disk. Its contents vanish with the namespace.
        os.makedirs(memory := f"{self._scratch}/memory", exist_ok=True)
        _mount("tmpfs", memory, "tmpfs")
        self._overlay(os.path.realpath(_SHM), memory)
        os.makedirs(root + shared, exist_ok=True)
        _mount(shared, root + shared, flags=_MS_BIND)
        for each in _sockets():  # through an overlay, nobody could connect to them
            with contextlib.suppress(OSError):  # it is out of the user's reach, or has gone
                if stat.S_ISSOCK(os.stat(each).st_mode):
                    _mount(each, root + each, flags=_MS_BIND)
        os.chroot(root)
        os.chdir(here)

    def _add(self, real: str) -> None:
        """Makes a real folder appear in the new root, where no write can reach the real one."""
        new = self._root + real
        os.makedirs(new, exist_ok=True)
        if real in ("/proc", "/dev", self._scratch):
            return
        if real == "/sys":
            return _bind_read_only(real, new)
        if real not in self._split:
            try:
                return self._overlay(real, self._scratch)
            except OSError:  # as for a file system that overlays do not support
                if real in (self._places[0], *_ancestors(self._places[0])):
                    raise
                return _bind_read_only(real, new)
        for each in _entries(real):
            if each.is_dir(follow_symlinks=False):
                if os.access(each.path, os.X_OK):
                    self._add(each.path)
            elif _copy_if_small(each, target := self._root + each.path) is False:
                open(target, "ab").close()
                _bind_read_only(each.path, target)

    def _overlay(self, real: str, store: str) -> None:
        """Mounts an overlay of the folder `real` in the new root. Its writes land below `store`."""
        top = f"{store}/layers/{hashlib.sha256(os.fsencode(real)).hexdigest()[:16]}"
        is_new = not os.path.exists(top)  # it exists if this run had an earlier launcher
        for name in "upper", "work":
            os.makedirs(f"{top}/{name}", exist_ok=True)
        os.chmod(f"{top}/upper", stat.S_IMODE(os.stat(real).st_mode) | stat.S_IRWXU)
        shared = list(self._shared_folders(real)) if self._is_user and is_new else []
        for each in reversed(shared):  # a script may choose its newest checkpoint by these times
            os.makedirs(made := f"{top}/upper{each.removeprefix(real)}", exist_ok=True)
            os.utime(made, ns=(os.stat(each).st_atime_ns, os.stat(each).st_mtime_ns))
        # By descriptor, since a comma or a colon in a name would split the options.
        paths = real, f"{top}/upper", f"{top}/work"
        numbers = [os.open(each, os.O_PATH) for each in paths]
        options = "lowerdir={},upperdir={},workdir={}".format(
            *(f"/proc/self/fd/{n}" for n in numbers)
        )
        if self._is_user:
            options += ",userxattr"
        try:
            _mount("overlay", self._root + real, "overlay", 0, options)
        finally:
            for number in numbers:
                os.close(number)

    def _shared_folders(self, real: str) -> Iterator[str]:
        """Yields the folders below `real` that must be made in the upper layer beforehand.

        Those are the job's likely folders, and the writable ones below them that belong to another
        user or group, as a cluster's project folders do. In a user namespace, an overlay cannot
        copy such a folder up by itself.
        """
        queue = collections.deque(p for p in self._places if real in (p, *_ancestors(p)))
        yield from queue.copy()
        seen, ours = 0, (os.getuid(), os.getgid())
        while queue and seen < _COPIED_ENTRIES:
            entries = _entries(queue.popleft())
            seen += len(entries)
            for each in entries:
                with contextlib.suppress(FileNotFoundError):  # somebody has just removed it
                    if each.is_dir(follow_symlinks=False) and os.access(each.path, os.W_OK):
                        if each.path != self._scratch:
                            queue.append(each.path)
                        if (each.stat().st_uid, each.stat().st_gid) != ours:
                            yield each.path


def _copy_if_small(entry: os.DirEntry[str], target: str) -> bool:
    """Copies a symlink or a small writable file, unless an earlier start has left one there.

    Returns False for any other file, which the caller must then link to or mount.
    """
    try:
        if entry.is_symlink():
            if not os.path.lexists(target):
                os.symlink(os.readlink(entry), target)
            return True
        is_small = entry.is_file() and entry.stat().st_size <= _COPIED_BYTES
        if not (is_small and os.access(entry, os.W_OK)):
            return False
        if not os.path.lexists(target):
            shutil.copy2(entry, target)
    except OSError:  # it has gone, or cannot be read
        pass
    return True


def _copy_working_folder(root: str, scratch: str) -> None:
    """Copies the working folder to the same path below `root`.

    Symlinks stand in for large files, for a folder with too many files, such as a data set, and for
    everything outside of the working folder.
    """
    here = os.getcwd()
    os.makedirs(root + here)
    for above in _ancestors(here):
        for each in _entries(above):
            if not os.path.lexists(root + each.path):
                os.symlink(each.path, root + each.path)
    queue, room = collections.deque([here]), _COPIED_ENTRIES
    while queue:
        entries = _entries(folder := queue.popleft())
        if len(entries) > room and folder != here:
            os.rmdir(root + folder)
            os.symlink(folder, root + folder)
            continue
        room -= len(entries)
        for each in (each for each in entries if each.path not in (scratch, *_ancestors(scratch))):
            if each.is_dir(follow_symlinks=False):
                os.mkdir(root + each.path)
                queue.append(each.path)
            elif not _copy_if_small(each, root + each.path):
                os.symlink(each.path, root + each.path)


def _enter_copy(scratch: str) -> None:
    """Changes into the copy of the working folder, and has Landlock refuse writes elsewhere.

    Devices, /proc and /dev/shm stay writable. Raises `OSError` if Landlock is missing or too old,
    or if /dev/shm holds files that the job could damage.
    """
    version = _libc.syscall(*map(ctypes.c_long, (_LANDLOCK_CREATE, 0, 0, 1)))
    if version < 3:  # before that, it lets a file be truncated
        raise OSError(0, "this needs Linux 6.2 with Landlock")
    # Loaders and NCCL must write to /dev/shm, and Landlock cannot tell their files from others.
    for each in _entries(_SHM):
        is_at_risk = _entries(each.path) if each.is_dir() else os.access(each, os.W_OK)
        if is_at_risk and not _TRANSIENT.match(each.name):
            raise OSError(0, f"it cannot protect {each.path}, which you could move elsewhere")
    root, temporary = f"{scratch}/root", f"{scratch}/tmp"
    if not os.path.exists(root):
        _copy_working_folder(root, scratch)
        os.mkdir(temporary)
    os.chdir(root + os.getcwd())
    os.environ.update({name: f"{temporary}/.cache/{name}" for name in _CACHES})
    os.environ.update(TMPDIR=temporary, PWD=os.getcwd())
    rules = _call("syscall", _LANDLOCK_CREATE, struct.pack("Q", _ALL_WRITES), 8, 0)
    files = _WRITE_FILE | _TRUNCATE
    allowed = {scratch: _ALL_WRITES, "/dev": files, "/proc": files}
    allowed[_SHM] = files | _MAKE_FILE | _MAKE_SOCKET | _REMOVE_FILE
    for path, rights in allowed.items():
        rule = struct.pack("=Qi", rights, os.open(path, os.O_PATH))
        _call("syscall", _LANDLOCK_ADD, rules, 1, rule, 0)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _LANDLOCK_RESTRICT, rules, 0)


def main(kind: str, scratch: str, *command: str) -> None:
    """Sets up the fence and execs the command. Without one, it only tests that the fence works."""
    try:
        if kind == LAYERS:
            _Layers(scratch, _places(command)).enter()
        else:
            _enter_copy(scratch)
        _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # if the drill is killed
    except OSError as error:
        sys.exit(error.strerror)
    if command:
        os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
