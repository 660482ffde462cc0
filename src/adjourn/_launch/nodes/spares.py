"""Lets a node that finds the job full stand by as a spare, and lets the job find its spares.

`SpareList` is what the job's launchers and the spares know of each other. `Spare` is the loop in
which a spare's launcher waits to be called, on a thread beside its main thread.

The list is in the rendezvous' store, under the job's seal. That store may be etcd, where torch
offers neither compare-and-set nor append, and where the keys of old jobs remain.
"""

import contextlib
import math
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from adjourn._control.connections import StoreTimeout
from adjourn._control.store_client import StoreClient
from adjourn._launch.config import Job
from adjourn._launch.nodes import liveness
from adjourn._launch.nodes.admission import Admission
from adjourn._launch.nodes.assignment import Assignment, EndedWithoutUs, NoAssignment, Node, Roster
from adjourn._launch.nodes.health import Health, left_out
from adjourn._launch.nodes.liveness import ASK_SECONDS, NodeState
from adjourn._launch.nodes.rendezvous import ElasticRendezvous
from adjourn._launch.reporting import EventLog
from adjourn._model import codec, events
from adjourn._model.cause import Cause, interrupt_status
from adjourn._os import clock
from adjourn._os.threads import poll
from adjourn._torch import elastic
from adjourn._torch.preload import CompilerSetting

Enough = Callable[[Sequence[Node]], bool]

_NODES_ASKED = 8


def _running(states: dict[Node, NodeState]) -> list[Node]:
    return [node for node, state in states.items() if state is NodeState.RUNNING]


@dataclass(frozen=True)
class JobStatus:
    """What the job publishes for its spares: its current nodes, or that it has ended."""

    roster: Roster
    is_swap: bool = False  # a spare that finds itself in the roster has been called
    excluded_for: int = 0  # as in `HardwareStrikes`
    has_ended: bool = False
    cause: Cause | None = None  # of that end


def was_preempted(store: StoreClient) -> bool:
    """Whether SIGTERM has ended the job with those keys, so that a scheduler may start it again."""
    status = codec.decode(JobStatus, store.get("status") or b"")
    cause = status and status.has_ended and status.cause
    return bool(
        cause and cause.kind == "interrupt" and cause.status == interrupt_status(signal.SIGTERM)
    )


class SpareList:
    """The list of spares and the job's status, as one launcher reads and writes them."""

    def __init__(self, rendezvous: ElasticRendezvous, admission: Admission) -> None:
        self._rendezvous, self.admission = rendezvous, admission
        self._own_entry: tuple[StoreClient, str] | None = None
        self._status: tuple[bytes | None, JobStatus | None] = None, None

    @property
    def _store(self) -> StoreClient:
        return self.admission.store

    def add(self, me: Node) -> None:
        """Lists this node as a spare."""
        store = self._store
        self._own_entry = store, (key := f"spares/{store.take_number('spares')}")
        store.set({key: codec.encode(me)})

    def withdraw(self) -> None:
        """Takes this node off the list, if it is on it."""
        if self._own_entry:
            (store, key), self._own_entry = self._own_entry, None
            store.set({key: "withdrawn"})

    def listed(self) -> list[Node]:
        """Returns the spares on the list, some of which may have died."""
        keys = (f"spares/{n + 1}" for n in range(min(self._store.count("spares"), 1 << 16)))
        found = (codec.decode(Node, self._store.get(key) or b"") for key in keys)
        return [node for node in found if node]

    def ask(
        self, nodes: Sequence[Node], are_enough: Enough = lambda _: False
    ) -> dict[Node, NodeState]:
        """Asks the responders of those nodes. It stops waiting once those that run `are_enough`."""
        return liveness.ask_all(
            nodes,
            lambda node: self._rendezvous.responder_at(node.responder),
            2 * ASK_SECONDS,
            lambda states: are_enough(_running(states)),
        )

    def running(self, are_enough: Enough = lambda _: False) -> list[Node]:
        """Returns the spares that could take a place now."""
        return _running(self.ask(self.listed(), are_enough))

    def job_runs(self) -> bool:
        """Returns whether the job has a node that is alive.

        Elastic cannot tell, since it drops a node that has been stopped for 15 s.
        """
        status = self.job_status()
        nodes = status.roster.nodes[:_NODES_ASKED] if status and not status.has_ended else ()
        return any(state.is_alive for state in self.ask(nodes, bool).values())

    def publish(self, status: JobStatus) -> None:
        self._store.set({"status": codec.encode(status), "edition": os.urandom(8).hex()})
        self.admission.publish(None if status.has_ended else status.roster)

    def job_status(self) -> JobStatus | None:
        """Returns the status that was published last, if there is one.

        Spares poll this, so the record is read only when its small `edition` key has changed.
        """
        if (edition := self._store.get("edition")) != self._status[0]:
            self._status = edition, codec.decode(JobStatus, self._store.get("status") or b"")
        return self._status[1]

    def share_compiler(self, setting: CompilerSetting) -> None:
        """Publishes how the job's ranks have imported torch's compiler, for the spares."""
        self._store.set({"compiler": codec.encode(setting)})

    def compiler(self) -> CompilerSetting | None:
        return codec.decode(CompilerSetting, self._store.get("compiler") or b"")


