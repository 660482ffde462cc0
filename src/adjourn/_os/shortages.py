"""What the kernel says of the processes that it has killed for memory, and of /dev/shm."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import psutil

from adjourn._os import memory

SHARED = "/dev/shm"

# The files of cgroup v2 and v1.
_EVENTS = "memory.events", "memory.oom_control"
_LIMIT = "memory.max", "memory.limit_in_bytes"
_PEAK = "memory.peak", "memory.max_usage_in_bytes"


class Usage(NamedTuple):
    limit: int
    peak: int | None
    is_machines: bool  # no cgroup sets a lower limit


def _read(folder: Path, *names: str) -> str:
    for name in names:
        with contextlib.suppress(OSError):  # it is the other version's
            return (folder / name).read_text()
    return ""


def _number(folder: Path, names: tuple[str, str]) -> int | None:
    text = _read(folder, *names).strip()
    return int(text) if text.isdigit() else None


def cgroup_of(pid: int, root: Path = Path("/")) -> Path | None:
    """The nearest that counts kills."""
    return next((each for each in memory.cgroups(root, pid) if kills(each) is not None), None)


def kills(cgroup: Path | None) -> int | None:
    """How many processes the kernel has killed there for memory, or on the whole machine."""
    text = _read(cgroup, *_EVENTS) if cgroup else _read(Path("/proc"), "vmstat")
    found = re.search(r"^oom_kill (\d+)$", text, re.MULTILINE)
    return int(found[1]) if found else None


def usage(cgroup: Path | None) -> Usage:
    """Under the lowest limit. Slurm, for one, sets it on a parent."""
    peak = _number(cgroup, _PEAK) if cgroup else None
    found = [Usage(psutil.virtual_memory().total, peak, is_machines=True)]
    for folder in (cgroup, *cgroup.parents) if cgroup else ():
        if limit := _number(folder, _LIMIT):
            found.append(Usage(limit, _number(folder, _PEAK), is_machines=False))
    return min(found, key=lambda each: each.limit)


def shared_space() -> tuple[int, int] | None:
    """The free and the total bytes of /dev/shm."""
    try:
        found = os.statvfs(SHARED)
    except OSError:
        return None
    free, total = found.f_bavail * found.f_frsize, found.f_blocks * found.f_frsize
    return (free, total) if total else None
