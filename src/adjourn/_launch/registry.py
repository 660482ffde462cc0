"""Records this user's jobs on this machine, with proof of which processes belong to each.

The launcher registers its job here. The launcher and the keeper look up the job's processes to end
them, and `adjourn status` and `adjourn reap` read the records of all jobs.

A job has a private folder with a record, a control socket, and a lock that its launcher holds. Its
processes carry the folder's random name as a mark: in `ADJOURN_JOB` if they were started by exec,
and as an open descriptor if they were forked. No pid is ever trusted on its own.
"""

import collections
import contextlib
import fcntl
import glob
import os
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from adjourn._control.variables import JOB_VARIABLE, STACK_FILE_PREFIX
from adjourn._model import codec
from adjourn._model.cause import UsageError
from adjourn._os import files, nvml, processes
from adjourn._os.processes import Process

FORMAT = 1
_VARIABLE = "ADJOURN_RUNTIME_DIR"
_RECORD, _LOCK, _MARK, _STANDBYS, _SPARE = "job.json", "lock", "member", "standbys", "spare"

_started = time.time()
_held: list[int] = []  # the launcher's locks


@dataclass(frozen=True)
class JobRecord:
    """The contents of a job's `job.json`."""

    format: int
    launcher: Process
    command: tuple[str, ...]
    started: float


@dataclass(frozen=True)
class StandbyRecord:
    """One standby, as the launcher lists it in the job's folder for other processes to read."""

    process: Process
    rank: int
    is_ready: bool
    location: str  # the line at which it has paused


def root() -> str:
    """Returns the private folder for this user's new jobs, and creates it if needed.

    That is `ADJOURN_RUNTIME_DIR`, or else /tmp/adjourn-UID. Anyone can take that name first. It
    then gets a random suffix, which nobody can foresee.
    """
    processes.require_own_proc()
    if path := os.environ.get(_VARIABLE):
        _make_private(path)
        return os.path.realpath(path)
    usual = _usual_root()
    with contextlib.suppress(UsageError):  # it is taken
        _make_private(usual)
        return usual
    path = next(iter(_suffixed_roots()), f"{usual}.{uuid.uuid4().hex[:16]}")
    _make_private(path)
    return path


