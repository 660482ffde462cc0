"""Reads how much memory is left on the machine, in cgroups and in /dev/shm, and the OOM kills.

With the first part, the launcher and `keep()` see whether there is room for standbys and for copies
of the state. The part from `Usage` on lets the launcher tell whether a rank has died for lack of
memory. Both versions of cgroups are understood, and all sizes are in bytes.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from adjourn._os.processes import Process

_FIRST_TO_BE_KILLED = "1000"

SHARED_MEMORY = "/dev/shm"

# The files of cgroup v2 and v1.
_EVENT_FILES = "memory.events", "memory.oom_control"
_LIMIT_FILES = "memory.max", "memory.limit_in_bytes"
_PEAK_FILES = "memory.peak", "memory.max_usage_in_bytes"


@dataclass(frozen=True)
class Limit:
    """One bound on this process's memory, by the machine or by a cgroup, and what is left of it."""

    total: int
    available: int


def limits(root: Path = Path("/")) -> list[Limit]:
    """Returns the machine's limit, and each lower one that a cgroup puts on this process."""
    machine = psutil.virtual_memory()
    found = [Limit(machine.total, machine.available)]
    for folder in cgroups(root):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with contextlib.suppress(OSError, ValueError):  # the other cgroup version, or "max"
                if (total := int((folder / limit).read_text())) < machine.total:
                    used = int((folder / usage).read_text()) - _page_cache(folder, prefix)
                    found.append(Limit(total, total - used))
    return found


def cgroups(root: Path, pid: int | str = "self") -> Iterator[Path]:
    """Yields the folders of a process's memory cgroup and of its ancestors, innermost first.

    A container sees its own cgroup as the top one, so some of these folders may not exist.
    """
    try:
        lines = (root / f"proc/{pid}/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers in ("", "memory"):  # version 2, version 1
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _page_cache(folder: Path, prefix: str) -> int:
    """Returns a cgroup's page cache, which counts as used but is given up before any OOM kill."""
    counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return sum(int(counters.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def private_bytes(process: Process) -> int:
    """Returns a process's resident bytes, without those of libraries and other mapped files."""
    try:
        found = psutil.Process(process.pid).memory_info()
    except psutil.Error:
        return 0
    return int(found.rss - getattr(found, "shared", 0))


def kill_first(process: Process) -> None:
    """Has the kernel choose this process first if memory runs out."""
    with contextlib.suppress(OSError):  # it has exited, or this is not Linux
        if process.is_alive():
            _oom_score_path(process.pid).write_text(_FIRST_TO_BE_KILLED)


def undo_kill_first(process: Process) -> None:
    """Gives the process our own OOM score again, unless it has set another one itself."""
    with contextlib.suppress(OSError):  # it has exited, or this is not Linux
        if (
            process.is_alive()
            and _oom_score_path(process.pid).read_text().strip() == _FIRST_TO_BE_KILLED
        ):
            _oom_score_path(process.pid).write_text(_oom_score_path("self").read_text())


def _oom_score_path(pid: int | str) -> Path:
    return Path(f"/proc/{pid}/oom_score_adj")


class Usage(NamedTuple):
    """The lowest memory limit over a cgroup, and the peak of the usage that counts against it."""

    limit: int
    peak: int | None
    is_machines: bool  # no cgroup sets a lower limit


def _read(folder: Path, *names: str) -> str:
    """Returns the text of the first of these files that can be read, or ""."""
    for name in names:
        with contextlib.suppress(OSError):  # it is the other cgroup version's
            return (folder / name).read_text()
    return ""


def _number(folder: Path, names: tuple[str, str]) -> int | None:
    text = _read(folder, *names).strip()
    return int(text) if text.isdigit() else None


def cgroup_of(pid: int, root: Path = Path("/")) -> Path | None:
    """Returns the innermost of a process's cgroups that counts OOM kills."""
    return next((each for each in cgroups(root, pid) if oom_kills(each) is not None), None)


def oom_kills(cgroup: Path | None) -> int | None:
    """Returns the count of OOM kills in a cgroup, or for None on the whole machine."""
    text = _read(cgroup, *_EVENT_FILES) if cgroup else _read(Path("/proc"), "vmstat")
    found = re.search(r"^oom_kill (\d+)$", text, re.MULTILINE)
    return int(found[1]) if found else None


def usage(cgroup: Path | None) -> Usage:
    """Returns the usage under the lowest limit, which Slurm, for one, sets on a parent cgroup."""
    peak = _number(cgroup, _PEAK_FILES) if cgroup else None
    found = [Usage(psutil.virtual_memory().total, peak, is_machines=True)]
    for folder in (cgroup, *cgroup.parents) if cgroup else ():
        if limit := _number(folder, _LIMIT_FILES):
            found.append(Usage(limit, _number(folder, _PEAK_FILES), is_machines=False))
    return min(found, key=lambda each: each.limit)


def shared_space() -> tuple[int, int] | None:
    """Returns the free and the total bytes of /dev/shm, or None if they are unknown."""
    try:
        found = os.statvfs(SHARED_MEMORY)
    except OSError:
        return None
    free, total = found.f_bavail * found.f_frsize, found.f_blocks * found.f_frsize
    return (free, total) if total else None
