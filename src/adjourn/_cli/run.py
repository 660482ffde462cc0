"""`adjourn run`: turns the flags into a `Job`, and then runs the launcher in this process.

The flags are checked before torch is imported or anything is started, so a mistake shows at once.
"""

import argparse
import contextlib
import importlib.machinery
import os
import shutil
import signal
import sys
import tempfile
from typing import NoReturn

from adjourn._cli import flags, rendezvous_flags, values
from adjourn._control.variables import KeepConfig
from adjourn._launch import reporting
from adjourn._launch.agent import conclusion
from adjourn._launch.config import Job, LogOptions, Reporting
from adjourn._launch.script import command as commands
from adjourn._model import events, report
from adjourn._model.cause import Cause, UsageError
from adjourn._model.program import EXECUTABLE, MODULE, SCRIPT, Program
from adjourn._model.restarts import RestartPolicy
from adjourn._os import console, files

# For each flag that names an output file: what to call that file, and how one of ours begins.
_OUTPUTS = {
    "report": ("a report", report.SIGNATURE),
    "events": ("an event log", events.SIGNATURE),
    "metrics": ("a metrics file", reporting.METRICS_SIGNATURE),
}
# Torchrun's flags that are accepted and ignored, with the reason.
_NEEDLESS = {
    "monitor_interval": "failures are seen as they happen",
    "exit_barrier_timeout": "a node that has finished waits for as long as the others live",
}


def program(given: argparse.Namespace) -> Program:
    """Returns the program that the flags name. Raises `UsageError` if it cannot be found.

    A module is only required to exist if the ranks will use this same interpreter.
    """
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
        raise UsageError(f"{target!r} {problem}. Check the name and the working directory.")
    return Program(kind, target, tuple(given.arguments))


def _check_writable(flag: str, path: str, folder: str) -> None:
    """Raises `UsageError` unless `path` is a valid name and a file can be created in `folder`.

    It really creates one, because `os.access` says yes to root even in /proc.
    """
    try:
        with contextlib.suppress(FileNotFoundError):  # any other error is about the name
            os.stat(path)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"{flag}: cannot write to {path!r} ({error.strerror}). Choose another place."
        ) from None


def _nearest_existing(path: str) -> str:
    """Returns the absolute `path` if it exists, or else its nearest ancestor that does."""
    return path if os.path.lexists(path) else _nearest_existing(os.path.dirname(path))


def _check_outputs(given: argparse.Namespace) -> None:
    """Raises `UsageError` if `--report`, `--events` or `--metrics` names an unsuitable file.

    That is a folder, an existing file of another kind, a file that cannot be created, or the file
    of another of these flags.
    """
    flags_by_file: dict[str, str] = {}
    for name, (kind, signature) in _OUTPUTS.items():
        if not (path := getattr(given, name)):
            continue
        if os.path.isdir(path):
            raise UsageError(f"--{name}: {path} is a folder. Name a file.")
        if files.is_of_another_kind(path, signature):
            raise UsageError(
                f"--{name}: {path} exists, and is not {kind} of adjourn's. "
                f"Give --{name} another file, or remove this one."
            )
        if not os.path.exists(path):
            _check_writable(f"--{name}", path, os.path.dirname(os.path.abspath(path)))
        other = flags_by_file.setdefault(os.path.realpath(path), name)
        if other != name and not path.startswith("/dev/"):
            raise UsageError(f"--{other} and --{name} both name {path}. Give each its own file.")


def _reporting(given: argparse.Namespace, notes: list[str]) -> Reporting:
    """Returns where events are sent. Without `--events`, the event log goes into `--log-dir`."""
    log = given.events
    if log is None and given.log_dir and given.log_dir != os.devnull:
        log = os.path.join(given.log_dir, events.FILE_NAME)
        if files.is_of_another_kind(log, events.SIGNATURE):  # no error: torchrun has none
            notes.append(f"no event log is kept, since {log} is another file. Use --events FILE.")
            log = None
    if given.metrics and not (given.metrics.endswith(".prom") or given.metrics.startswith("/dev/")):
        notes.append(f"the node exporter reads only *.prom, so it will pass over {given.metrics}")
    handler = None if given.event_log_handler == "null" else given.event_log_handler
    return Reporting(log and os.path.abspath(log), given.metrics, handler, given.on_failure)


def _logs(given: argparse.Namespace) -> LogOptions:
    if given.log_dir and given.log_dir != os.devnull:
        _check_writable(
            "--log-dir", given.log_dir, _nearest_existing(os.path.abspath(given.log_dir))
        )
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


def keep_config(given: argparse.Namespace) -> KeepConfig | None:
    """Returns the settings of `--keep`, or None if no flag asks for it."""
    if not (given.keep or given.keep_every or given.keep_folder):
        return None
    folder = os.path.abspath(os.path.expanduser(given.keep_folder)) if given.keep_folder else ""
    if folder:
        _check_writable("--keep-folder", given.keep_folder, _nearest_existing(folder))
    return KeepConfig(given.keep_every, folder)


def _shutdown_timeout(given: argparse.Namespace) -> float | None:
    """Returns `--shutdown-timeout`, or else the value of torchrun's variable for it, or None."""
    text = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    if given.shutdown_timeout is not None or text is None:
        return given.shutdown_timeout
    try:
        return values.seconds(text, 0)
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT: {error}.") from None


def parse(arguments: list[str]) -> tuple[Job, list[str]]:
    """Returns the job, and a note for each flag that has no effect on it."""
    given = flags.parse(arguments)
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
    keep = keep_config(given)
    if keep and not (keep.folder or given.max_restarts) and given.nnodes in ("1", "1:1"):
        notes.append("--keep has no effect without --max-restarts or --keep-folder")
        keep = None
    _check_outputs(given)
    same_name = ["max_restarts", "role", "close_timeout", "hang_timeout", "report", "cold"]
    same_name += ["keep_children", "virtual_local_rank", "numa_binding", "progress_timeout"]
    same_name += ["health_check", "ports"]
    processes = given.nproc_per_node
    job = Job(
        program=program(given),
        processes=int(processes) if processes.isdigit() else processes,
        rendezvous=rendezvous_flags.resolve(given, notes),
        logs=_logs(given),
        reporting=_reporting(given, notes),
        keep=keep,
        signals=given.signals_to_handle,
        shutdown_timeout=_shutdown_timeout(given),
        restart_policy=RestartPolicy(
            given.restart_wait, given.stop_after_repeats, given.refill_after
        ),
        fork_server=given.start_method == "forkserver" and not given.cold,
        **{name: getattr(given, name) for name in same_name},
    )
    return job, notes


def main(arguments: list[str]) -> int:
    """Runs the job. It never returns, but ends the process with the job's exit status."""
    if os.getpid() == 1:  # the kernel drops a signal for which a container's init has no handler
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    try:
        _run(arguments)
    except UsageError as error:
        conclusion.write_error_file(Cause("lost", (), str(error), status=2))
        console.say(f"error: {error}")
        console.flush()
        os._exit(2)  # in interpreter shutdown, a thread that returns from the store would abort


def _run(arguments: list[str]) -> NoReturn:
    job, notes = parse(arguments)
    for note in notes:
        console.say(f"note: {note}")
    from adjourn._launch.agent import main as agent

    launcher = os.getpid()
    status = agent.run(job)
    assert os.getpid() == launcher
    console.flush()
    os._exit(status)  # everything is written, and unloading torch would take half a second
