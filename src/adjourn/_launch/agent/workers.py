"""The ranks of one attempt on this machine: stopping them, and reading their stacks."""

import itertools
import math
import os
import signal
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._control.variables import STACK_SIGNAL
from adjourn._launch.event_queue import Disconnected
from adjourn._model import blame
from adjourn._model.cause import Cause, died, interrupted
from adjourn._model.entries import NO_GENERATION
from adjourn._model.snapshot import FINISHED, Snapshot
from adjourn._model.timeouts import CLEAN_UP_SECONDS, Timeouts
from adjourn._os import clock, frames, processes
from adjourn._os.allowance import Allowance
from adjourn._os.processes import Process
from adjourn._os.threads import poll
from adjourn._torch import waits

_ANSWER_SECONDS = 0.3
_CORE_DUMP_SECONDS = 30.0  # as long as torchrun waits before it kills
_ANSWERS_KEPT = 8  # for probes that run side by side
_numbers = itertools.count()


@dataclass
class Rank:
    number: int
    timeouts: Timeouts
    process: Process | None = None  # the one that we started
    connected: Process | None = None  # the one that talks to us: the same, or one under a wrapper
    channel: Channel | None = None
    main_thread: int = 0
    stack_file: str = ""
    generation: int = NO_GENERATION
    hold: float = 0.0  # the bound of its `uninterrupted()` block
    uses_device: bool = False
    closed_cleanly: bool = False
    gone: bool = False
    killed: bool = False
    stopped_at: float = math.inf
    allowed: float = 0.0  # seconds from `stopped_at` until it is killed
    is_cleaning_up: bool = False
    allowance: Allowance | None = None  # from `stopped_at` on
    flag: str = "--close-timeout"  # that sets `allowed`
    may_extend: bool = False
    answers: dict[int, Snapshot] = field(default_factory=dict)

    @property
    def due(self) -> float:
        """On `clock`."""
        if self.gone or self.killed:
            return math.inf
        due = self.stopped_at + self.allowed + self.hold
        if self.allowance and self.may_extend and not self.timeouts.is_exact:
            return max(due, self.allowance.due + self.timeouts.kill - self.timeouts.close)
        return due

    def note(self, message: object) -> None:
        """Keep what the rank says of itself."""
        match message:
            case messages.GroupOpened(generation, close_timeout, is_exact):
                self.generation, self.is_cleaning_up = generation, False
                self.timeouts = Timeouts(close_timeout, is_exact=is_exact)
            case messages.CleaningUp():
                self._begin_clean_up()
            case messages.UsesDevice():
                self.uses_device = True
            case messages.ClosedCleanly():
                self.closed_cleanly = True
            case messages.Holding(seconds):
                self._set_hold(seconds)
            case messages.SnapshotReply(request, snapshot):
                recent = list(self.answers.items())[-_ANSWERS_KEPT:]
                self.answers = {**dict(recent), request: snapshot}
            case Disconnected():
                self.channel = None

    def _set_hold(self, seconds: float) -> None:
        if self.hold and not seconds and self.stopped_at < math.inf:
            self.allowed += min(clock.now() - self.stopped_at, self.hold)
        self.hold = seconds

    def _begin_clean_up(self) -> None:
        self.is_cleaning_up = True
        if self.allowance:
            self.allowance.begin()

    def _allow(self, seconds: float, flag: str, may_extend: bool) -> None:
        if self.stopped_at < math.inf:
            return
        self.stopped_at, self.allowed = clock.now(), seconds
        self.flag, self.may_extend = flag, may_extend
        if process := self.connected or self.process:
            self.allowance = Allowance(process.pid)
        if self.is_cleaning_up:
            self._begin_clean_up()

    def is_overdue(self) -> bool:
        """A rank that is writing a core dump gets more time, since SIGKILL would cut that short."""
        now = clock.now()
        if self.allowance and not self.gone and now > self.stopped_at + 1:
            self.allowance.update()
        if now >= self.due and now < self.stopped_at + _CORE_DUMP_SECONDS:
            if any(each.is_dumping_core() for each in (self.connected, self.process) if each):
                self.allowed += now - self.due + 0.5
        return now >= self.due

    def signal_tree(self, number: int) -> None:
        if self.process and self.process.is_alive():
            for process in self.process, *processes.descendants(self.process.pid):
                process.send(number)

    def end(self, cause: Cause) -> None:
        """Not by SIGTERM where we can help it: a script's handler may try to reach the dead."""
        asked = self.stopped_at < math.inf
        self._allow(self.timeouts.kill, "--close-timeout", may_extend=True)
        if self.channel:
            self.channel.send(messages.End(cause))
        elif not asked:
            self._begin_clean_up()  # in a handler, or it ends at once
            self.signal_tree(signal.SIGTERM)

    def stop(self, number: int, chosen: float | None) -> None:
        """Pass on a signal. If it would kill the rank outright, raise an exception instead.

        `chosen` is the user's `--shutdown-timeout`.
        """
        seconds = CLEAN_UP_SECONDS if chosen is None else chosen
        if not (self.channel and self.connected):
            self._allow(seconds, "--shutdown-timeout", may_extend=False)
            self.signal_tree(number)
            return
        forwarded = self.connected.catches(number)
        if forwarded is not False or (chosen is not None and not self.timeouts.is_exact):
            self._allow(seconds, "--shutdown-timeout", may_extend=False)
        else:
            self._allow(min(seconds, self.timeouts.kill), "--close-timeout", may_extend=True)
        self.channel.send(messages.Stop(number, seconds, forwarded))
        if forwarded:
            self.connected.send(number)
        elif forwarded is False:
            self.end(interrupted(number))

    def kill(self) -> None:
        self.killed = True
        for process in filter(None, (self.process, self.connected)):
            process.send(signal.SIGKILL)

    def _dumped(self, start: int = 0) -> frames.Stack:
        try:
            with open(self.stack_file, "rb") as file:
                file.seek(start)
                text = file.read(1 << 20).decode(errors="replace")
        except OSError:
            return []
        return frames.from_fault_dump(text, self.main_thread)

    def death(self, code: int) -> Cause:
        cause = died(
            self.number, code, socket.gethostname(), self.process.pid if self.process else 0
        )
        crashed = -code in (
            signal.SIGSEGV,
            signal.SIGBUS,
            signal.SIGFPE,
            signal.SIGILL,
            signal.SIGABRT,
        )
        if crashed and self.connected and (stack := self._dumped()):
            lines = list(frames.shown(stack))
            if code == -signal.SIGABRT and waits.call(stack) and not self.uses_device:
                lines.append("gloo aborts like this when ranks pass tensors of different sizes.")
            return replace(cause, location=frames.location(stack) or None, detail="\n".join(lines))
        if code == -signal.SIGKILL and not self.killed:
            return replace(
                cause, detail="If nobody sent that, the kernel may have run out of memory."
            )
        return cause

    def request_stack(self) -> int | None:
        """Have the stack written by a handler that needs no GIL. Gives where it will start."""
        if not (self.connected and self.stack_file and STACK_SIGNAL):
            return None
        try:
            start = os.path.getsize(self.stack_file)
        except OSError:
            return None
        # The handler is gone once the interpreter shuts down, and after an exec.
        catches = self.connected.catches(STACK_SIGNAL)
        if catches or (catches is None and self.channel and not self.closed_cleanly):
            self.connected.send(STACK_SIGNAL)
        return start

    def silent_snapshot(self, start: int | None, seconds: float) -> Snapshot:
        """For a rank that does not answer. `start` is what `request_stack` gave."""
        process = self.connected or self.process
        pid = process.pid if process else None
        blank = Snapshot(self.number, blame.SILENT, socket.gethostname(), pid)
        if start is None:
            return blank
        seen: list[frames.Stack] = [[]]

        def settled() -> bool:
            seen.append(self._dumped(start))
            return bool(seen[-1]) and seen[-1] == seen[-2]

        poll(settled, seconds, 0.01)
        return waits.placed(blank, seen[-1])


