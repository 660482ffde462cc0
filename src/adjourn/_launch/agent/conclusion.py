"""Ends the launcher: writes the report and torch's error file, and closes the event log.

It also reports the causes that end a job outside an attempt. This runs on the launcher's main
thread.
"""

import json
import os
import time
import traceback
from collections.abc import Sequence

from adjourn._launch.agent import failures, output
from adjourn._launch.config import Job
from adjourn._launch.nodes.assignment import Assignment
from adjourn._launch.reporting import EventLog
from adjourn._model import events, render, report
from adjourn._model.cause import Cause, UsageError
from adjourn._model.report import AttemptResult
from adjourn._model.timeouts import OUTPUT_SECONDS
from adjourn._os import console, debug, files, threads


def between_attempts(
    log: EventLog, cause: Cause, last: Assignment | None, *after: str
) -> AttemptResult:
    """Prints and logs a cause that has ended the job while no attempt was running.

    `last` is the previous assignment if all nodes know of the cause, and otherwise None. `after`
    are more lines for the message.
    """
    at = failures.add_cause(log, cause, last)
    console.say_with_time(render.failure(cause, after), at)
    return AttemptResult(cause, ended=at)


def _of_usage(error: UsageError) -> Cause:
    return Cause("lost", (), f"the launcher could not go on: {error}", status=2)


def refuse(log: EventLog, error: UsageError) -> None:
    """Records in the event log that the job cannot start, and closes the log.

    The console is not enough, since nobody may be watching a job that has waited in a queue.
    """
    log.open()
    failures.add_cause(log, cause := _of_usage(error), None)
    end(log, cause)


def own_failure(log: EventLog, error: Exception) -> AttemptResult:
    """Prints and logs an exception of the launcher itself, and returns it as the job's result."""
    log.open()
    if isinstance(error, UsageError):
        cause = _of_usage(error)
        at = failures.add_cause(log, cause, None)
        console.say_with_time(f"error: {error}", at)
        return AttemptResult(cause, ended=at)
    detail = "".join(traceback.format_exception(error)).rstrip()
    cause = Cause("lost", (), threads.describe("the launcher", error), detail=detail)
    advice = f"Please report it, with the log that {debug.VARIABLE}=FILE writes."
    return between_attempts(log, cause, None, advice)


def _is_newer(path: str, moment: float) -> bool:
    """Returns whether the file has been written since `moment`. A device never has."""
    try:
        return not path.startswith("/dev/") and os.path.getmtime(path) > moment
    except OSError:
        return False


def write_report(job: Job, log: EventLog, results: Sequence[AttemptResult]) -> None:
    """Writes torch's error file and the `--report` file. If that fails, it prints the report."""
    if cause := report.cause_to_blame(results):
        write_error_file(cause)
    if not (path := job.report):
        return
    text = json.dumps(report.report(results, log.started, time.time()), indent=2) + "\n"

    def write() -> None:
        # Nodes may share the file. A spare, or a node that was left out, must not overwrite the
        # report of one that has trained to the end.
        if not (log.is_aside and _is_newer(path, log.started)):
            files.write_output(path, text, report.SIGNATURE)

    try:
        threads.bounded(write, OUTPUT_SECONDS)
    except OSError as error:
        reason = error.strerror or error
        console.say(f"cannot write the report to {path} ({reason}). Here it is:\n{text}")


def end(log: EventLog, cause: Cause | None) -> None:
    """Logs the job's end, and waits for pending alerts and console output, or for a signal."""
    outcome, status = report.outcome(cause), cause.exit_code if cause else 0
    text = f"the job has ended: {outcome}, with status {status}"
    signals = output.catch_signals()
    log.add(events.END, text, outcome=outcome, exit_code=status)
    log.alerts.wait(is_cancelled=lambda: signals)
    log.close()
    output.wait_for_backlog(signals, has_failed=status != 0)


def write_error_file(cause: Cause) -> None:
    """Writes the cause to the launcher's own TORCHELASTIC_ERROR_FILE, if set, in torch's format."""
    if not (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return
    record = {
        "message": cause.message if cause.kind == "exception" else cause.headline,
        "extraInfo": {"py_callstack": cause.detail, "timestamp": str(int(time.time()))},
        "errorCode": cause.status if cause.kind != "signal" else 128 - cause.status,
    }
    try:
        text = json.dumps({"message": record})
        threads.bounded(lambda: files.write_output(path, text, is_private=False), OUTPUT_SECONDS)
    except OSError as error:
        reason = error.strerror or error
        console.say(f"warning: cannot write TORCHELASTIC_ERROR_FILE, {path}: {reason}")
