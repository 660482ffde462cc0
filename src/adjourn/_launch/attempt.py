"""One attempt, from starting this machine's ranks until they have gone and the verdict is in."""

import contextlib
import functools
import math
import signal
import time
from dataclasses import replace

from adjourn._group import board as boards
from adjourn._group.board import Board
from adjourn._launch import commands, environment, narrator
from adjourn._launch import ranks as local
from adjourn._launch.hub import Hub
from adjourn._launch.job import Job
from adjourn._launch.logs import Outputs
from adjourn._launch.membership import Seat
from adjourn._launch.pool import Pool
from adjourn._launch.ranks import Rank
from adjourn._model import cause as causes
from adjourn._model import codec, event
from adjourn._model import ranks as rank_sets
from adjourn._model.cause import Cause
from adjourn._model.event import Event
from adjourn._model.report import Ending
from adjourn._model.snapshot import Snapshot
from adjourn._os.channel import Message
from adjourn._os.processes import Process
from adjourn._os.threads import Task, Worker
from adjourn._torch import numa

_OVER = "over"
_UNKILLABLE_SECONDS = 10.0


class Attempt:
    def __init__(
        self, job: Job, seat: Seat, folder: str, hub: Hub, pool: Pool, logs: Outputs
    ) -> None:
        self._job, self._seat, self._folder = job, seat, folder
        self._hub, self._pool, self._logs = hub, pool, logs
        self._board = Board(seat.store, "launchers", seat.size)
        self._ranks = [Rank(n, folder, job.close_timeout) for n in seat.ranks_of(seat.node_rank)]
        self._keys = {f"{id(self)}.{time.monotonic_ns()}.{r.number}": r for r in self._ranks}
        self._token = object()  # tells our own messages from an earlier attempt's
        self._narrator = narrator.Narrator(seat, self._ranks, job.for_caller)
        self._courier = Worker()  # the store may be on a node that has frozen
        self._handled: list[Cause] = []  # failures of groups, which the processes may outlive
        self._verdict: Event | None = None
        self._interrupt: Cause | None = None
        self._interrupt_came_first = False
        self._stopping: int | None = None
        self._stop_sent = self._done_sent = False
        self._give_up_at = math.inf

    def run(self) -> list[Ending]:
        follower = Task(self._follow)
        self._start()
        try:
            while not self._is_over():
                due = min(self._give_up_at, *(rank.due for rank in self._ranks))
                if message := self._hub.get(due - time.monotonic()):
                    self._handle(message)
                self._kill_overdue()
        finally:
            signals = len(self._hub.signals)
            started = [rank.process for rank in self._ranks if rank.process]
            impatient = self._hub.signals.count(signal.SIGINT) > 1
            self._pool.sweep(started, lambda: impatient or len(self._hub.signals) > signals)
            self._logs.end(self._verdict.cause if self._verdict else None)
            self._narrator.finish()
            self._post(Event(_OVER, number=self._seat.node_rank))
            self._courier.finish(1.0)
            follower.wait(1.0)
        return self._endings()

    def _is_over(self) -> bool:
        if time.monotonic() >= self._give_up_at:
            return True
        if not all(rank.gone for rank in self._ranks):
            return False
        if not self._verdict and not self._done_sent:
            self._done_sent = True
            self._courier.add(self._say_done)
        return self._verdict is not None

    def _endings(self) -> list[Ending]:
        if self._stopping is not None and self._interrupt is None:  # the store never heard of it
            self._interrupt, self._interrupt_came_first = causes.interrupted(self._stopping), True
        cause = (
            self._verdict.cause if self._verdict else Cause("lost", (), "no verdict was reached")
        )
        # If the processes ended of their group's last failure, the two are one attempt.
        earlier = self._handled[:-1] if self._handled[-1:] == [cause] else self._handled
        handled = [self._narrator.told.get(each, each) for each in earlier]
        endings = [Ending(each, in_process=True) for each in handled if each.kind != "interrupt"]
        failure = cause and self._narrator.told.get(cause, cause)
        if self._interrupt is None:
            return [*endings, Ending(failure)]
        if self._interrupt_came_first or not failure or failure.kind == "interrupt":
            return [*endings, Ending(self._interrupt)]
        return [*endings, Ending(failure), Ending(self._interrupt)]

    def _start(self) -> None:
        job, seat = self._job, self._seat
        environments = {
            index: environment.for_rank(job, seat, index, self._folder)
            for index in range(seat.processes)
        }
        outputs = self._logs.begin(environments)
        for index, key in enumerate(self._keys):
            command = numa.bound(commands.cold(job.program), index, job.numa_binding)
            self._pool.start(
                key,
                slot=index,
                environment=environments[index],
                outputs=outputs[index],
                command=command,
            )

    # The launchers' log.

    def _follow(self) -> None:
        with contextlib.suppress(RuntimeError):
            for slot, entry in self._board.follow():
                if entry.type == _OVER and entry.number == self._seat.node_rank:
                    return
                self._hub.put("logged", token=self._token, slot=slot, entry=entry)

    def _post(self, entry: Event) -> None:
        self._courier.add(lambda: self._board.post(entry))

    def _say_done(self) -> None:
        if self._board.store.add("done", 1) == len(self._seat.nodes):
            self._board.decide(Event(event.VERDICT))

    def _propose(self, cause: Cause, generation: int, follows: bool) -> None:
        """`follows`: this death is what one expects after a failure of the rank's group."""

        def decide() -> None:
            board = Board.of_generation(self._seat.store, generation, self._seat.size)
            earlier = board.verdict()
            first = earlier.cause if earlier and (earlier.fatal or follows) else None
            named = self._seat.with_hosts(first or cause)
            self._board.decide(Event(event.VERDICT, -1, named, True, generation))

        if generation < 0:
            generation = max(rank.generation for rank in self._ranks)
        if not self._verdict:
            self._courier.add(decide)

    def _on_logged(self, slot: int, entry: Event) -> None:
        if entry.type == event.VERDICT and not self._verdict:
            self._verdict = entry
            if entry.cause:
                self._fail(entry.cause, entry.generation)
        elif entry.type == event.FAILURE and entry.cause and not self._verdict:
            self._handled.append(entry.cause)
            self._tell(entry.cause, entry.generation)
        elif entry.type == event.NOTICE:
            self._narrator.say(entry.text)
        elif entry.type in (event.STOP, event.SIGNAL) and entry.number in signal.valid_signals():
            if self._interrupt is None:
                self._interrupt_came_first = self._verdict is None
                self._interrupt = causes.interrupted(
                    entry.number, entry.sender if entry.sender >= 0 else None
                )
                if entry.text:
                    self._interrupt = replace(self._interrupt, message=entry.text)
                if entry.type == event.STOP and self._stopping is None:
                    self._narrator.say(f"{self._interrupt.headline}; the ranks will stop together")
            if entry.type == event.SIGNAL:
                self._begin_stop(entry.number)
        elif entry.type == event.PROBE:
            Task(
                functools.partial(
                    self._answer_probe, slot, thorough=entry.number != event.FIRST_LOOK
                )
            )

    def _tell(self, cause: Cause, generation: int) -> None:
        expected = cause.kind in ("interrupt", "exit") or cause.status > 128
        if not (expected and (self._stopping is not None or self._interrupt)):
            self._narrator.tell(cause, generation)

    def _fail(self, cause: Cause, generation: int) -> None:
        self._tell(cause, generation)
        self._cancel_unstarted()
        for rank in self._ranks:
            rank.end(cause)

    def _cancel_unstarted(self) -> None:
        for key in self._pool.cancel():
            self._keys[key].gone = True

    # Signals.

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT and self._stopping is not None:
            self._give_up_at = time.monotonic() + 2.0
            self._cancel_unstarted()
            for rank in self._ranks:
                rank.kill()
        elif self._stopping is None:
            self._post(Event(event.SIGNAL, number=number))
            self._begin_stop(number)
        elif self._stop_sent:  # schedulers send SIGUSR1 first and SIGTERM later
            self._pass_on_signal(number)

    def _begin_stop(self, number: int) -> None:
        if self._stopping is not None:
            return
        self._stopping = number
        self._give_up_at = time.monotonic() + self._job.shutdown_timeout + 3600
        self._cancel_unstarted()

        def look_first() -> None:
            snapshots = []
            try:
                snapshots = self._survey(thorough=False)
            finally:
                self._hub.put("looked", token=self._token, snapshots=snapshots)

        Task(look_first)

    def _on_looked(self, snapshots: list[Snapshot]) -> None:
        assert self._stopping is not None
        cause = self._interrupt or causes.interrupted(self._stopping)
        self._narrator.say(narrator.interruption(cause, snapshots, self._seat.size))
        self._stop_sent = True
        self._pass_on_signal(self._stopping)

    def _pass_on_signal(self, number: int) -> None:
        for rank in self._ranks:
            rank.stop(number, causes.interrupted(number), self._job.shutdown_timeout)

    def _kill_overdue(self) -> None:
        late = [rank for rank in self._ranks if time.monotonic() >= rank.due]
        for rank in late:
            rank.kill()
        if late:
            waited = time.monotonic() - late[0].stopped_at
            names = rank_sets.name(rank.number for rank in late)
            self._narrator.say(f"{names} did not stop in {waited:.0f} s, and had to be killed")
        if all(rank.gone or rank.killed for rank in self._ranks) and any(
            r.killed for r in self._ranks
        ):
            self._give_up_at = min(self._give_up_at, time.monotonic() + _UNKILLABLE_SECONDS)

    # Looking in.

    def _survey(self, thorough: bool) -> list[Snapshot]:
        if len(self._seat.nodes) == 1:
            return local.survey(self._ranks, thorough)
        purpose = event.SECOND_LOOK if thorough else event.FIRST_LOOK
        probe = Event(
            event.PROBE, number=purpose, text=f"{self._seat.node_rank}.{time.monotonic_ns()}"
        )
        asking = Task(lambda: self._board.gather(self._board.post(probe) or 0, 0.6))
        return (
            list(asking.result(0).values())
            if asking.wait(0.8)
            else local.survey(self._ranks, thorough)
        )

    def _answer_probe(self, slot: int, thorough: bool) -> None:
        self._board.enlist(
            f"answers/{slot}", map(codec.encode, local.survey(self._ranks, thorough))
        )

    def _on_status(self, message: Message) -> None:
        def answer() -> None:
            snapshots = [codec.encode(snapshot) for snapshot in self._survey(thorough=True)]
            seat = self._seat
            message["from"].send("status", restarts=seat.restarts, size=seat.size, ranks=snapshots)

        Task(answer)

    # Messages from this machine's processes.

    def _handle(self, message: Message) -> None:
        kind, channel = message["type"], message.get("from")
        if loss := self._pool.notice(message):
            self._on_parent_lost(loss)
        sender = next((rank for rank in self._ranks if channel and rank.channel is channel), None)
        if kind == "signal":
            self._on_signal(message["number"])
        elif kind == "logged" and message["token"] is self._token:
            self._on_logged(message["slot"], message["entry"])
        elif kind == "looked" and message["token"] is self._token:
            self._on_looked(message["snapshots"])
        elif kind == "lost" and message["round"] == self._seat.round:
            self._on_node_lost(message["cause"], message["of_store"])
        elif kind == "joining" and message["round"] == self._seat.round and self._stopping is None:
            self._post(Event(event.SIGNAL, number=signal.SIGTERM, text="another node has come"))
        elif kind == "status":
            self._on_status(message)
        elif kind == "started" and message["key"] in self._keys:
            self._on_started(self._keys[message["key"]], message)
        elif kind == "exited":
            for rank in self._ranks:
                if rank.process and rank.process.pid == message["pid"] and not rank.gone:
                    self._on_exit(rank, message["code"])
        elif kind == "hello":
            self._on_hello(message)
        elif sender:
            self._from_rank(sender, message)
        if kind == "closed" and channel:
            channel.close()

    def _catch_up(self, rank: Rank) -> None:
        """For a rank that has come too late to hear what the others were told."""
        rank.stopped_at = math.inf
        if self._stop_sent and self._stopping is not None:
            rank.stop(
                self._stopping, causes.interrupted(self._stopping), self._job.shutdown_timeout
            )
        if self._verdict and self._verdict.cause:
            rank.end(self._verdict.cause)

    def _on_started(self, rank: Rank, message: Message) -> None:
        if "error" in message:
            rank.gone = True
            cause = Cause("exit", (rank.number,), f"could not be started: {message['error']}")
            self._propose(cause, -1, follows=False)
            return
        rank.process = Process(message["pid"], message["start"])
        if rank.killed:
            rank.kill()
        elif not rank.channel:
            self._catch_up(rank)

    def _on_hello(self, message: Message) -> None:
        process = Process.find(message["pid"])
        for rank in self._ranks:
            # A helper that the rank has started inherits its environment, but not its place.
            vacant = not rank.linked or rank.linked == process or not rank.linked.is_alive()
            if rank.number == message["rank"] and vacant and process and process.is_alive():
                rank.hello(message)
                self._catch_up(rank)

    def _from_rank(self, rank: Rank, message: Message) -> None:
        kind = message["type"]
        if kind == "opened":
            rank.generation, rank.close_timeout = message["generation"], message["seconds"]
        elif kind == "orderly":
            rank.orderly = True
        elif kind == "hold":
            rank.set_hold(message["seconds"])
        elif kind == "snapshot" and (snapshot := codec.decode(Snapshot, message["snapshot"])):
            rank.answers = {**dict(list(rank.answers.items())[-8:]), message["number"]: snapshot}
        elif kind == "closed":
            rank.channel = None
            if self._verdict and rank.linked != rank.process:
                rank.signal_tree(signal.SIGTERM)  # the wrapper would go on to its next command
        elif kind == "event" and (entry := codec.decode(Event, message["event"])):
            if entry.type != event.VERDICT:
                self._post(entry)
            elif entry.cause and entry.fatal:
                self._propose(entry.cause, rank.generation, follows=entry.cause.kind == "exit")
            else:
                self._post(replace(entry, type=event.FAILURE))

    def _on_exit(self, rank: Rank, code: int) -> None:
        rank.gone = True
        if code != 0:
            self._propose(rank.death(code), rank.generation, follows=code > 0 or rank.killed)
        elif rank.process and not self._verdict:
            seat, host = self._seat, self._seat.nodes[self._seat.node_rank].host
            where = seat.store, seat.size, rank.number, host, rank.process.pid, rank.orderly
            self._courier.add(functools.partial(boards.announce_exit, *where))

    def _on_node_lost(self, cause: Cause, of_store: bool) -> None:
        if of_store:  # there is nobody left to agree with
            self._on_logged(-1, Event(event.VERDICT, -1, cause, True))
        else:
            self._propose(cause, -1, follows=False)

    def _on_parent_lost(self, reason: str) -> None:
        """Nobody may be left to report the exits, so the sweep takes over from here."""
        self._propose(
            Cause("lost", (), reason, host=self._seat.nodes[self._seat.node_rank].host), -1, False
        )
        self._give_up_at = min(self._give_up_at, time.monotonic() + 1.0)
