"""The events of a job, on their way to `--events`, `--metrics` and `--event-log-handler`.

Each of those has a thread, so that neither a full disk nor a slow one holds up the launcher.
"""

import collections
import functools
import json
import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

from adjourn._launch.config import Job
from adjourn._launch.reporting import metrics
from adjourn._launch.reporting.alerts import Alerts
from adjourn._launch.reporting.metrics import Metrics
from adjourn._model import events
from adjourn._model.timeouts import OUTPUT_SECONDS
from adjourn._os import console, files, sync, threads
from adjourn._torch import elastic

Record = dict[str, Any]

_EVENTS_QUEUED = 10_000  # for a file system that hangs. The oldest are then dropped.


class _Output:
    def __init__(
        self,
        flag: str,
        target: str,
        write: Callable[[str, Any], object],
        room: int = _EVENTS_QUEUED,
    ) -> None:
        self._queue = collections.deque[object](maxlen=room)
        self._lock, self._is_writing = sync.RLock(), False
        self._flag, self._target, self._write = flag, target, write
        self._has_warned = False
        self._worker = threads.Worker(threads.warn(flag, "it misses events"))

    def add(self, item: object) -> None:
        with self._lock:
            self._queue.append(item)
            self._wake()

    def _wake(self) -> None:
        if self._queue and not self._is_writing:
            self._is_writing = True
            self._worker.add(self._write_queued)

    def _write_queued(self) -> None:
        try:
            while self._queue:
                self._try(self._queue.popleft())
        finally:
            with self._lock:
                self._is_writing = False
                self._wake()

    def _try(self, item: object) -> None:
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
        self._worker.add(self._write_queued)  # whatever a wake-up that comes too late would have
        if not self._worker.finish(OUTPUT_SECONDS).wait(0):
            self._warn(f"no answer in {OUTPUT_SECONDS:g} s")


def _append(path: str, record: Record) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    files.append_line(path, json.dumps(record))


class EventLog:
    """Until it is opened, it drops all events."""

    def __init__(self, job: Job) -> None:
        self._job, self.started = job, time.time()
        self._launcher = f"{socket.gethostname()}:{os.getpid()}"
        self._is_open = False
        self._outputs: list[_Output] = []
        self._metrics, self._metrics_file = Metrics(job.rendezvous.run_id), list[_Output]()
        self.alerts = Alerts(job.reporting.on_failure)
        self.attempt: int | None = None  # the number of the latest
        self.is_aside = False  # this node is a spare, or is out

    def open(self) -> None:
        """Starts threads, so it comes after any fork."""
        if self._is_open:
            return
        self._is_open, wanted = True, self._job.reporting
        if wanted.events:
            self._outputs.append(_Output("--events", wanted.events, _append))
        if wanted.handler:
            record = functools.partial(elastic.record_event, role=self._job.role)
            self._outputs.append(_Output("--event-log-handler", wanted.handler, record))
        if wanted.metrics:
            write = functools.partial(files.write_output, signature=metrics.SIGNATURE)
            self._metrics_file.append(_Output("--metrics", wanted.metrics, write, room=1))
        console.on_say = functools.partial(self.add, events.NOTICE)
        # Without our own flags, since that for alerts may hold a secret.
        command = [self._job.program.target, *self._job.program.arguments]
        self.add(events.START, "the launcher has started", self.started, command=command)

    def add(self, event: str, text: str, at: float | None = None, **fields: object) -> Record:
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
        if event != events.NOTICE:  # which any thread may add
            self._metrics.count(record)
            self._write_metrics()
        return record

    def say(self, event: str, text: str, **fields: object) -> None:
        """On the console too."""
        self.add(event, text, at := time.time(), **fields)
        console.say_with_time(text, at)

    def measure(self, idle: float | None, wait_shares: Mapping[int, float]) -> None:
        self._metrics.measure(idle, wait_shares)
        self._write_metrics()

    def _write_metrics(self) -> None:
        for output in self._metrics_file:
            output.add(self._metrics.text())

    def close(self) -> None:
        console.on_say = None
        for output in *self._outputs, *self._metrics_file:
            output.close()
