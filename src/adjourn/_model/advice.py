"""The likely cause of a deadlock. The most specific one for which there is evidence is given."""

from typing import NamedTuple

from adjourn._model import rank_sets
from adjourn._model.snapshot import Snapshot
from adjourn._model.wait_graph import Conflict, WaitGraph

_SHOWN_PARAMETERS = 4

USUAL = {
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
    text: str
    blamed: tuple[int, ...]


def for_conflict(conflict: Conflict, graph: WaitGraph) -> Advice:
    snapshots = [snapshot for _, snapshot in sorted(graph.snapshots.items())]
    specific = _threads(conflict, graph) or unused_parameters(snapshots) or _forward(snapshots)
    return specific or Advice(USUAL[conflict.reason], conflict.blamed)


def _threads(conflict: Conflict, graph: WaitGraph) -> Advice | None:
    if conflict.slot is None or conflict.reason not in ("operations", "tensors"):
        return None
    group, ops = conflict.slot.group, graph.filled[conflict.slot].values()
    by_rank = ({op.thread for op in s.ops if op.group == group} for s in graph.snapshots.values())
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


def unused_parameters(snapshots: list[Snapshot]) -> Advice | None:
    """Only while another rank's backward waits for those gradients."""
    short = [snapshot for snapshot in snapshots if snapshot.unused]
    if not short or not any(snapshot.call == "backward" for snapshot in snapshots):
        return None
    names, ranks = short[0].unused, tuple(snapshot.rank for snapshot in short)
    shown = ", ".join(names[:_SHOWN_PARAMETERS]) + (", ..." if names[_SHOWN_PARAMETERS:] else "")
    text = (
        f"Likely cause: on {rank_sets.name(ranks)} the loss did not depend on "
        f"{shown}, so DDP still waits for those gradients. Pass find_unused_parameters=True to "
        "DistributedDataParallel, or use every parameter on every rank."
    )
    return Advice(text, ranks)


def _forward(snapshots: list[Snapshot]) -> Advice | None:
    ranks = tuple(snapshot.rank for snapshot in snapshots if snapshot.forward_alone)
    if len(ranks) in (0, len(snapshots)):
        return None
    text = (
        f"Likely cause: only {rank_sets.name(ranks)} called the DDP model, whose forward "
        "communicates, also under no_grad. To run it on some ranks, call model.module(...)."
    )
    return Advice(text, ranks)
