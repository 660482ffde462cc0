"""Identifies processes by pid and start time, looks at their ancestors, and ends whole trees.

The kernel reuses pids, so a bare pid could lead us to kill a stranger. The launcher, the keeper and
the commands therefore refer to each process by a `Process`. The last two functions let a rank find
out what has started it.
"""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from adjourn._model.cause import UsageError
from adjourn._os.threads import never, poll, signal_thread

LINUX = sys.platform == "linux"
_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 10.0

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "fish", "csh", "tcsh"}


def require_own_proc() -> None:
    """Raises UsageError unless /proc belongs to this pid namespace.

    We know processes from /proc. Under another namespace's, each pid would name a stranger.
    """
    if LINUX and os.path.realpath("/proc/self") != f"/proc/{os.getpid()}":
        raise UsageError(
            "/proc is missing or belongs to another pid namespace, so adjourn cannot tell its own "
            "processes from others. Mount this namespace's, as `unshare --mount-proc` does."
        )


def _state_and_start(pid: int) -> tuple[bool, int] | None:
    """Returns whether the process still runs and when it started, or None if there is none.

    On Linux, no change of the system's clock moves that start time.
    """
    try:
        if not LINUX:
            process = psutil.Process(pid)
            return process.status() != psutil.STATUS_ZOMBIE, int(process.create_time() * 1000)
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        state, threads, start = fields[0], int(fields[17]), int(fields[19])
        # The first thread is a zombie while the others still hold the memory and the GPU.
        return state not in (b"Z", b"X") or threads > 1, start
    except (OSError, IndexError, ValueError, psutil.Error):
        return None


@dataclass(frozen=True)
class Process:
    """One process. Its start time tells it from any later process with the same pid."""

    pid: int
    start: int

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        found = _state_and_start(pid)
        return cls(pid, found[1]) if found else None

    def is_alive(self) -> bool:
        return _state_and_start(self.pid) == (True, self.start)

    def send(self, number: int) -> None:
        """Signals this process, and never another that has been given its pid."""
        try:
            handle = os.pidfd_open(self.pid)
        except (AttributeError, OSError):
            handle = None
        with contextlib.suppress(ProcessLookupError, PermissionError):  # gone, or setuid
            if not self.is_alive():
                pass
            elif handle is None:
                os.kill(self.pid, number)
            else:
                signal.pidfd_send_signal(handle, number)
        if handle is not None:
            os.close(handle)

    def send_to_main_thread(self, number: int) -> None:
        """Signals the process's main thread.

        As a rule `send` reaches that thread too, but in a stopped process it may reach any.
        """
        if self.is_alive() and not signal_thread(self.pid, number, self.pid):
            self.send(number)

    def is_dumping_core(self) -> bool:
        try:
            with open(f"/proc/{self.pid}/status", "rb") as file:
                return b"CoreDumping:\t1\n" in file
        except OSError:
            return False

    def name(self) -> str:
        try:
            return psutil.Process(self.pid).name()
        except psutil.Error:
            return ""

    def state(self) -> str:
        """Returns the letter that `ps` shows, or "" where we cannot tell."""
        try:
            with open(f"/proc/{self.pid}/stat", "rb") as file:
                return file.read().rpartition(b") ")[2][:1].decode()
        except OSError:
            return ""

    def catches(self, number: int) -> bool | None:
        """Whether it handles or ignores the signal. None on gVisor and macOS, which do not tell."""
        try:
            with open(f"/proc/{self.pid}/status", "rb") as file:
                masks = [line.split()[1] for line in file if line[:6] in (b"SigCgt", b"SigIgn")]
        except OSError:
            return None
        return any(int(mask, 16) >> (number - 1) & 1 for mask in masks) if masks else None


def descendants(pid: int) -> list[Process]:
    try:
        children = psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []
    found = (Process.find(child.pid) for child in children)
    return [process for process in found if process and process.is_alive()]


def descends_from(process: Process, ancestor: Process) -> bool:
    try:
        parents = psutil.Process(process.pid).parents()
    except psutil.Error:
        return False
    is_below = any(parent.pid == ancestor.pid for parent in parents)
    return is_below and process.is_alive() and ancestor.is_alive()


def adopt_orphans() -> None:
    """Makes orphaned descendants our children, so that `setsid` hides none of them."""
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def end_all(
    find: Callable[[], Iterable[Process]], grace: float, is_cancelled: Callable[[], object] = never
) -> list[Process]:
    """Sends SIGTERM to all that `find` returns, and SIGKILL after `grace`. Returns the survivors.

    `find` is called again and again, because a dying process may leave new ones. `is_cancelled`
    cuts the grace short.
    """
    asked: set[Process] = set()

    def ask() -> bool:
        found = set(find())
        for process in found - asked:
            process.send(signal.SIGTERM)
            process.send(signal.SIGCONT)
        asked.update(found)
        return not found

    def kill() -> bool:
        found = list(find())
        for process in found:
            process.send(signal.SIGKILL)
        return not found

    if grace > 0:
        poll(lambda: ask() or is_cancelled(), grace)
        if not asked:
            return []
    return [] if poll(kill, _KILL_SECONDS) else list(find())


def reap() -> list[tuple[int, int]]:
    """Reaps the children that have ended. Returns each one's pid, and status or negated signal."""
    ended = []
    with contextlib.suppress(ChildProcessError):  # no child is left
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((child[0], os.waitstatus_to_exitcode(child[1])))
    return ended


class Ancestor(NamedTuple):
    """A process above this one, with its command line."""

    pid: int
    command: list[str]


def setter_of(variable: str) -> Ancestor | None:
    """Returns the process that put `variable` in our environment, above any that passed it on."""
    try:
        below = psutil.Process()
        if variable not in below.environ():
            return None
        for parent in below.parents():
            if parent.environ().get(variable) != os.environ.get(variable):
                return Ancestor(parent.pid, parent.cmdline())
    except psutil.Error:  # it has exited, or is another user's
        pass
    return None


def is_interactive_shell(pid: str | None) -> bool:
    """Whether this process is a shell that was given neither a script nor a command."""
    try:
        program, *arguments = psutil.Process(int(pid or "")).cmdline()
    except (psutil.Error, ValueError):
        return False
    is_shell = os.path.basename(program).lstrip("-") in _SHELLS
    return is_shell and all(word.startswith("-") for word in arguments)
