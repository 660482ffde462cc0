"""Keeps strangers out of a job on several nodes, and gives its launchers the job's seal.

The nodes of the first round work out the job's `Terms`, and node 0 publishes them in the
rendezvous' store. A launcher that comes later compares itself with them, and leaves if it differs.
That spares both jobs from an accident. Against a launcher that does not leave, the seal protects:
without it, nobody can list a spare, ask for a place, or write a record that the nodes accept.

These methods block, so the launcher calls them inside `ElasticRendezvous.wait`.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, TypeVar

from adjourn._control import secret
from adjourn._control.connections import StoreError
from adjourn._control.store_client import StoreClient
from adjourn._control.variables import SECRET_VARIABLE
from adjourn._launch.config import Job
from adjourn._launch.nodes import liveness, terms
from adjourn._launch.nodes.assignment import NoAssignment, Node, Roster
from adjourn._launch.nodes.rendezvous import ElasticRendezvous
from adjourn._launch.nodes.terms import Terms, Traits
from adjourn._model import codec, render, restarts
from adjourn._model.cause import Cause, UsageError
from adjourn._os import console
from adjourn._os.seal import Seal
from adjourn._os.threads import never, poll

T = TypeVar("T")

_TERMS = "terms"
_NODES_SHOWN = 8  # whose responders tell a newcomer that the job runs
_TELLING_SECONDS = 2.0
_NONSENSE = "another node has sent a record that makes no sense. It may run another adjourn."


@dataclass(frozen=True)
class _Greeting:
    """What a node tells the first of a round from elastic, before they share a seal."""

    host: str
    id: str
    proof: str  # of its secret
    requires_secret: bool = False
    terms: Terms | None = None  # if it has been in a round of the job


@dataclass(frozen=True)
class _Opening:
    """That node's answer to all: the job's terms, or why there can be no job."""

    token: str
    terms: Terms
    is_new: bool = False  # the terms still lack their traits
    problem: str = ""


@dataclass(frozen=True)
class _Entrant:
    """What a node then tells all others, under the job's seal."""

    node: Node
    traits: Traits


