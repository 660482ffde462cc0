"""The launcher's main thread: it prepares once, runs attempts until one is final, and reports.

`_run` sets the process up and starts the keeper. The keeper is usually forked, so everything that
starts a thread comes after it. `_AttemptRunner` then alternates between an `AttemptLoop`, which
supervises the ranks, and the `Membership`, which decides what follows.
"""

import contextlib
import importlib.util
import io
import os
import signal
import sys
import time
from dataclasses import replace

from adjourn._launch import registry
from adjourn._launch.agent import conclusion, environment, failures, file_limit, output
from adjourn._launch.agent.attempt import AttemptLoop
from adjourn._launch.agent.failures import ExitDiagnosis
from adjourn._launch.agent.file_timers import FileTimers
from adjourn._launch.agent.kept_state import KeptState
from adjourn._launch.agent.output import RankLogs
from adjourn._launch.agent.starter import Starter
from adjourn._launch.config import Job
from adjourn._launch.event_queue import Disconnected, EventQueue
from adjourn._launch.nodes import silent_callers
from adjourn._launch.nodes.assignment import Assignment, EndedWithoutUs, Membership, NoAssignment
from adjourn._launch.nodes.health import Health
from adjourn._launch.nodes.multi_node import MultiNode
from adjourn._launch.nodes.single_node import SingleNode
from adjourn._launch.reporting import EventLog
from adjourn._launch.script import command as commands
from adjourn._launch.start import stuck
from adjourn._launch.start.keeper_client import KeeperClient
from adjourn._model import cause as causes
from adjourn._model import report
from adjourn._model.cause import UsageError
from adjourn._model.program import EXECUTABLE
from adjourn._model.report import AttemptResult
from adjourn._os import console
from adjourn._torch import elastic, preload
from adjourn._torch.preload import CompilerSetting

_SPARE_TICK_SECONDS = 0.02


def _set_up_as_for_a_rank() -> None:
    """Gives this process the `sys.path` and the unbuffered streams that a rank should have.

    Forked ranks descend from this process, and torchrun starts its ranks with `python -u`.
    """
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            # Fill the closed descriptor, or the next socket would get its number.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        old = getattr(sys, name)
        raw = io.FileIO(descriptor, "w", closefd=False)
        raw.name = f"<{name}>"
        stream = io.TextIOWrapper(raw, old and old.encoding, old and old.errors, write_through=True)
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _count(kind: str) -> int:
    """Returns the number of ranks for a `--nproc-per-node` such as `cpu`, `gpu` or `auto`."""
    count = 0 if kind == "cpu" else preload.count_devices(kind)
    if count == 0 and kind in ("cpu", "auto"):
        return (
            len(os.sched_getaffinity(0))
            if hasattr(os, "sched_getaffinity")
            else os.cpu_count() or 1
        )
    if count == 0:
        raise UsageError(f"--nproc-per-node={kind} finds no such device. Give a number, or cpu.")
    return count


def _settle_start_method(job: Job) -> Job:
    """Returns the job with the fork server and standbys turned off where they cannot work.

    A job that uses the fork server has no standbys.
    """
    is_python = commands.ENTRY in commands.for_rank(job.program)
    if job.fork_server:
        obstacles = {
            "--no-python is given": job.program.kind == EXECUTABLE,
            "PYTHON_EXEC names another interpreter": commands.interpreter() != sys.executable,
            "it needs Linux": sys.platform != "linux",
        }
        if not (reason := next((text for text, holds in obstacles.items() if holds), None)):
            return replace(job, cold=True)
        console.say(f"note: --start-method=forkserver has no effect: {reason}")
    if job.logs.has_plug_in and job.max_restarts and not job.cold:
        console.say("note: there are no standbys with --logs-specs, so restarts repeat the imports")
    return replace(job, fork_server=False, cold=job.cold or job.logs.has_plug_in or not is_python)