_POLL_SECONDS = 0.05
_SLOW_POLL_SECONDS = 0.5
_CHECK_AGAIN_SECONDS = 300.0


class Spare:
    """Waits for a place in the job, and stands by as a spare for as long as the job is full."""

    def __init__(
        self,
        job: Job,
        rendezvous: ElasticRendezvous,
        spares: SpareList,
        health: Health,
        log: EventLog,
    ) -> None:
        self._job, self._rendezvous, self._spares = job, rendezvous, spares
        self._health, self._log = health, log
        self._polled_at = -math.inf
        self._has_stood_by = False
        self.guess: Assignment | None = None  # while it stands by: all but the node rank is right
        self.compiler: CompilerSetting | None = None  # as the job's ranks have imported it

    def wait(self, me: Node) -> JobStatus | None:
        """Waits until this node has a place.

        Returns the job's status if it was called as a spare, and None if elastic has given it the
        place. Raises `NoAssignment` if the job ends first or refuses it, or if it is found unfit.
        """
        try:
            status = self._wait(me)
        finally:
            self.guess = None
        self._log.is_aside = False
        self._health.cancel()
        self._spares.withdraw()
        return status

    def _wait(self, me: Node) -> JobStatus | None:
        joining = self._rendezvous.join(me)
        while True:
            has_answer = joining.wait(_POLL_SECONDS)
            with contextlib.suppress(StoreTimeout):  # an outage may end
                if status := self._poll(me):
                    return status
            if has_answer:
                try:
                    joining.result(0)
                    return None
                except Exception as error:
                    if not (
                        elastic.is_rendezvous_timeout(error)
                        and self.guess
                        and self._spares.job_runs()
                    ):
                        raise
                joining = self._rendezvous.join(me)

    def _poll(self, me: Node) -> JobStatus | None:
        """Returns the job's status if it calls this spare. Otherwise it does the periodic work."""
        admission = self._spares.admission
        is_due = clock.now() > self._polled_at + _SLOW_POLL_SECONDS
        if is_due and admission.look_again(self._spares.job_runs):
            self.guess = None  # that was for an earlier job
        if (self.guess or is_due) and (status := self._spares.job_status()):
            if status.has_ended:
                if self._rendezvous.server:
                    poll(admission.job_has_ended, 1.0)  # which is node 0's last request to us
                raise EndedWithoutUs(status.cause)
            if self.guess and status.roster.rank_of(me) is not None and status.is_swap:
                return status
        if is_due:
            self._polled_at = clock.now()
            if self.guess:
                self.compiler = self.compiler or self._spares.compiler()
                self._check_health()
            else:
                self._begin_if_full(me)
        return None

    def _begin_if_full(self, me: Node) -> None:
        """Makes this node a spare if the job is running without it and has all its nodes."""
        status = self._spares.job_status()
        if not status or status.has_ended or status.roster.rank_of(me) is not None:
            return
        if len(status.roster.nodes) < self._job.rendezvous.max_nodes or not self._spares.job_runs():
            return
        self._rendezvous.is_quiet.set()
        self._spares.add(me)
        self._has_stood_by = self._log.is_aside = True
        nodes = status.roster.nodes
        alike = next((n for n, each in enumerate(nodes) if each.shape == me.shape), None)
        self._log.say(events.SPARE, f"the job has its {len(nodes)} nodes, so this one is a spare")
        if alike is None:
            self._log.say(
                events.NOTICE,
                f"warning: no node has this one's --role and {me.processes} rank(s), so it cannot "
                "take the place of one at once",
            )
        self.guess = Assignment(nodes, alike or 0, 0, 0, "", 0)

    def _check_health(self) -> None:
        """Repeats the health checks now and then, and raises if they find a problem.

        That way a spare that goes bad can be replaced before it is needed.
        """
        health = self._health
        if health.is_done() and health.problem:
            self._spares.withdraw()
            raise NoAssignment(left_out(health.problem), goes_on=True)
        if health.is_done() and clock.now() > health.began_at + _CHECK_AGAIN_SECONDS:
            health.begin()

    def refuse_second_job(self, roster: Roster) -> None:
        """Raises if the roster's nodes are all new to a job that may still be running.

        Elastic drops nodes that cannot reach it, and then lets the spares meet by themselves. They
        would train as a second copy of the job.
        """
        status = self._spares.job_status()
        if (
            not status
            or status.has_ended
            or any(status.roster.rank_of(n) is not None for n in roster.nodes)
        ):
            return
        states = self._spares.ask(status.roster.nodes).values()
        # Only a spare has seen the job run, so only it takes silence for a cut network. For any
        # other node, the status may have been left by an old job.
        may_be_cut_off = self._has_stood_by and NodeState.SILENT in states
        if may_be_cut_off or any(state.is_alive for state in states):
            text = "the job's nodes have left the rendezvous, but may still be training"
            raise NoAssignment(Cause("lost", (), text), goes_on=True)
