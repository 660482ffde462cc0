"""One attempt, from the start of its ranks until they have gone and the verdict is in."""

import math
import signal
import time
from dataclasses import replace

from adjourn._control.channel import Message
from adjourn._launch.agent.failure_printer import FailurePrinter
from adjourn._launch.agent.peers import Peers
from adjourn._launch.agent.shutdown import Shutdown
from adjourn._launch.agent.starter import Starter
from adjourn._launch.agent.workers import Rank
from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue
from adjourn._launch.nodes.assignment import Assignment
from adjourn._model import codec, event, rank_sets, report
from adjourn._model.cause import Cause
from adjourn._model.event import Event
from adjourn._model.report import AttemptResult
from adjourn._model.restart_policy import Signature
from adjourn._os.processes import Process
from adjourn._os.threads import Task

_UNKILLABLE_SECONDS = 10.0


class Attempt:
    """Takes over the ranks that `starter` has just started."""

    def __init__(
        self,
        job: Job,
        assignment: Assignment,
        events: EventQueue,
        starter: Starter,
        printed: set[Signature],
    ) -> None:
        self._job, self._assignment, self._events, self._starter = job, assignment, events, starter
        self._ranks = starter.ranks
        self._printer = FailurePrinter(assignment, self._ranks, job.for_caller, printed)
        self._peers = Peers(assignment, self._ranks, lambda entry: self._put("logged", entry=entry))
        self._shutdown = Shutdown(self._ranks, self._printer, job.shutdown_timeout)
        self._handled: list[Cause] = []  # failures of groups, which the processes may outlive
        self._verdict: Event | None = None
        self._give_up_at = math.inf
        self.seconds_of_work = 0.0  # until the verdict

    def run(self) -> list[AttemptResult]:
        try:
            while not self._is_over():
                due = min(self._give_up_at, self._starter.due, *(rank.due for rank in self._ranks))
                if message := self._events.get(due - time.monotonic()):
                    self._handle(message)
                self._kill_overdue()
                self._starter.tick()
        finally:
            signals = len(self._events.signals)
            impatient = self._events.signals.count(signal.SIGINT) > 1
            self._starter.sweep(
                self._verdict.cause if self._verdict else None,
                hurry=lambda: impatient or len(self._events.signals) > signals,
            )
            self._printer.finish()
            self._peers.close()
        last = self._verdict.cause if self._verdict else Cause("lost", (), "no verdict was reached")
        told = self._printer.told
        return report.results(
            [told.get(cause, cause) for cause in self._handled],
            last and told.get(last, last),
            self._shutdown.cause,
            self._shutdown.came_first,
        )

    def _is_over(self) -> bool:
        if time.monotonic() >= self._give_up_at:
            return True
        if not all(rank.gone for rank in self._ranks):
            return False
        if not self._verdict:
            self._peers.say_done()
        return self._verdict is not None

    def _give_up_in(self, seconds: float) -> None:
        self._give_up_at = min(self._give_up_at, time.monotonic() + seconds)

    def _kill_overdue(self) -> None:
        late = [rank for rank in self._ranks if time.monotonic() >= rank.due]
        for rank in late:
            rank.kill()
        if late:
            waited = time.monotonic() - late[0].stopped_at
            names = rank_sets.name(rank.number for rank in late)
            self._printer.say(f"{names} did not stop in {waited:.0f} s, and had to be killed")
        if {rank.killed for rank in self._ranks if not rank.gone} == {True}:
            self._give_up_in(_UNKILLABLE_SECONDS)

    def _put(self, kind: str, **fields: object) -> None:
        """From other threads. The events outlives us, so the message says whose it is."""
        self._events.put(kind, attempt=self, **fields)

    def _handle(self, message: Message) -> None:
        kind, channel = message["type"], message.get("from")
        if loss := self._starter.notice(message):
            self._propose(Cause("lost", (), loss, host=self._assignment.own_host))
            self._give_up_in(1.0)  # nobody may be left to report the exits, so the sweep takes over
        ours = message.get("attempt") is self or message.get("round") == self._assignment.round
        if kind == "signal":
            self._on_signal(message["number"])
        elif kind == "logged" and ours:
            self._on_logged(message["entry"])
        elif kind == "looked" and ours:
            self._shutdown.go_ahead(message["snapshots"])
        elif kind == "lost" and ours and message["of_store"]:  # nobody is left to agree with
            self._on_logged(Event(event.VERDICT, -1, message["cause"], True))
        elif kind == "lost" and ours:
            self._propose(message["cause"])
        elif kind == "joining" and ours and self._shutdown.number is None:
            text = "another node has come"
            self._peers.post(Event(event.SIGNAL, number=signal.SIGTERM, text=text))
        elif kind == "status":
            Task(lambda: self._answer_status(message))
        elif kind == "started" and (rank := self._ranks.by_key.get(message["key"])):
            self._on_started(rank, message)
        elif kind == "exited" and (rank := self._ranks.with_pid(message["pid"])):
            self._on_exit(rank, message["pid"], message["code"])
        elif kind == "hello" and message.get("attempt") == self._assignment.attempts:
            if rank := self._ranks.greet(message):
                self._note_startup(rank, message)
                self._catch_up(rank)
        elif channel and (rank := self._ranks.on(channel)):
            self._from_rank(rank, message)
        if kind == "closed" and channel:
            channel.close()

    def _on_logged(self, entry: Event) -> None:
        if entry.type == event.VERDICT and not self._verdict:
            self._verdict = entry
            self.seconds_of_work = self._starter.startup.seconds_of_work()
            if entry.cause:
                self._tell(entry.cause, entry.generation)
                self._starter.cancel()
                for rank in self._ranks:
                    rank.end(entry.cause)
        elif entry.type == event.FAILURE and entry.cause and not self._verdict:
            self._handled.append(entry.cause)
            self._tell(entry.cause, entry.generation)
        elif entry.type == event.NOTICE:
            self._printer.say(entry.text)
        elif entry.type in (event.STOP, event.SIGNAL) and entry.number in signal.valid_signals():
            self._shutdown.hear(entry, before_verdict=self._verdict is None)
            if entry.type == event.SIGNAL and self._shutdown.number is None:
                self._begin_shutdown(entry.number)

    def _propose(self, cause: Cause, generation: int = -1, follows: bool = False) -> None:
        if not self._verdict:
            self._peers.propose(cause, generation, follows)

    def _tell(self, cause: Cause, generation: int) -> None:
        if not self._shutdown.explains(cause):
            self._printer.tell(cause, generation)

    def _on_signal(self, number: int) -> None:
        if self._shutdown.number is None:
            self._peers.post(Event(event.SIGNAL, number=number))
            self._begin_shutdown(number)
        elif number == signal.SIGINT:
            self._give_up_in(2.0)
            self._starter.cancel()
            for rank in self._ranks:
                rank.kill()
        else:  # schedulers send SIGUSR1 first and SIGTERM later
            self._shutdown.pass_on(self._ranks, number)

    def _begin_shutdown(self, number: int) -> None:
        self._shutdown.number = number
        self._give_up_in(self._job.shutdown_timeout + 3600)
        self._starter.cancel()

        def look_first() -> None:
            snapshots = []
            try:
                snapshots = self._peers.survey(thorough=False)
            finally:
                self._put("looked", snapshots=snapshots)

        Task(look_first)

    def _answer_status(self, message: Message) -> None:
        assignment, snapshots = (
            self._assignment,
            list(map(codec.encode, self._peers.survey(thorough=True))),
        )
        message["from"].send(
            "status", restarts=assignment.restarts, size=assignment.size, ranks=snapshots
        )

    def _catch_up(self, rank: Rank) -> None:
        """For a rank that has come too late to hear what the others were told."""
        rank.stopped_at = math.inf
        self._shutdown.pass_on([rank])
        if self._verdict and self._verdict.cause:
            rank.end(self._verdict.cause)

    def _on_started(self, rank: Rank, message: Message) -> None:
        if "error" in message:
            rank.gone = True
            complaint = f"could not be started: {message['error']}"
            self._propose(Cause("exit", (rank.number,), complaint))
            return
        rank.process = Process(message["pid"], message["start"])
        self._note_startup(rank, message)
        if rank.killed:
            rank.kill()
        elif not rank.channel:
            self._catch_up(rank)

    def _note_startup(self, rank: Rank, message: Message) -> None:
        self._starter.startup.note(rank.number - self._assignment.first_rank, message)

    def _from_rank(self, rank: Rank, message: Message) -> None:
        rank.note(message)
        self._note_startup(rank, message)
        if message["type"] == "closed" and self._verdict and rank.linked != rank.process:
            rank.signal_tree(signal.SIGTERM)  # the wrapper would go on to its next command
        elif message["type"] == "event" and (entry := codec.decode(Event, message["event"])):
            if entry.type != event.VERDICT:
                self._peers.post(entry)
            elif not (entry.cause and entry.fatal):
                self._peers.post(replace(entry, type=event.FAILURE))
            else:
                self._propose(entry.cause, rank.generation, entry.cause.kind == "exit")

    def _on_exit(self, rank: Rank, pid: int, code: int) -> None:
        rank.gone = True
        if self._verdict:
            return
        if code == 0:
            self._peers.announce_exit(rank, pid)
        else:
            self._propose(rank.death(code), rank.generation, code > 0 or rank.killed)
