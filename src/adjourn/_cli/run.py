"""`adjourn run`: torchrun's flags, checked before torch is imported or anything is started."""

import argparse
import importlib.machinery
import math
import os
import re
import shutil
import signal
import sys
import uuid
from collections.abc import Callable
from typing import Any

from adjourn._cli.parser import Parser
from adjourn._launch import commands
from adjourn._launch.job import EXECUTABLE, MODULE, SCRIPT, Job, LogOptions, Program, Rendezvous
from adjourn._model.cause import UsageError
from adjourn._os import console

_STATIC_PORT, _C10D_PORT = 29500, 29400


def _matching(
    pattern: str, expected: str, convert: Callable[[str], Any] = str
) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not re.fullmatch(pattern, text.strip(), re.ASCII):
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
        return convert(text.strip())

    return parse


def _seconds(text: str, least: float = 1e-3) -> float:
    try:
        if least <= float(text) < math.inf:
            return min(float(text), 1e8)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)


def _signals(text: str) -> tuple[int, ...]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise argparse.ArgumentTypeError(f"{name} is not a signal that can be handled")
    return tuple(signal.Signals[name] for name in names)


def _filters(text: str) -> tuple[str, ...]:
    return tuple(part.replace("\0", ",") for part in text.replace(",,", "\0").split(",") if part)


def _settings(text: str) -> dict[str, str]:
    return {
        key.strip(): value.strip() for key, value in (p.split("=", 1) for p in text.split(",") if p)
    }


_count = _matching(r"\d+", "a whole number", int)
_nodes = _matching(r"[1-9]\d*(:[1-9]\d*)?", "N or MIN:MAX")
_processes = _matching(r"[1-9]\d*|[a-z]+", "a positive number, auto, cpu or gpu")
_streams = _matching(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", "0 to 3, or a list such as 0:1,1:3")
_ranks = _matching(r"(\d+(, ?\d+)*)?", "a list such as 0,1")
_pairs = _matching(r"([^=,]+=[^,]+(,[^=,]+=[^,]+)*)?", "key=value,key=value", _settings)

# name, type (None for a switch), default, help. Each is also read from PET_<NAME>.
_FLAGS: list[tuple[str, Callable[[str], Any] | None, str | None, str]] = [
    ("nproc-per-node", _processes, "1", "ranks on this machine: a number, auto, cpu or gpu"),
    ("max-restarts", _count, "0", "how often to start again after a failure"),
    ("module", None, None, "run the program as `python -m` does"),
    ("no-python", None, None, "run the program as a command"),
    ("run-path", None, None, "run the program as a Python script, even with --no-python"),
    ("standalone", None, None, "one machine and a free port, which is the default"),
    ("master-addr", str, None, "the address of node 0"),
    ("master-port", _port, None, "its port; for one machine, any free one by default"),
    ("nnodes", _nodes, "1", "the number of machines: N or MIN:MAX"),
    ("node-rank", _count, "0", "this machine's number, for the static rendezvous"),
    ("rdzv-backend", str, "static", "static, c10d, or a registered handler"),
    ("rdzv-endpoint", str, "", "HOST:PORT of the rendezvous"),
    ("rdzv-id", str, None, "the name of the job"),
    ("rdzv-conf", _pairs, "", "settings of the rendezvous: key=value,..."),
    ("local-addr", str, None, "the address at which other machines reach this one"),
    ("role", str, "default", "the ranks' ROLE_NAME"),
    ("log-dir", str, None, "where log files go"),
    ("redirects", _streams, "0", "send stdout (1), stderr (2) or both (3) to files"),
    ("tee", _streams, "0", "as --redirects, and to the console too"),
    ("local-ranks-filter", _ranks, "", "show the output of these local ranks only"),
    ("duplicate-stdout-filters", _filters, "", "also keep the tee'd stdout lines with these words"),
    ("duplicate-stderr-filters", _filters, "", "the same for stderr"),
    ("logs-specs", str, None, "a torchrun.logs_specs entry point"),
    ("signals-to-handle", _signals, "SIGTERM,SIGINT,SIGHUP,SIGQUIT", "signals that stop the job"),
    (
        "shutdown-timeout",
        lambda text: _seconds(text, 0),
        None,
        "seconds from such a signal to SIGKILL (30)",
    ),
    ("virtual-local-rank", None, None, "show each rank one GPU, with LOCAL_RANK 0"),
    (
        "numa-binding",
        _matching("node|socket|exclusive|core-complex", "a binding mode"),
        None,
        "bind ranks to CPUs near their GPUs",
    ),
    ("monitor-interval", _seconds, None, "not needed: failures are seen at once"),
    (
        "start-method",
        _matching("spawn|fork|forkserver", "a start method"),
        None,
        "not needed: see --cold",
    ),
    ("event-log-handler", str, "null", "refused unless null: see --report"),
    ("report", str, None, "write the outcome to this JSON file"),
    ("hang-timeout", _seconds, None, "fail when a rank has waited this many seconds for others"),
    ("close-timeout", _seconds, "10", "seconds from a failure until its ranks are killed"),
    ("node-timeout", _seconds, "20", "seconds of silence after which a machine is lost"),
    ("cold", None, None, "start every rank in a new interpreter"),
    ("keep-children", None, None, "spare the processes that ranks leave behind"),
]
_SHORT = {"module": "-m", "redirects": "-r", "tee": "-t"}


def parser() -> Parser:
    result = Parser(prog="adjourn run", usage="%(prog)s [flags] program [arguments]")
    for name, kind, default, text in _FLAGS:
        key = name.replace("-", "_")
        given = os.environ.get(f"PET_{key.upper()}")
        options: dict[str, Any] = {"type": kind, "default": given or default, "metavar": "X"}
        if kind is None:
            options = {"action": "store_true", "default": given not in (None, "", "0")}
        spellings = dict.fromkeys(filter(None, [_SHORT.get(name), f"--{name}", f"--{key}"]))
        result.add_argument(*spellings, dest=key, help=text, **options)
    result.add_argument("program")
    result.add_argument("arguments", nargs=argparse.REMAINDER)
    return result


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
    return LogOptions(given.log_dir, given.redirects, given.tee, shown, given.logs_specs, *filters)


def _shutdown_timeout(given: argparse.Namespace) -> float:
    if given.shutdown_timeout is not None:
        return float(given.shutdown_timeout)
    try:
        return _seconds(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30"), 0)
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT: {error}.") from None


def parse(arguments: list[str]) -> tuple[Job, list[str]]:
    """The job, and a note for each flag that makes no difference to it."""
    given = parser().parse_args(arguments)
    notes = []
    if given.event_log_handler != "null":
        raise UsageError(
            "--event-log-handler is not supported. Use --report for a record of the job."
        )
    if given.monitor_interval:
        notes.append("--monitor-interval has no effect: failures are seen as they happen")
    if given.start_method:
        notes.append("--start-method has no effect: ranks are forked unless you pass --cold")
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
        **{name: getattr(given, name) for name in same_name},
    )
    return job, notes


def main(arguments: list[str]) -> int:
    job, notes = parse(arguments)
    for note in notes:
        console.say(f"note: {note}")
    from adjourn._launch import agent

    launcher = os.getpid()
    status = agent.run(job)
    assert os.getpid() == launcher
    console.flush()
    os._exit(status)  # everything is written, and unloading torch would take half a second
