"""Decides when the launcher starts standbys during an attempt, and how much CPU they may use.

It runs on the launcher's main thread. `Startup` tells from the ranks' messages when they have
finished starting. `StandbyScheduler` then starts the standbys, if memory suffices. While they
import, `Throttle` keeps them from taking cores that the ranks need.

The throttle stops and continues them by signals. A lower priority would be simpler, but without
privileges it cannot be raised again, and Linux ignores it between sessions when autogroups are on.
"""

import collections
import math
import os
import signal
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from adjourn._control import messages
from adjourn._control.messages import RankSpec
from adjourn._control.variables import Caller
from adjourn._launch.agent import standby_pool
from adjourn._launch.agent.ranks import Ranks
from adjourn._launch.agent.standby_pool import DisabledFeatures, StandbyHandle, StandbyPool
from adjourn._os import memory
from adjourn._os.processes import Process
from adjourn._os.source_code import Stamp
from adjourn._torch.preload import CompilerSetting

THROTTLE_SECONDS = 0.1
# With no idle core, one standby still runs in every third interval, or it would never finish.
_INTERVALS_PER_TURN = 3


class Load(NamedTuple):
    """The time that a process's main thread has run on a core, and has waited for one."""

    running: float = 0.0
    waiting: float = 0.0

    @classmethod
    def of(cls, process: Process) -> "Load":
        """Returns the process's totals since it started, in seconds."""
        try:
            with open(f"/proc/{process.pid}/schedstat") as file:
                return cls(*(int(field) / 1e9 for field in file.read().split()[:2]))
        except OSError:  # it has exited, or this is not Linux
            return cls()

    def since(self, before: "Load", seconds: float) -> "Load":
        """Returns the growth since `before`, as fractions of the `seconds` that have passed."""
        return Load(*(max(new - old, 0) / seconds for new, old in zip(self, before, strict=True)))


def background_allowance(
    background: Sequence[Load], foreground: Sequence[Load], idle_cores: float
) -> float:
    """Returns how many standbys may run in the next interval.

    `background` has the loads of the standbys that ran in the last one, and `foreground` those of
    the ranks.
    """
    sleeps = all(load.running + load.waiting < 0.5 for load in foreground)
    if sleeps and sum(load.running for load in foreground) < 0.25:
        return math.inf  # whatever else keeps the machine busy, it is not the job
    if idle_cores >= 0.5:
        return len(background) + math.ceil(idle_cores)
    cores_short = sum(load.waiting for load in (*background, *foreground))
    return max(len(background) - int(cores_short + 0.7), 0)


def _busy_seconds() -> tuple[float, int]:
    """Returns the time that the cores we may use have worked since boot, and their number."""
    every = psutil.cpu_times(percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(every))
    times = [every[index] for index in ours if index < len(every)] or every
    return sum(each.user + each.nice + each.system for each in times), len(times)


class Throttle:
    """Stops and continues standbys, so that they use mostly the cores that the ranks leave idle."""

    def __init__(self) -> None:
        self._stopped: set[Process] = set()
        self._totals: dict[Process, Load] = {}
        self._busy = self._sampled = 0.0
        self._intervals = 0

    def adjust(self, processes: Sequence[Process], foreground: Sequence[Process]) -> None:
        """Chooses which of `processes` run next, preferring the first. Call it in each interval."""
        if not processes:
            return self.lift()
        now, (busy, cores) = time.perf_counter(), _busy_seconds()
        totals = {process: Load.of(process) for process in (*processes, *foreground)}
        count = 1.0
        if self._totals:
            seconds = now - self._sampled
            loads = {p: new.since(self._totals.get(p, new), seconds) for p, new in totals.items()}
            count = background_allowance(
                [loads[process] for process in processes if process not in self._stopped],
                [loads[process] for process in foreground],
                idle_cores=cores - (busy - self._busy) / seconds,
            )
        self._totals, self._busy, self._sampled = totals, busy, now
        self._intervals += 1
        if count < 1 and self._intervals % _INTERVALS_PER_TURN == 0:
            count = 1
        self._stop_only({process for index, process in enumerate(processes) if index >= count})

    def lift(self) -> None:
        """Continues every process that was stopped."""
        self._totals = {}
        self._stop_only(set())

    def _stop_only(self, wanted: set[Process]) -> None:
        for process in wanted - self._stopped:
            process.send(signal.SIGSTOP)
        for process in self._stopped - wanted:
            process.send(signal.SIGCONT)
        self._stopped = wanted


