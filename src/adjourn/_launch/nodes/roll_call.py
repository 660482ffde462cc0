"""After a round: who is still there, and whether spares can take the places of the others.

Every node answers in the rendezvous' store, since node 0 and its stores may be what is lost. The
first node that is left collects the answers and decides. Two halves of a network may each have such
a node, but only one verdict counts.
"""

import functools
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from adjourn._launch.config import Job
from adjourn._launch.nodes import liveness
from adjourn._launch.nodes.assignment import Node, Roster
from adjourn._launch.nodes.rendezvous import ElasticRendezvous
from adjourn._launch.nodes.spare_list import JobStatus, SpareList
from adjourn._model import codec, restarts
from adjourn._os.threads import poll


@dataclass(frozen=True)
class Answer:
    node: Node  # with the counts that the next attempt is to have
    problem: str = ""  # that makes it unfit
    error: int = 0  # as in `Suspicion`
    is_free: bool = False  # the next attempt costs no restart


@dataclass(frozen=True)
class Unfit:
    node_rank: int
    problem: str
    is_excluded: bool


@dataclass(frozen=True)
class Verdict:
    roster: Roster | None = None  # None: those that are left go back to elastic
    unfit: tuple[Unfit, ...] = ()
    excluded_for: int = 0  # as in `Suspicion`


class RollCall:
    def __init__(
        self, job: Job, rendezvous: ElasticRendezvous, spares: SpareList, roster: Roster
    ) -> None:
        assert rendezvous.store
        self._job, self._rendezvous, self._spares, self._roster = job, rendezvous, spares, roster
        self._store = rendezvous.store.within(roster.token)

    def hold(self, node_rank: int, answer: Answer, gone: Collection[int]) -> Verdict:
        """`gone` are the nodes that this one knows to be lost, or to be leaving."""
        self._store.set({f"answer/{node_rank}": codec.encode(answer)})
        answers = {node_rank: answer}
        for other in range(len(self._roster.nodes)):
            if other == node_rank or other in gone:
                continue
            # A node before this one is to decide, and one after it is to answer.
            key = "verdict" if other < node_rank else f"answer/{other}"
            where = self._rendezvous.locate(self._roster.nodes[other].responder)
            is_there = functools.partial(self._has_or_is_moot, key)
            liveness.wait_while_alive(is_there, where, self._job.timeouts.node)
            if self._store.count("deciders"):
                break
            if other > node_rank and (theirs := codec.decode(Answer, self._store.get(key) or b"")):
                answers[other] = theirs
        else:
            self._decide(answers)
        # Without one, whoever was to write it has gone just then.
        poll(lambda: self._store.get("verdict"), self._job.timeouts.node, 0.01)
        return codec.decode(Verdict, self._store.get("verdict") or b"") or Verdict()

    def _has_or_is_moot(self, key: str) -> bool:
        return bool(self._store.get(key) or self._store.count("deciders"))

    def _decide(self, answers: dict[int, Answer]) -> None:
        last = self._roster.nodes
        unfit = [rank for rank in sorted(answers) if answers[rank].problem]
        gone = set(range(len(last))) - answers.keys()

        def new(spares: Sequence[Node]) -> list[Node]:
            return [spare for spare in spares if self._roster.rank_of(spare) is None]

        def plan(spares: Sequence[Node]) -> restarts.SwapPlan:
            shapes, offered = ([node.shape for node in each] for each in (last, new(spares)))
            return restarts.plan_swaps(shapes, gone, unfit, offered, self._job.rendezvous.min_nodes)

        def are_enough(spares: Sequence[Node]) -> bool:
            return len(plan(spares).swaps or ()) == len(gone) + len(unfit)

        spares = new(self._spares.alive(are_enough))
        excluded, swaps = plan(spares)
        # Below MAX there are no spares. Nodes that wait there join through elastic.
        must_meet = len(last) < self._job.rendezvous.max_nodes and (
            gone or excluded or answers[min(answers)].is_free
        )
        roster = None
        if swaps is not None and not must_meet:
            roster = self._with_spares(answers, {rank: spares[n] for rank, n in swaps.items()})
        verdict = Verdict(
            roster,
            tuple(Unfit(rank, answers[rank].problem, rank in excluded) for rank in unfit),
            max((answers[rank].error for rank in excluded), default=0),
        )
        if self._store.take_number("deciders") != 1:
            return
        if verdict.roster:
            self._spares.publish(
                JobStatus(verdict.roster, is_swap=True, excluded_for=verdict.excluded_for)
            )
        elif participants := self._rendezvous.participants:  # which would wait 15 s for the others
            participants.keep_only({last[n].elastic_name for n in answers if n not in excluded})
        self._store.set({"verdict": codec.encode(verdict)})

    def _with_spares(self, answers: dict[int, Answer], spares: dict[int, Node]) -> Roster:
        last, decider = self._roster.nodes, min(answers)
        nodes = {rank: answer.node for rank, answer in answers.items()}
        for rank, spare in spares.items():
            nodes[rank] = replace(spare, max_restarts=last[0].max_restarts, policy=last[0].policy)
        first = answers[decider].node
        extra = int(answers[decider].is_free)  # standbys count on one more restart, free or not
        nodes[decider] = replace(
            nodes[decider],
            attempts=first.attempts,
            restarts=first.restarts + extra,
            refunded=first.refunded + extra,
        )
        return Roster(os.urandom(8).hex(), tuple(nodes[rank] for rank in range(len(last))))
