"""The meeting at which the launchers of a job agree on what follows an attempt.

Every node writes a `NodeVote`. The first node that is still there chairs the meeting: it collects
the votes and writes one `MeetingResult`, from which all nodes decide alike. A launcher votes only
once its ranks have gone, so the meeting is also the barrier between two attempts.

The meeting is held in node 0's store, which needs no rendezvous and no other port. If a node is
lost or has to leave, the others hold it again in the rendezvous' store, because node 0 and its
store may be what was lost. There the chair also gives vacant places to spares. That store may be
etcd, where torch offers no append, so a meeting uses no list.
"""

import functools
import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from adjourn._control.store_client import StoreClient
from adjourn._launch.config import Job
from adjourn._launch.nodes import liveness
from adjourn._launch.nodes.assignment import Node, Roster
from adjourn._launch.nodes.rendezvous import ElasticRendezvous
from adjourn._launch.nodes.round import Round
from adjourn._launch.nodes.spares import JobStatus, SpareList
from adjourn._model import codec, restarts
from adjourn._os.threads import poll

_RESULT, _CHAIR = "result", "chair"


@dataclass(frozen=True)
class NodeVote:
    """What one node tells the chair."""

    meeting: str  # each meeting overwrites the keys of the last, so a record names its own
    node: Node  # with the counts of attempts and restarts that the next attempt is to have
    signal: int = 0  # that has asked this node to stop
    seconds: float = 0.0  # for which its ranks have worked in the attempt
    problem: str | None = ""  # that its health checks have found; None while they run
    may_leave: bool = False  # the job may be able to do without it, given that problem
    hardware_error: int = 0  # that has ended the attempt, as in `HardwareStrikes`
    is_free: bool = False  # the next attempt costs no restart
    ends_job: bool = False  # its signal is Ctrl-C, or the job cannot do without its rendezvous


@dataclass(frozen=True)
class UnfitNode:
    """A node whose health checks have found a problem."""

    node_rank: int
    problem: str
    is_excluded: bool = False


@dataclass(frozen=True)
class MeetingResult:
    """What the chair tells all nodes."""

    meeting: str
    seconds: float = 0.0  # the shortest time for which any node's ranks have worked
    leaving: tuple[int, ...] = ()  # the nodes that a signal has asked to stop
    signal: int = 0  # the highest of those signals
    must_stop: bool = False  # one of those nodes ends the job
    replaceable: int = 0  # how many of them have a spare to take their place
    is_checking: bool = False  # the health checks of some node are still running
    unfit: tuple[UnfitNode, ...] = ()
    may_change: bool = False  # an unfit node may be left out
    has_joiner: bool = False  # another node waits to join
    # Only a meeting in the rendezvous' store decides these two.
    roster: Roster | None = None  # if None, the nodes that are left go back to elastic
    excluded_for: int = 0  # as in `HardwareStrikes`


Votes = dict[int, NodeVote]  # by node rank
Record = TypeVar("Record", NodeVote, MeetingResult)


def _hold(
    store: StoreClient,
    vote: NodeVote,
    others: Sequence[int],
    wait_for: Callable[[int, Callable[[], object]], object],
    decide: Callable[[Votes], MeetingResult | None],
    seconds: float,
) -> MeetingResult | None:
    """Votes, chairs the meeting if no earlier node does, and returns the result.

    `wait_for(node, is_ready)` waits until `is_ready()` holds or that node is lost. `decide` returns
    None if another node has become the chair. This returns None if the chair was lost and has left
    no result within `seconds`.
    """
    own = vote.node.node_rank or 0

    def read(kind: type[Record], key: str) -> Record | None:
        record = codec.decode(kind, store.get(key) or b"")
        return record if record and record.meeting == vote.meeting else None

    def has_chair() -> bool:
        return bool(read(MeetingResult, _RESULT) or store.is_claimed(_CHAIR))

    def collect(node: int) -> bool:
        """Takes the vote of a later node. An earlier node is awaited as the chair instead."""
        if node > own and (theirs := read(NodeVote, f"vote/{node}")):
            votes[node] = theirs
        return node in votes

    def can_go_on(node: int) -> bool:
        return collect(node) or has_chair()

    store.set({f"vote/{own}": codec.encode(vote)})
    votes = {own: vote}
    for node in others:
        wait_for(node, functools.partial(can_go_on, node))
        if node not in votes and has_chair():
            break
    else:
        if result := decide(votes):
            store.set({_RESULT: codec.encode(result)})
            return result
    poll(lambda: read(MeetingResult, _RESULT), seconds, 0.01)
    return read(MeetingResult, _RESULT)


def _count(votes: Votes) -> MeetingResult:
    """Sums up the votes, for a next attempt on the same nodes."""
    ordered = sorted(votes.items())
    return MeetingResult(
        ordered[0][1].meeting,
        seconds=min(vote.seconds for _, vote in ordered),
        leaving=tuple(node for node, vote in ordered if vote.signal),
        signal=max(vote.signal for _, vote in ordered),
        must_stop=any(vote.ends_job for _, vote in ordered),
        is_checking=any(vote.problem is None for _, vote in ordered),
        unfit=tuple(UnfitNode(node, vote.problem) for node, vote in ordered if vote.problem),
        may_change=any(vote.may_leave for _, vote in ordered),
    )


