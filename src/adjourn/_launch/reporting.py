"""Sends a job's events to `--events`, `--metrics`, `--event-log-handler` and `--on-failure`.

This runs in the launcher, which gives every event to its one `EventLog`. The log passes it to a
`_Sink` for each of the first three flags, and `Metrics` keeps the counters for the second. `Alerts`
runs the command of the last. All writing and waiting happens in background threads, so that neither
a full disk nor a slow one holds up the launcher.
"""

import collections
import functools
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from adjourn._launch.config import Job
from adjourn._launch.start import shell_command
from adjourn._launch.start.shell_command import ShellCommand
from adjourn._model import events, restarts
from adjourn._model.timeouts import OUTPUT_SECONDS
from adjourn._os import console, files, sync, threads
from adjourn._torch import elastic

Record = dict[str, Any]

_EVENTS_QUEUED = 10_000  # at most, while a file system hangs. The oldest are then dropped.
_ALERTS_AT_ONCE = 8
_ALERT_SECONDS = 20.0  # the time limit of one `--on-failure` command

METRICS_SIGNATURE = rb"\A# HELP adjourn_"  # how a `--metrics` file of ours begins

_METRIC_HELP = {
    "running": "1 until the launcher ends.",
    "updated_timestamp_seconds": "When this file was written.",
    "attempts_total": "Attempts that have begun.",
    "failures_total": "Failures, by the kind of their cause.",
    "restores_total": "Times that keep() has restored the state.",
    "second_copy_missing": "1 while a state that this node keeps has no copy on another node.",
    "stragglers_total": "Stragglers that have been named.",
    "world_size": "Ranks of the latest attempt.",
    "idle_seconds": "Since a rank of this node last completed a collective.",
    "wait_ratio": "The share of its recent time that a rank has waited for others.",
}
_COUNTER_BY_EVENT = {
    events.ATTEMPT: "attempts_total",
    events.RESTORE: "restores_total",
    events.STRAGGLER: "stragglers_total",
}
# Each starts at zero, since `increase()` does not see the first value of a new series.
_FAILURE_KINDS = (
    "exception",
    "exit",
    "signal",
    "left",
    "mismatch",
    "stall",
    "lost",
    "repeat",
    "unsaved",
)
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def _metric_label(name: str, value: object) -> str:
    """Formats a Prometheus label, with its value escaped."""
    text = str(value).encode(errors="replace").decode()
    return f'{name}="{text.translate(_LABEL_ESCAPES)}"'


class Metrics:
    """The job's counters and gauges, for the Prometheus text file of `--metrics`."""

    def __init__(self, run_id: str, path: str) -> None:
        # Two jobs on a node may have one run id, and the exporter refuses duplicate series. Their
        # files differ, and unlike a pid the path stays the same when a job is requeued.
        file = _metric_label("file", os.path.abspath(path))
        self._job = f"{_metric_label('run_id', run_id)},{file}"
        self._plain: dict[str, float] = dict.fromkeys(_COUNTER_BY_EVENT.values(), 0)
        self._plain |= {"running": 1, "second_copy_missing": 0}
        self._failures = collections.Counter(dict.fromkeys(_FAILURE_KINDS, 0))
        self._wait_shares: Mapping[int, float] = {}

    def count(self, record: Mapping[str, Any]) -> None:
        """Updates the metrics from one event."""
        event = record["event"]
        if event in _COUNTER_BY_EVENT:
            self._plain[_COUNTER_BY_EVENT[event]] += 1
        if event == events.ATTEMPT:
            self._plain |= {"world_size": record["world_size"], "second_copy_missing": 0}
        elif event == events.SECOND_COPY:
            self._plain["second_copy_missing"] = int(record["missing"])
        elif event == events.FAILURE:
            self._failures[record["cause"]["kind"]] += 1
        elif event == events.END:
            self._plain["running"] = 0
        if event in (events.FAILURE, events.END):
            self.measure(None, {})

    def measure(self, idle: float | None, wait_shares: Mapping[int, float]) -> None:
        """Replaces the gauges of idle time and of each rank's waiting. None drops the first."""
        self._wait_shares = wait_shares
        self._plain.pop("idle_seconds", None)
        if idle is not None:
            self._plain["idle_seconds"] = idle

    def text(self) -> str:
        """Returns the whole file in Prometheus's text format."""
        plain = {**self._plain, "updated_timestamp_seconds": time.time()}
        series: dict[str, Mapping[str, float]] = {name: {"": n} for name, n in plain.items()}
        series["failures_total"] = {
            f",{_metric_label('kind', k)}": n for k, n in self._failures.items()
        }
        series["wait_ratio"] = {
            f",{_metric_label('rank', r)}": n for r, n in self._wait_shares.items()
        }
        lines = []
        for name, text in _METRIC_HELP.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [f"# HELP adjourn_{name} {text}", f"# TYPE adjourn_{name} {kind}"]
            for labels, value in series.get(name, {}).items():
                lines.append(f"adjourn_{name}{{{self._job}{labels}}} {round(value, 3)}")
        return "\n".join(lines) + "\n"


