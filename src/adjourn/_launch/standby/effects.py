"""Decides what a standby may do outside of its own process before it becomes a rank.

This runs in the standby, and in the processes that it forks. Each call that `audit.py` sees is
judged here just before it is made, whether the script or a library makes it. A read is allowed, and
recorded in the footprint. For a call that the running job could notice, the judge returns words
such as "writes to train.log", and the standby pauses.

Above `adjourn.standby()`, the user has asked for the set-up to run ahead. There the standby may
also make new files, take locks for a while, download and fork.
"""

import contextlib
import fcntl
import os
import socket
import tempfile
import termios
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import psutil

from adjourn._launch.standby import audit
from adjourn._launch.standby.footprint import (
    CONTENTS,
    LISTING,
    LOCK,
    MADE,
    STATUS,
    TEMPORARY,
    TIMES,
    Footprint,
)
from adjourn._os import debug, frames, internals, threads
from adjourn._os.threads import poll

Judge = Callable[..., None]

_LOCK_SECONDS = 20.0  # for a lock that another standby holds while it reads the same cache
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NEW_ONLY = os.O_CREAT | os.O_EXCL
_OWN_STREAMS = "/dev/null", "/dev/zero", "/dev/stdout", "/dev/stderr", "/proc/self/"
_FCNTL_LOCKS = {getattr(fcntl, name) for name in dir(fcntl) if "SETLK" in name}
# Functions of the C library, which a call through ctypes has to look up first.
_C_FUNCTIONS = frozenset(
    "open open64 openat fopen creat truncate unlink remove rename mkdir rmdir flock lockf bind "
    "connect fork system popen".split()
)

# Modules of the standard library whose calls are harmless: they load code or query the system.
_IMPORT_SYSTEM = "importlib._bootstrap", "importlib.metadata", "_frozen_importlib", "zipimport"
_READ_CODE = *_IMPORT_SYSTEM, "linecache", "inspect"
_ASK_THE_SYSTEM = "ctypes.util", "platform"  # they run `ldconfig -p` and `uname -p`

# The functions that return a path's times to their caller.
_GIVE_TIMES = "stat", "lstat", "getmtime", "getctime"

# A request through these packages is a download, unless a client of some service is making it.
_HTTP_CLIENTS = {"urllib", "requests", "httpx", "huggingface_hub"}
_SERVICES = {"google", "azure", "fsspec", "wandb", "mlflow", "comet_ml", "clearml", "neptune"}
_UPLOADS = {"post", "put", "patch", "delete"}


class _Pause(Exception):
    """Raised by a judge if the call must wait. Its text says what the call would do."""


class _Call:
    """The origin of an audited call, from the stack up to the first frame outside the stdlib.

    `modules` are the modules of the standard library that the call has passed through. `function`
    is the outermost of their functions, or "" if the built-in was called directly. `owner` says
    whose code has made the call.
    """

    def __init__(self, frame: FrameType) -> None:
        self.frame, self.modules, self.function, self.owner = frame, list[str](), "", frames.PYTHON
        for each in frames.outwards(frame):
            code = each.f_code
            self.owner = frames.owner_of(code.co_filename)
            if self.owner != frames.PYTHON or internals.runs_module_body(code):
                break
            self.modules.append(str(each.f_globals.get("__name__")))
            self.function = code.co_name  # in the end, the one that was called from outside
            if self.modules[-1].startswith(_READ_CODE):  # most calls are these, and need no judge
                break

    def is_from(self, *modules: str) -> bool:
        """True if the call went through a stdlib module whose name begins with one of these."""
        return any(name.startswith(modules) for name in self.modules)


def _absolute(path: Any, folder: int | None = None) -> str:
    """Returns an absolute path for a path or a descriptor. `folder` is the call's `dir_fd`."""
    if isinstance(path, int):
        return audit.path_of(path)
    name = os.fsdecode("." if path is None else path)
    if not os.path.isabs(name):
        name = os.path.join(
            os.getcwd() if folder is None or folder < 0 else _absolute(folder), name
        )
    return name if ".." in name.split("/") else os.path.normpath(name)  # `link/..` is not `.`


