"""Letting background processes use only the cores that would otherwise be idle.

They are stopped and continued by signals. A lower priority would be simpler, but without privileges
it cannot be raised again, and Linux ignores it between sessions when autogroups are on.
"""

import math
import os
import signal
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from adjourn._os.processes import Process

INTERVAL_SECONDS = 0.1
_TURN = 3  # with no idle core, one process runs in every third interval, or it would never finish


class Load(NamedTuple):
    """A main thread's time on a core, and in the queue for one."""

    running: float = 0.0
    waiting: float = 0.0

    @classmethod
    def of(cls, process: Process) -> "Load":
        """In seconds since it started."""
        try:
            with open(f"/proc/{process.pid}/schedstat") as file:
                return cls(*(int(field) / 1e9 for field in file.read().split()[:2]))
        except OSError:  # it has exited, or this is not Linux
            return cls()

    def since(self, before: "Load", seconds: float) -> "Load":
        """As shares of that time."""
        return Load(*(max(new - old, 0) / seconds for new, old in zip(self, before, strict=True)))


def allowance(background: Sequence[Load], foreground: Sequence[Load], idle_cores: float) -> float:
    """How many may run next, given the loads of those that have just run."""
    sleeps = all(load.running + load.waiting < 0.5 for load in foreground)
    if sleeps and sum(load.running for load in foreground) < 0.25:
        return math.inf  # whatever else keeps the machine busy, it is not the job
    if idle_cores >= 0.5:
        return len(background) + math.ceil(idle_cores)
    cores_short = sum(load.waiting for load in (*background, *foreground))
    return max(len(background) - int(cores_short + 0.7), 0)


def _busy_seconds() -> tuple[float, int]:
    """The time that our cores have worked since boot, and their number."""
    every = psutil.cpu_times(percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(every))
    times = [every[index] for index in ours if index < len(every)] or every
    return sum(each.user + each.nice + each.system for each in times), len(times)


class Throttle:
    def __init__(self) -> None:
        self._stopped: set[Process] = set()
        self._totals: dict[Process, Load] = {}
        self._busy = self._sampled = 0.0
        self._intervals = 0

    def adjust(self, processes: Sequence[Process], foreground: Sequence[Process]) -> None:
        """Call this once in each interval. The first of `processes` are preferred."""
        if not processes:
            return self.lift()
        now, (busy, cores) = time.monotonic(), _busy_seconds()
        totals = {process: Load.of(process) for process in (*processes, *foreground)}
        count = 1.0
        if self._totals:
            seconds = now - self._sampled
            loads = {p: new.since(self._totals.get(p, new), seconds) for p, new in totals.items()}
            count = allowance(
                [loads[process] for process in processes if process not in self._stopped],
                [loads[process] for process in foreground],
                idle_cores=cores - (busy - self._busy) / seconds,
            )
        self._totals, self._busy, self._sampled = totals, busy, now
        self._intervals += 1
        if count < 1 and self._intervals % _TURN == 0:
            count = 1
        self._stop_only({process for index, process in enumerate(processes) if index >= count})

    def lift(self) -> None:
        self._totals = {}
        self._stop_only(set())

    def _stop_only(self, wanted: set[Process]) -> None:
        for process in wanted - self._stopped:
            process.send(signal.SIGSTOP)
        for process in self._stopped - wanted:
            process.send(signal.SIGCONT)
        self._stopped = wanted