class Alerts:
    """Runs the `--on-failure` command for each failure, in background threads, a few at a time."""

    def __init__(self, command: str | None) -> None:
        self._command = ShellCommand(command, _ALERT_SECONDS) if command else None
        self._semaphore = threading.Semaphore(_ALERTS_AT_ONCE)
        self._tasks: list[threads.Task[None]] = []

    def send(self, event: Mapping[str, object]) -> None:
        """Starts the command with the event as JSON on its standard input, and does not wait."""
        if self._command:
            run = functools.partial(self._run, self._command, json.dumps(event))
            try:
                task = threads.background(run, threads.warn("--on-failure", "an alert is lost"))
            except threads.ThreadStartError as error:
                return console.say(f"warning: the --on-failure command cannot be started: {error}")
            self._tasks = [*self._unfinished(), task]

    def _unfinished(self) -> list[threads.Task[None]]:
        return [task for task in self._tasks if not task.wait(0)]

    def _run(self, command: ShellCommand, event: str) -> None:
        with self._semaphore:
            problem = command.run(event).problem
        if problem and not command.is_cancelled:
            console.say(f"warning: the --on-failure command {problem}")

    def wait(self, is_cancelled: Callable[[], object]) -> None:
        """Waits for the running commands before the launcher exits, and then ends any that remain.

        The wait has a time limit, and also ends once `is_cancelled()` is true.
        """
        threads.poll(lambda: not self._unfinished() or is_cancelled(), _ALERT_SECONDS + 5)
        if self._command and (count := len(self._unfinished())):
            self._command.cancel()
            console.say(f"warning: the --on-failure command is cut short for {count} failure(s)")
            threads.poll(lambda: not self._unfinished(), shell_command.GRACE_SECONDS + 2)


class _Sink:
    """One destination of events, with a queue and a thread that calls `write(target, item)`.

    A full queue drops its oldest item. If a write raises `OSError`, its item is lost, and the user
    is warned the first time.
    """

    def __init__(
        self,
        flag: str,
        target: str,
        write: Callable[[str, Any], object],
        capacity: int = _EVENTS_QUEUED,
    ) -> None:
        self._queue = collections.deque[object](maxlen=capacity)
        self._lock, self._is_writing = sync.RLock(), False
        self._flag, self._target, self._write = flag, target, write
        self._has_warned = False
        self._worker = threads.Worker(threads.warn(flag, "it misses events"))

    def add(self, item: object) -> None:
        with self._lock:
            self._queue.append(item)
            self._wake()

    def _wake(self) -> None:
        """Has the thread empty the queue, unless it is at work already. Needs the lock."""
        if self._queue and not self._is_writing:
            self._is_writing = True
            self._worker.add(self._write_queued)

    def _write_queued(self) -> None:
        try:
            while self._queue:
                self._write_one(self._queue.popleft())
        finally:
            with self._lock:
                self._is_writing = False
                self._wake()

    def _write_one(self, item: object) -> None:
        try:
            self._write(self._target, item)
        except OSError as error:
            self._warn(error.strerror or str(error))

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            console.say(
                f"warning: {self._flag}: cannot write to {self._target} ({reason}). "
                "It misses what happens until that is mended."
            )

    def close(self) -> None:
        """Writes what is queued, and warns if that takes longer than `OUTPUT_SECONDS`."""
        self._worker.add(self._write_queued)  # a `_wake` after `finish` would come too late
        if not self._worker.finish(OUTPUT_SECONDS).wait(0):
            self._warn(f"no answer in {OUTPUT_SECONDS:g} s")


