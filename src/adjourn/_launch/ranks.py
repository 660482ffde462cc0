"""The ranks of one attempt on this machine: who they are, how to stop them, where they stand."""

import contextlib
import itertools
import math
import os
import signal
import socket
import time
from dataclasses import dataclass, field, replace

from adjourn._group import link
from adjourn._model import blame, codec
from adjourn._model.cause import Cause, died
from adjourn._model.snapshot import FINISHED, Snapshot
from adjourn._os import frames, processes
from adjourn._os.channel import Channel, Message
from adjourn._os.processes import Process
from adjourn._os.threads import poll
from adjourn._torch import waits

_ANSWER_SECONDS = 0.3
_numbers = itertools.count()


@dataclass
class Rank:
    number: int
    folder: str
    close_timeout: float
    process: Process | None = None  # the one that we started
    linked: Process | None = None  # the one that talks to us: the same, or one under a wrapper
    channel: Channel | None = None
    thread: int = 0
    dumps: bool = False
    generation: int = -1
    hold: float = 0.0
    orderly: bool = False  # it has left its groups, and said so to its peers
    gone: bool = False
    killed: bool = False
    stopped_at: float = math.inf
    allowed: float = 0.0
    answers: dict[int, Snapshot] = field(default_factory=dict)

    @property
    def due(self) -> float:
        return math.inf if self.gone or self.killed else self.stopped_at + self.allowed + self.hold

    def hello(self, message: Message) -> None:
        self.channel, self.linked = message["from"], Process.find(message["pid"])
        self.thread, self.dumps = message["thread"], message["dumps"]

    def set_hold(self, seconds: float) -> None:
        if self.hold and not seconds and self.stopped_at < math.inf:
            self.allowed += min(time.monotonic() - self.stopped_at, self.hold)
        self.hold = seconds

    def allow(self, seconds: float) -> None:
        if self.stopped_at == math.inf:
            self.stopped_at, self.allowed = time.monotonic(), seconds

    def signal_tree(self, number: int) -> None:
        if self.process and self.process.is_alive():
            for process in self.process, *processes.descendants(self.process.pid):
                process.send(number)

    def end(self, cause: Cause) -> None:
        """Not by SIGTERM where we can help it: a script's handler may try to reach the dead."""
        asked = self.stopped_at < math.inf
        self.allow(self.close_timeout + 1.5)  # the rank's own deadline comes first, and says more
        if self.channel:
            self.channel.send("end", cause=codec.encode(cause))
        elif not asked:
            self.signal_tree(signal.SIGTERM)

    def stop(self, number: int, cause: Cause, seconds: float) -> None:
        """Pass on a signal. If it would kill the rank outright, raise an exception instead."""
        if not (self.channel and self.linked):
            self.allow(seconds)
            self.signal_tree(number)
            return
        forwarded = self.linked.catches(number)
        self.allow(seconds if forwarded else min(seconds, self.close_timeout + 1.5))
        self.channel.send("stop", number=number, seconds=seconds, forwarded=forwarded)
        if forwarded:
            self.linked.send(number)
        else:
            self.end(cause)

    def kill(self) -> None:
        self.killed = True
        for process in filter(None, (self.process, self.linked)):
            process.send(signal.SIGKILL)

    def _dumped(self, start: int = 0) -> frames.Stack:
        assert self.linked
        with (
            contextlib.suppress(OSError),
            open(link.stack_file(self.folder, self.linked.pid), "rb") as file,
        ):
            file.seek(start)
            return frames.from_fault_dump(file.read(1 << 20).decode(errors="replace"), self.thread)
        return []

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
        if crashed and self.linked and (stack := self._dumped()):
            lines = list(frames.shown(stack))
            if code == -signal.SIGABRT and waits.call(stack):
                lines.append("gloo aborts like this when ranks pass tensors of different sizes.")
            return replace(cause, location=frames.location(stack) or None, detail="\n".join(lines))
        if code == -signal.SIGKILL and not self.killed:
            return replace(
                cause, detail="If nobody sent that, the kernel may have run out of memory."
            )
        return cause

    def request_stack(self) -> int:
        """Have the stack written by a handler that needs no GIL. Gives where it will start."""
        if not (self.linked and self.dumps and link.STACK_SIGNAL):
            return 0
        try:
            start = os.path.getsize(link.stack_file(self.folder, self.linked.pid))
        except OSError:
            return 0
        if self.linked.catches(link.STACK_SIGNAL):  # no longer, once the interpreter shuts down
            self.linked.send(link.STACK_SIGNAL)
        return start

    def silent_snapshot(self, start: int, seconds: float) -> Snapshot:
        pid = self.linked or self.process
        blank = Snapshot(self.number, blame.SILENT, socket.gethostname(), pid.pid if pid else None)
        if not (self.linked and self.dumps):
            return blank
        seen: list[frames.Stack] = [[]]

        def settled() -> bool:
            seen.append(self._dumped(start))
            return bool(seen[-1]) and seen[-1] == seen[-2]

        poll(settled, seconds, 0.01)
        return waits.placed(blank, seen[-1])


def survey(ranks: list[Rank], thorough: bool) -> list[Snapshot]:
    """Where each rank stands. Blocks, so it runs beside the loop that receives the answers."""
    number = next(_numbers)
    asked = [rank for rank in ranks if rank.channel and not rank.gone]
    for rank in asked:
        assert rank.channel
        rank.channel.send("look", number=number, thorough=thorough)
    poll(lambda: all(number in rank.answers for rank in asked), _ANSWER_SECONDS, 0.005)
    answers = {rank.number: rank.answers.pop(number, None) for rank in ranks}
    starts = {r.number: r.request_stack() for r in asked if thorough and not answers[r.number]}
    due = time.monotonic() + 0.1

    def snapshot(rank: Rank) -> Snapshot:
        if rank.gone:
            return Snapshot(rank.number, FINISHED)
        start = starts.get(rank.number, 1 << 40)
        return answers[rank.number] or rank.silent_snapshot(start, due - time.monotonic())

    return [snapshot(rank) for rank in ranks]
