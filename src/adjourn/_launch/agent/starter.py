"""Starts this machine's ranks for one attempt after another, from standbys where there are any.

It runs on the launcher's main thread, and does not wait for a start. `start` only begins it, and
the event loop drives the rest through `on_event` and `tick`. Nothing here imports torch, so the
first ranks need not wait for that import.
"""

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace

from adjourn._control.messages import RankSpec
from adjourn._control.variables import UNKNOWN
from adjourn._launch import registry
from adjourn._launch.agent import environment, standby_schedule
from adjourn._launch.agent.output import Outputs
from adjourn._launch.agent.ranks import Rank, Ranks
from adjourn._launch.agent.standby_pool import DisabledFeatures, StandbyPool
from adjourn._launch.agent.standby_schedule import StandbyScheduler, Startup
from adjourn._launch.config import Job
from adjourn._launch.event_queue import LauncherEvent
from adjourn._launch.nodes.assignment import Assignment
from adjourn._launch.script import command as commands
from adjourn._launch.start.keeper_client import KeeperClient
from adjourn._model import render
from adjourn._model.cause import Cause
from adjourn._os import clock, console
from adjourn._os.processes import Process
from adjourn._torch import elastic

_FILES_NAMED = 5
_IDLE_SECONDS = 1.0
_PATIENCE_SECONDS = 5.0  # for a standby at its turn, beyond twice what a new rank has needed


