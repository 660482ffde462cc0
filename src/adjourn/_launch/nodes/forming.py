"""From one round to the next: by a swap where spares allow it, and otherwise through elastic."""

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Protocol

from adjourn._control.store_client import StoreClient
from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue
from adjourn._launch.nodes.assignment import Assignment, NoAssignment, Node, Roster
from adjourn._launch.nodes.health import CHECK_SECONDS, Health, left_out
from adjourn._launch.nodes.rendezvous import ElasticRendezvous
from adjourn._launch.nodes.responder import Responder
from adjourn._launch.nodes.roll_call import Answer, RollCall, Verdict
from adjourn._launch.nodes.round import Round, Stores
from adjourn._launch.nodes.spare import Spare
from adjourn._launch.nodes.spare_list import JobStatus, SpareList
from adjourn._launch.reporting import EventLog
from adjourn._model import cause as causes
from adjourn._model.cause import Cause
from adjourn._model.events import NOTICE
from adjourn._os import console, debug, threads
from adjourn._os.threads import poll
from adjourn._torch.preload import CompilerSetting

_HOLD_BACK_SECONDS = 60.0  # twice elastic's last call
_UNUSED_SECONDS = 60.0  # for the first other node to come
_SPARES_EXIT_SECONDS = 3.0


class OwnRanks(Protocol):
    """What a spare needs of the launcher."""

    def compiler(self) -> CompilerSetting | None: ...

    def stand_by(self, guess: Assignment | None, compiler: CompilerSetting | None) -> None:
        """Keep standbys ready, for a moment. With no `guess`, this node is no spare any more."""