class Admission:
    """This launcher's standing with the job at its rendezvous."""

    def __init__(self, job: Job, rendezvous: ElasticRendezvous) -> None:
        self._program, self._rendezvous = job.program, rendezvous
        self._terms: Terms | None = None  # once this launcher has been admitted
        self._seen = ""  # the last job whose terms it has compared itself with
        self.seal = Seal.random()  # the job's, once admitted
        self.is_member = False  # it has been in a round, and so takes no other job's terms
        self._traits: Traits

    @property
    def store(self) -> StoreClient:
        """The job's own keys in the rendezvous' store. Before the admission it shows none."""
        assert self._rendezvous.store
        return self._rendezvous.store.with_seal(self.seal)

    def _published(self) -> Terms | None:
        store = self._rendezvous.store
        return codec.decode(Terms, store.get(_TERMS) or b"") if store else None

    def publish(self, roster: Roster | None) -> None:
        """Shows the terms to newcomers, with the job's present nodes, or with none at its end."""
        assert self._terms and self._rendezvous.store
        nodes = roster.nodes[:_NODES_SHOWN] if roster else ()
        responders = tuple(node.responder for node in nodes if node.responder)
        shown = replace(self._terms, responders=responders)
        self._rendezvous.store.set({_TERMS: codec.encode(shown)})

    def job_has_ended(self) -> bool:
        """Whether the published terms say so. A stranger could have written that."""
        return bool((found := self._published()) and not found.responders)

    def has_newcomer(self) -> bool:
        """Whether a launcher that has been admitted is waiting for a place."""
        if not (participants := self._rendezvous.participants):
            return bool(self._rendezvous.handler.num_nodes_waiting())
        return any(self.store.get(f"admitted/{name}") for name in participants.waiting())

    def _adopt(self, found: Terms) -> None:
        self._terms, self._seen, self.seal = found, found.job, found.seal(secret.find())
        if participants := self._rendezvous.participants:
            self.store.set({f"admitted/{participants.own_name}": "yes"})

    def _refuse(self, reason: str) -> NoReturn:
        text = f"this launcher cannot join the job that runs at {self._rendezvous.name}: {reason}"
        raise NoAssignment(Cause("lost", (), text, status=2), goes_on=True)

    # A launcher that comes while a job may be running.

    def arrive(self, was_preempted: Callable[[StoreClient], bool]) -> None:
        """Joins the job that is at the rendezvous, if there is one. Raises if this is a stranger.

        A store may hold the terms of a job that is over. This launcher is then the first node of a
        new one, if it differs from that job or if that job `was_preempted`.
        """
        own, self._traits = secret.find(), terms.own_traits(self._program)
        if not (participants := self._rendezvous.participants):
            return self._arrive_at_static()
        problem = (
            "it is a job of torchrun's, or of an older adjourn. Give this one another --rdzv-id."
        )
        if found := self._published():
            self._seen = found.job
            if not (problem := found.mismatch(self._traits, own)):
                if not was_preempted(self.store.with_seal(found.seal(own))):
                    self._adopt(found)
                return
            if not found.responders:
                return
            states = liveness.ask_all(
                found.responders,
                self._rendezvous.responder_at,
                2 * liveness.ASK_SECONDS,
                _any_alive,
            )
            if _any_alive(states):
                self._refuse(problem)
        # A firewall may hide the responders. Elastic drops a dead job's nodes within some seconds.
        occupants = participants.occupants()

        def is_settled() -> bool:
            return self.look_again() or not occupants & participants.occupants()

        if not poll(is_settled, _TELLING_SECONDS, 0.25):
            console.say("waiting to see whether an earlier job still runs at this rendezvous")
            if not poll(is_settled, participants.expiry_seconds, 0.25):
                self._refuse(problem)

    def _arrive_at_static(self) -> None:
        """Raises if a job has formed. Its store goes with it, so its terms are never old."""
        found = self._published()
        if found and (problem := found.mismatch(self._traits, secret.find())):
            self._refuse(problem)
        self._rendezvous.claim_node_rank()
        if found:
            self._refuse("it has all its nodes. Give this one another port.")

    def look_again(self, own_job_runs: Callable[[], object] = never) -> bool:
        """Joins a job that has formed since the last look, and returns whether one has.

        Raises if this launcher is a stranger to it. Terms that appear while `own_job_runs` are
        forged.
        """
        found = None if self.is_member else self._published()
        if found is None or found.job == self._seen or own_job_runs():
            return False
        if problem := found.mismatch(self._traits, secret.find()):
            self._refuse(problem)
        self._adopt(found)
        return True

    # The nodes that elastic has brought together.

    def meet(
        self, me: Node, rank: int, size: int, store: StoreClient, check: Callable[[Roster], None]
    ) -> Roster | None:
        """Exchanges records in the round's own `store`, and returns the roster of those nodes.

        It returns None if one was a stranger, so that the others have to meet again. `check` may
        refuse the roster, while this launcher still has the seal that it came with.
        """
        own = secret.find()
        held = self._terms if self.is_member else None
        greeting = _Greeting(me.host, me.id, own.seal.tag(me.id).hex(), own.is_required, held)
        store.set({f"greeting/{rank}": codec.encode(greeting)})
        if rank == 0:
            greetings = [_read(_Greeting, store, f"greeting/{n}") for n in range(size)]
            store.set({"opening": codec.encode(_open(greetings, own.seal))})
        opening = _read(_Opening, store, "opening")
        found, is_new = held or opening.terms, opening.is_new and not held
        if is_new and (opening.problem or (own.is_required and not found.has_secret)):
            with contextlib.suppress(StoreError):  # its server has read the opening too, and gone
                store.barrier("told", rank, size, _TELLING_SECONDS)
            raise UsageError(render.printable(opening.problem) or _NONSENSE)
        if not (held or is_new) and (problem := found.mismatch(self._traits, own)):
            store.set({f"refused/{rank}": "yes"})
            self._refuse(problem)

        sealed = store.with_seal(found.seal(own).derive(f"meeting {opening.token}"))
        sealed.set({f"node/{rank}": codec.encode(_Entrant(me, self._traits))})

        def has_answered(number: int) -> object:
            return sealed.get(f"node/{number}") or store.get(f"refused/{number}")

        entrants = []
        for number in range(size):
            _wait(store, functools.partial(has_answered, number))
            if not (entrant := codec.decode(_Entrant, sealed.get(f"node/{number}") or b"")):
                return None
            entrants.append(entrant)
        nodes, traits = [each.node for each in entrants], [each.traits for each in entrants]
        roster = _roster(nodes, opening.token)
        check(roster)
        if is_new and roster.rank_of(me) == 0:
            for remark in terms.remarks(nodes, traits, found.has_secret):
                console.say(remark)
        self._adopt(found.with_traits(terms.in_common(traits), own) if is_new else found)
        return roster


def _any_alive(states: dict[T, liveness.NodeState]) -> bool:
    return any(state.is_alive for state in states.values())


def _wait(store: StoreClient, is_ready: Callable[[], object]) -> None:
    if not poll(is_ready, store.timeout, 0.01):
        raise RuntimeError(
            f"another node has been silent for {store.timeout:g} s. It may run another adjourn."
        )


def _read(kind: type[T], store: StoreClient, name: str) -> T:
    _wait(store, lambda: store.get(name))
    if (record := codec.decode(kind, store.get(name) or b"")) is None:
        raise RuntimeError(_NONSENSE)
    return record


def _open(greetings: Sequence[_Greeting], own: Seal) -> _Opening:
    """Returns the terms of the job that some of these nodes are in, or else of a new job."""
    token = os.urandom(8).hex()
    if held := next((each.terms for each in greetings if each.terms), None):
        return _Opening(token, held)
    others = [each.host for each in greetings if each.proof != own.tag(each.id).hex()]
    problem = ""
    if others and any(each.requires_secret for each in greetings):
        problem = (
            f"{SECRET_VARIABLE} is set, but the launchers on {greetings[0].host} and on "
            f"{others[0]} do not have the same secret. {secret.HOW_TO_SHARE}."
        )
    has_secret = not others and secret.find().is_found
    return _Opening(token, Terms(os.urandom(16).hex(), has_secret), True, problem)


def _roster(nodes: Sequence[Node], token: str) -> Roster:
    """Orders the nodes. Each adds its random id to the token, so no old record fits this round."""
    if not all(0 < node.processes <= 4096 for node in nodes):
        raise RuntimeError(_NONSENSE)
    digest = hashlib.sha256(" ".join([token, *(node.id for node in nodes)]).encode())
    order = restarts.node_order([node.node_rank for node in nodes])
    return Roster(digest.hexdigest()[:32], tuple(nodes[number] for number in order))
