"""The launcher: prepare once, run attempts until one stands, and report."""

import io
import json
import os
import signal
import sys

from adjourn._launch import bootstrap, environment, registry, warmth
from adjourn._launch.hub import Hub
from adjourn._launch.job import Job
from adjourn._launch.membership import NoSeat, OneMachine
from adjourn._launch.nodes import ManyMachines
from adjourn._launch.pool import Pool
from adjourn._launch.warmth import Plan
from adjourn._model import cause as causes
from adjourn._model import report
from adjourn._model.cause import UsageError
from adjourn._model.report import Ending
from adjourn._os import console, files
from adjourn._torch import preload


def _be_like_a_rank() -> None:
    """Warm ranks descend from this process, and torchrun starts its ranks with `python -u`."""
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


def _plan(job: Job) -> Plan:
    if job.cold:
        return Plan(warm=False)
    if job.numa_binding:
        return Plan(False, "--numa-binding must come before torch is imported")
    return warmth.plan(job.program, bootstrap.first_path(job.program), os.environ)


def run(job: Job) -> int:
    """In the ranks that are forked from here, this ends by SystemExit: so no `finally` yet."""
    _be_like_a_rank()
    hub = Hub({*job.signals, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
    membership = OneMachine(job, hub) if job.rendezvous.max_nodes == 1 else ManyMachines(job, hub)
    registry.root()
    processes = _count("cpu") if job.processes == "cpu" else job.processes
    added = environment.for_job(job, processes != 1, os.environ)
    os.environ.update(added)
    preload.load(compiler=False)
    inheritable = True
    if isinstance(processes, str):
        processes = _count(processes)
        if processes == 1 and "OMP_NUM_THREADS" in added:
            del os.environ["OMP_NUM_THREADS"]
            inheritable = False
    if job.virtual_local_rank:
        environment.own_gpu(processes - 1)
    plan = _plan(job)
    if plan.reason:
        console.say(f"starting cold: {plan.reason}")

    folder = registry.create()
    sockets = [*membership.sockets, hub.bind(folder)]
    pool = Pool(job, plan, folder, hub)
    pool.start_keeper(fork_without=sockets if plan.warm and inheritable else None)
    try:
        hub.serve()
        endings = _run_attempts(job, processes, membership, folder, hub, pool)
    finally:
        pool.close()
    return _conclude(job, endings)


def _run_attempts(
    job: Job,
    processes: int,
    membership: OneMachine | ManyMachines,
    folder: str,
    hub: Hub,
    pool: Pool,
) -> list[Ending]:
    from adjourn._launch.attempt import Attempt
    from adjourn._launch.logs import Logs

    logs = Logs(job, folder)
    endings: list[Ending] = []
    try:
        seat = None if hub.signals else membership.first(processes)
        while seat:
            new = Attempt(job, seat, folder, hub, pool, logs).run()
            endings += new
            seat = membership.next(seat, new[-1].cause, seat.attempts + len(new))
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
