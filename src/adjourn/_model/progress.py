"""What to say of a job in which no rank completes a collective."""

from dataclasses import replace

from adjourn._model import blame, render
from adjourn._model.cause import Cause
from adjourn._model.snapshot import FINISHED, WAITING
from adjourn._model.wait_graph import Snapshots

_MORE_STACKS = 3


def idle(snapshots: Snapshots) -> float | None:
    """None if no rank that has answered has an open group."""
    return min((s.idle for s in snapshots.values() if s.idle is not None), default=None)


def has_waiters(snapshots: Snapshots) -> bool:
    """Those tell of their long wait themselves."""
    return any(snapshot.state in (WAITING, FINISHED) for snapshot in snapshots.values())


def stall(snapshots: Snapshots, size: int, seconds: float) -> Cause:
    """With a stack for each of the first few places where ranks are."""
    unfinished = {n: s for n, s in snapshots.items() if s.state != FINISHED}
    absent = [n for n, s in unfinished.items() if s.state != WAITING]
    if any(snapshot.state == WAITING for snapshot in unfinished.values()):
        absent = [n for n in blame.awaited(snapshots, size) if n in absent or n not in snapshots]
    absent = sorted(absent or unfinished)
    message = f"no rank has completed a collective for {seconds:.0f} s"
    cause = blame.stall(snapshots, size, absent, message)
    others = render.grouped(unfinished.values(), lambda snapshot: str(snapshot.stack)).values()
    lines = [cause.detail]
    for first, *_ in [ranks for ranks in others if absent[0] not in ranks][:_MORE_STACKS]:
        lines += [f"rank {first}'s stack:", *render.indent(snapshots[first].stack)]
    cause = replace(cause, detail="\n".join(lines))
    return cause if len(absent) == 1 else replace(cause, host=None, pid=None)
