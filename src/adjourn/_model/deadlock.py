"""Proves a deadlock from the statuses of the ranks, and names its likely cause.

The functions are pure. A rank's watchdog calls them after a probe, and so does the launcher when a
signal stops the job. `wait_graph.py` finds the wait that cannot end. This file turns it into a
`Cause`, with the ranks to blame and advice for the user.

The statuses were taken at different moments, so only facts that stay true count: what a rank has
issued, that it has finished, and that it cannot move before an operation completes. A rank with no
status, and a collective that the flight recorder no longer holds, prove nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from adjourn._model import rank_sets, render
from adjourn._model.cause import Cause
from adjourn._model.rank_status import FINISHED, WAITING, Op, RankStatus
from adjourn._model.wait_graph import CollectiveId, Conflict, RankStatuses, WaitGraph

_SHOWN_PARAMETERS = 4

USUAL_ADVICE = {
    "operations": "Likely cause: a collective under a rank condition, or uneven inputs. Every "
    "rank must make the same calls in the same order (see torch.distributed.algorithms.Join).",
    "tensors": "Likely cause: a size or dtype that depends on the rank's data. Pad or cast to "
    "one that all ranks share.",
    "groups": "Likely cause: new_group under a rank condition. Every rank must make every "
    "new_group call, in the same order, even for a group that it is not in.",
    "circle": "Likely cause: groups are used in different orders. Use one order on every rank.",
    "transfers": "Likely cause: sends and receives in orders that do not fit. A send returns only "
    "when its peer receives, with the same tag and group. Reorder them, or use isend and irecv.",
    "left": "Likely cause: uneven inputs, or a stop that each rank decides alone. Give all ranks "
    "the same number of steps, or all_reduce the decision to stop.",
    "handler": "Likely cause: a collective in a finally or except block, which only the failing "
    "rank reaches. Move it to the end of the try block.",
}


class Advice(NamedTuple):
    """The likely cause of a deadlock, as the user reads it, and the ranks that it points to."""

    text: str
    blamed: tuple[int, ...]


def advice_for(conflict: Conflict, graph: WaitGraph) -> Advice:
    """Returns advice on a known mistake if the statuses show one, or else the usual advice."""
    statuses = [status for _, status in sorted(graph.statuses.items())]
    specific = (
        _shared_by_threads(conflict, graph)
        or unused_parameters_advice(statuses)
        or _forward_on_some_ranks(statuses)
    )
    return specific or Advice(USUAL_ADVICE[conflict.reason], conflict.blamed)


def _shared_by_threads(conflict: Conflict, graph: WaitGraph) -> Advice | None:
    """Recognises a mismatch that comes from two threads of a rank using one group."""
    if conflict.slot is None or conflict.reason not in ("operations", "tensors"):
        return None
    group, ops = conflict.slot.group, graph.filled[conflict.slot].values()
    by_rank = ({op.thread for op in s.ops if op.group == group} for s in graph.statuses.values())
    shared = next((threads for threads in by_rank if len(threads) > 1), set())
    if len({bool(op.thread) for op in ops}) > 1:
        shared = {op.thread for op in ops}
    if not shared:
        return None
    text = (
        "Likely cause: two threads use one group, so their calls interleave differently on each "
        f"rank. One is {max(shared)}. Give it a group of its own from new_group, as with "
        "async_save(..., process_group=group)."
    )
    return Advice(text, conflict.blamed)


def unused_parameters_advice(statuses: list[RankStatus]) -> Advice | None:
    """Recognises DDP parameters that got no gradient, while some rank waits in its backward."""
    short = [status for status in statuses if status.unused]
    if not short or not any(status.call == "backward" for status in statuses):
        return None
    names, ranks = short[0].unused, tuple(status.rank for status in short)
    shown = ", ".join(names[:_SHOWN_PARAMETERS]) + (", ..." if names[_SHOWN_PARAMETERS:] else "")
    text = (
        f"Likely cause: on {rank_sets.name(ranks)} the loss did not depend on "
        f"{shown}, so DDP still waits for those gradients. Pass find_unused_parameters=True to "
        "DistributedDataParallel, or use every parameter on every rank."
    )
    return Advice(text, ranks)


def _forward_on_some_ranks(statuses: list[RankStatus]) -> Advice | None:
    """Recognises a DDP model whose forward only some of the ranks have called."""
    ranks = tuple(status.rank for status in statuses if status.forward_alone)
    if len(ranks) in (0, len(statuses)):
        return None
    text = (
        f"Likely cause: only {rank_sets.name(ranks)} called the DDP model, whose forward "
        "communicates, also under no_grad. To run it on some ranks, call model.module(...)."
    )
    return Advice(text, ranks)


@dataclass(frozen=True)
class Proof:
    """A deadlock that one set of statuses proves."""

    cause: Cause
    complete: bool  # false while members that could tip the blame are still on their way


def diagnose_ignoring_timeouts(statuses: RankStatuses) -> Proof | None:
    """Returns the deadlock that would be proved if no rank could catch torch's timeout and go on.

    Returns None if no rank can do that anyway.
    """
    if not any(status.survives_timeout for status in statuses.values()):
        return None
    return diagnose({rank: replace(s, survives_timeout=False) for rank, s in statuses.items()})


def can_complete(statuses: RankStatuses, rank: int, ops: Iterable[Op]) -> bool:
    """Returns whether any of `ops`, the rank's unfinished collectives, may still complete.

    Call it once all ranks have finished. A collective that a member has not issued by then never
    will.
    """
    graph, groups = WaitGraph(statuses), statuses[rank].groups
    slots = (
        CollectiveId(o.group, groups[o.group].members, False, o.number)
        for o in ops
        if o.group in groups
    )
    return any(not graph.absent(slot) for slot in slots)


def _comparable(op: Op) -> Op:
    """Returns the op as an awaited one, whose shape must be equal on all ranks."""
    sizes = "" if op.name == "all_to_all" else op.shape  # all_to_all's splits may differ
    return replace(op, awaited=True, payload=op.payload or sizes)


def diagnose_gloo_abort(statuses: RankStatuses, rank: int) -> Proof | None:
    """Returns the mismatch over which gloo is aborting this rank's process, if one can be found.

    The peers may have completed their side of the call, so their recent collectives are compared
    too. Only the abort makes this a proof, since gloo lets some unequal calls pass.
    """
    pending = {(op.group, op.number) for op in statuses[rank].ops if not op.on_device}

    def at_abort(status: RankStatus) -> RankStatus:
        ops = [
            _comparable(op)
            for op in (*status.recent, *status.ops)
            if (op.group, op.number) in pending and not op.on_device
        ]
        if ops and not pending & {(op.group, op.number) for op in status.ops}:
            status = replace(status, call=ops[0].name, location="", within="", transfer=None)
        state = WAITING if ops else status.state
        return replace(status, state=state, ops=tuple(ops), error=None, survives_timeout=False)

    seen = {number: at_abort(status) for number, status in statuses.items()}
    proof = diagnose(seen)
    if proof is None or proof.cause.kind != "mismatch":
        return None
    message = proof.cause.message.replace("deadlock: ", f"gloo aborted rank {rank}: ")
    location = proof.cause.location or statuses[rank].location or None
    # A member that waits in an earlier call may still make this one, and tip the blame.
    known = statuses[rank].groups
    groups = {known[group].members for group, _ in pending if group in known}
    members = {member for each in groups for member in rank_sets.unpack(each)}
    complete = all(seen[n].ops or seen[n].state == FINISHED for n in members & seen.keys())
    return Proof(replace(proof.cause, message=message, location=location), complete)


def diagnose(statuses: RankStatuses) -> Proof | None:
    """Returns the deadlock that the statuses prove, if any."""
    graph = WaitGraph(statuses)
    conflict = graph.impossible_wait() or graph.circle()
    if conflict is None:
        return None
    coming = graph.absent(conflict.slot) if conflict.slot else ()
    complete = all(statuses[rank].state in (WAITING, FINISHED) for rank in coming)
    if not complete and conflict.slot and conflict.slot.on_device:
        # The ranks' numbers on a device can be offset. A late member could then end the wait.
        if conflict.reason in ("operations", "tensors"):
            return None
    return Proof(_cause(conflict, graph), complete)


def left(leavers: list[RankStatus], detail: str = USUAL_ADVICE["left"]) -> Cause:
    """Returns the cause for ranks that have finished, or left a group, while others needed them."""
    first = leavers[0]
    message = f"while others still needed {'it' if len(leavers) == 1 else 'them'}"
    blamed = tuple(sorted(status.rank for status in leavers))
    location = first.location or None
    return Cause("left", blamed, message, location, first.host, first.pid, detail=detail)


def _cause(conflict: Conflict, graph: WaitGraph) -> Cause:
    """Words a conflict for the user. If a rank's exception lies behind it, that is the cause."""
    statuses = graph.statuses
    blamed = [statuses[rank] for rank in conflict.blamed]
    stuck = [statuses[rank] for rank in graph.awaited]
    suspects = blamed + stuck
    failed = [status for status in suspects if status.error]
    # When every rank is inside the same handler, the exception is no difference between them.
    if failed and len({s.error and s.error.location for s in suspects}) > 1:
        first = failed[0]
        assert first.error
        if first.state != WAITING:
            return first.error
        lines = [first.error.detail, f"It then waited in {first.place}.", USUAL_ADVICE["handler"]]
        return replace(first.error, detail="\n".join(filter(None, lines)))
    likely = advice_for(conflict, graph)
    if conflict.reason == "left" and likely.blamed == conflict.blamed:
        return left(blamed, likely.text)

    def position(status: RankStatus) -> str:
        op = graph.filled[conflict.slot].get(status.rank) if conflict.slot else None
        known = status.groups.get(conflict.slot.group) if conflict.slot else None
        text = render.position(status)
        if op and conflict.reason == "tensors":
            return f"{text} with {op.shape}"
        if known and conflict.reason == "groups":
            members = rank_sets.name(rank_sets.unpack(known.members))
            return f"{text}; its new_group at {known.location} asked for {members}"
        if op and op.name and (op.thread or op.name not in status.call):
            return f"{text}, waiting for {op.name}" + (" of another thread" if op.thread else "")
        return text

    message = {
        "operations": "deadlock: the ranks are in different collectives",
        "tensors": "deadlock: the ranks passed different tensors to one collective",
        "groups": "deadlock: the ranks made different new_group calls",
        "left": "deadlock: a rank waits for others that have finished",
    }.get(conflict.reason, "deadlock: the ranks wait for each other in a circle")
    first = statuses[likely.blamed[0]]
    detail = "\n".join([*render.positions(statuses.values(), position), likely.text])
    location = first.location or None
    return Cause("mismatch", likely.blamed, message, location, first.host, first.pid, detail=detail)
