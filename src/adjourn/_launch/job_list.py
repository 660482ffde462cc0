"""This user's jobs, living and dead, with their processes. It changes nothing."""

import contextlib
from dataclasses import dataclass

import psutil

from adjourn._launch import registry
from adjourn._launch.registry import Record
from adjourn._os import nvml
from adjourn._os.processes import Process


@dataclass(frozen=True)
class Member:
    process: Process
    name: str
    memory: int
    gpu_memory: int | None  # None unless NVML lists it; in a container it may list the host's pids
    standby: registry.Standby | None


@dataclass(frozen=True)
class Entry:
    folder: str
    record: Record | None  # None if it cannot be read
    alive: bool
    members: tuple[Member, ...]


def _member(process: Process, gpu: dict[int, int], standby: registry.Standby | None) -> Member:
    name, memory = "?", 0
    with contextlib.suppress(psutil.Error):  # it has exited
        details = psutil.Process(process.pid)
        name, memory = details.name(), details.memory_info().rss
    return Member(process, name, memory, gpu.get(process.pid), standby)


def is_alive(folder: str, record: Record | None) -> bool:
    return registry.is_locked(folder) or (record is not None and record.launcher.is_alive())


def find_all() -> list[Entry]:
    folders = registry.folders()
    gpu = nvml.memory_by_pid() if folders else {}
    entries = []
    for folder, members in registry.members_of_each(folders).items():
        record = registry.read(folder)
        standbys = {each.process: each for each in registry.read_standbys(folder)}
        found = tuple(_member(process, gpu, standbys.get(process)) for process in members)
        entries.append(Entry(folder, record, is_alive(folder, record), found))
    return sorted(entries, key=lambda entry: entry.record.started if entry.record else 0)
