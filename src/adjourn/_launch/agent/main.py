"""The launcher: prepare once, run attempts until one is final, and report."""

import contextlib
import importlib.util
import io
import json
import os
import signal
import sys
import traceback
from dataclasses import replace

from adjourn._launch import registry
from adjourn._launch.agent import backlog, environment, error_file, file_limit
from adjourn._launch.agent.attempt import Attempt
from adjourn._launch.agent.deaths import Deaths
from adjourn._launch.agent.file_timers import FileTimers
from adjourn._launch.agent.kept_state import KeptState
from adjourn._launch.agent.logs import Logs
from adjourn._launch.agent.starter import Starter
from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue
from adjourn._launch.nodes.assignment import Membership, NoAssignment
from adjourn._launch.nodes.multi_node import MultiNode
from adjourn._launch.nodes.single_node import SingleNode
from adjourn._launch.script import command as commands
from adjourn._launch.start.keeper_client import KeeperClient
from adjourn._model import cause as causes
from adjourn._model import render, report
from adjourn._model.cause import Cause, UsageError
from adjourn._model.program import EXECUTABLE
from adjourn._model.report import AttemptResult
from adjourn._model.restart_policy import Signature
from adjourn._os import console, debug, files, threads
from adjourn._torch import compiler, preload


def _set_up_as_for_a_rank() -> None:
    """Forked ranks descend from this process, and torchrun starts its ranks with `python -u`."""
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # or a socket would get it
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        old = getattr(sys, name)
        raw = io.FileIO(descriptor, "w", closefd=False)
        raw.name = f"<{name}>"
        stream = io.TextIOWrapper(raw, old and old.encoding, old and old.errors, write_through=True)
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _count(kind: str) -> int:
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
    """The job with what it can have of the fork server and of standbys."""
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
    """Gives the exit status. Once a job runs, the report is written however it ends."""
    launcher = os.getpid()
    results: list[AttemptResult] = []
    try:
        _run(job, results)
    except Exception as error:
        if os.getpid() != launcher:  # forked ranks, and their own children, leave through here
            raise
        if isinstance(error, UsageError) and not results:  # no job has run
            raise
        results.append(AttemptResult(_own_failure(error)))
    status = _conclude(job, results)
    backlog.wait(has_failed=status != 0)
    return status


def _own_failure(error: Exception) -> Cause:
    if isinstance(error, UsageError):
        console.say(f"error: {error}")
        return Cause("lost", (), f"the launcher could not go on: {error}", status=2)
    detail = "".join(traceback.format_exception(error)).rstrip()
    cause = Cause("lost", (), threads.describe("the launcher", error), detail=detail)
    advice = f"Please report it, with the log that {debug.VARIABLE}=FILE writes."
    console.say(render.failure(cause, [advice]))
    return cause


def _run(job: Job, results: list[AttemptResult]) -> None:
    """Forked ranks leave this by SystemExit, so there is no `finally` before the keeper's start."""
    _set_up_as_for_a_rank()
    job = _settle_start_method(job)
    file_limit.check(job, job.processes if isinstance(job.processes, int) else 1)
    events = EventQueue({*job.signals, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
    kind = SingleNode if job.rendezvous.max_nodes == 1 else MultiNode
    membership: Membership = kind(job, events)
    registry.root()
    processes = _count("cpu") if job.processes == "cpu" else job.processes
    added = environment.for_job(job, processes != 1, os.environ)
    os.environ.update(added)
    if job.fork_server or isinstance(processes, str) or not importlib.util.find_spec("torch"):
        preload.load()
    inheritable = True
    if isinstance(processes, str):
        processes = _count(processes)
        if processes == 1 and "OMP_NUM_THREADS" in added:
            del os.environ["OMP_NUM_THREADS"]
            inheritable = False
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
            [compiler.MODULE] if job.max_restarts else compiler.worth_preloading(job.program.target)
        )
    keeper.start_keeper(fork_without=sockets if inheritable else None)
    try:
        file_limit.lift()
        events.serve()
        timers.listen(keeper.is_member)
        with contextlib.closing(Starter(job, folder, keeper)) as starter:
            logs = Logs(job, folder)
            _run_attempts(job, processes, membership, logs, events, starter, timers, results)
    finally:
        timers.close()
        membership.close()
        keeper.close()


def _run_attempts(
    job: Job,
    processes: int,
    membership: Membership,
    logs: Logs,
    events: EventQueue,
    starter: Starter,
    timers: FileTimers,
    results: list[AttemptResult],
) -> None:
    printed: set[Signature] = set()
    kept = KeptState()
    try:
        if job.rendezvous.max_nodes > 1:
            preload.load()  # for the rendezvous
        assignment = None if events.signals else membership.first(processes)
        while assignment:
            starter.start(assignment, None if job.cold else membership.following(assignment), logs)
            deaths = Deaths(starter.ranks)
            if not results:
                preload.load()  # while the ranks import it too
            assignment = membership.with_store(assignment)
            timers.enforce(assignment, starter.ranks)
            attempt = Attempt(job, assignment, events, starter, deaths, printed, kept)
            new = attempt.run()
            results += new
            attempts = assignment.attempts + len(new)
            assignment = membership.next(
                assignment, new[-1].cause, attempts, attempt.seconds_of_work
            )
    except NoAssignment as refusal:
        results.append(AttemptResult(refusal.cause))
        console.say(
            refusal.cause.headline if refusal.cause else "the job has ended without this node"
        )
    last = results[-1].cause if results else None
    if events.signals and (not results or (last and last.kind != "interrupt")):
        results.append(AttemptResult(causes.interrupted(events.signals[0])))
        console.say(causes.interrupted(events.signals[0]).headline)
    if results[-1].cause:
        ctrl_c = max(events.signals.count(signal.SIGINT), 1)
        kept.write_folders(is_hurried=lambda: events.signals.count(signal.SIGINT) > ctrl_c)


def _conclude(job: Job, results: list[AttemptResult]) -> int:
    if cause := results[-1].cause:
        error_file.write(cause)
    if job.report:
        text = json.dumps(report.report(results), indent=2) + "\n"
        try:
            files.write_output(job.report, text)
        except OSError as error:
            console.say(
                f"cannot write the report to {job.report} ({error.strerror}). Here it is:\n{text}"
            )
    return report.exit_code(results)
