"""The launcher: prepare once, run attempts until one stands, and report."""

import contextlib
import importlib.util
import io
import json
import os
import signal
import sys
from dataclasses import replace

from adjourn._launch import commands, environment, registry
from adjourn._launch.hub import Hub
from adjourn._launch.job import EXECUTABLE, Job
from adjourn._launch.logs import Logs
from adjourn._launch.membership import NoSeat, OneMachine
from adjourn._launch.nodes import ManyMachines
from adjourn._launch.pool import Pool
from adjourn._launch.spawn import worth_preloading
from adjourn._launch.starter import Starter
from adjourn._model import cause as causes
from adjourn._model import report
from adjourn._model.cause import UsageError
from adjourn._model.report import Ending
from adjourn._model.restart_policy import Signature
from adjourn._os import console, files
from adjourn._torch import compiler, preload


def _be_like_a_rank() -> None:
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
    """In the ranks that are forked from here, this ends by SystemExit: so no `finally` yet."""
    _be_like_a_rank()
    job = _settle_start_method(job)
    hub = Hub({*job.signals, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
    membership = OneMachine(job, hub) if job.rendezvous.max_nodes == 1 else ManyMachines(job, hub)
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
    if job.virtual_local_rank:
        environment.own_gpu(processes - 1)

    folder = registry.create()
    sockets = [*membership.sockets, hub.bind(folder)]
    pool = Pool(job, folder, hub)
    if job.fork_server:
        pool.preload(
            [compiler.MODULE] if job.max_restarts else worth_preloading(job.program.target)
        )
    pool.start_keeper(fork_without=sockets if inheritable else None)
    try:
        hub.serve()
        with contextlib.closing(Starter(job, folder, pool)) as starter:
            endings = _run_attempts(job, processes, membership, Logs(job, folder), hub, starter)
    finally:
        pool.close()
    return _conclude(job, endings)


def _run_attempts(
    job: Job,
    processes: int,
    membership: OneMachine | ManyMachines,
    logs: Logs,
    hub: Hub,
    starter: Starter,
) -> list[Ending]:
    endings: list[Ending] = []
    printed: set[Signature] = set()
    try:
        if job.rendezvous.max_nodes > 1:
            preload.load()  # for the rendezvous
        seat = None if hub.signals else membership.first(processes)
        while seat:
            starter.start(seat, None if job.cold else membership.following(seat), logs)
            if not endings:
                preload.load()  # while the ranks import it too
            from adjourn._launch.attempt import Attempt

            seat = membership.with_store(seat)
            attempt = Attempt(job, seat, hub, starter, printed)
            new = attempt.run()
            endings += new
            attempts = seat.attempts + len(new)
            seat = membership.next(seat, new[-1].cause, attempts, attempt.seconds_of_work)
    except NoSeat as refusal:
        endings.append(Ending(refusal.cause))
        console.say(
            refusal.cause.headline if refusal.cause else "the job has ended without this node"
        )
    last = endings[-1].cause if endings else None
    if hub.signals and (not endings or (last and last.kind != "interrupt")):
        endings.append(Ending(causes.interrupted(hub.signals[0])))
        console.say(causes.interrupted(hub.signals[0]).headline)
    return endings


def _conclude(job: Job, endings: list[Ending]) -> int:
    if job.report:
        text = json.dumps(report.report(endings), indent=2) + "\n"
        try:
            files.write_atomically(job.report, text)
        except OSError as error:
            console.say(
                f"cannot write the report to {job.report} ({error.strerror}). Here it is:\n{text}"
            )
    return report.exit_code(endings)
