"""Gives a launcher its place in one attempt after another, in a job on several machines.

The nodes first come together through torch elastic's rendezvous, and form a round. After each
attempt they meet (`between_attempts.py`), and `MultiNode.next` acts on the result: it ends the job,
restarts in the same round, or forms a new round. A new round takes spares where there are enough,
and otherwise goes through elastic again. This runs on the launcher's main thread.
"""

import functools
import itertools
import math
import signal
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Protocol

from adjourn._control.store_client import StoreClient
from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue
from adjourn._launch.nodes import between_attempts, hand_over
from adjourn._launch.nodes.admission import Admission
from adjourn._launch.nodes.assignment import Assignment, NoAssignment, Node, Roster, own_node
from adjourn._launch.nodes.between_attempts import MeetingResult, NodeVote
from adjourn._launch.nodes.health import CHECK_SECONDS, Health, left_out
from adjourn._launch.nodes.rendezvous import ElasticRendezvous
from adjourn._launch.nodes.responder import Responder
from adjourn._launch.nodes.round import Round, ServedStores
from adjourn._launch.nodes.spares import JobStatus, Spare, SpareList, was_preempted
from adjourn._launch.reporting import EventLog
from adjourn._model import cause as causes
from adjourn._model import restarts
from adjourn._model.cause import Cause
from adjourn._model.events import NOTICE, RESTART
from adjourn._model.restarts import AttemptFacts
from adjourn._os import console, debug, threads
from adjourn._os.threads import poll
from adjourn._torch.preload import CompilerSetting

_HOLD_BACK_SECONDS = 60.0  # twice elastic's last call
_UNUSED_SECONDS = 60.0  # for the first other node to come
_SPARES_EXIT_SECONDS = 3.0
_ALL_SIGNALS_SECONDS = 1.0  # within which a scheduler's signal reaches every node
_FROM_KEYBOARD = signal.SIGINT, signal.SIGQUIT


class LocalStandbys(Protocol):
    """What a spare needs from the part of the launcher that starts processes."""

    def compiler(self) -> CompilerSetting | None:
        """Returns how this node's ranks have imported torch's compiler, once they have."""

    def stand_by(self, guess: Assignment | None, compiler: CompilerSetting | None) -> None:
        """Tends the standbys for a moment. With no `guess`, this node is no longer a spare."""


