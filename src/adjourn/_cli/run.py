"""`adjourn run`: from flags to a job, checked before torch is imported or anything is started."""

import argparse
import importlib.machinery
import os
import re
import shutil
import sys
import uuid

from adjourn._cli import flags
from adjourn._launch.config import Job, LogOptions, Rendezvous
from adjourn._launch.script import command as commands
from adjourn._model.cause import UsageError
from adjourn._model.program import EXECUTABLE, MODULE, SCRIPT, Program
from adjourn._model.restart_policy import Policy
from adjourn._os import console

_STATIC_PORT, _C10D_PORT = 29500, 29400
_NEEDLESS = {
    "monitor_interval": "failures are seen as they happen",
    "exit_barrier_timeout": "a node that has finished waits for as long as the others live",
}


def _program(given: argparse.Namespace) -> Program:
    target = given.program
    if given.module and given.no_python:
        raise UsageError("--module and --no-python exclude each other. Leave one out.")
    if given.no_python and not given.run_path:
        kind, problem = EXECUTABLE, not shutil.which(target) and "is not an executable on PATH"
    elif given.module and not given.run_path:
        top = target.partition(".")[0]
        found = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) or any(
            finder.find_spec(top, None) for finder in sys.meta_path if top
        )
        ours = commands.interpreter() == sys.executable
        kind, problem = MODULE, ours and not found and "is not a module that Python can find"
    else:
        kind, problem = SCRIPT, not os.access(target, os.R_OK) and "is not a file that can be read"
    if problem:
        raise UsageError(f"{target} {problem}. Check the name and the working directory.")
    return Program(kind, target, tuple(given.arguments))


def _endpoint(text: str, default_port: int) -> tuple[str, int]:
    match = re.fullmatch(r"(\[[^]]+\]|[^:]+)(?::(\d{1,5}))?", text.strip())
    if not match or int(match[2] or 0) >= 1 << 16:
        raise UsageError(f"--rdzv-endpoint must be HOST:PORT, not {text!r}.")
    return match[1].strip("[]"), int(match[2] or default_port)


def _rendezvous(given: argparse.Namespace, notes: list[str]) -> Rendezvous:
    least, _, most = given.nnodes.partition(":")
    min_nodes, max_nodes = int(least), int(most or least)
    if min_nodes > max_nodes:
        raise UsageError(f"--nnodes={given.nnodes} has MIN above MAX.")
    if given.standalone and min_nodes > 1:
        raise UsageError(
            f"--standalone is for one machine, but --nnodes={given.nnodes}. Leave one out."
        )
    alone = max_nodes == 1 or given.standalone
    static = given.rdzv_backend == "static"
    if static and given.node_rank >= max_nodes:
        raise UsageError(
            f"--node-rank={given.node_rank} needs a larger --nnodes. Nodes count from 0."
        )
    if not static and given.node_rank:
        notes.append(f"--node-rank has no effect: the {given.rdzv_backend} rendezvous assigns it")
    host, port = given.master_addr, given.master_port
    if given.rdzv_endpoint:
        if host or port:
            notes.append("--master-addr and --master-port have no effect beside --rdzv-endpoint")
        host = port = None
        if static or (given.rdzv_backend == "c10d" and given.rdzv_conf.get("store_type") != "file"):
            host, port = _endpoint(given.rdzv_endpoint, _STATIC_PORT if static else _C10D_PORT)
    if alone:
        if given.rdzv_conf or not static:
            notes.append(
                "one machine needs no rendezvous, so --rdzv-backend and --rdzv-conf have no effect"
            )
        run_id = given.rdzv_id or ("none" if port and not given.standalone else str(uuid.uuid4()))
        return Rendezvous(host=host or given.local_addr, port=port or 0, run_id=run_id)
    if static:
        if min_nodes != max_nodes:
            raise UsageError(
                f"--nnodes={given.nnodes} needs --rdzv-backend=c10d and --rdzv-endpoint."
            )
        host, port = (host or "127.0.0.1").strip("[]"), _STATIC_PORT if port is None else port
    elif not given.rdzv_endpoint:
        raise UsageError(f"--rdzv-backend={given.rdzv_backend} needs --rdzv-endpoint.")
    if host and not port:
        raise UsageError("port 0 cannot be told to other nodes. Give the rendezvous a real port.")
    return Rendezvous(
        given.rdzv_backend,
        host,
        port or 0,
        given.rdzv_id or "none",
        min_nodes,
        max_nodes,
        given.node_rank,
        given.local_addr,
        given.rdzv_endpoint,
        given.rdzv_conf,
        given.node_timeout,
    )