def run(job: Job) -> int:
    """Runs the job and returns the launcher's exit status.

    Raises `UsageError` if the job cannot start. Once it has run, the report is written however it
    ends.
    """
    launcher, log = os.getpid(), EventLog(job)
    results: list[AttemptResult] = []
    try:
        _run(job, log, results)
    except Exception as error:
        if os.getpid() != launcher:  # forked ranks, and their own children, leave through here
            raise
        if isinstance(error, UsageError) and not results:  # no job has run
            conclusion.refuse(log, error)
            raise
        results.append(conclusion.own_failure(log, error))
    conclusion.write_report(job, log, results)
    conclusion.end(log, results[-1].cause)
    return report.exit_code(results)


def _check_handler(name: str | None) -> None:
    """Raises `UsageError` if torch has no event log handler of that name."""
    if name:
        preload.load_torch()
    if name and not elastic.has_event_handler(name):
        raise UsageError(f"--event-log-handler: torch has none named {name!r}. Try console.")


def _run(job: Job, log: EventLog, results: list[AttemptResult]) -> None:
    """Prepares the launcher, runs the attempts, and adds their results to `results`.

    Forked ranks leave this function by `SystemExit`. So the keeper is started outside the `try`, or
    they would run the launcher's clean-up.
    """
    _set_up_as_for_a_rank()
    job = _settle_start_method(job)
    file_limit.check(job, job.processes if isinstance(job.processes, int) else 1)
    events = EventQueue({*job.signals, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
    stuck.watch(events.signals)
    health = Health(job)
    kind = SingleNode if job.rendezvous.max_nodes == 1 else MultiNode
    membership: Membership = kind(job, events, log, health)
    registry.root()
    processes = _count("cpu") if job.processes == "cpu" else job.processes
    added = environment.for_job(job, processes != 1, os.environ)
    os.environ.update(added)
    if job.fork_server or isinstance(processes, str) or not importlib.util.find_spec("torch"):
        preload.load_torch()
    _check_handler(job.reporting.handler)
    inheritable = True
    if isinstance(processes, str):
        processes = _count(processes)
        if processes == 1 and "OMP_NUM_THREADS" in added:
            del os.environ["OMP_NUM_THREADS"]
            inheritable = False  # torch was imported with that setting, so it must not be forked
    if not isinstance(job.processes, int):
        file_limit.check(job, processes)
    if job.virtual_local_rank:
        environment.own_gpu(processes - 1, os.environ)

    folder = registry.create()
    sockets = [*membership.sockets, events.bind(folder)]
    timers = FileTimers(folder, events)
    keeper = KeeperClient(job, folder, events)
    if job.fork_server:
        keeper.preload(
            [preload.COMPILER] if job.max_restarts else preload.worth_preloading(job.program.target)
        )
    keeper.start_keeper(fork_without=sockets if inheritable else None)
    try:
        file_limit.lift()
        output.take_over_console()
        log.open()
        events.serve()
        silent_callers.watch()
        timers.listen(keeper.is_member)
        health.begin()
        with contextlib.closing(Starter(job, folder, keeper)) as starter:
            runner = _AttemptRunner(job, folder, events, membership, health, starter, timers, log)
            runner.run(processes, results)
    finally:
        health.cancel()
        timers.close()
        membership.close()
        keeper.close()


class _AttemptRunner:
    """Runs one attempt after another, and holds what outlasts each of them."""

    def __init__(
        self,
        job: Job,
        folder: str,
        events: EventQueue,
        membership: Membership,
        health: Health,
        starter: Starter,
        timers: FileTimers,
        log: EventLog,
    ) -> None:
        self._job, self._folder, self._events, self._log = job, folder, events, log
        self._membership, self._health = membership, health
        self._starter, self._timers = starter, timers
        self._logs, self._kept = RankLogs(job, folder), KeptState()
        self._previous: Assignment | None = None
        self._is_spare = False
        if isinstance(membership, MultiNode):
            membership.standbys, membership.memories = self, self._kept.memories

    def run(self, processes: int, results: list[AttemptResult]) -> None:
        """Runs attempts until one is final or this node has no place, and adds to `results`."""
        signals, log = self._events.signals, self._log
        try:
            if self._job.rendezvous.max_nodes > 1:
                preload.load_torch()  # for the rendezvous
            assignment = None if signals else self._membership.first(processes)
            while assignment:
                assignment = self._run_attempt(assignment, results)
        except EndedWithoutUs as end:
            log.is_aside = True
            results.append(AttemptResult(end.cause, ended=time.time()))
            why = f": {end.cause}" if end.cause else ""
            return console.say(f"the job has ended without this node{why}")
        except NoAssignment as refusal:
            assert refusal.cause
            # All nodes know of a node's loss, but a rendezvous may fail for this node alone.
            shared = self._previous if refusal.cause.ranks else None
            log.is_aside |= refusal.goes_on
            results.append(conclusion.between_attempts(log, refusal.cause, shared))
            if refusal.goes_on and isinstance(self._membership, MultiNode):
                self._kept.close()  # it is out of date, so it must not be written anywhere
                self._starter.dismiss_standbys()
                return self._membership.serve_until_the_end()
        last = results[-1].cause if results else None
        if signals and (not results or (last and last.kind != "interrupt")):
            results.append(conclusion.between_attempts(log, causes.interrupted(signals[0]), None))
        if last := results[-1].cause:
            for problem in self._kept.write_folders(signals):
                cause = causes.unsaved(problem, after=last)
                results.append(conclusion.between_attempts(log, cause, None))
        else:
            self._kept.finish()

    def _run_attempt(
        self, assignment: Assignment, results: list[AttemptResult]
    ) -> Assignment | None:
        """Starts the ranks, waits until they have gone, and returns the next attempt, if any."""
        started, starter, membership = time.time(), self._starter, self._membership
        failures.add_attempt(self._log, assignment, self._previous)
        following = None if self._job.cold else membership.following(assignment)
        starter.start(assignment, following, self._logs)
        diagnosis = ExitDiagnosis(starter.ranks)
        if not results:
            preload.load_torch()  # for the store, while the first ranks import it too
        assignment = membership.with_store(assignment)
        self._timers.enforce(assignment, starter.ranks)
        attempt = AttemptLoop(
            self._job, assignment, self._events, starter, diagnosis, self._log, self._kept
        )
        attempt.spares = membership.spares
        new, self._previous = attempt.run(), assignment
        results += report.with_times(new, started, [*attempt.ends, time.time()])
        cause, seconds = new[-1].cause, attempt.seconds_of_work
        pids = {each.pid for r in starter.ranks for each in (r.process, r.connected) if each}
        self._health.after_attempt(assignment, cause, seconds, pids)
        following = membership.next(assignment, cause, assignment.attempts + len(new), seconds)
        if assignment.node_rank == 0 and (following or not cause):
            self._kept.advise(bool(self._job.keep), has_succeeded=not cause)
        return following

    # The next two methods are the `LocalStandbys` that a job with spares needs.

    def compiler(self) -> CompilerSetting | None:
        return next((rank.compiler for rank in self._starter.startup.ranks), None)

    def stand_by(self, guess: Assignment | None, compiler: CompilerSetting | None) -> None:
        """Runs one turn of the event loop of a spare, which has standbys and no ranks."""
        if self._is_spare != (guess is not None):
            self._is_spare = guess is not None
            registry.mark_as_spare(self._folder, self._is_spare)
            if guess and not self._job.cold:
                self._starter.start_as_spare(guess, self._logs)
        if guess is None:
            return
        for rank in self._starter.startup.ranks:
            rank.compiler = compiler
        if event := self._events.get(_SPARE_TICK_SECONDS):
            message, channel = event
            if not self._starter.is_forged(event):
                self._starter.on_event(event)
            if isinstance(message, Disconnected) and channel:
                channel.close()
        self._starter.tick()