def meet_at_node_0(
    current: Round, vote: NodeVote, find_spares: Callable[[], list[Node]]
) -> MeetingResult | None:
    """Holds the meeting of all nodes. Returns None if one is lost, or a signal comes, first."""
    others = [node for node in range(len(current.first.nodes)) if node != current.first.node_rank]

    def wait_for(node: int, is_ready: Callable[[], object]) -> None:
        current.wait_for(is_ready)  # which raises if any node is lost

    def decide(votes: Votes) -> MeetingResult:
        result = replace(_count(votes), has_joiner=current.has_joiner)
        if not result.leaving or result.must_stop or len(result.leaving) == len(votes):
            return result
        placed = {node.id for node in current.first.nodes}
        offered = Counter(spare.shape for spare in find_spares() if spare.id not in placed)
        wanted = Counter(votes[node].node.shape for node in result.leaving)
        return replace(result, replaceable=(offered & wanted).total())

    return current.run(lambda: _hold(current.store, vote, others, wait_for, decide, 0))


def meet_at_rendezvous(
    job: Job,
    rendezvous: ElasticRendezvous,
    spares: SpareList,
    roster: Roster,
    vote: NodeVote,
    gone: Collection[int],
) -> MeetingResult:
    """Holds the meeting of the nodes of `roster` that are left, which chooses the next roster.

    `gone` are the nodes that this one knows to be lost, or to be leaving.
    """
    store, silence = spares.admission.store.within(roster.token), job.timeouts.node
    others = [n for n in range(len(roster.nodes)) if n != vote.node.node_rank and n not in gone]

    def wait_for(node: int, is_ready: Callable[[], object]) -> None:
        where = rendezvous.responder_at(roster.nodes[node].responder)
        liveness.wait_while_alive(is_ready, where, silence)

    def decide(votes: Votes) -> MeetingResult | None:
        result = _choose_roster(job, spares, roster, votes)
        # Each half of a split network may have a first node. Only one of them is the chair.
        if not store.claim(_CHAIR):
            return None
        if result.roster:
            spares.publish(JobStatus(result.roster, is_swap=True, excluded_for=result.excluded_for))
        elif rendezvous.participants:
            staying = votes.keys() - {each.node_rank for each in result.unfit if each.is_excluded}
            rendezvous.participants.open_next_round({roster.nodes[n].elastic_name for n in staying})
        return result

    return _hold(store, vote, others, wait_for, decide, silence) or MeetingResult(vote.meeting)


def _choose_roster(job: Job, spares: SpareList, last: Roster, votes: Votes) -> MeetingResult:
    """Decides which unfit nodes are left out, and which spares take the vacant places."""
    result, nodes = _count(votes), last.nodes
    unfit = [each.node_rank for each in result.unfit]
    gone = set(range(len(nodes))) - votes.keys()

    def unplaced(listed: Sequence[Node]) -> list[Node]:
        return [spare for spare in listed if last.rank_of(spare) is None]

    def plan(listed: Sequence[Node]) -> restarts.SwapPlan:
        shapes, offered = ([node.shape for node in each] for each in (nodes, unplaced(listed)))
        return restarts.plan_swaps(shapes, gone, unfit, offered, job.rendezvous.min_nodes)

    def are_enough(listed: Sequence[Node]) -> bool:
        return len(plan(listed).swaps or ()) == len(gone) + len(unfit)

    available = unplaced(spares.running(are_enough))
    excluded, swaps = plan(available)
    # A job below its MAX has no spares. The nodes that wait for it have to join through elastic.
    needs_elastic = len(nodes) < job.rendezvous.max_nodes and (
        gone or excluded or votes[min(votes)].is_free
    )
    roster = None
    if swaps is not None and not needs_elastic:
        roster = _with_spares(last, votes, {rank: available[n] for rank, n in swaps.items()})
    return replace(
        result,
        unfit=tuple(replace(each, is_excluded=each.node_rank in excluded) for each in result.unfit),
        roster=roster,
        excluded_for=max((votes[rank].hardware_error for rank in excluded), default=0),
    )


def _with_spares(last: Roster, votes: Votes, spares: dict[int, Node]) -> Roster:
    """Returns a new roster, in which each of `spares` has the node rank that it is listed under."""
    nodes = {rank: vote.node for rank, vote in votes.items()}
    first = last.nodes[0]
    for rank, spare in spares.items():
        nodes[rank] = replace(spare, max_restarts=first.max_restarts, policy=first.policy)
    # The chair's place carries the job's counts, also if a spare takes that place.
    chair = votes[min(votes)]
    extra = int(chair.is_free)  # standbys count on one more restart, whether it is free or not
    nodes[min(votes)] = replace(
        nodes[min(votes)],
        attempts=chair.node.attempts,
        restarts=chair.node.restarts + extra,
        refunded=chair.node.refunded + extra,
    )
    return Roster(os.urandom(8).hex(), tuple(nodes[rank] for rank in range(len(last.nodes))))