def _append_event(path: str, record: Record) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    files.append_line(path, json.dumps(record))


class EventLog:
    """Takes the launcher's events and passes them to the destinations that the user has named.

    Until `open` is called there are no destinations, so earlier events are not written.
    """

    def __init__(self, job: Job) -> None:
        self._job, self.started = job, time.time()
        self._launcher = f"{socket.gethostname()}:{os.getpid()}"
        self._is_open = False
        self._outputs: list[_Sink] = []
        self._metrics = Metrics(job.rendezvous.run_id, job.reporting.metrics or os.devnull)
        self._metrics_file: list[_Sink] = []
        self.alerts = Alerts(job.reporting.on_failure)
        # What the user has been told already, in any attempt, and is not told in full again.
        self.printed_failures: set[restarts.Signature] = set()
        self.named_stragglers: set[tuple[int, str]] = set()  # each rank with its host
        self.attempt: int | None = None  # the number of the latest attempt
        self.is_aside = False  # this node is a spare, or has left a job that goes on

    def open(self) -> None:
        """Creates the destinations and logs the start event. A second call does nothing.

        It starts threads, so it must come after any fork. From here on, whatever `console.say`
        prints is logged too.
        """
        if self._is_open:
            return
        self._is_open, wanted = True, self._job.reporting
        if wanted.events:
            self._outputs.append(_Sink("--events", wanted.events, _append_event))
        if wanted.handler:
            record = functools.partial(elastic.record_event, role=self._job.role)
            self._outputs.append(_Sink("--event-log-handler", wanted.handler, record))
        if wanted.metrics:
            write = functools.partial(  # the node exporter is another user
                files.write_output, signature=METRICS_SIGNATURE, is_private=False
            )
            self._metrics_file.append(_Sink("--metrics", wanted.metrics, write, capacity=1))
        console.on_say = functools.partial(self.add, events.NOTICE)
        # The launcher's own flags are left out, since `--on-failure` may hold a secret.
        command = [self._job.program.target, *self._job.program.arguments]
        self.add(events.START, "the launcher has started", self.started, command=command)

    def add(self, event: str, text: str, at: float | None = None, **fields: object) -> Record:
        """Logs an event and returns its record. `at` is its Unix time, by default the present."""
        record = {
            "time": events.iso_time(at or time.time()),
            "event": event,
            "text": text,
            **({} if self.attempt is None else {"attempt": self.attempt}),
            **fields,
            **({"aside": True} if self.is_aside else {}),
            "run_id": self._job.rendezvous.run_id,
            "launcher": self._launcher,
            "format": events.FORMAT,
        }
        for output in self._outputs:
            output.add(record)
        if event != events.NOTICE:  # any thread may add those, and `Metrics` has no lock
            self._metrics.count(record)
            self._write_metrics()
        return record

    def say(self, event: str, text: str, **fields: object) -> None:
        """Logs an event, and also prints its text on the console."""
        self.add(event, text, at := time.time(), **fields)
        console.say_with_time(text, at)

    def measure(self, idle: float | None, wait_shares: Mapping[int, float]) -> None:
        """Updates the gauges for idle time and waiting, and rewrites the metrics file."""
        self._metrics.measure(idle, wait_shares)
        self._write_metrics()

    def _write_metrics(self) -> None:
        for output in self._metrics_file:
            output.add(self._metrics.text())

    def close(self) -> None:
        console.on_say = None
        for output in *self._outputs, *self._metrics_file:
            output.close()
