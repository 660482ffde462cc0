"""What a verdict sets off in one rank: the account, the deadline, the exception and the abort."""

import math
import sys
import threading
import time
from typing import TYPE_CHECKING

from adjourn._group import abort, exceptions
from adjourn._group.monitor.watchdog import store_lost
from adjourn._group.signals import async_raise
from adjourn._model import codec, event, render
from adjourn._model.cause import Cause, PeerFailed
from adjourn._model.event import Event
from adjourn._os import console, files, frames
from adjourn._os.deadline import LAST_WORDS_SECONDS, Deadline
from adjourn._os.threads import Task, bounded, poll
from adjourn._torch import world

if TYPE_CHECKING:
    from adjourn._group.guard import Guard

STORE_SECONDS = 2.0  # how long a failing rank waits for the store before it goes on alone
_ROLL_CALL_SECONDS = 1.0


class AttemptResult:
    def __init__(self, guard: "Guard") -> None:
        self._guard = guard
        self.verdict: Event | None = None
        self.decided = threading.Event()
        self.aborted = threading.Event()
        self.deadline = Deadline(self._last_words)
        self.reachable_at = math.inf  # from when the user's block can take an exception
        self.stood_in = False  # a group was completed with stand-ins, and is useless
        self._over = threading.Event()
        self._imports = async_raise.import_depth(sys._getframe())
        self._tasks: list[Task[None]] = []
        self._began = 0.0

    @property
    def cause(self) -> Cause | None:
        return self.verdict.cause if self.verdict else None

    def error(self) -> BaseException:
        assert self.cause
        link, number = self._guard.link, self._guard.signals.ending_signal
        if link and link.stopping and not link.stopping.forwarded:
            number = link.stopping.number
        if number is not None and (self.cause.kind == "interrupt" or (link and link.stopping)):
            return exceptions.for_signal(number)
        return PeerFailed(self.cause)

    def propose(self, cause: Cause | None) -> None:
        """Put a cause, or success, to the other ranks. Whatever came first then begins."""
        guard = self._guard
        fatal = guard.for_script and cause is not None
        verdict = Event(event.VERDICT, guard.rank, cause, fatal, guard.board.generation)
        seconds = STORE_SECONDS if cause else guard.store_timeout
        try:
            self.begin(bounded(lambda: guard.board.decide(verdict, guard.watcher.cursor), seconds))
        except (TimeoutError, RuntimeError):
            self.begin_alone(cause or store_lost("it does not answer"))

    def begin_alone(self, cause: Cause) -> None:
        guard = self._guard
        self.begin(
            Event(event.VERDICT, guard.rank, cause, guard.for_script, guard.board.generation)
        )

    def begin(self, verdict: Event) -> None:
        """Called from any thread, and more than once: the first verdict counts."""
        guard = self._guard
        with async_raise.hold.changed:
            if self.verdict or self._over.is_set():
                return
            self.verdict, self._began = verdict, time.monotonic()
        if verdict.cause is None:
            self.deadline.set(guard.close_timeout)
        else:
            # Told before the abort begins, since that may hang with the GIL held.
            if verdict.sender == guard.rank and guard.link:
                guard.link.pass_on(verdict)
            elif verdict.sender == guard.rank:
                console.say(render.tell(verdict.cause))
            line = codec.encode(guard.witness.glance())
            self._tasks += Task(self._stop_rank), Task(lambda: self._roll_call(verdict, line))
        self.decided.set()

    def look_for_verdict(self) -> None:
        """In case the listener's connection was dropped without a word."""
        if verdict := self._guard.board.verdict():
            self.begin(verdict)

    def wait(self, ready: threading.Event) -> None:
        """Wait as long as live peers need, but not for a store that no longer answers."""
        while not ready.wait(1.0) and not self.verdict:
            try:
                bounded(self.look_for_verdict, self._guard.store_timeout)
            except (TimeoutError, RuntimeError):
                self.begin_alone(store_lost("it does not answer"))

    def finish(self) -> None:
        with async_raise.hold.changed:
            self._over.set()
        for task in self._tasks.copy():
            task.wait(min(self.deadline.remaining(STORE_SECONDS), STORE_SECONDS))
        self.deadline.cancel()

    def _roll_call(self, verdict: Event, line: str) -> None:
        guard, board = self._guard, self._guard.board
        if held := async_raise.hold.bound:
            board.enlist("holds", [str(math.ceil(held))])
        board.enlist("stopped", [line])
        if verdict.sender < 0:
            board.decide(verdict, guard.watcher.cursor)  # from the launcher: wake the listeners
        tells = verdict.sender == guard.rank and not guard.link
        if tells or guard.meeting.hosts_store:
            poll(lambda: board.count("stopped") >= board.size, _ROLL_CALL_SECONDS)
        if tells and verdict.cause:
            console.go_on(render.stopped(verdict.cause, board.snapshots("stopped").values()))

    def _seconds(self) -> float:
        link = self._guard.link
        allowed = link.stopping.due - time.monotonic() if link and link.stopping else 0
        return max(self._guard.close_timeout, allowed)

    def _is_reachable(self) -> bool:
        guard = self._guard
        in_init = guard.observer.owner in guard.tracker.creating
        return guard.closing or in_init or time.monotonic() >= self.reachable_at

    def _stop_rank(self) -> None:
        guard = self._guard
        poll(self._is_reachable, math.inf, 0.005)
        self.deadline.set(async_raise.hold.remaining(self._began) + self._seconds())
        if async_raise.hold.bound:
            async_raise.hold.wait(self._began)
            self.deadline.set(self._seconds())
        assert self.cause
        if self._should_raise():
            blamed = self.cause.kind == "exception" and guard.rank in self.cause.ranks
            patience = math.inf if blamed else guard.close_timeout / 2
            request = async_raise.Request(self.error, patience, self._began, self._imports)
            request.withdrawn = self._over
            request.ready = lambda: time.monotonic() >= self.reachable_at
            # First, because after an abort NCCL's waits return garbage without raising.
            async_raise.submit(request)
        try:
            abort.run(guard, self.cause)
        finally:
            self.aborted.set()

    def _should_raise(self) -> bool:
        guard = self._guard
        if guard.observer.owner != threading.main_thread().ident:
            return False
        stopping = guard.link and guard.link.stopping
        if guard.for_script and stopping and stopping.forwarded:
            # The script handles the signal itself, and may be saving its work just now.
            return world.has_nccl() or guard.observer.seems_blocked()
        return True

    def _last_words(self) -> int:
        guard, cause = self._guard, self.cause
        place = guard.observer.glance().place or frames.location(guard.opened_at)
        doing = f"did not stop ({place})"
        if guard.tearing_down:
            doing = f"did not finish {'aborting' if cause else 'destroying'} its groups"
        elif guard.closing:
            doing = f"did not finish closing ({place})"
        message = f"rank {guard.rank} {doing} in time"
        if cause is None:
            cause = guard.witness.cause_here("stall", message)
            if guard.link:
                guard.link.pass_on(Event(event.VERDICT, guard.rank, cause, fatal=True))
        if self.cause or not guard.link:
            console.say(f"{message}, so its process is ended")
        Task(lambda: guard.run_hooks(guard.hooks)).wait(LAST_WORDS_SECONDS * 0.6)
        Task(files.close_unclosed).wait(LAST_WORDS_SECONDS * 0.3)
        return cause.status if cause.kind == "interrupt" else 1