_AFTER_INIT_SECONDS = 0.5  # for the first step
_WITHOUT_GROUP_SECONDS = 2.0
_UNSEEN_START_SECONDS = 60.0  # taken for a rank's start on a spare, which has seen none


@dataclass
class RankStartup:
    """What one rank has reported of its start. The times are from `time.perf_counter()`."""

    compiler: CompilerSetting | None = None  # how it has imported torch's compiler, if it has
    route: tuple[Caller, ...] = ()  # the calls that have led to `adjourn.standby()`
    import_seconds: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    importing_since: float | None = None
    started_at: float = math.inf
    busy_until: float = math.inf  # the last sign that it was still starting
    has_opened: bool = False

    def seconds_importing(self, now: float) -> float:
        return sum(self.import_seconds.values()) + now - (self.importing_since or now)


class Startup:
    """Follows the start of this machine's ranks: their imports, source files and first group."""

    def __init__(self) -> None:
        self.ranks: list[RankStartup] = []  # by local rank
        self.longest = 0.0  # the most seconds that any rank has needed to start
        self._is_over = False
        self._files: dict[str, Stamp] = {}

    def begin(self, count: int) -> list[str]:
        """Begins an attempt. Returns the user's files that were edited after a rank read them."""
        self._is_over = False
        changed = [path for path, stamp in self._files.items() if stamp.has_changed()]
        for path in changed:
            del self._files[path]
        # A rank that was a standby has the compiler already, and so tells nothing new of it.
        known = [] if changed else [rank.compiler for rank in self.ranks]
        self.ranks = [RankStartup(compiler) for compiler in (known + [None] * count)[:count]]
        return [path for path in changed if os.path.exists(path)]

    def begin_as_spare(self, count: int) -> None:
        """Begins the wait of a spare node. No rank runs there, so standbys may start at once."""
        self.ranks = [RankStartup(busy_until=-math.inf) for _ in range(count)]
        self.longest = max(self.longest, _UNSEEN_START_SECONDS)

    def record(self, local_rank: int, message: object) -> None:
        rank, now = self.ranks[local_rank], time.perf_counter()
        match message:
            case messages.Hello():
                rank.busy_until = now
            case messages.GroupOpened() if not rank.has_opened:
                rank.has_opened, rank.busy_until = True, now
            case messages.ImportsBegan():
                rank.importing_since = now
            case messages.ImportsEnded(seconds_by_module):
                rank.importing_since, rank.busy_until = None, now
                for module, seconds in seconds_by_module.items():
                    rank.import_seconds[module] += seconds
            case messages.CompilerImported(setting):
                rank.compiler = setting
            case messages.ReachedStandbyCall(route):
                # After a long set-up this is the first sign of life, and the start is not over yet.
                self._is_over, rank.busy_until, rank.route = False, now, route
            case messages.SourceRead(stamp):
                self._files.setdefault(stamp.path, stamp)

    def is_over(self) -> bool:
        """Returns whether all ranks have finished starting, so that standbys may start."""
        now = time.perf_counter()
        is_over = all(
            rank.importing_since is None
            and now - rank.busy_until
            > (_AFTER_INIT_SECONDS if rank.has_opened else _WITHOUT_GROUP_SECONDS)
            for rank in self.ranks
        )
        if is_over and not self._is_over:
            self._is_over = True
            self.longest = max(self.longest, *(now - rank.started_at for rank in self.ranks))
        return is_over

    def seconds_of_work(self) -> float:
        """Returns for how long every rank has run, not counting its time in imports."""
        now = time.perf_counter()
        spans = (now - rank.started_at - rank.seconds_importing(now) for rank in self.ranks)
        return max(min(spans), 0.0)


_IDLE_SECONDS = 0.5
_WORTH_A_NOTICE_SECONDS = 0.5
_IMPORTS_AT_MOST_BYTES = 1 << 30
_STARTS_AT_MOST = 5  # for one rank in one attempt: a script may change its own files as it starts


def memory_suffices(limits: Iterable[memory.Limit], held: int, more: int) -> bool:
    """Returns whether standbys that have `held` bytes may stay, and take `more`.

    They get at most half of what the job leaves free, and never the last tenth of a limit.
    """
    return all(limit.available - more >= max(held + more, limit.total / 10) for limit in limits)


