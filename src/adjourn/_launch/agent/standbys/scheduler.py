"""Preparing the next restart while an attempt runs: when standbys start, and what they may cost."""

import collections
from collections.abc import Iterable

from adjourn._control.messages import RankSpec
from adjourn._control.variables import Caller
from adjourn._launch.agent.ranks import Ranks
from adjourn._launch.agent.standbys import fallbacks
from adjourn._launch.agent.standbys.fallbacks import Fallbacks
from adjourn._launch.agent.standbys.handle import StandbyHandle
from adjourn._launch.agent.standbys.pool import Standbys
from adjourn._launch.agent.standbys.startup import Startup
from adjourn._os import memory, throttle

_IDLE_SECONDS = 0.5
_WORTH_A_NOTICE_SECONDS = 0.5
_IMPORTS_AT_MOST_BYTES = 1 << 30
_STARTS_AT_MOST = 5  # for one rank in one attempt: a script may change its own files as it starts


def memory_suffices(limits: Iterable[memory.Limit], held: int, more: int) -> bool:
    """Standbys take at most half of what the job leaves free, and never the last tenth."""
    return all(limit.available - more >= max(held + more, limit.total / 10) for limit in limits)


class Scheduler:
    def __init__(
        self,
        specs: list[RankSpec],
        ranks: Ranks,
        startup: Startup,
        standbys: Standbys,
        given_up: Fallbacks,
    ) -> None:
        """`specs` are for the next attempt, and `ranks` are those of this one."""
        self._specs, self._ranks, self._startup = specs, list(ranks), startup
        self._standbys, self._fallbacks = standbys, given_up
        self._throttle = throttle.Throttle()
        self._starts: collections.Counter[int] = collections.Counter()
        standbys.dead.clear()

    def tick(self) -> float:
        """Gives the seconds until the next call."""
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
        return throttle.INTERVAL_SECONDS if loading else _IDLE_SECONDS

    def stop(self) -> None:
        """The attempt is ending, so the standbys may use all cores."""
        self._throttle.lift()

    def _route(self, local_rank: int) -> tuple[Caller, ...]:
        allowed = self._fallbacks.allow(fallbacks.CALL)
        return self._startup.ranks[local_rank].route if allowed else ()

    def _start_missing(self) -> None:
        # Their ranks have reached `adjourn.standby()` since they were started.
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
        if missing and self._fallbacks.allow(fallbacks.STANDBYS):
            self._check_memory(sum(self._expected_size(spec.local_rank) for spec in missing))
            for spec in missing:
                self._starts[spec.local_rank] += 1
                self._standbys.start(spec, self._route(spec.local_rank))

    def _expected_size(self, local_rank: int) -> int:
        process = self._ranks[local_rank].process
        size = memory.private(process) if process else 0
        return size if self._route(local_rank) else min(size, _IMPORTS_AT_MOST_BYTES)

    def _check_memory(self, more: int) -> None:
        held = sum(memory.private(each.process) for each in self._standbys if each.process)
        if (held or more) and not memory_suffices(memory.limits(), held, more):
            needed = (held + more) >> 20
            self._standbys.drop_all(f"too little memory is left for them (about {needed} MiB)")

    def _offer_compiler(self, each: StandbyHandle) -> None:
        setting = self._startup.ranks[each.spec.local_rank].compiler
        if setting and each.is_paused and self._fallbacks.allow(fallbacks.COMPILER):
            each.import_compiler(setting)

    def _report_early_pause(self, each: StandbyHandle) -> None:
        """Tell the user, once, what a restart will have to repeat, and how to avoid that."""
        rank = self._startup.ranks[each.spec.local_rank]
        may_get_further = each.mentions_call and not each.route and not rank.has_opened
        if not each.is_paused or may_get_further:
            return
        where = each.location or "the start"
        where += f", where {each.reason}" if each.reason else ""
        if each.route and each.reason and not each.is_at_call:
            self._fallbacks.say_once(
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
            self._fallbacks.say_once(
                "imports",
                f"restarts will repeat {amount} of imports ({slowest}), as standbys pause at "
                f"{where}. {advice}.",
            )