class Starter:
    """Owns the current attempt's `Ranks`, and the standbys for the next attempt."""

    def __init__(self, job: Job, folder: str, keeper: KeeperClient) -> None:
        self._job, self._folder, self._keeper = job, folder, keeper
        self.is_forged, self.is_member = keeper.is_forged, keeper.is_member
        self._disabled = DisabledFeatures()
        self._standbys = StandbyPool(folder, keeper, self._disabled)
        self._scheduler: StandbyScheduler | None = None
        self._next_specs: list[RankSpec] = []
        self._unreleased: dict[str, RankSpec] = {}  # by the rank's key
        self._has_replaced = False
        self._release_by = math.inf
        self.startup = Startup()
        self.ranks = Ranks((), folder, job.timeouts)
        self.due = math.inf  # when `tick` wants to be called

    def start(self, assignment: Assignment, following: Assignment | None, logs: Outputs) -> None:
        """Begins to start an attempt's ranks.

        `following` is the attempt that a restart would bring, if standbys are wanted for it.
        """
        self.cancel()  # a spare's scheduler may still be running
        self._logs, self._first_rank = logs, assignment.first_rank
        self._keeper.restore_folder()
        registry.remove_stack_files(self._folder)
        changed = self.startup.begin(assignment.processes)
        self._print_changes(changed)
        self._disabled.begin_attempt(bool(changed))
        numbers = assignment.ranks_of(assignment.node_rank)
        self.ranks = Ranks(numbers, self._folder, self._job.timeouts, self._others_may_join)
        specs = self._specs(assignment, logs.begin)
        late = environment.OF_NODE_0 if self._job.rendezvous.backend != "static" else ()
        planned = self._specs(following, logs.plan) if following else []
        self._next_specs = [replace(spec, late=late) for spec in planned]
        self._standbys.dismiss(
            each
            for each in self._standbys
            if not any(map(each.fits, specs)) or (changed and not each.is_paused)
        )
        self._unreleased = dict(zip(self.ranks.by_key, specs, strict=True))
        self._has_replaced = False
        self._release_by = clock.now() + 2 * self.startup.longest + _PATIENCE_SECONDS
        self.due = clock.now() + standby_schedule.THROTTLE_SECONDS
        self._release_together()

    def start_as_spare(self, guess: Assignment, logs: Outputs) -> None:
        """Starts standbys on a spare node, for a place in the job that is not known yet."""
        self.dismiss_standbys()
        self.startup.begin_as_spare(guess.processes)
        self.ranks = Ranks(range(guess.processes), self._folder, self._job.timeouts)
        unknown = dict.fromkeys(late := environment.UNKNOWN_TO_SPARE, UNKNOWN)
        self._next_specs = [
            replace(spec, environment=spec.environment | unknown, late=late)
            for spec in self._specs(guess, logs.plan)
        ]
        self._schedule_standbys()
        self.due = clock.now()

    def _others_may_join(self) -> bool:
        """Returns whether a process that is no rank may know where the store is.

        Anyone may know a port that the user has chosen. The ranks' wrappers and children know any
        port, from their environment.
        """
        if self._job.rendezvous.port and self._job.rendezvous.backend == "static":
            return True
        running = self._standbys.without_ours(self._keeper.of_programs(set()))
        return not {rank.connected for rank in self.ranks}.issuperset(running)

    def _print_changes(self, paths: list[str]) -> None:
        if paths:
            names = [min(os.path.relpath(path), path, key=len) for path in paths]
            console.say(
                f"{render.first_few(names, _FILES_NAMED)} changed since the last attempt; "
                "this one runs the code that is on disk now"
            )

    def _specs(
        self,
        assignment: Assignment,
        lay_out: Callable[[dict[int, dict[str, str]]], dict[int, tuple[str, str]]],
    ) -> list[RankSpec]:
        """Returns what each local rank is started with. `lay_out` chooses their output files."""
        job, indexes = self._job, range(assignment.processes)
        variables = {n: environment.for_rank(job, assignment, n, self._folder) for n in indexes}
        outputs = lay_out(variables)
        programs = [job.program.for_rank(n) for n in indexes]
        cpus = [elastic.numa_cpus(n, job.numa_binding) if job.numa_binding else [] for n in indexes]
        return [
            RankSpec(
                n, tuple(commands.for_rank(programs[n])), variables[n], outputs[n], tuple(cpus[n])
            )
            for n in indexes
        ]

    def _release_together(self) -> None:
        """Has the standbys check themselves, and starts the ranks once all have passed.

        None is released earlier, or it could time out waiting for its peers. For the same reason, a
        rank whose peers have standbys gets a new standby if it has none.
        """
        for spec in self._unreleased.values():
            standby = self._standbys.get(spec.local_rank)
            if standby and standby.fits(spec):
                standby.ask_to_check(spec)
            elif standby:
                self._standbys.dismiss([standby])
        if clock.now() >= self._release_by:
            self._standbys.dismiss_late()
        if any(each.is_paused and not each.is_checked for each in self._standbys):
            return
        if (peer := next(iter(self._standbys), None)) and not self._has_replaced:
            self._has_replaced = True
            for spec in self._unreleased.values():
                if not self._standbys.get(spec.local_rank):
                    self._standbys.start(spec, peer.route)
        if all(each.is_checked for each in self._standbys):
            self._release()

    def _release(self) -> None:
        """Starts every rank, from its standby or as a new process."""
        self._keeper.restore_folder()
        specs, self._unreleased = self._unreleased, {}
        for key, spec in specs.items():
            if self._standbys.get(spec.local_rank):
                self.ranks.by_key[key].process = self._standbys.release(spec)
                self.record_start(self.ranks.by_key[key])
            else:
                self._keeper.start(key, spec)
        self._schedule_standbys()

    def _schedule_standbys(self) -> None:
        if self._next_specs:
            self._scheduler = StandbyScheduler(
                self._next_specs, self.ranks, self.startup, self._standbys, self._disabled
            )

    def record_start(self, rank: Rank) -> None:
        self.startup.ranks[rank.number - self._first_rank].started_at = time.perf_counter()

    def record(self, rank: Rank, message: object) -> None:
        """Passes a rank's message on to the record of its start."""
        self.startup.record(rank.number - self._first_rank, message)

    def on_event(self, event: LauncherEvent) -> str | None:
        """Shows an event to the keeper's client and to the standbys.

        Returns a reason if the keeper or the fork server was lost, so that the attempt has to end.
        """
        if loss := self._keeper.on_event(event):
            self._standbys.dismiss(self._standbys)
            return loss
        self._standbys.on_event(event)
        if self._unreleased:
            self._release_together()
        return None

    def tick(self) -> None:
        """Does the periodic work on the standbys, if `due` has passed."""
        if clock.now() < self.due:
            return
        self._keeper.restore_folder()
        self._standbys.dismiss_exited()
        for each in self._standbys:
            each.output.collect()
            if each.output.is_full:
                self._standbys.drop(each, "it prints too much")
        if self._unreleased:
            self._release_together()
        seconds = standby_schedule.THROTTLE_SECONDS if self._unreleased else _IDLE_SECONDS
        self.due = clock.now() + (self._scheduler.tick() if self._scheduler else seconds)
        self._standbys.publish()

    def cancel(self) -> None:
        """Marks the ranks that have not been started as gone, since the attempt is ending."""
        for key in [*self._unreleased, *self._keeper.cancel()]:
            self.ranks.by_key[key].gone = True
        self._unreleased = {}
        for each in self._standbys:
            each.forget_check()
        if self._scheduler:
            self._scheduler.stop()
            self._scheduler = None

    def clean_up(self, cause: Cause | None, is_cancelled: Callable[[], object]) -> None:
        """Ends the attempt's remaining processes, but not the standbys, and closes its logs."""
        self.cancel()
        started: list[Process] = [rank.process for rank in self.ranks if rank.process]
        self._keeper.clean_up(started, self._standbys.without_ours, is_cancelled)
        self._standbys.close_released()
        self._logs.end(cause)

    def dismiss_standbys(self) -> None:
        self.cancel()
        self._standbys.dismiss(self._standbys)
        self._standbys.publish()

    def close(self) -> None:
        self._standbys.dismiss(self._standbys)