class StandbyScheduler:
    """Keeps a standby ready for each local rank while one attempt runs."""

    def __init__(
        self,
        specs: list[RankSpec],
        ranks: Ranks,
        startup: Startup,
        standbys: StandbyPool,
        disabled: DisabledFeatures,
    ) -> None:
        """`specs` are for the next attempt, and `ranks` are those of this one."""
        self._specs, self._ranks, self._startup = specs, list(ranks), startup
        self._standbys, self._disabled = standbys, disabled
        self._throttle = Throttle()
        self._starts: collections.Counter[int] = collections.Counter()
        standbys.dead.clear()

    def tick(self) -> float:
        """Starts, throttles or drops standbys. Returns the seconds until the next call."""
        self._check_memory(0)
        if self._startup.is_over():
            self._start_missing()
            for each in self._standbys:
                self._offer_compiler(each)
                self._report_early_pause(each)
        loading = [each for each in self._standbys if not each.is_paused]
        self._throttle.adjust(
            [each.process for each in loading if each.process],
            [rank.process for rank in self._ranks if rank.process],
        )
        return THROTTLE_SECONDS if loading else _IDLE_SECONDS

    def stop(self) -> None:
        """Lets the standbys use all cores. Call it when the attempt is ending."""
        self._throttle.lift()

    def _route(self, local_rank: int) -> tuple[Caller, ...]:
        """Returns the rank's route to `adjourn.standby()`, if a standby may follow it."""
        allowed = self._disabled.allow(standby_pool.CALL)
        return self._startup.ranks[local_rank].route if allowed else ()

    def _start_missing(self) -> None:
        # Replace the standbys whose rank has since reached `adjourn.standby()`, to run that far.
        self._standbys.dismiss(
            each for each in self._standbys if not each.route and self._route(each.spec.local_rank)
        )
        missing = [
            spec
            for spec in self._specs
            if not self._standbys.get(spec.local_rank)
            and spec.local_rank not in self._standbys.dead
            and self._starts[spec.local_rank] < _STARTS_AT_MOST
        ]
        if missing and self._disabled.allow(standby_pool.STANDBYS):
            self._check_memory(sum(self._expected_size(spec.local_rank) for spec in missing))
            for spec in missing:
                self._starts[spec.local_rank] += 1
                self._standbys.start(spec, self._route(spec.local_rank))

    def _expected_size(self, local_rank: int) -> int:
        """Estimates a standby's memory in bytes, from what its rank uses."""
        process = self._ranks[local_rank].process
        size = memory.private_bytes(process) if process else 0
        return size if self._route(local_rank) else min(size, _IMPORTS_AT_MOST_BYTES)

    def _check_memory(self, more: int) -> None:
        """Drops all standbys unless memory suffices for them and for `more` bytes."""
        held = sum(memory.private_bytes(each.process) for each in self._standbys if each.process)
        if (held or more) and not memory_suffices(memory.limits(), held, more):
            needed = (held + more) >> 20
            self._standbys.drop_all(f"too little memory is left for them (about {needed} MiB)")

    def _offer_compiler(self, each: StandbyHandle) -> None:
        """Has a paused standby import torch's compiler, if its rank has imported that."""
        setting = self._startup.ranks[each.spec.local_rank].compiler
        if setting and each.is_paused and self._disabled.allow(standby_pool.COMPILER):
            each.import_compiler(setting)

    def _report_early_pause(self, each: StandbyHandle) -> None:
        """Tells the user, once, what a restart will have to repeat, and how to avoid that."""
        rank = self._startup.ranks[each.spec.local_rank]
        may_get_further = each.mentions_call and not each.route and not rank.has_opened
        if not each.is_paused or may_get_further:
            return
        where = each.location or "the start"
        where += f", where {each.reason}" if each.reason else ""
        if each.route and each.reason and not each.is_at_call:
            self._disabled.say_once(
                "set-up",
                f"restarts will repeat part of the code above adjourn.standby(), as standbys pause "
                f"at {where}. Move that line below the call.",
            )
            return
        packages: dict[str, float] = collections.defaultdict(float)
        for module, seconds in rank.import_seconds.items():
            if module not in each.modules:
                packages[module.partition(".")[0]] += seconds
        if (total := sum(packages.values())) >= _WORTH_A_NOTICE_SECONDS:
            amount = f"{total:.1f} s"
            slowest = ", ".join(sorted(packages, key=packages.__getitem__, reverse=True)[:3])
            advice = "Move the imports above that line"
            if each.reason:  # the import that it pauses in may be nearly done
                amount, advice = f"up to {total:.1f} s", "Move the other imports above that line"
            elif not each.route:
                advice += ", or call adjourn.standby() below them"
            self._disabled.say_once(
                "imports",
                f"restarts will repeat {amount} of imports ({slowest}), as standbys pause at "
                f"{where}. {advice}.",
            )
