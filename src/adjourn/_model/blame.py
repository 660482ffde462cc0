"""Who is at fault when there is no proof of a deadlock: after a broken connection or a wait."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from adjourn._model import advice, deadlock, rank_sets, render
from adjourn._model.cause import Cause
from adjourn._model.snapshot import BROKEN, FINISHED, RUNNING, WAITING, Snapshot
from adjourn._model.wait_graph import Snapshots, WaitGraph

SILENT = "no answer (not in the group yet, stopped, or holding the GIL)"


def silent(snapshots: Snapshots, size: int) -> list[int]:
    return [rank for rank in range(size) if rank not in snapshots]


def _counts(snapshot: Snapshot) -> Iterator[tuple[tuple[str, str, bool], int]]:
    for name, group in snapshot.groups.items():
        for on_device in False, True:
            if (count := group.count(on_device)) is not None:
                yield (name, group.members, on_device), count


def for_broken_connection(snapshots: Snapshots, size: int, patient: bool) -> Cause | None:
    """Why a connection broke. `snapshots` lists those who left first, in the order they left.

    While `patient`, only strong evidence counts, since a launcher may yet report a death.
    """
    if cause := for_timeout(snapshots, size):  # upon which gloo closes its connections
        return cause
    gone = [snapshot for snapshot in snapshots.values() if snapshot.state == FINISHED]
    furthest: dict[tuple[str, str, bool], int] = defaultdict(int)
    for snapshot in snapshots.values():
        if snapshot.state == BROKEN:
            for sequence, count in _counts(snapshot):
                furthest[sequence] = max(furthest[sequence], count)

    def fell_short(snapshot: Snapshot) -> bool:
        return any(
            count < furthest[sequence]
            for sequence, count in _counts(snapshot)
            if snapshot.state == FINISHED or snapshot.groups[sequence[0]].destroyed
        )

    short = [s for s in snapshots.values() if s.state != BROKEN and fell_short(s)]
    missing = silent(snapshots, size)
    for snapshot in short or ([] if missing else gone):
        if snapshot.error:
            return snapshot.error
    unsettled = missing or any(snapshot.state == RUNNING for snapshot in snapshots.values())
    if patient and unsettled:
        return None
    if short:
        return deadlock.left(short)
    if missing:
        message = f"lost {rank_sets.name(missing)}: a connection broke and there is no answer"
        return Cause("lost", tuple(missing), message)
    if gone:
        return deadlock.left(gone)
    return next((snapshot.error for snapshot in snapshots.values() if snapshot.error), None)


def for_timeout(snapshots: Snapshots, size: int) -> Cause | None:
    """The ranks that had not come when the group's own timeout ended another rank's wait."""
    waiters = {
        rank: replace(snapshot, state=WAITING, **vars(snapshot.timed_out))
        for rank, snapshot in snapshots.items()
        if snapshot.timed_out
    }
    if not waiters:
        return None
    snapshots = {**snapshots, **waiters}
    graph, needed = WaitGraph(snapshots), set(waiters)
    while not needed.issuperset(more := graph.needed_by(needed)):
        needed |= more
    absent = [n for n in sorted(needed) if n in snapshots and snapshots[n].state == RUNNING]
    if not (absent := absent or sorted(graph.unseen_by(needed))):
        return None
    first = waiters[min(waiters)]
    message = f"stall: torch's timeout passed while waiting for {rank_sets.name(absent)}"
    cause = stall(snapshots, size, absent, message)
    error = first.error.message.partition("\n")[0] if first.error else ""
    return replace(cause, detail=f"{cause.detail}\nrank {first.rank}'s error: {error}")


def awaited(snapshots: Snapshots, size: int) -> list[int]:
    """The ranks that others wait for and that wait for nobody themselves."""
    graph = WaitGraph(snapshots)
    busy = [rank for rank, snapshot in snapshots.items() if snapshot.state == RUNNING]
    waiting = [rank for rank, snapshot in snapshots.items() if snapshot.state == WAITING]
    finished = [rank for rank, snapshot in snapshots.items() if snapshot.state == FINISHED]
    # For a wait on the handle of an `isend` or an `irecv`, the partner is not known.
    needed = graph.needed_by(waiting).intersection([*busy, *finished])
    return sorted(needed.union(silent(snapshots, size))) or sorted(busy) or sorted(waiting)


def waiting_positions(snapshots: Snapshots, size: int) -> list[str]:
    lines = render.positions(snapshots.values())
    if missing := silent(snapshots, size):
        lines.append(f"{rank_sets.name(missing)}: {SILENT}")
    return lines


def long_wait(snapshots: Snapshots, size: int, seconds: float) -> Cause:
    """A stall if the user set a limit, and otherwise only a notice."""
    absent = awaited(snapshots, size)
    return stall(snapshots, size, absent, f"waited {seconds:.0f} s for {rank_sets.name(absent)}")


def as_failure(wait: Cause) -> Cause:
    return replace(wait, kind="stall", message=f"stall: {wait.message}")


def as_notice(wait: Cause, after: Iterable[str] = ()) -> str:
    return render.failure(replace(wait, message=f"no failure yet: {wait.message}"), after)


def stall(snapshots: Snapshots, size: int, absent: list[int], message: str) -> Cause:
    lines = waiting_positions(snapshots, size)
    first = snapshots.get(absent[0]) if absent else None
    if first is None:
        return Cause("stall", tuple(absent), message, detail="\n".join(lines))
    if first.error:
        lines.append(f"rank {first.rank} is handling {first.error.message}")
    lines += [f"rank {first.rank}'s stack:", *render.indent(first.stack)]
    if unused := advice.unused_parameters(list(snapshots.values())):
        lines.append(unused.text)
    location = first.location or None
    detail = "\n".join(lines)
    return Cause("stall", tuple(absent), message, location, first.host, first.pid, detail=detail)