class Ranks:
    def __init__(self, numbers: Iterable[int], folder: str, timeouts: Timeouts) -> None:
        self._folder = folder
        # A key is never used twice, since a late message about the last attempt's ranks may come.
        self.by_key = {str(next(_numbers)): Rank(n, timeouts) for n in numbers}

    def __iter__(self) -> Iterator[Rank]:
        return iter(self.by_key.values())

    def on(self, channel: Channel) -> Rank | None:
        return next((rank for rank in self if rank.channel is channel), None)

    def with_pid(self, pid: int) -> Rank | None:
        return next((r for r in self if r.process and r.process.pid == pid and not r.gone), None)

    def greet(
        self, hello: messages.Hello, channel: Channel, is_member: Callable[[Process], bool]
    ) -> Rank | None:
        """Accept the sender as that rank. We are going to signal it, so it must be the job's."""
        rank = next((rank for rank in self if rank.number == hello.rank), None)
        if rank is None:
            return None
        pid, process = channel.peer_pid(), rank.process
        if not (process and process.pid == pid):  # which may have exited while we imported torch
            process = Process.find(pid)
            if not (process and is_member(process)):
                return None
        # A helper that the rank has started inherits its environment, but not its place.
        if rank.connected and rank.connected != process and rank.connected.is_alive():
            return None
        rank.channel, rank.connected, rank.main_thread = channel, process, hello.main_thread
        if name := os.path.basename(hello.stack_file):
            rank.stack_file = os.path.join(self._folder, name)
        channel.send(messages.Welcome())
        return rank

    def probe(self, with_stacks: bool) -> list[Snapshot]:
        """Where each rank is. Blocks, so it runs beside the loop that receives the answers."""
        number = next(_numbers)
        asked = []
        for rank in self:
            if (channel := rank.channel) and not rank.gone:
                channel.send(messages.SnapshotRequest(number, with_stacks))
                asked.append(rank)
        poll(lambda: all(number in rank.answers for rank in asked), _ANSWER_SECONDS, 0.005)
        answers = {rank.number: rank.answers.pop(number, None) for rank in self}
        silent = [rank for rank in asked if with_stacks and not answers[rank.number]]
        starts = {rank.number: rank.request_stack() for rank in silent}
        due = time.monotonic() + 0.1

        def snapshot(rank: Rank) -> Snapshot:
            if rank.gone:
                return Snapshot(rank.number, FINISHED)
            start = starts.get(rank.number)
            return answers[rank.number] or rank.silent_snapshot(start, due - time.monotonic())

        return [snapshot(rank) for rank in self]