class Forming:
    def __init__(self, job: Job, events: EventQueue, log: EventLog, health: Health) -> None:
        self._job, self._events, self._log, self._health = job, events, log, health
        self.rendezvous = ElasticRendezvous(job, events)
        self._stores = Stores(self.rendezvous, job.rendezvous.port)
        self._numbers = itertools.count()
        self._responder: Responder | None = None
        self._spare: Spare | None = None
        self.spares: SpareList | None = None  # unless the backend has none
        self.own_ranks: OwnRanks | None = None
        self.round: Round
        self._roster: Roster
        self._me: Node

    def first(self, me: Node) -> Assignment:
        self._me = me
        self.rendezvous.wait(self._connect)
        self.rendezvous.wait(self._pass_checks, extra=CHECK_SECONDS)
        return self._enter(None) or self.again(self._me, self._lost)

    def _connect(self) -> None:
        rendezvous = self.rendezvous
        rendezvous.connect()
        listener, address = rendezvous.open_port()
        self._responder = Responder(listener)
        self._me = replace(self._me, responder=address)
        if rendezvous.participants and rendezvous.store:
            self._me = replace(self._me, elastic_name=rendezvous.participants.own_name)
            self.spares = SpareList(rendezvous, rendezvous.store)
            self._spare = Spare(self._job, rendezvous, self.spares, self._health, self._log)

    def _pass_checks(self) -> None:
        """The user has not asked for the GPU checks, so a job never fails to form for them."""
        health, spares = self._health, self.spares
        poll(health.is_done, math.inf)
        if not (problem := health.problem):
            return
        if spares and not health.command_has_failed:
            console.say(f"{problem}, so this node waits to see whether the job can do without it")
        seconds = min(_HOLD_BACK_SECONDS, self.rendezvous.join_seconds / 2)  # or the others give up
        if health.command_has_failed or (spares and poll(spares.job_runs, seconds, 0.5)):
            raise NoAssignment(left_out(problem), goes_on=not self.rendezvous.is_static)
        console.say(f"warning: this node is needed, so it takes part, though {problem}")

    def again(self, me: Node, gone: Collection[int], is_free: bool = False) -> Assignment:
        """`me` has the counts for the next attempt. A loss before it begins costs no more."""
        self._me = me
        while True:
            verdict = self._call_roll(gone, is_free) if self.spares else Verdict()
            if assignment := self._enter(verdict.roster):
                return assignment
            gone, is_free = self._lost, False

    def _call_roll(self, gone: Collection[int], is_free: bool) -> Verdict:
        roster, health, own = self._roster, self._health, self._roster.rank_of(self._me)

        def answer() -> Verdict:
            assert self.spares and own is not None
            poll(health.is_done, math.inf, 0.005)
            ours = Answer(self._me, health.problem, health.suspicion.error, is_free)
            return RollCall(self._job, self.rendezvous, self.spares, roster).hold(own, ours, gone)

        verdict = self.rendezvous.wait(answer, extra=CHECK_SECONDS + self._job.timeouts.node)
        health.cancel()
        health.record_exclusion(verdict.excluded_for)
        for each in verdict.unfit:
            if each.is_excluded and each.node_rank == own:
                raise NoAssignment(left_out(each.problem), goes_on=True)
            node = roster.nodes[each.node_rank]
            node.say_unfit(each.node_rank, each.problem, each.is_excluded, self._log)
        if verdict.roster and verdict.roster.rank_of(self._me) is None:
            text = "the others had lost touch with it, and a spare has taken its place"
            raise NoAssignment(left_out(text), goes_on=True)
        for rank, new in enumerate(verdict.roster.nodes if verdict.roster else ()):
            if new.id != (old := roster.nodes[rank]).id:
                text = f"the spare on {new.host} takes the place of node {rank} on {old.host}"
                self._log.say(NOTICE, text)
        return verdict

    def _enter(self, roster: Roster | None) -> Assignment | None:
        """The next attempt, in a new round. None if a node is lost before it can begin."""
        try:
            is_open = self.rendezvous.wait(lambda: self._open(roster), self._stand_by)
        finally:
            if self.own_ranks:
                self.own_ranks.stand_by(None, None)
        self._lost: Collection[int] = (0,)
        if not is_open and self.rendezvous.is_static:
            raise NoAssignment(Cause("lost", (), "node 0 has gone before the job could start"))
        if not is_open:
            return None
        first = self.round.first
        if assignment := self.round.with_fresh_store(first) if first.attempts else first:
            return assignment
        self._lost = self.round.heartbeat.lost
        self.round.leave()
        if self._events.signals:
            raise NoAssignment(causes.interrupted(self._events.signals[0]))
        if cause := self.round.heartbeat.cause:
            self._log.say(NOTICE, cause.message)
        return None

    def _stand_by(self) -> bool:
        if self.own_ranks and self._spare and (guess := self._spare.guess):
            self.own_ranks.stand_by(guess, self._spare.compiler)
            return True
        return False

    def _open(self, roster: Roster | None) -> bool:
        rendezvous = self.rendezvous
        if roster is None and self._spare and (news := self._spare.wait(self._me)):
            roster, own = news.roster, news.roster.rank_of(self._me) or 0
            self._health.record_exclusion(news.excluded_for)
            self._log.say(NOTICE, f"this spare takes over as node {own}")
            rendezvous.take_place(roster, own)
        if roster and rendezvous.store:
            return self._open_round(roster, rendezvous.store.within(roster.token))
        if not self._spare:
            rendezvous.join(self._me)
        with rendezvous.meeting(self._me) as (roster, keys):
            if self._spare and self.spares:
                self._spare.refuse_second_job(roster.nodes)
                if roster.rank_of(self._me) == 0:
                    self.spares.publish(JobStatus(roster))
            return self._open_round(roster, keys)

    def _open_round(self, roster: Roster, keys: StoreClient) -> bool:
        own, nodes = roster.rank_of(self._me) or 0, roster.nodes
        self._roster = roster
        self._me = replace(
            nodes[own],
            node_rank=own,
            restarts=max(node.restarts for node in nodes),
            attempts=max(node.attempts for node in nodes),
            refunded=max(node.refunded for node in nodes),
        )
        new = Round(self._job, self._events, self.rendezvous, self._stores)
        if not new.open(roster, self._me, next(self._numbers), keys):
            return False
        self.round = new
        if own == 0 and self.spares:
            on_error = threads.warn("informing the spares", "they import torch's compiler late")
            threads.background(lambda: self._share_compiler(new), on_error)
        return True

    def _share_compiler(self, current: Round) -> None:
        spares, ranks = self.spares, self.own_ranks
        assert spares and ranks
        poll(lambda: current.is_over or ranks.compiler(), math.inf, 0.5)
        if setting := ranks.compiler():
            _try(lambda: spares.share_compiler(setting))

    def hosts_of_spares(self) -> list[str]:
        found: list[str] = []
        if spares := self.spares:
            _try(lambda: found.extend(node.host for node in spares.alive()), 2.0)
        return found

    def end_job(self, cause: Cause | None) -> None:
        """Tell the spares, and the nodes that are waiting to join."""

        def tell() -> None:
            news = self.spares and self.spares.news()
            if news and news.roster.token != self._roster.token:
                return  # it has gone on without this node
            if self.spares:
                self.spares.publish(JobStatus(self._roster, has_ended=True, cause=cause))
            self.rendezvous.close()

        _try(tell)

    def serve_until_the_end(self) -> None:
        """For a node that is out. If it serves the rendezvous, the job still needs it for that."""
        participants, spares = self.rendezvous.participants, self.spares
        self._close_responder()
        if not (participants and spares and self.rendezvous.server):
            return
        self.rendezvous.stop_joining()
        console.say("this launcher stays until the job has ended, since it serves the rendezvous")

        def is_over() -> bool:
            return bool(self._events.signals) or participants.have_closed()

        def is_needed() -> bool:
            return participants.count() > 0 or spares.job_runs()

        while poll(lambda: is_over() or is_needed(), _UNUSED_SECONDS, 1.0):
            if poll(is_over, 1.0, 0.25):
                break

    def _close_responder(self) -> None:
        if self._responder:
            self._responder.close()
            self._responder = None

    def close(self) -> None:
        self._close_responder()
        if (spares := self.spares) and self.rendezvous.server:  # which has the news for them
            _try(lambda: self._events.signals or poll(lambda: not spares.alive(), math.inf))


def _try(request: Callable[[], object], seconds: float = _SPARES_EXIT_SECONDS) -> None:
    """For what the job can do without, if the rendezvous has gone."""
    try:
        threads.bounded(request, seconds)
    except Exception:  # each backend has errors of its own
        debug.log("the rendezvous does not answer", exc_info=True)