def shown(path: str) -> str:
    """Returns a path for a message: relative to the working directory if that is shorter."""
    return min(path, os.path.relpath(path), key=len) if os.path.isabs(path) else path


def _is_in_temporary_folder(path: str) -> bool:
    folders = tempfile.tempdir, *map(os.environ.get, ("TMPDIR", "TEMP", "TMP")), "/tmp"
    return os.path.dirname(path) in {_absolute(each) for each in folders if each}


def _is_empty(path: str) -> bool:
    return os.path.isfile(path) and not os.path.getsize(path)


class Effects:
    """Judges the audited calls of one standby, and records what they use in its footprint.

    `events` are the names of the audit events that `judge` accepts.
    """

    def __init__(self, footprint: Footprint, runs_set_up: bool, avoided: Collection[str]) -> None:
        """`runs_set_up` is true if the standby is on its way to `adjourn.standby()`.

        `avoided` are the paths and addresses because of which earlier standbys had to be replaced.
        This one pauses before it uses them.
        """
        self._footprint, self._runs_set_up, self._avoided = footprint, runs_set_up, set(avoided)
        self._pid = os.getpid()
        self._locked: set[str] = set()
        self._open_at_start = audit.open_files()
        self._connections: dict[int, tuple[int, str]] = {}  # inode and address, by descriptor
        self._busy: set[int] = set()  # the threads that are in our own code
        self._judges = self._judges_by_event()
        self.events = frozenset(self._judges)

    def _judges_by_event(self) -> dict[str, Judge]:
        """Returns each event's judge, which takes a `_Call` and the event's arguments.

        A judge returns if the call may be made, and raises `_Pause` if not.
        """

        def as_called(judge: Judge) -> Judge:
            return lambda call, args, kwargs: judge(call, *args, **kwargs)

        def changing(verb: str) -> Judge:
            return lambda call, path, *_: self._change(verb, _absolute(path))

        judges: dict[str, Judge] = {
            "open": lambda call, path, _, flags: self._open(call, path, flags),
            "adjourn.open": as_called(self._open),
            "adjourn.shm_open": lambda call, a, _: self._open(call, f"/dev/shm/{a[0]}", a[1]),
            "sqlite3.connect": self._open_database,
            audit.NATIVE_READ: lambda call, path: self._open(call, path, os.O_RDONLY),
            audit.NATIVE_WRITE: lambda call, path: self._open(call, path, os.O_RDWR | os.O_CREAT),
            audit.NATIVE_OPENED: lambda call: self._rely_on_open_files(),
            "adjourn.stat adjourn.lstat adjourn.access adjourn.readlink": as_called(self._look_at),
            "os.listdir": lambda call, path: self._rely_on(LISTING, _absolute(path)),
            "os.scandir": self._scan,
            "os.mkdir": lambda call, path, _, folder: self._make(call, path, dir_fd=folder),
            "os.symlink": lambda call, _, path, folder: self._make(call, path, dir_fd=folder),
            "adjourn.mkfifo adjourn.mknod": as_called(self._make),
            "os.link": self._link,
            "os.rename": self._rename,
            "os.remove os.rmdir": self._remove,
            "os.truncate": changing("truncates"),
            "os.chmod os.chown os.utime": self._touch,
            "os.setxattr os.removexattr": changing("changes"),
            "fcntl.flock": self._flock,
            "fcntl.fcntl": self._fcntl,
            "fcntl.lockf os.lockf": self._lock_range,
            "socket.bind": self._bind,
            "socket.connect socket.sendto socket.sendmsg": self._connect,
            "urllib.Request": self._request,
            "subprocess.Popen os.system os.posix_spawn os.exec": self._start_program,
            "adjourn.fork_exec": lambda call, args, _: self._start_program(call, args[0][0]),
            "os.fork os.forkpty": self._fork,
            "os.kill os.killpg": self._kill,
            "ctypes.dlsym": self._look_up,
        }
        return {event: judge for events, judge in judges.items() for event in events.split()}

    def judge(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> str | None:
        """Returns None if the call may be made now, or else words for what it would do."""
        if threads.own_id() in self._busy:
            return None
        with self._unwatched():
            try:
                call = _Call(frame)
                if call.owner != frames.OURS and not call.is_from(*_READ_CODE):
                    self._judges[event](call, *arguments)
            except _Pause as pause:
                return str(pause)
            except Exception:  # an error of ours must not be raised in the script
                debug.log("cannot judge %s", event, exc_info=True)
                return f"calls {event.rpartition('.')[2]}"
        return None

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        """Turns off judging in this thread, since our own file calls raise audit events too."""
        self._busy.add(threads.own_id())
        try:
            yield
        finally:
            self._busy.discard(threads.own_id())

    # Reads

    def _rely_on(self, kind: str, path: str) -> None:
        """Records a read in the footprint, or pauses if the path is one to avoid."""
        if path in self._avoided:
            raise _Pause(f"depends on {shown(path)}, which changes while the job runs")
        self._footprint.rely_on(kind, path)

    def _look_at(self, call: _Call, path: Any, *_: Any, dir_fd: Any = None, **__: Any) -> None:
        """Judges `os.stat` and its like, and records the path's times only if the caller gets them.

        `os.path.isdir` does not tell the script a folder's times, but `os.stat` does.
        """
        gives_times = not call.function or call.function in _GIVE_TIMES
        if not isinstance(path, int):  # a descriptor's file was recorded when it was opened
            self._rely_on(TIMES if gives_times else STATUS, _absolute(path, dir_fd))

    def _scan(self, call: _Call, path: Any) -> None:
        self._rely_on(LISTING, folder := _absolute(path))
        # The script gets the entries themselves, whose `stat` we would not see.
        if not call.function and os.path.isdir(folder) and not frames.installed_name(folder):
            for name in os.listdir(folder):
                self._rely_on(TIMES, os.path.join(folder, name))

    def _rely_on_open_files(self) -> None:
        """Records the files opened since the start, which catches those that native code opened."""
        for path in audit.open_files() - self._open_at_start - {os.environ.get(debug.VARIABLE)}:
            self._footprint.rely_on_opened(path)

    # Changes to files

    def _change(self, verb: str, path: str) -> None:
        """Judges a change to an existing path, which is allowed only if the standby owns it."""
        self._footprint.read_journal()
        if not os.path.lexists(path):  # so the call is going to fail
            self._rely_on(STATUS, path)
        elif not self._footprint.owns(path):
            raise _Pause(f"{verb} {shown(path)}")

    def _make(self, call: _Call, path: Any, *_: Any, dir_fd: Any = None, **__: Any) -> None:
        """Judges a call that creates a path, and that fails without effect if the path exists.

        Temporary files and the compiler's cache folder are allowed. Anything else outside of the
        standby's own paths is allowed only above `adjourn.standby()`.
        """
        path = _absolute(path, dir_fd)
        is_temporary = _is_in_temporary_folder(path)
        is_compilers = path == os.environ.get("TORCHINDUCTOR_CACHE_DIR") or (
            is_temporary and os.path.basename(path).startswith("torchinductor_")
        )
        if os.path.lexists(path) or not os.path.isdir(os.path.dirname(path)):
            self._rely_on(STATUS, path)
        elif is_temporary and call.is_from("tempfile"):  # nobody else knows its random name
            self._footprint.own(path, TEMPORARY)
        elif not (is_compilers or self._footprint.owns(path)):
            if not self._runs_set_up or path in self._avoided:
                raise _Pause(f"creates {shown(path)}")
            self._footprint.own(path, MADE)

    def _open(
        self, call: _Call, path: Any, flags: int, *_: Any, dir_fd: Any = None, **__: Any
    ) -> None:
        """Judges an `open` by its flags, as a read, a creation or a write."""
        if isinstance(path, int):
            return
        path = _absolute(path, dir_fd)
        if not flags & _WRITE_FLAGS:
            return self._rely_on(CONTENTS, path)
        if path.startswith(_OWN_STREAMS) or os.path.isdir(path):  # the second is for O_TMPFILE
            return
        if os.path.islink(path) and flags & _NEW_ONLY != _NEW_ONLY:
            path = os.path.realpath(path)
        if flags & _NEW_ONLY == _NEW_ONLY or (flags & os.O_CREAT and not os.path.exists(path)):
            return self._make(call, path)
        is_lock = path.endswith(("lock", ".lck")) and _is_empty(path) and path not in self._avoided
        if not (self._runs_set_up and is_lock):
            self._change("writes to", path)

    def _open_database(self, call: _Call, name: Any) -> None:
        if os.fsdecode(name) not in ("", ":memory:"):
            path = os.fsdecode(name).removeprefix("file:").partition("?")[0]
            flags = os.O_RDONLY if "mode=ro" in os.fsdecode(name) else os.O_RDWR | os.O_CREAT
            self._rely_on(STATUS, _absolute(f"{path}-wal"))
            self._open(call, path, flags)

    def _touch(self, call: _Call, path: Any, *rest: Any) -> None:
        """Judges a change of mode, owner or times. Above `standby()`, an empty file is exempt.

        Caches set the times and the mode of their empty lock files and markers at each use.
        """
        path = _absolute(path, rest[-1])
        if not (self._runs_set_up and _is_empty(path)):
            self._change("changes", path)

    def _remove(self, call: _Call, path: Any, folder: int) -> None:
        self._change("removes", path := _absolute(path, folder))
        self._footprint.move(path, None)

    def _link(self, call: _Call, source: Any, path: Any, *folders: int) -> None:
        self._change("links to", _absolute(source, folders[0]))
        self._make(call, path, dir_fd=folders[1])

    def _rename(self, call: _Call, source: Any, target: Any, *folders: int) -> None:
        source, target = _absolute(source, folders[0]), _absolute(target, folders[1])
        self._change("moves", source)
        if os.path.lexists(target):
            self._change("replaces", target)
        else:
            self._make(call, target)
        self._footprint.move(source, target)

    # Locks

    def _flock(self, call: _Call, descriptor: int, how: int) -> None:
        """Judges `flock`. Above `adjourn.standby()`, it waits for the lock and takes it itself.

        So the script's own call succeeds, and never sees that the running job held the lock.
        """
        path = _absolute(descriptor)
        if how & fcntl.LOCK_UN or self._footprint.is_temporary(path):
            return

        def is_taken() -> bool:
            try:
                fcntl.flock(descriptor, how | fcntl.LOCK_NB)
            except OSError as error:  # the script's own call will raise any other error
                return not isinstance(error, BlockingIOError)
            return True

        if not (self._runs_set_up and path not in self._avoided and poll(is_taken, _LOCK_SECONDS)):
            raise _Pause(f"locks {shown(path)}")
        self._locked.add(path)
        if _is_empty(path):
            self._footprint.own(path, LOCK)

    def _fcntl(self, call: _Call, descriptor: int, command: int, *_: Any) -> None:
        if command in _FCNTL_LOCKS:
            self._lock_range(call, descriptor)

    def _lock_range(self, call: _Call, descriptor: int, *_: Any) -> None:
        """Judges a POSIX record lock, which is allowed only on the standby's temporary files.

        Such a lock would be lost as soon as the footprint opened and closed the file.
        """
        if not self._footprint.is_temporary(path := _absolute(descriptor)):
            raise _Pause(f"locks {shown(path)}")

    # The network

    def _bind(self, call: _Call, connection: socket.socket, address: Any) -> None:
        """Judges `bind`. It allows port 0 on loopback, and Unix sockets in the standby's folders.

        A free port of the kernel's choice takes nothing from the job, and urllib3 binds one.
        """
        if isinstance(address, tuple):
            if address[1] or address[0] not in ("127.0.0.1", "::1", "localhost"):
                raise _Pause(f"binds port {address[1]}")
        elif not self._footprint.owns(os.path.dirname(_absolute(address))):
            raise _Pause(f"binds the socket {os.fsdecode(address)!r}")

    def _connect(self, call: _Call, connection: socket.socket, address: Any) -> None:
        """Judges a connection. It allows the standby's own sockets, and downloads in the set-up."""
        if address is None:  # it is connected already
            return
        is_remote = isinstance(address, tuple)
        name = f"port {address[1]}" if is_remote else os.fsdecode(address)
        if not is_remote and self._footprint.owns(name):
            return
        if not (self._runs_set_up and is_remote and _is_download(call)) or name in self._avoided:
            raise _Pause(f"connects to {name}")
        self._connections[connection.fileno()] = os.fstat(connection.fileno()).st_ino, name

    def _request(self, call: _Call, url: str, data: Any, headers: Any, method: str) -> None:
        if method not in ("GET", "HEAD"):
            raise _Pause(f"sends a {method} request")

    # Processes

    def _start_program(self, call: _Call, program: Any, *_: Any) -> None:
        """Pauses before another program runs, since nothing that it does can be seen from here."""
        if not call.is_from(*_ASK_THE_SYSTEM):
            raise _Pause(f"runs {os.path.basename(os.fsdecode(program).split()[0])}")

    def _fork(self, call: _Call) -> None:
        if not self._runs_set_up:
            raise _Pause("starts a process")

    def _kill(self, call: _Call, pid: int, number: int) -> None:
        """Pauses before a signal to a process other than this one or the standby's children."""
        children = psutil.Process(self._pid).children(recursive=True)  # with those that have exited
        is_own = pid in (os.getpid(), *(each.pid for each in children))
        if number and not is_own and (pid <= 0 or psutil.pid_exists(pid)):
            raise _Pause(f"signals process {pid}")

    def _look_up(self, call: _Call, library: Any, name: Any) -> None:
        """Pauses when ctypes looks up a C function that could use files, sockets or processes."""
        if name in _C_FUNCTIONS:
            raise _Pause(f"calls the C library's {name}")

    # At the pause

    def unfinished(self) -> list[str]:
        """Returns the paths of the locks that are held, and the addresses of unfinished downloads.

        The standby cannot pause with those: the job may need the lock, and the server would hang
        up. This also records the files that are open in the footprint.
        """
        with self._unwatched():
            locks = [
                path
                for path, is_exclusive in audit.held_locks()
                if (is_exclusive or path in self._locked) and not self._footprint.is_temporary(path)
            ]
            self._rely_on_open_files()
            connections = self._connections.items()
            return locks + [name for fd, (inode, name) in connections if _has_data(fd, inode)]

    def on_fork(self) -> None:
        self._busy.clear()  # a new thread may get the id of one of the parent's


def _is_download(call: _Call) -> bool:
    """True if the stack shows an HTTP client, and neither an upload nor a service's own client."""
    stack = [
        (str(each.f_globals.get("__name__")).partition(".")[0], each.f_code.co_name)
        for each in frames.outwards(call.frame)
    ]
    clients = {function for package, function in stack if package in _HTTP_CLIENTS}
    packages = {package for package, _ in stack}
    is_service = bool(packages & _SERVICES) and "huggingface_hub" not in packages
    return bool(clients) and not (clients & _UPLOADS or is_service)


def _has_data(descriptor: int, inode: int) -> bool:
    """True if that socket is still open, with an answer that the script has not read to its end."""
    try:
        if os.fstat(descriptor).st_ino != inode:
            return False
        return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    except OSError:
        return False
