"""Serves torch elastic's file timers, on a thread of the launcher.

With such a timer, a process asks through a named pipe to be signalled unless it cancels in time.
Torch's `FileTimerServer` keeps the timers, but its own thread is never started. That thread would
signal any pid that it is sent and then the launcher, and it could not read until torch is imported.
"""

import contextlib
import json
import os
import select
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any

from adjourn._launch.agent.ranks import Rank
from adjourn._launch.event_queue import EventQueue, NodeLost
from adjourn._launch.nodes.assignment import Assignment
from adjourn._model import render
from adjourn._model.cause import Cause, UsageError, signal_name
from adjourn._os import debug, processes, threads
from adjourn._os.processes import Process

_VARIABLE = "TORCHELASTIC_TIMER_FILE"
_INTERVAL_MILLISECONDS = 100
_PIPE_BYTES = 1 << 16
_HARMLESS = signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH  # torchrun lives on

Request = tuple[int, str, float, int]  # pid, scope, expiry or -1 to cancel, signal


class FileTimers:
    """The server of the job's file timers. It is off unless TORCHELASTIC_ENABLE_FILE_TIMER is 1."""

    def __init__(self, folder: str, events: EventQueue) -> None:
        self._folder, self._events = folder, events
        self._pipe: int | None = None
        self._server: Any = None
        self._requests: dict[tuple[int, str], Request] = {}  # not yet given to the server
        self._senders: dict[int, Process] = {}
        self._path = None
        if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
            path = os.environ.get(_VARIABLE) or os.path.join(folder, "timers")
            self._path = os.environ[_VARIABLE] = path

    def listen(self, is_member: Callable[[Process], bool]) -> None:
        """Creates the pipe and starts reading it.

        Call it before any rank starts, since a client fails if nobody reads the pipe.
        """
        if self._path is None:
            return
        try:
            if os.path.lexists(self._path):
                os.unlink(self._path)
            os.mkfifo(self._path, 0o600)
            self._pipe = pipe = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)
        except OSError as error:
            raise UsageError(
                f"{_VARIABLE}: cannot make a pipe at {self._path} ({error.strerror}). Unset it."
            ) from None
        on_error = threads.warn("the file timers", "they no longer expire")
        threads.background(lambda: self._serve(pipe, is_member), on_error)

    def enforce(self, assignment: Assignment, ranks: Iterable[Rank]) -> None:
        """Lets timers expire, and names the ranks to blame. Call it for each attempt.

        Torch must have been imported by then.
        """
        self._attempt = assignment, ranks
        if self._pipe is not None and self._server is None:
            from torch.distributed.elastic.timer import FileTimerServer

            self._server = FileTimerServer(os.path.join(self._folder, "unused-timers"), run_id="")

    def close(self) -> None:
        if self._path and self._pipe is not None:
            with contextlib.suppress(OSError):  # somebody has removed it
                os.unlink(self._path)

    def _serve(self, pipe: int, is_member: Callable[[Process], bool]) -> None:
        poller, rest = select.poll(), b""
        poller.register(pipe, select.POLLIN)
        while True:
            now = time.time()  # before the read, so that a timely cancellation is always seen
            if poller.poll(_INTERVAL_MILLISECONDS):
                *lines, rest = (rest[-_PIPE_BYTES:] + os.read(pipe, _PIPE_BYTES)).split(b"\n")
                for line in lines:
                    self._record(line, is_member)
            if self._server:
                self._expire(now)

    def _record(self, line: bytes, is_member: Callable[[Process], bool]) -> None:
        """Keeps one request from the pipe, unless it names a process outside the job."""
        try:
            sent = json.loads(line)
            pid, scope = int(sent["pid"]), str(sent["scope_id"])
            request = pid, scope, float(sent["expiration_time"]), int(sent["signal"])
        except (ValueError, TypeError, KeyError, OverflowError):
            return debug.log("not a timer request: %.200r", line)
        sender = Process.find(pid)
        if sender and (self._senders.get(pid) == sender or is_member(sender)):
            self._senders[pid] = sender
            self._requests[pid, scope] = request

    def _expire(self, now: float) -> None:
        """Hands new requests to torch's server, and signals the owners of expired timers."""
        from torch.distributed.elastic.timer import FileTimerRequest

        self._server.register_timers([FileTimerRequest(*each) for each in self._requests.values()])
        self._requests.clear()
        expired = self._server.get_expired_timers(now)
        for pid, timers in expired.items():
            if due := [each for each in timers if each.signal in signal.valid_signals()]:
                first = min(due, key=lambda timer: timer.expiration_time)
                self._blame(self._senders[pid], first.scope_id, first.signal)
                self._senders[pid].send(first.signal)
        self._server.clear_timers(set(expired))

    def _blame(self, process: Process, scope: str, number: int) -> None:
        """Proposes the expired timer as the attempt's cause, if the signal is a fatal one.

        This comes before the signal is sent. Otherwise the death that follows would be the cause.
        """
        assignment, ranks = self._attempt
        for rank in ranks if number not in _HARMLESS and process.is_alive() else ():
            top = rank.process
            if top and (top == process or processes.descends_from(process, top)):
                name = render.shorten(scope, 200)
                text = f"was sent {signal_name(number)} because its timer {name!r} expired"
                host, status = assignment.own_host, 128 + number
                cause = Cause("signal", (rank.number,), text, None, host, process.pid, status)
                self._events.put(NodeLost(assignment.round, cause, is_cut_off=False))
