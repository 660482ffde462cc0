"""Why a process has died: its stack, and whether memory or /dev/shm had run out."""

import linecache
import math
import os
import re
import signal
import socket
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from adjourn._launch.agent.rank import Rank
from adjourn._model.cause import Cause, died
from adjourn._os import clock, frames, memory

_CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT
_INTERVAL_SECONDS = 0.5
_KILL_SECONDS = 30.0  # a large process may need this long to exit
_FULL_SECONDS = 5.0
_SMALL_BYTES = 1 << 30
_SHARES = re.compile(r"/dev/shm|SharedMemory|share_memory|_share_f|_new_shared|collate")
_WORKER_DIED = re.compile(r"DataLoader worker \(pid.*?\) (?:is killed by signal: (.+?)\.|exited)")


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


def _shares_memory(stack: frames.Stack) -> bool:
    texts = [frame.function for frame in stack[-4:]]
    texts += [line for frame in frames.users(stack)[-1:] for line in linecache.getlines(frame.file)]
    return any(map(_SHARES.search, texts))


class Deaths:
    """A death frees what was short, and takes its cgroup's name with it. So we look beforehand."""

    def __init__(self, ranks: Iterable[Rank]) -> None:
        self._ranks = ranks
        self._kills: dict[Path | None, int] = {}
        self._killed_at: dict[Path | None, float] = {}
        self._looked_at = self._full_at = -math.inf
        # All that each rank was seen in, since an exiting process seems to be in the top one.
        own = memory.cgroup_of(os.getpid())
        self._cgroups = {rank.number: {own} for rank in ranks}
        self._read_counters()

    def look(self) -> None:
        """Call this often."""
        if clock.now() < self._looked_at + _INTERVAL_SECONDS:
            return
        for rank in self._ranks:
            if (process := rank.connected or rank.process) and not rank.gone:
                self._cgroups[rank.number].update(filter(None, [memory.cgroup_of(process.pid)]))
        self._read_counters()

    def _read_counters(self) -> None:
        now = self._looked_at = clock.now()
        for cgroup in set().union(*self._cgroups.values()):
            if (kills := memory.oom_kills(cgroup)) is not None:
                if kills > self._kills.get(cgroup, kills):
                    self._killed_at[cgroup] = now
                self._kills[cgroup] = kills
        if (space := memory.shared_space()) and space[0] <= space[1] / 50:
            self._full_at = now

    def of_rank(self, rank: Rank, code: int) -> Cause:
        process = rank.process
        # A shell gives 128 and the signal's number. The program itself would have cleaned up.
        if rank.connected not in (None, process) and not rank.is_cleaning_up:
            if code - 128 in (*_CRASHES, signal.SIGKILL):
                code, process = 128 - code, rank.connected
        cause = died(rank.number, code, socket.gethostname(), process.pid if process else 0)
        stack = frames.read_dump(rank.stack_file, rank.main_thread) if -code in _CRASHES else []
        lines = list(frames.shown(stack))
        self._read_counters()
        if code == -signal.SIGKILL and not rank.killed:
            lines += self._out_of_memory(rank.number, "it")
        if code == -signal.SIGBUS:
            lines += self._out_of_shared_memory(_shares_memory(stack))
        return replace(cause, location=frames.location(stack) or None, detail="\n".join(lines))

    def with_hint(self, cause: Cause) -> Cause:
        """For torch's error that a DataLoader's worker has died."""
        found = _WORKER_DIED.search(cause.detail) if cause.kind == "exception" else None
        if not (found and cause.ranks and cause.ranks[0] in self._cgroups):
            return cause
        self._read_counters()
        lines = []
        if found[1] in (None, "Killed"):
            lines += self._out_of_memory(cause.ranks[0], "the worker")
        if found[1] == "Bus error":
            lines += self._out_of_shared_memory(may_be_in_use=True)
        return replace(cause, detail="\n".join([cause.detail, *lines]))

    def _out_of_memory(self, rank: int, victim: str) -> list[str]:
        since = clock.now() - _KILL_SECONDS
        hit = [each for each in self._cgroups[rank] if self._killed_at.get(each, since) > since]
        if not hit:
            return []
        cgroup = max(hit, key=lambda each: len(str(each)))  # the innermost
        used, place = memory.usage(cgroup), "its cgroup" if cgroup else "this machine"
        figures = [f"oom_kill of {place} has risen to {self._kills[cgroup]}"]
        figures += [f"the {'machine has' if used.is_machines else 'limit is'} {_mib(used.limit)}"]
        figures += [f"the peak was {_mib(used.peak)}"] if used.peak else []
        return [
            f"The kernel killed {victim} because host memory ran out: {', '.join(figures)}.",
            "Ask for more memory, or use fewer ranks or DataLoader workers on this machine.",
        ]

    def _out_of_shared_memory(self, may_be_in_use: bool) -> list[str]:
        if not (space := memory.shared_space()):
            return []
        free, total = space
        if clock.now() < self._full_at + _FULL_SECONDS:
            finding = f"{memory.SHARED_MEMORY} is full ({_mib(total)})"
        elif may_be_in_use and free < _SMALL_BYTES:
            finding = f"{memory.SHARED_MEMORY} ran full (it has {_mib(free)} free of {_mib(total)})"
        else:
            return []
        return [f"Likely cause: {finding}. Enlarge it, as with docker run --shm-size."]