class MultiNode:
    """The `Membership` of a job that may have more than one node."""

    def __init__(self, job: Job, events: EventQueue, log: EventLog, health: Health) -> None:
        self._job, self._events, self._log, self._health = job, events, log, health
        self._rendezvous = ElasticRendezvous(job, events)
        self.sockets = [self._rendezvous.listener] if self._rendezvous.listener else []
        self._admission = Admission(job, self._rendezvous)
        # The launcher sets these two before it calls `first`.
        self.standbys: LocalStandbys
        self.memories: hand_over.Memories
        self._stores = ServedStores(self._rendezvous, job.rendezvous.port)
        self._round_numbers = itertools.count()
        self._responder: Responder | None = None
        # These two stay None with a rendezvous backend that cannot have spares.
        self._spare: Spare | None = None
        self._spares: SpareList | None = None
        self._me: Node
        self._roster: Roster
        self._round: Round
        self._lost: Collection[int] = ()  # while the last round was being opened

    def first(self, processes: int) -> Assignment:
        self._me = own_node(self._job, processes)
        self._rendezvous.wait(self._connect)
        self._rendezvous.wait(self._pass_checks, extra=CHECK_SECONDS)
        return self._enter_round(None) or self._form_round(self._lost, is_free=False)

    def with_store(self, assignment: Assignment) -> Assignment:
        return assignment  # the nodes could not have agreed on it without a store

    def following(self, assignment: Assignment) -> Assignment | None:
        return assignment.following(*self._round.for_restarts)

    def spares(self) -> list[str]:
        return [node.host for node in self._running_spares(2.0)]

    def _running_spares(self, seconds: float = 2 * _SPARES_EXIT_SECONDS) -> list[Node]:
        found: list[Node] = []
        if spares := self._spares:
            _try(lambda: found.extend(spares.running()), seconds)
        return found

    def _connect(self) -> None:
        """Reaches the rendezvous, and starts the responder that tells others that we are alive.

        Raises if a job runs there to which this launcher does not belong.
        """
        rendezvous = self._rendezvous
        rendezvous.connect()
        listener, address = rendezvous.open_port()
        self._responder = Responder(listener)
        self._me = replace(self._me, responder=replace(address, name=self._responder.name))
        if rendezvous.participants and rendezvous.store:
            self._me = replace(self._me, elastic_name=rendezvous.participants.own_name)
            self._spares = SpareList(rendezvous, self._admission)
            self._spare = Spare(self._job, rendezvous, self._spares, self._health, self._log)
        self._admission.arrive(was_preempted)

    def _pass_checks(self) -> None:
        """Raises if the first health checks rule this node out.

        A failed `--health-check` always does. A bad GPU does so only if the job can form without
        this node, because the user has not asked for that check.
        """
        health, spares = self._health, self._spares
        poll(health.is_done, math.inf)
        if not (problem := health.problem):
            return
        if spares and not health.command_has_failed:
            console.say(f"{problem}, so this node waits to see whether the job can do without it")
        # The wait has to end before the other nodes give up on the rendezvous.
        seconds = min(_HOLD_BACK_SECONDS, self._rendezvous.join_seconds / 2)

        def job_runs() -> bool:
            self._admission.look_again()
            return bool(spares and spares.job_runs())

        if health.command_has_failed or (spares and poll(job_runs, seconds, 0.5)):
            raise NoAssignment(left_out(problem), goes_on=not self._rendezvous.is_static)
        console.say(f"warning: this node is needed, so it takes part, though {problem}")

    # What follows an attempt.

    def next(
        self, assignment: Assignment, cause: Cause | None, attempts: int, seconds: float
    ) -> Assignment | None:
        current = self._round
        if assignment.client is not current.first.client:
            assignment.store.close()
        after_loss = restarts.next_step(self._facts(assignment.after(cause, seconds), cause, None))
        is_loss = cause is not None and cause.kind == "lost" and bool(cause.ranks)
        met = None
        if cause and cause.kind == "interrupt" and not self._rendezvous.is_static:
            # If another node's signal is on its way to this one too, nobody is to be replaced.
            poll(lambda: self._events.signals or current.has_joiner, _ALL_SIGNALS_SECONDS)
        if not (is_loss and after_loss == restarts.STOP):
            met = self._meet_at_node_0(f"finished/{attempts}", seconds)
        assignment = assignment.after(cause, met.seconds if met else seconds)
        assignment = replace(assignment, attempts=attempts)
        facts = self._facts(assignment, cause, met)
        if would_restart := restarts.next_step(facts) == restarts.RESTART:
            assignment.say_restarting(self._log)
            if (wait := assignment.history.wait) or (met and met.is_checking):
                # A node may be lost, signalled or found unfit during the wait, so all meet again.
                current.wait_together(f"waiting/{attempts}", wait, self._health.is_done)
                met = self._meet_at_node_0(f"waited/{attempts}", seconds)
                facts = self._facts(assignment, cause, met)
        step = restarts.next_step(facts)
        if step == restarts.STOP:
            self._stop(assignment, facts, met.signal if met and would_restart else 0)
            return None
        if step != restarts.RESIZE:
            assignment = replace(assignment, restarts=assignment.restarts + 1)
        if step == restarts.RESTART and met and not met.may_change:
            if restarted := self._restart_in_round(assignment, met):
                return restarted
        if met and met.leaving:
            self._hand_over(assignment, met)
        current.leave()
        if self._events.signals or not self._rendezvous.answers():
            return None
        if not would_restart:
            used = f"{assignment.restarts_used} of {assignment.max_restarts} restarts used"
            self._log.say(RESTART, f"meeting the other nodes again ({used})", wait=0.0)
        gone = [*current.heartbeat.lost, *(met.leaving if met else ())]
        return self._restart_in_new_round(assignment, gone, step == restarts.RESIZE)

    def _hand_over(self, last: Assignment, met: MeetingResult) -> None:
        """Says which nodes leave a job that goes on, and has them pass on their kept state."""
        self._log.is_aside = last.node_rank in met.leaving
        for node in met.leaving:
            text = (
                f"node {node} on {last.nodes[node].host} was asked to stop, so it leaves, and the "
                "job goes on. To stop the job, signal all nodes."
            )
            self._log.say(NOTICE, text)
        arguments = self._round, self._rendezvous, self.memories, met.leaving
        self._round.run(functools.partial(hand_over.hand_over, *arguments))

    def _meet_at_node_0(self, name: str, seconds: float) -> MeetingResult | None:
        signals = self._events.signals.copy()
        is_needed = bool(signals and self._rendezvous.server)
        ends_job = is_needed or any(number in _FROM_KEYBOARD for number in signals)
        problem = self._health.problem if self._health.is_done() else None
        # Leaving a node out needs the rendezvous. If that has gone, the node has to stay.
        may_leave = bool(problem and self._spares and self._rendezvous.answers())
        first = signals[0] if signals else 0
        vote = NodeVote(name, self._me, first, seconds, problem, may_leave, ends_job=ends_job)
        return between_attempts.meet_at_node_0(self._round, vote, self._running_spares)

    def _facts(
        self, assignment: Assignment, cause: Cause | None, met: MeetingResult | None
    ) -> AttemptFacts:
        """Returns what the restart policy needs to know. Without `met`, a node has been lost."""
        facts = AttemptFacts(
            cause,
            assignment.restarts_left,
            len(assignment.nodes),
            self._job.rendezvous.min_nodes,
            not self._rendezvous.is_static,
        )
        if met is None:
            lost = max(len(self._round.heartbeat.lost), 1)
            return replace(facts, leaving=1 if self._events.signals else 0, lost=lost)
        return replace(
            facts,
            leaving=len(met.leaving),
            joining=met.has_joiner,
            replaceable=met.replaceable,
            must_stop=met.must_stop,
        )

    def _restart_in_round(self, assignment: Assignment, met: MeetingResult) -> Assignment | None:
        """Returns the next attempt on the same nodes, or None if one is lost before it begins."""
        for each in met.unfit:
            assignment.nodes[each.node_rank].say_unfit(
                each.node_rank, each.problem, False, self._log
            )
        restarted = self._round.with_fresh_store(assignment)
        if restarted is None and self._rendezvous.is_static:
            loss = self._round.heartbeat.cause
            raise NoAssignment(loss or assignment.loss((0,), "its store has gone"))
        return restarted

    def _restart_in_new_round(self, last: Assignment, gone: list[int], is_free: bool) -> Assignment:
        self._me = replace(
            last.nodes[last.node_rank],
            node_rank=last.node_rank,
            restarts=last.restarts,
            attempts=last.attempts,
            refunded=last.history.refunded,
        )
        new = self._form_round(gone, is_free)
        if [node.id for node in new.nodes] == [node.id for node in last.nodes]:
            return replace(new, history=replace(last.history, refunded=new.history.refunded))
        self._log.say(NOTICE, f"going on with {new.size} ranks on {len(new.nodes)} node(s)")
        return new

    # Forming a round.

    def _form_round(self, gone: Collection[int], is_free: bool) -> Assignment:
        """Forms rounds until one opens. A node that is lost meanwhile costs no further restart."""
        while True:
            roster = self._next_roster(self._spares, gone, is_free) if self._spares else None
            if assignment := self._enter_round(roster):
                return assignment
            gone, is_free = self._lost, False

    def _next_roster(
        self, spares: SpareList, gone: Collection[int], is_free: bool
    ) -> Roster | None:
        """Meets the nodes that are left. Returns None if they have to go back to elastic."""
        last, health = self._roster, self._health

        def meet() -> MeetingResult:
            poll(health.is_done, math.inf, 0.005)
            vote = NodeVote(
                "roster",
                self._me,
                problem=health.problem,
                hardware_error=health.strikes.error,
                is_free=is_free,
            )
            return between_attempts.meet_at_rendezvous(
                self._job, self._rendezvous, spares, last, vote, gone
            )

        met = self._rendezvous.wait(meet, extra=CHECK_SECONDS + self._job.timeouts.node)
        health.cancel()
        health.record_exclusion(met.excluded_for)
        for each in met.unfit:
            if each.is_excluded and each.node_rank == self._me.node_rank:
                raise NoAssignment(left_out(each.problem), goes_on=True)
            node = last.nodes[each.node_rank]
            node.say_unfit(each.node_rank, each.problem, each.is_excluded, self._log)
        if met.roster and met.roster.rank_of(self._me) is None:
            text = "the others had lost touch with it, and a spare has taken its place"
            raise NoAssignment(left_out(text), goes_on=True)
        for rank, new in enumerate(met.roster.nodes if met.roster else ()):
            if new.id != (old := last.nodes[rank]).id:
                text = f"the spare on {new.host} takes the place of node {rank} on {old.host}"
                self._log.say(NOTICE, text)
        return met.roster

    def _enter_round(self, roster: Roster | None) -> Assignment | None:
        """Returns the first attempt of a new round, or None if a node is lost before it begins."""
        try:
            is_open = self._rendezvous.wait(lambda: self._join_and_open(roster), self._stand_by)
        finally:
            self.standbys.stand_by(None, None)
        self._lost = (0,)
        if not is_open and self._rendezvous.is_static:
            raise NoAssignment(Cause("lost", (), "node 0 has gone before the job could start"))
        if not is_open:
            return None
        first = self._round.first
        if assignment := self._round.with_fresh_store(first) if first.attempts else first:
            return assignment
        self._lost = self._round.heartbeat.lost
        self._round.leave()
        if self._events.signals:
            raise NoAssignment(causes.interrupted(self._events.signals[0]))
        if cause := self._round.heartbeat.cause:
            self._log.say(NOTICE, cause.message)
        return None

    def _stand_by(self) -> bool:
        """Tends the standbys for a moment if this node is a spare, and returns whether it is."""
        if self._spare and (guess := self._spare.guess):
            self.standbys.stand_by(guess, self._spare.compiler)
            return True
        return False

    def _join_and_open(self, roster: Roster | None) -> bool:
        """Opens a round with `roster`. With none, it first waits for a place in one."""
        rendezvous = self._rendezvous
        if roster is None and self._spare and (called := self._spare.wait(self._me)):
            roster, own = called.roster, called.roster.rank_of(self._me) or 0
            self._health.record_exclusion(called.excluded_for)
            self._log.say(NOTICE, f"this spare takes over as node {own}")
            rendezvous.take_place(roster, own)
        if roster:
            return self._open_round(roster, self._admission.store)
        if not self._spare:
            rendezvous.join(self._me)
        check = self._spare.refuse_second_job if self._spare else lambda _: None
        with rendezvous.joined() as (number, size, keys):
            if roster := self._admission.meet(self._me, number, size, keys, check):
                rendezvous.has_formed.set()
                if self._spares and roster.rank_of(self._me) == 0:
                    self._spares.publish(JobStatus(roster))
                elif rendezvous.store and roster.rank_of(self._me) == 0:
                    self._admission.publish(roster)
                return self._open_round(roster, keys)
        self._log.say(
            NOTICE, "a launcher of another job had taken a place, so the nodes meet again"
        )
        return self._join_and_open(None)

    def _open_round(self, roster: Roster, keys: StoreClient) -> bool:
        """Returns False if node 0 has gone. `keys` is a store that the nodes share already."""
        own, nodes = roster.rank_of(self._me) or 0, roster.nodes
        self._roster, self._admission.is_member = roster, True
        # A node that has just joined learns from the others how far the job has got.
        self._me = replace(
            nodes[own],
            node_rank=own,
            restarts=max(node.restarts for node in nodes),
            attempts=max(node.attempts for node in nodes),
            refunded=max(node.refunded for node in nodes),
        )
        new = Round(self._job, self._events, self._rendezvous, self._admission, self._stores)
        if not new.open(roster, self._me, next(self._round_numbers), keys):
            return False
        self._round = new
        if own == 0 and (spares := self._spares):
            on_error = threads.warn("informing the spares", "they import torch's compiler late")
            threads.background(lambda: self._share_compiler(spares, new), on_error)
        return True

    def _share_compiler(self, spares: SpareList, current: Round) -> None:
        """Tells the spares how our ranks have imported torch's compiler, once they have."""
        poll(lambda: current.is_over or self.standbys.compiler(), math.inf, 0.5)
        if setting := self.standbys.compiler():
            _try(lambda: spares.share_compiler(setting))

    # The end of the job.

    def _stop(self, assignment: Assignment, facts: AttemptFacts, number: int) -> None:
        """Leaves the job. A signal's `number` says that it has called off an announced restart."""
        heartbeat, cause, ending = self._round.heartbeat, facts.cause, None
        is_for_loss = restarts.next_step(replace(facts, lost=0)) != restarts.STOP
        if heartbeat.cause and is_for_loss and cause != heartbeat.cause:
            ending = heartbeat.cause
        elif number:  # so that all launchers exit with one status
            ending = causes.interrupted(number)
        if all(node in heartbeat.lost for node in range(assignment.node_rank)):  # we are the first
            self._round.leave(functools.partial(self._announce_end, ending or cause))
        else:
            self._round.leave()
        if ending:
            raise NoAssignment(ending)
        if not facts.leaving:
            assignment.say_why_no_restart(cause, self._log)

    def _announce_end(self, cause: Cause | None) -> None:
        """Tells the spares, and the nodes that are waiting to join, that the job has ended."""

        def tell() -> None:
            status = self._spares and self._spares.job_status()
            if status and status.roster.token != self._roster.token:
                return  # the job has gone on without this node
            if self._spares:
                self._spares.publish(JobStatus(self._roster, has_ended=True, cause=cause))
            else:
                self._rendezvous.close()

        _try(tell)

    def serve_until_the_end(self) -> None:
        """Keeps a node that was left out running while the job needs it to serve the rendezvous."""
        participants, spares = self._rendezvous.participants, self._spares
        self._close_responder()
        self._rendezvous.stop_joining()
        if not (participants and spares and self._rendezvous.server):
            return
        console.say("this launcher stays until the job has ended, since it serves the rendezvous")

        def is_over() -> bool:
            return bool(self._events.signals) or self._admission.job_has_ended()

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
        # The spares read the job's end from our store, so it has to outlast them.
        if (spares := self._spares) and self._rendezvous.server:
            _try(lambda: self._events.signals or poll(lambda: not spares.running(), math.inf))


def _try(request: Callable[[], object], seconds: float = _SPARES_EXIT_SECONDS) -> None:
    """Makes a request that the job can do without, since the rendezvous may have gone."""
    try:
        threads.bounded(request, seconds)
    except Exception:  # each backend has errors of its own
        debug.log("the rendezvous does not answer", exc_info=True)
