"""The threads beside an open group: one blocks on the store, one keeps time and reacts."""

import collections
import contextlib
import functools
import math
import select
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from adjourn._group.monitor import probe
from adjourn._model import blame, codec, event, render
from adjourn._model.cause import Cause
from adjourn._model.event import Event
from adjourn._model.snapshot import WAITING
from adjourn._os.threads import Task
from adjourn._torch.wait_detector import STUCK_SECONDS

if TYPE_CHECKING:
    from adjourn._group.guard import Guard

TICK_SECONDS = 0.25
NOTICE_SECONDS = 60.0
_PING_SECONDS = 120.0  # or a firewall would forget the connection that closing needs
_PROBE_GAP_SECONDS = 0.75  # however many ranks start to wait, all are asked no more often


def store_lost(why: str) -> Cause:
    return Cause("lost", (), f"lost the store: {why}")


class Watcher:
    def __init__(self, guard: "Guard") -> None:
        self._guard = guard
        self._board = guard.board
        self.cursor = 0  # the first slot of the log that this rank has not seen
        self._doorbell, self.bell = socket.socketpair()
        self.bell.setblocking(False)
        self._errands: collections.deque[Callable[[], object]] = collections.deque()
        self._listening = self._watching = True
        self._inquiry: Task[None] | None = None
        self._inquiry_began = self._last_probe = -math.inf
        self._waited = 0.0
        self._look_at, self._notice_at = STUCK_SECONDS, NOTICE_SECONDS
        self._nudge_at = math.inf
        self._ping_at = time.monotonic() + _PING_SECONDS
        self._listener = Task(self._listen)
        self._watch_task = Task(self._watch)

    def soon(self, errand: Callable[[], object]) -> None:
        """Have the watcher do something. Safe in a signal handler."""
        self._errands.append(errand)
        with contextlib.suppress(OSError):
            self.bell.send(b"\0")

    def departed(self) -> None:
        """Unless the others are right behind us, those who wait for us must look again."""
        self._nudge_at = time.monotonic() + 0.05 + self._board.size / 2000
        self.soon(bool)

    def close(self, seconds: float) -> None:
        """A thread that returns from the store during interpreter shutdown aborts the process."""
        due = time.monotonic() + seconds
        if self._nudge_at < math.inf:
            self._listener.wait(self._nudge_at - time.monotonic())
        self._listening = False
        self.soon(self._leave)
        for task in filter(None, (self._watch_task, self._listener, self._inquiry)):
            task.wait(due - time.monotonic())

    def _leave(self) -> None:
        self._watching = False
        if not self._listener.wait(0) and not self._guard.ending.verdict:
            self._nudge()

    def _nudge(self) -> None:
        self._nudge_at = math.inf
        # Any event wakes our listener, and either kind makes the waiters look again.
        nudge = Event(event.NUDGE, self._guard.rank)
        self._board.post(nudge, self.cursor, lambda e: e.type in (event.NUDGE, event.VERDICT))

    def _listen(self) -> None:
        try:
            for slot, entry in self._board.follow():
                self.cursor = slot + 1
                if entry.type == event.VERDICT:
                    self._guard.ending.begin(entry)
                    return
                self.soon(functools.partial(self._on_event, slot, entry))
                if not self._listening:
                    return
        except RuntimeError:
            if self._listening:
                lost = store_lost("the process that served it has gone")
                self._guard.ending.begin_alone(lost)

    def _watch(self) -> None:
        doorbell = select.poll()
        doorbell.register(self._doorbell, select.POLLIN)
        while self._watching:
            pause = min(TICK_SECONDS, max(self._nudge_at - time.monotonic(), 0))
            if doorbell.poll(pause * 1000):
                for number in self._doorbell.recv(4096).replace(b"\0", b""):
                    self._errands.append(functools.partial(self._guard.signals.arrived, number))
            self._errands.append(self._tick)
            while self._errands:
                # An error in our own diagnosis must never end the job.
                with contextlib.suppress(Exception):
                    self._errands.popleft()()
        self._doorbell.close()
        self.bell.close()

    def _on_event(self, slot: int, entry: Event) -> None:
        if entry.type == event.PROBE:
            self._answer(slot, entry)
        elif entry.type == event.NUDGE:
            self._look_at = STUCK_SECONDS
        else:
            self._guard.stop.on_event(entry)

    def _answer(self, slot: int, probe: Event) -> None:
        self._last_probe = time.monotonic()
        self._note_wait()
        if probe.number == event.LONG_WAIT and self._waited:
            self._notice_at = 3 * max(self._waited, NOTICE_SECONDS)
        if self._guard.witness.departed_at is None:
            snapshot = self._guard.witness.snapshot(device_stacks=probe.number != event.FIRST_LOOK)
            if snapshot.state == WAITING or self._waited >= STUCK_SECONDS:
                self._look_at = max(2 * self._waited, 2 * STUCK_SECONDS)
            self._board.enlist(f"answers/{slot}", [codec.encode(snapshot)])

    def _note_wait(self) -> None:
        departed_at = self._guard.witness.departed_at
        if departed_at is None:
            waited = self._guard.observer.pulse()
        else:
            waited = 0.0 if self._guard.for_script else time.monotonic() - departed_at
        if waited < self._waited or not waited:
            self._look_at, self._notice_at = STUCK_SECONDS, NOTICE_SECONDS
        self._waited = waited

    def _tick(self) -> None:
        guard, now = self._guard, time.monotonic()
        if guard.ending.verdict or not self._watching:
            return
        if now >= self._nudge_at:
            self._nudge()
        if now >= self._ping_at:
            self._ping_at = now + _PING_SECONDS
            Task(guard.ending.look_for_verdict)
        self._note_wait()
        guard.signals.tick()
        limit = guard.hang_timeout or math.inf
        if self._inquiry and not self._inquiry.wait(0):
            if now > self._inquiry_began + limit + guard.store_timeout:
                guard.ending.begin_alone(store_lost("it does not answer"))
        elif now < self._last_probe + _PROBE_GAP_SECONDS:
            pass
        elif (
            self._waited >= self._look_at
            and guard.witness.departed_at is None
            and self._waited < limit
        ):
            self._inquire(self._find_deadlock)
        elif self._waited >= min(limit, self._notice_at):
            self._inquire(functools.partial(self._tell_of_wait, limit))

    def _inquire(self, inquiry: Callable[..., None]) -> None:
        self._inquiry_began = self._last_probe = time.monotonic()
        self._inquiry = Task(functools.partial(inquiry, self.cursor))

    def _find_deadlock(self, cursor: int) -> None:
        guard = self._guard
        if cause := probe.find_deadlock(self._board, guard.rank, cursor, guard.ending.decided):
            guard.ending.propose(cause)

    def _tell_of_wait(self, limit: float, cursor: int) -> None:
        guard, waited = self._guard, self._waited
        snapshots = probe.survey(self._board, guard.rank, event.LONG_WAIT, cursor)
        if snapshots is None or self._waited < waited:
            return
        if guard.witness.departed_at is None and snapshots[guard.rank].state != WAITING:
            return  # a long call into native code, with no collective pending
        cause = blame.long_wait(snapshots, self._board.size, waited)
        if waited >= limit:
            guard.ending.propose(replace(cause, message=f"stall: {cause.message}"))
            return
        guard.announce(render.tell(replace(cause, message=f"no failure yet: {cause.message}")))