def _usual_root() -> str:
    """Returns /tmp/adjourn-UID, or the same name among the temporary files if /tmp is read-only.

    TMPDIR and XDG_RUNTIME_DIR do not come first, since a job and a login shell often disagree about
    them.
    """
    base = os.path.realpath("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir())
    path = os.path.join(base, f"adjourn-{os.getuid()}")
    # Every user who is root in a user namespace would otherwise claim the same folder.
    return path if _is_private(path) else os.path.join(base, f"adjourn-{_uid_outside()}")


def _suffixed_roots() -> list[str]:
    """Returns the folders with a suffix that `root` has made, and none of another user's.

    There can be several, if two jobs have started at once.
    """
    return sorted(filter(_is_private, glob.glob(f"{glob.escape(_usual_root())}.*")))


def _uid_outside() -> int:
    """Returns this user's id outside of the current user namespace."""
    uid = os.getuid()
    with contextlib.suppress(OSError), open("/proc/self/uid_map") as file:  # absent outside Linux
        for inner, outer, count in (map(int, line.split()) for line in file):
            if inner <= uid < inner + count:
                return outer + uid - inner
    return uid


def _is_private(path: str) -> bool:
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077


def _make_private(path: str) -> None:
    """Creates the folder if needed. Raises `UsageError` unless only this user can use it."""
    advice = "Set ADJOURN_RUNTIME_DIR to a folder that only you can use."
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {path}: {error.strerror}. {advice}") from None
    if not _is_private(path):
        raise UsageError(f"{path} is not private to you. {advice}")


def create() -> str:
    """Registers the calling process as the launcher of a new job, and returns the job's folder."""
    folder = os.path.join(root(), uuid.uuid4().hex[:16])
    try:
        _write_job_files(folder)
    except OSError as error:
        remove(folder)
        raise UsageError(
            f"cannot write in {root()}: {error.strerror}. Set ADJOURN_RUNTIME_DIR."
        ) from None
    return folder


def _write_job_files(folder: str) -> None:
    """Creates the job's folder, takes its locks anew, and writes its record."""
    me = Process.find(os.getpid())
    assert me
    os.makedirs(folder, 0o700, exist_ok=True)
    while _held:
        os.close(_held.pop())
    # The folder's `flock` keeps cleaners of /tmp away. The file's `lockf` shows that the launcher
    # is alive, since forked children do not inherit that kind of lock.
    _held.append(os.open(folder, os.O_RDONLY))
    fcntl.flock(_held[-1], fcntl.LOCK_SH)
    _held.append(os.open(os.path.join(folder, _LOCK), os.O_RDWR | os.O_CREAT, 0o600))
    fcntl.lockf(_held[-1], fcntl.LOCK_EX)
    record = JobRecord(FORMAT, me, tuple(sys.argv[1:]), _started)
    files.write_atomically(os.path.join(folder, _RECORD), codec.encode(record))


def restore(folder: str) -> None:
    """Recreates the job's record and lock if a cleaner of temporary files has removed them."""
    if not all(os.path.exists(os.path.join(folder, name)) for name in (_RECORD, _LOCK)):
        _make_private(os.path.dirname(folder))
        _write_job_files(folder)


def remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def remove_stack_files(folder: str) -> None:
    """Removes the file that each rank has made for its stack dumps. Called between attempts."""
    with contextlib.suppress(OSError):  # a cleaner of temporary files is at work there too
        for path in Path(folder).glob(f"{STACK_FILE_PREFIX}*"):
            path.unlink()


def mark_as_member(folder: str) -> None:
    """Marks this process and its forks as part of the job, by a descriptor that is left open."""
    os.open(os.path.join(folder, _MARK), os.O_RDONLY | os.O_CREAT, 0o600)


def mark_as_spare(folder: str, is_spare: bool) -> None:
    """Records for `adjourn status` whether this node is a spare."""
    with contextlib.suppress(OSError):  # only `adjourn status` would miss it
        path = Path(folder, _SPARE)
        path.touch() if is_spare else path.unlink()


def is_spare(folder: str) -> bool:
    return Path(folder, _SPARE).exists()


def folders() -> list[str]:
    """Returns the folders of all of this user's jobs, running or dead."""
    roots = {root(), *(() if os.environ.get(_VARIABLE) else _suffixed_roots())}
    entries = (entry for each in roots for entry in os.scandir(each))
    return sorted(entry.path for entry in entries if entry.is_dir(follow_symlinks=False))


def read(folder: str) -> JobRecord | None:
    """Returns a job's record, or None if it is missing or damaged."""
    try:
        with open(os.path.join(folder, _RECORD), "rb") as file:
            return codec.decode(JobRecord, file.read(codec.MAX_RECORD_BYTES + 1))
    except OSError:
        return None


def write_standbys(folder: str, standbys: Iterable[StandbyRecord]) -> None:
    with contextlib.suppress(OSError):  # only `adjourn status` would miss them
        text = "".join(f"{codec.encode(standby)}\n" for standby in standbys)
        files.write_atomically(os.path.join(folder, _STANDBYS), text)


def read_standbys(folder: str) -> list[StandbyRecord]:
    """Returns the job's listed standbys that are still alive."""
    try:
        with open(os.path.join(folder, _STANDBYS), "rb") as file:
            found = [codec.decode(StandbyRecord, line) for line in file]
    except OSError:
        return []
    return [standby for standby in found if standby and standby.process.is_alive()]


def is_locked(folder: str) -> bool:
    """True if a launcher holds the job's lock, or if the lock cannot be tested.

    Unlike a pid, the lock also shows a launcher in another container.
    """
    try:
        with open(os.path.join(folder, _LOCK), "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return False


def _marks(process: psutil.Process) -> set[str | None]:
    """Returns the job folders that a process's environment and open descriptors name."""
    marks = {process.environ().get(JOB_VARIABLE)}
    for entry in os.scandir(f"/proc/{process.pid}/fd") if processes.LINUX else ():
        with contextlib.suppress(OSError):  # it has been closed since
            folder, name = os.path.split(os.readlink(entry.path).removesuffix(" (deleted)"))
            if name == _MARK:
                marks.add(folder)
    return marks


def is_marked(folder: str, process: Process) -> bool:
    """True if the process is alive and itself carries the mark of the job in `folder`."""
    try:
        return folder in _marks(psutil.Process(process.pid)) and process.is_alive()
    except (psutil.Error, OSError):
        return False


def members_of_each(folders: list[str]) -> dict[str, list[Process]]:
    """Returns, for each job, this user's processes that carry its mark, and their descendants.

    The calling process is left out.
    """
    marks: dict[Process, set[str | None]] = {}
    children: dict[int, list[Process]] = collections.defaultdict(list)
    for pid in psutil.pids() if folders else ():
        with contextlib.suppress(psutil.Error, OSError):  # it has exited, or is not ours to read
            # The identity is taken first. If the pid is reused while we read its marks, that
            # identity is no longer alive, and is dropped below.
            identity, process = Process.find(pid), psutil.Process(pid)
            if identity and pid != os.getpid() and process.uids().real == os.getuid():
                children[process.ppid()].append(identity)
                marks[identity] = _marks(process)

    def family(folder: str) -> list[Process]:
        found = [process for process in marks if folder in marks[process]]
        for parent in found:
            found += [c for c in children[parent.pid] if c.start >= parent.start and c not in found]
        return sorted(filter(Process.is_alive, found), key=lambda process: process.pid)

    return {folder: family(folder) for folder in folders}


def still_there(folder: str, known: set[Process]) -> list[Process]:
    """Returns the job's living processes, and adds them to `known`.

    Pass the same `known` to repeated calls: a child without the mark cannot be traced to the job
    once its parent has exited.
    """
    known.update(members_of_each([folder])[folder])
    return [process for process in known if process.is_alive()]


@dataclass(frozen=True)
class ListedProcess:
    """One process of a job, as `adjourn status` and `adjourn reap` show it. Sizes are in bytes."""

    process: Process
    name: str
    memory: int
    gpu_memory: int | None  # None unless NVML lists it; in a container it may list the host's pids
    standby: StandbyRecord | None


@dataclass(frozen=True)
class ListedJob:
    """One job with its processes. `alive` says whether its launcher still runs."""

    folder: str
    record: JobRecord | None  # None if it cannot be read
    alive: bool
    members: tuple[ListedProcess, ...]


def _listed_process(
    process: Process, gpu: dict[int, int], standby: StandbyRecord | None
) -> ListedProcess:
    name, memory = "?", 0
    with contextlib.suppress(psutil.Error):  # it has exited
        details = psutil.Process(process.pid)
        name, memory = details.name(), details.memory_info().rss
    return ListedProcess(process, name, memory, gpu.get(process.pid), standby)


def is_alive(folder: str, record: JobRecord | None) -> bool:
    """True if the job's launcher still runs, going by its lock or by its recorded process."""
    return is_locked(folder) or (record is not None and record.launcher.is_alive())


def find_jobs() -> list[ListedJob]:
    """Returns all of this user's jobs on this machine, running or dead, oldest first."""
    jobs = folders()
    gpu = nvml.memory_by_pid() if jobs else {}
    entries = []
    for folder, members in members_of_each(jobs).items():
        record = read(folder)
        standbys = {each.process: each for each in read_standbys(folder)}
        found = tuple(_listed_process(process, gpu, standbys.get(process)) for process in members)
        entries.append(ListedJob(folder, record, is_alive(folder, record), found))
    return sorted(entries, key=lambda entry: entry.record.started if entry.record else 0)
