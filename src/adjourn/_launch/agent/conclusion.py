"""Ends the launcher: it writes the report and torch's error file, and closes the event log."""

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
    """Tell of a cause that has ended the job while no attempt was running."""
    at = failures.add_cause(log, cause, last)
    console.say_with_time(render.failure(cause, after), at)
    return AttemptResult(cause, ended=at)


def _of_usage(error: UsageError) -> Cause:
    return Cause("lost", (), f"the launcher could not go on: {error}", status=2)


def refuse(log: EventLog, error: UsageError) -> None:
    """For a job that cannot start. Nobody may be watching, as when it has waited in a queue."""
    log.open()
    failures.add_cause(log, cause := _of_usage(error), None)
    end(log, cause)


def own_failure(log: EventLog, error: Exception) -> AttemptResult:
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
    try:
        return not path.startswith("/dev/") and os.path.getmtime(path) > moment
    except OSError:
        return False


def write_report(job: Job, log: EventLog, results: Sequence[AttemptResult]) -> None:
    if cause := report.cause_to_blame(results):
        write_error_file(cause)
    if not (path := job.report):
        return
    text = json.dumps(report.report(results, log.started, time.time()), indent=2) + "\n"

    def write() -> None:
        # Nodes may share the file, and those that have trained to the end know more.
        if not (log.is_aside and _is_newer(path, log.started)):
            files.write_output(path, text, report.SIGNATURE)

    try:
        threads.bounded(write, OUTPUT_SECONDS)
    except OSError as error:
        reason = error.strerror or error
        console.say(f"cannot write the report to {path} ({reason}). Here it is:\n{text}")


def end(log: EventLog, cause: Cause | None) -> None:
    """Then wait for what is still on its way out, until a signal comes."""
    outcome, status = report.outcome(cause), cause.exit_code if cause else 0
    text = f"the job has ended: {outcome}, with status {status}"
    signals = output.catch_signals()
    log.add(events.END, text, outcome=outcome, exit_code=status)
    log.alerts.wait(is_cancelled=lambda: signals)
    log.close()
    output.wait_for_backlog(signals, has_failed=status != 0)


def write_error_file(cause: Cause) -> None:
    if not (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return
    record = {
        "message": cause.message if cause.kind == "exception" else cause.headline,
        "extraInfo": {"py_callstack": cause.detail, "timestamp": str(int(time.time()))},
        "errorCode": cause.status if cause.kind != "signal" else 128 - cause.status,
    }
    try:
        text = json.dumps({"message": record})
        threads.bounded(lambda: files.write_output(path, text), OUTPUT_SECONDS)
    except OSError as error:
        reason = error.strerror or error
        console.say(f"warning: cannot write TORCHELASTIC_ERROR_FILE, {path}: {reason}")
