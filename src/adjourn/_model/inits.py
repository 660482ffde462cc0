"""Ranks that wait in init, and whether the numbers that they have passed can ever make a group.

Here a snapshot's `rank` is the launcher's number for it, and `init.rank` is what it has passed.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from adjourn._model import blame, rank_sets, render
from adjourn._model.cause import Cause
from adjourn._model.snapshot import FINISHED, LAUNCHERS_STORE, Init, Snapshot
from adjourn._model.wait_graph import Snapshots

_ADVICE = (
    "Likely cause: a number that is fixed in the script, or LOCAL_RANK in place of RANK. Leave out "
    "rank= and world_size=, and torch takes the launcher's."
)


@dataclass(frozen=True)
class Mistake:
    cause: Cause
    is_proved: bool  # otherwise, a process from outside the job may yet join


def find_mistake(snapshots: Snapshots, size: int) -> Mistake | None:
    by_store: dict[str, dict[int, Init]] = defaultdict(dict)
    for rank, snapshot in sorted(snapshots.items()):
        if (init := snapshot.init) and init.store and init.size > 1:
            by_store[init.store][rank] = init
    gone = sum(snapshot.state == FINISHED for snapshot in snapshots.values())
    for inits in by_store.values():
        if found := _one_number_twice(inits):
            return Mistake(_cause(snapshots, *found), is_proved=True)
        if len(inits) + gone == size and (found := _numbers_missing(inits, size)):
            return Mistake(_cause(snapshots, *found), _is_closed(list(inits.values()), size))
    return None


def _is_closed(inits: list[Init], size: int) -> bool:
    """Whether nobody else can join. On any store but the launcher's, number 0 may be the server."""
    telling = [init for init in inits if init.size > size]
    if inits[0].store != LAUNCHERS_STORE:
        if not (first := [init for init in inits if init.rank == 0]):
            return False
        telling += first
    return not any(init.admits_others for init in telling)


def _one_number_twice(inits: dict[int, Init]) -> tuple[list[int], str] | None:
    holders = defaultdict(list)
    for rank, init in inits.items():
        if init.is_opening:
            holders[init.rank, init.size].append(rank)
    for (number, _), ranks in holders.items():
        if len(ranks) > 1:
            odd = [rank for rank, init in inits.items() if init.rank != rank]
            return odd, f"{rank_sets.name(ranks)} each passed rank={number} to init"
    return None


def _numbers_missing(inits: dict[int, Init], size: int) -> tuple[list[int], str] | None:
    wanted = max((init.size for init in inits.values() if init.is_opening), default=0)
    if wanted <= size:
        return None
    odd = [rank for rank, init in inits.items() if init.size == wanted]
    started = f"{size} {'rank was' if size == 1 else 'ranks were'} started"
    return odd, f"{rank_sets.name(odd)} passed world_size={wanted} to init, but {started}"


def _position(snapshot: Snapshot) -> str:
    if not (init := snapshot.init):
        return render.position(snapshot)
    number = "" if init.rank == snapshot.rank else f"rank={init.rank}, "
    return f"init with {number}world_size={init.size} at {init.location}"


def _cause(snapshots: Snapshots, odd: list[int], message: str) -> Cause:
    first = snapshots[odd[0]]
    detail = "\n".join([*render.positions(snapshots.values(), _position), _ADVICE])
    location = first.init.location if first.init else None
    return Cause("mismatch", tuple(odd), message, location, first.host, first.pid, detail=detail)


def long_wait(snapshots: Snapshots, size: int, seconds: float) -> Cause:
    """As `blame.long_wait`. Whoever is not in init yet, or gives no answer, is awaited."""
    mistake = find_mistake(snapshots, size)
    if mistake:
        return replace(mistake.cause, message=f"waited {seconds:.0f} s: {mistake.cause.message}")
    present = {n for n, each in snapshots.items() if each.init and each.state != blame.SILENT}
    if late := [n for n in range(size) if n not in present]:
        message = f"waited {seconds:.0f} s in init for {rank_sets.name(late)}"
        return blame.stall(snapshots, size, late, message)
    waiting = [n for n, each in sorted(snapshots.items()) if each.init and each.init.is_opening]
    message = f"{rank_sets.name(waiting)} waited {seconds:.0f} s in init"
    cause = blame.stall(snapshots, size, waiting, message)
    stores = render.grouped(snapshots.values(), lambda s: s.init.store if s.init else "")
    lines = [f"{rank_sets.name(ranks)}: store at {name}" for name, ranks in stores.items() if name]
    return replace(cause, detail="\n".join([cause.detail, *lines[:8]]))