def _check_writable(flag: str, folder: str) -> None:
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise UsageError(f"{flag}: {folder} is not a folder that you can write in.")


def _logs(given: argparse.Namespace) -> LogOptions:
    if given.log_dir and given.log_dir != os.devnull:
        nearest = os.path.abspath(given.log_dir)
        while not os.path.lexists(nearest):
            nearest = os.path.dirname(nearest)
        _check_writable("--log-dir", nearest)
    filters = given.duplicate_stdout_filters, given.duplicate_stderr_filters
    if any(filters) and given.tee == "0":
        raise UsageError("--duplicate-stdout-filters and --duplicate-stderr-filters need --tee.")
    shown = (
        frozenset(map(int, given.local_ranks_filter.split(",")))
        if given.local_ranks_filter
        else None
    )
    prefix = given.log_line_prefix_template or os.environ.get(
        "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"
    )
    return LogOptions(
        given.log_dir, given.redirects, given.tee, shown, given.logs_specs, prefix, *filters
    )


def _shutdown_timeout(given: argparse.Namespace) -> float:
    if given.shutdown_timeout is not None:
        return float(given.shutdown_timeout)
    try:
        return flags.seconds(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30"), 0)
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT: {error}.") from None


def parse(arguments: list[str]) -> tuple[Job, list[str]]:
    """The job, and a note for each flag that makes no difference to it."""
    given = flags.parser().parse_args(arguments)
    notes = [
        f"--{name.replace('_', '-')} has no effect: {reason}"
        for name, reason in _NEEDLESS.items()
        if getattr(given, name)
    ]
    if given.start_method == "fork":
        notes.append("--start-method=fork has no effect: to fork the ranks, choose forkserver")
    if given.start_method == "forkserver" and given.cold:
        notes.append("--start-method=forkserver has no effect beside --cold")
    if not given.max_restarts and (given.stop_after_repeats or given.refill_after):
        notes.append(
            "--stop-after-repeats and --refill-after have no effect without --max-restarts"
        )
    if given.report:
        if os.path.isdir(given.report):
            raise UsageError(f"--report: {given.report} is a folder. Name a file.")
        if not os.path.exists(given.report):
            _check_writable("--report", os.path.dirname(os.path.abspath(given.report)))
    same_name = ["max_restarts", "role", "close_timeout", "hang_timeout", "report", "cold"]
    same_name += ["keep_children", "virtual_local_rank", "numa_binding"]
    processes = given.nproc_per_node
    job = Job(
        program=_program(given),
        processes=int(processes) if processes.isdigit() else processes,
        rendezvous=_rendezvous(given, notes),
        logs=_logs(given),
        signals=given.signals_to_handle,
        shutdown_timeout=_shutdown_timeout(given),
        restart_policy=Policy(given.restart_wait, given.stop_after_repeats, given.refill_after),
        fork_server=given.start_method == "forkserver" and not given.cold,
        **{name: getattr(given, name) for name in same_name},
    )
    return job, notes


def main(arguments: list[str]) -> int:
    job, notes = parse(arguments)
    for note in notes:
        console.say(f"note: {note}")
    from adjourn._launch.agent import main as agent

    launcher = os.getpid()
    status = agent.run(job)
    assert os.getpid() == launcher
    console.flush()
    os._exit(status)  # everything is written, and unloading torch would take half a second
