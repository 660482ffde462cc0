"""The ranks of one attempt on this machine: who they are, how to stop them, where they stand."""

import contextlib
import itertools
import math
import os
import signal
import socket
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from adjourn._control.channel import Channel, Message
from adjourn._group import launcher_client
from adjourn._model import blame, codec
from adjourn._model.cause import Cause, died, interrupted
from adjourn._model.snapshot import FINISHED, Snapshot
from adjourn._os import frames, processes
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

    def note(self, message: Message) -> None:
        """Keep what the rank says of itself."""
        kind = message["type"]
        if kind == "opened":
            self.generation, self.close_timeout = message["generation"], message["seconds"]
        elif kind == "orderly":
            self.orderly = True
        elif kind == "hold":
            self._set_hold(message["seconds"])
        elif kind == "snapshot" and (snapshot := codec.decode(Snapshot, message["snapshot"])):
            self.answers = {**dict(list(self.answers.items())[-8:]), message["number"]: snapshot}
        elif kind == "closed":
            self.channel = None

    def _set_hold(self, seconds: float) -> None:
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

    def stop(self, number: int, seconds: float) -> None:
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
            self.end(interrupted(number))

    def kill(self) -> None:
        self.killed = True
        for process in filter(None, (self.process, self.linked)):
            process.send(signal.SIGKILL)

    def _dumped(self, start: int = 0) -> frames.Stack:
        assert self.linked
        with (
            contextlib.suppress(OSError),
            open(launcher_client.stack_file(self.folder, self.linked.pid), "rb") as file,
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
        if not (self.linked and self.dumps and launcher_client.STACK_SIGNAL):
            return 0
        try:
            start = os.path.getsize(launcher_client.stack_file(self.folder, self.linked.pid))
        except OSError:
            return 0
        if self.linked.catches(
            launcher_client.STACK_SIGNAL
        ):  # no longer, once the interpreter shuts down
            self.linked.send(launcher_client.STACK_SIGNAL)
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


class Ranks:
    def __init__(self, numbers: Iterable[int], folder: str, close_timeout: float) -> None:
        # A key is never used twice, since a late word about the last attempt's ranks may come.
        self.by_key = {str(next(_numbers)): Rank(n, folder, close_timeout) for n in numbers}

    def __iter__(self) -> Iterator[Rank]:
        return iter(self.by_key.values())

    def on(self, channel: Channel) -> Rank | None:
        return next((rank for rank in self if rank.channel is channel), None)

    def with_pid(self, pid: int) -> Rank | None:
        return next((r for r in self if r.process and r.process.pid == pid and not r.gone), None)

    def greet(self, hello: Message) -> Rank | None:
        process = Process.find(hello["pid"])
        rank = next((rank for rank in self if rank.number == hello["rank"]), None)
        if rank and rank.process and rank.process.pid == hello["pid"]:
            process = rank.process  # it may have exited while the launcher imported torch
        elif not (rank and process and process.is_alive()):
            return None
        # A helper that the rank has started inherits its environment, but not its place.
        if rank.linked and rank.linked != process and rank.linked.is_alive():
            return None
        rank.channel, rank.linked = hello["from"], process
        rank.thread, rank.dumps = hello["thread"], hello["dumps"]
        hello["from"].send("welcome")
        return rank

    def survey(self, thorough: bool) -> list[Snapshot]:
        """Where each rank stands. Blocks, so it runs beside the loop that receives the answers."""
        number = next(_numbers)
        asked = [rank for rank in self if rank.channel and not rank.gone]
        for rank in asked:
            assert rank.channel
            rank.channel.send("look", number=number, thorough=thorough)
        poll(lambda: all(number in rank.answers for rank in asked), _ANSWER_SECONDS, 0.005)
        answers = {rank.number: rank.answers.pop(number, None) for rank in self}
        starts = {r.number: r.request_stack() for r in asked if thorough and not answers[r.number]}
        due = time.monotonic() + 0.1

        def snapshot(rank: Rank) -> Snapshot:
            if rank.gone:
                return Snapshot(rank.number, FINISHED)
            start = starts.get(rank.number, 1 << 40)
            return answers[rank.number] or rank.silent_snapshot(start, due - time.monotonic())

        return [snapshot(rank) for rank in self]
