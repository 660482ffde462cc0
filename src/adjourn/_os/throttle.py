"""Letting background processes use only the cores that would otherwise be idle.

They are stopped and continued by signals. A lower priority would be simpler, but without privileges
it cannot be raised again, and Linux ignores it between sessions when autogroups are on.
"""

import contextlib
import math
import os
import signal
import time
from collections.abc import Sequence

import psutil

from adjourn._os.processes import Process

INTERVAL_SECONDS = 0.1
_TURN = 3  # with no idle core, one process runs in every third interval, or it would never finish


def allowance(running: int, idle_cores: float, used_cores: float) -> int:
    """How many may run next, given that `running` of them have just used `used_cores`."""
    if idle_cores >= 0.5:
        return running + math.ceil(idle_cores)
    # A process that had to share its core has used well under one.
    return min(running, int(used_cores + idle_cores + 0.2))


def _busy_seconds() -> tuple[float, int]:
    """The time that our cores have worked since boot, and their number."""
    every = psutil.cpu_times(percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(every))
    times = [every[index] for index in ours if index < len(every)] or every
    return sum(each.user + each.nice + each.system for each in times), len(times)


def _cpu_seconds(process: Process) -> float:
    with contextlib.suppress(psutil.Error):  # it has exited
        return sum(psutil.Process(process.pid).cpu_times()[:2])
    return 0.0


class Throttle:
    def __init__(self) -> None:
        self._stopped: set[Process] = set()
        self._cpu: dict[Process, float] = {}
        self._busy = self._sampled = 0.0
        self._intervals = 0

    def adjust(self, processes: Sequence[Process]) -> None:
        """Call this once in each interval. The first processes are preferred."""
        if not processes:
            return self.lift()
        now, (busy, cores) = time.monotonic(), _busy_seconds()
        cpu = {process: _cpu_seconds(process) for process in processes}
        count = 1
        if self._cpu:
            elapsed = now - self._sampled
            used = sum(seconds - self._cpu.get(process, 0.0) for process, seconds in cpu.items())
            running = len(cpu.keys() - self._stopped)
            count = allowance(running, cores - (busy - self._busy) / elapsed, used / elapsed)
        self._cpu, self._busy, self._sampled = cpu, busy, now
        self._intervals += 1
        if count < 1:
            count = 1 if self._intervals % _TURN == 0 else 0
        self._stop_only(set(processes[count:]))

    def lift(self) -> None:
        self._cpu = {}
        self._stop_only(set())

    def _stop_only(self, wanted: set[Process]) -> None:
        for process in wanted - self._stopped:
            process.send(signal.SIGSTOP)
        for process in self._stopped - wanted:
            process.send(signal.SIGCONT)
        self._stopped = wanted
