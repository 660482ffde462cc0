"""What the launcher prints of an attempt, in order and without holding it up."""

import signal
import socket
import threading
import time
from collections.abc import Iterable
from dataclasses import asdict, replace

from adjourn._control.connections import StoreError
from adjourn._control.store_client import StoreLog
from adjourn._launch.agent import backlog
from adjourn._launch.agent.attempt_log import AttemptLog
from adjourn._launch.agent.deaths import Deaths
from adjourn._launch.agent.rank import Rank
from adjourn._launch.nodes.assignment import Assignment
from adjourn._model import blame, deadlock, events, rank_sets, render
from adjourn._model.cause import Cause
from adjourn._model.log_entries import NO_GENERATION, Notice, RestoreNotice, Straggler
from adjourn._model.rank_status import WAITING, RankStatus
from adjourn._model.restarts import Signature, signature
from adjourn._os import clock, console, threads
from adjourn._os.threads import poll

_STOPPED_SECONDS = 0.7
_HANG_SECONDS = 1.0


class FailurePrinter:
    def __init__(
        self,
        assignment: Assignment,
        ranks: Iterable[Rank],
        for_caller: bool,
        printed: set[Signature],
        deaths: Deaths,
        log: AttemptLog,
    ) -> None:
        """`printed` collects the failures that have been shown in full, over the whole job."""
        self._assignment, self._for_caller, self._printed = assignment, for_caller, printed
        self._ranks, self._deaths = {rank.number: rank for rank in ranks}, deaths
        self._log = log
        self._worker = threads.Worker(threads.warn("the failure message", "it is not printed"))
        self._ranks_gone = threading.Event()
        self._last: tuple[Cause, int] | None = None
        self.completed: dict[Cause, Cause] = {}  # with what we have learned of each since

    def say(
        self, text: str, once: bool = False, event: str = events.NOTICE, **fields: object
    ) -> None:
        if once and (text,) in self._printed:
            return
        if once:
            self._printed.add((text,))
        self._log.add(event, text, at := time.time(), **fields)
        self._worker.add(lambda: console.announce(text, at))

    def print_news(self, entry: Notice | RestoreNotice | Straggler) -> None:
        if isinstance(entry, Notice):
            self.say(entry.text, entry.once)
        else:
            event = events.RESTORE if isinstance(entry, RestoreNotice) else events.STRAGGLER
            self.say(event=event, **asdict(entry))

    def print_failure(self, cause: Cause, generation: int) -> None:
        if self._last == (cause, generation):
            return
        self._last = cause, generation
        self.completed.setdefault(cause, cause)
        full = self._deaths.with_hint(cause)
        at = self._log.add_cause(full, generation)
        needs_stack = cause.kind == "stall" and cause.location is None
        if signature(cause) in self._printed and not needs_stack and not self._for_caller:
            first_line = str(cause).partition("\n")[0]
            self._worker.add(lambda: console.announce(f"{first_line}, as before", at))
            return
        self._printed.add(signature(cause))
        # A rank that did not answer cannot end itself. We get its stack, and then kill it.
        silent = [
            self._ranks[number] for number in cause.ranks if needs_stack and number in self._ranks
        ]
        starts = [rank.request_stack() for rank in silent]
        for rank in silent:
            if rank.connected:
                rank.connected.send(signal.SIGCONT)
        stacks = list(zip(silent, starts, strict=True))
        self._worker.add(lambda: self._print(cause, full, generation, stacks, at))

    def _print(
        self,
        cause: Cause,
        full: Cause,
        generation: int,
        silent: list[tuple[Rank, int | None]],
        at: float,
    ) -> None:
        for rank, start in silent:
            snapshot = rank.silent_snapshot(start, 0.5)
            if not rank.hold:
                rank.killed_for = cause, generation
                rank.kill()
            if snapshot.stack and full is cause:
                lines = [
                    cause.detail,
                    f"rank {rank.number}'s stack:",
                    *render.indent(snapshot.stack),
                ]
                full = replace(
                    cause,
                    location=snapshot.location,
                    host=socket.gethostname(),
                    pid=snapshot.pid,
                    detail="\n".join(lines),
                )
        if len(self._assignment.nodes) == 1:  # or the nodes' reports would differ
            self.completed[cause] = full
        try:
            others = self._stopped_ranks(cause, generation)
        except StoreError:
            others = []
        lines = render.stopped(cause, others)
        if self._for_caller:
            self.completed[cause] = replace(
                full, detail="\n".join(filter(None, [full.detail, *lines]))
            )
        else:
            console.announce(render.failure(full, lines), at)

    def _stopped_ranks(self, cause: Cause, generation: int) -> list[RankStatus]:
        if generation == NO_GENERATION or cause.kind in ("mismatch", "stall"):
            return []
        store = self._assignment.store.with_timeout(_STOPPED_SECONDS)
        log = StoreLog.of_generation(store, generation, self._assignment.size)
        dead = len(cause.ranks) if cause.kind in ("signal", "lost") else 0

        def answers() -> dict[int, RankStatus]:
            return log.snapshots("stopped") | log.snapshots("finished")

        def complete() -> bool:
            if self._ranks_gone.is_set() and len(self._assignment.nodes) == 1:
                return True
            # The counts are cheap, but a rank may be in both lists.
            enough = log.store.count("stopped") + log.store.count("finished") + dead >= log.size
            return enough and len(answers()) + dead >= log.size

        poll(complete, _STOPPED_SECONDS, 0.01)
        return list(answers().values())

    def print_kill(self, ranks: list[Rank]) -> None:
        """Call this before the kill, while their files are still open."""
        names, waited = rank_sets.name(r.number for r in ranks), clock.now() - ranks[0].stopped_at
        files = [path for rank in ranks if rank.allowance for path in rank.allowance.files()]
        advice = render.more_time(ranks[0].flag, files)
        self.say(f"{names} did not stop in {waited:.0f} s, and had to be killed. {advice}")

    def print_signal(self, cause: Cause, snapshots: list[RankStatus]) -> None:
        """One line, and where the ranks are too if the signal has found the job hanging."""
        by_rank = {snapshot.rank: snapshot for snapshot in snapshots}
        line = cause.headline + "; stopping the ranks"
        if cause.status == 128 + signal.SIGINT:
            line += " (Ctrl-C again kills them)"
        positions: Iterable[str] = ()
        if proof := deadlock.diagnose(by_rank):
            positions = render.failure(proof.cause).splitlines()
        elif any(s.state == WAITING and s.waited >= _HANG_SECONDS for s in snapshots):
            positions = blame.waiting_positions(by_rank, self._assignment.size)
        self.say("\n".join([line, *render.indent(positions)]), event=events.INTERRUPT)

    def finish(self) -> None:
        self._ranks_gone.set()
        backlog.add(self._worker.finish(5.0))
