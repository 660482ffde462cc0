"""Decides which ranks are at fault when no deadlock can be proved.

The functions are pure. A rank's watchdog or the launcher calls them with the statuses that a probe
has collected, and with the world size as `size`. They cover a broken connection, a timeout of
torch's, a long wait in a collective, a wait or a mistake in `init_process_group`, and a job that
has stopped making progress.

For the functions about init, a status's `rank` is the number that the launcher gave the process,
and `init.rank` is the number that the process has passed to `init_process_group`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from adjourn._model import deadlock, rank_sets, render
from adjourn._model.cause import Cause
from adjourn._model.rank_status import (
    BROKEN,
    FINISHED,
    LAUNCHERS_STORE,
    RUNNING,
    WAITING,
    Init,
    RankStatus,
)
from adjourn._model.wait_graph import RankStatuses, WaitGraph

SILENT = "no answer (not in the group yet, stopped, or holding the GIL)"


def silent(statuses: RankStatuses, size: int) -> list[int]:
    """Returns the ranks that have given no status."""
    return [rank for rank in range(size) if rank not in statuses]


def _counts(status: RankStatus) -> Iterator[tuple[tuple[str, str, bool], int]]:
    """Yields each of the rank's sequences of collectives, with how many it has issued there."""
    for name, group in status.groups.items():
        for on_device in False, True:
            if (count := group.count(on_device)) is not None:
                yield (name, group.members, on_device), count


def for_broken_connection(statuses: RankStatuses, size: int, patient: bool) -> Cause | None:
    """Returns the reason why a connection between ranks broke, or None if none is known.

    In `statuses`, the ranks that have left come first, in the order in which they left. While
    `patient` is true and some rank is silent or still running, only a timeout or a leaver's own
    exception counts, since a launcher may yet report a death.
    """
    if cause := for_timeout(statuses, size):  # after a timeout, gloo closes its connections
        return cause
    gone = [status for status in statuses.values() if status.state == FINISHED]
    furthest: dict[tuple[str, str, bool], int] = defaultdict(int)
    for status in statuses.values():
        if status.state == BROKEN:
            for sequence, count in _counts(status):
                furthest[sequence] = max(furthest[sequence], count)

    def fell_short(status: RankStatus) -> bool:
        return any(
            count < furthest[sequence]
            for sequence, count in _counts(status)
            if status.state == FINISHED or status.groups[sequence[0]].destroyed
        )

    short = [s for s in statuses.values() if s.state != BROKEN and fell_short(s)]
    missing = silent(statuses, size)
    for status in short or ([] if missing else gone):
        if status.error:
            return status.error
    unsettled = missing or any(status.state == RUNNING for status in statuses.values())
    if patient and unsettled:
        return None
    if short:
        return deadlock.left(short)
    if missing:
        message = f"lost {rank_sets.name(missing)}: a connection broke and there is no answer"
        return Cause("lost", tuple(missing), message)
    if gone:
        return deadlock.left(gone)
    return next((status.error for status in statuses.values() if status.error), None)


def for_timeout(statuses: RankStatuses, size: int) -> Cause | None:
    """Blames the ranks that had not arrived when torch's timeout ended another rank's wait.

    It follows chains of waiting ranks to those that wait for nobody. Returns None if no rank has
    timed out, or if no absent rank can be named.
    """
    waiters = {
        rank: replace(status, state=WAITING, **vars(status.timed_out))
        for rank, status in statuses.items()
        if status.timed_out
    }
    if not waiters:
        return None
    statuses = {**statuses, **waiters}
    graph, needed = WaitGraph(statuses), set(waiters)
    while not needed.issuperset(more := graph.needed_by(needed)):
        needed |= more
    absent = [n for n in sorted(needed) if n in statuses and statuses[n].state == RUNNING]
    if not (absent := absent or sorted(graph.unseen_by(needed))):
        return None
    first = waiters[min(waiters)]
    message = f"stall: torch's timeout passed while waiting for {rank_sets.name(absent)}"
    cause = stall(statuses, size, absent, message)
    error = first.error.message.partition("\n")[0] if first.error else ""
    return replace(cause, detail=f"{cause.detail}\nrank {first.rank}'s error: {error}")


def awaited(statuses: RankStatuses, size: int) -> list[int]:
    """Returns the ranks that others wait for and that are not waiting themselves, or are silent.

    If there are none, it returns the running ranks, or else the waiting ones.
    """
    graph = WaitGraph(statuses)
    busy = [rank for rank, status in statuses.items() if status.state == RUNNING]
    waiting = [rank for rank, status in statuses.items() if status.state == WAITING]
    finished = [rank for rank, status in statuses.items() if status.state == FINISHED]
    # For a wait on the handle of an `isend` or an `irecv`, the partner is not known.
    needed = graph.needed_by(waiting).intersection([*busy, *finished])
    return sorted(needed.union(silent(statuses, size))) or sorted(busy) or sorted(waiting)


def waiting_positions(statuses: RankStatuses, size: int) -> list[str]:
    """Returns a line for each place where ranks are, and one for the silent ranks."""
    lines = render.positions(statuses.values())
    if missing := silent(statuses, size):
        lines.append(f"{rank_sets.name(missing)}: {SILENT}")
    return lines


def long_wait(statuses: RankStatuses, size: int, seconds: float) -> Cause:
    """Describes a wait of `seconds` in a collective, and blames the ranks that are awaited.

    The caller passes the result to `as_failure` if the user's hang timeout has passed, and
    otherwise to `as_notice`.
    """
    absent = awaited(statuses, size)
    return stall(statuses, size, absent, f"waited {seconds:.0f} s for {rank_sets.name(absent)}")


def as_failure(wait: Cause) -> Cause:
    """Turns the description of a long wait into a cause that ends the attempt."""
    return replace(wait, kind="stall", message=f"stall: {wait.message}")


def as_notice(wait: Cause, after: Iterable[str] = ()) -> str:
    """Turns the description of a long wait into a message for the user, while the job goes on."""
    return render.failure(replace(wait, message=f"no failure yet: {wait.message}"), after)


def stall(statuses: RankStatuses, size: int, absent: list[int], message: str) -> Cause:
    """Returns a cause that blames `absent`, with all positions and one absent rank's stack."""
    lines = waiting_positions(statuses, size)
    first = statuses.get(absent[0]) if absent else None
    if first is None:
        return Cause("stall", tuple(absent), message, detail="\n".join(lines))
    if first.error:
        lines.append(f"rank {first.rank} is handling {first.error.message}")
    lines += [f"rank {first.rank}'s stack:", *render.indent(first.stack)]
    if unused := deadlock.unused_parameters_advice(list(statuses.values())):
        lines.append(unused.text)
    location = first.location or None
    detail = "\n".join(lines)
    return Cause("stall", tuple(absent), message, location, first.host, first.pid, detail=detail)


_INIT_ADVICE = (
    "Likely cause: a number that is fixed in the script, or LOCAL_RANK in place of RANK. Leave out "
    "rank= and world_size=, and torch takes the launcher's."
)


@dataclass(frozen=True)
class InitMistake:
    """A `rank=` or `world_size=` with which `init_process_group` cannot complete."""

    cause: Cause
    is_proved: bool  # false if a process from outside the job may yet join


def find_init_mistake(statuses: RankStatuses, size: int) -> InitMistake | None:
    """Looks for ranks that passed the same rank to init, or a world size above the job's."""
    by_store: dict[str, dict[int, Init]] = defaultdict(dict)
    for rank, status in sorted(statuses.items()):
        if (init := status.init) and init.store and init.size > 1:
            by_store[init.store][rank] = init
    gone = sum(status.state == FINISHED for status in statuses.values())
    for inits in by_store.values():
        if found := _one_number_twice(inits):
            return InitMistake(_init_cause(statuses, *found), is_proved=True)
        if len(inits) + gone == size and (found := _numbers_missing(inits, size)):
            return InitMistake(
                _init_cause(statuses, *found), _nobody_else_can_join(list(inits.values()), size)
            )
    return None


def _nobody_else_can_join(inits: list[Init], size: int) -> bool:
    """Returns whether no process from outside the job can fill the missing places.

    On any store but the launcher's, rank 0 of the group may be the server. So that rank must be
    among `inits`, and must not admit others either.
    """
    telling = [init for init in inits if init.size > size]
    if inits[0].store != LAUNCHERS_STORE:
        if not (first := [init for init in inits if init.rank == 0]):
            return False
        telling += first
    return not any(init.admits_others for init in telling)


def _one_number_twice(inits: dict[int, Init]) -> tuple[list[int], str] | None:
    """Returns the ranks to blame and a message, if two ranks in init have passed one number."""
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
    """Returns the ranks to blame and a message, if init waits for more ranks than were started."""
    wanted = max((init.size for init in inits.values() if init.is_opening), default=0)
    if wanted <= size:
        return None
    odd = [rank for rank, init in inits.items() if init.size == wanted]
    started = f"{size} {'rank was' if size == 1 else 'ranks were'} started"
    return odd, f"{rank_sets.name(odd)} passed world_size={wanted} to init, but {started}"


def _init_position(status: RankStatus) -> str:
    if not (init := status.init):
        return render.position(status)
    number = "" if init.rank == status.rank else f"rank={init.rank}, "
    return f"init with {number}world_size={init.size} at {init.location}"


def _init_cause(statuses: RankStatuses, odd: list[int], message: str) -> Cause:
    first = statuses[odd[0]]
    detail = "\n".join([*render.positions(statuses.values(), _init_position), _INIT_ADVICE])
    location = first.init.location if first.init else None
    return Cause("mismatch", tuple(odd), message, location, first.host, first.pid, detail=detail)


def long_init_wait(statuses: RankStatuses, size: int, seconds: float) -> Cause:
    """Describes a wait of `seconds` in `init_process_group`, as `long_wait` does for a collective.

    It names a mistake in the arguments if there is one. Otherwise it blames the ranks that have not
    reached init or give no answer. If all are in init, it lists the stores at which they wait.
    """
    mistake = find_init_mistake(statuses, size)
    if mistake:
        return replace(mistake.cause, message=f"waited {seconds:.0f} s: {mistake.cause.message}")
    present = {n for n, each in statuses.items() if each.init and each.state != SILENT}
    if late := [n for n in range(size) if n not in present]:
        message = f"waited {seconds:.0f} s in init for {rank_sets.name(late)}"
        return stall(statuses, size, late, message)
    waiting = [n for n, each in sorted(statuses.items()) if each.init and each.init.is_opening]
    message = f"{rank_sets.name(waiting)} waited {seconds:.0f} s in init"
    cause = stall(statuses, size, waiting, message)
    stores = render.grouped(statuses.values(), lambda s: s.init.store if s.init else "")
    lines = [f"{rank_sets.name(ranks)}: store at {name}" for name, ranks in stores.items() if name]
    return replace(cause, detail="\n".join([cause.detail, *lines[:8]]))


_MORE_STACKS = 3


def idle_seconds(statuses: RankStatuses) -> float | None:
    """Returns the seconds since any rank completed a collective, or None if no group is open."""
    return min((s.idle for s in statuses.values() if s.idle is not None), default=None)


def has_waiters(statuses: RankStatuses) -> bool:
    """Returns whether a rank waits for its peers. Its own watchdog then reports the long wait."""
    return any(status.state in (WAITING, FINISHED) for status in statuses.values())


def no_progress(statuses: RankStatuses, size: int, seconds: float) -> Cause:
    """Describes a job in which no rank has completed a collective for `seconds`.

    The detail has a stack for each of the first few different places where ranks are.
    """
    unfinished = {n: s for n, s in statuses.items() if s.state != FINISHED}
    absent = [n for n, s in unfinished.items() if s.state != WAITING]
    if any(status.state == WAITING for status in unfinished.values()):
        absent = [n for n in awaited(statuses, size) if n in absent or n not in statuses]
    absent = sorted(absent or unfinished)
    message = f"no rank has completed a collective for {seconds:.0f} s"
    cause = stall(statuses, size, absent, message)
    others = render.grouped(unfinished.values(), lambda status: str(status.stack)).values()
    lines = [cause.detail]
    for first, *_ in [ranks for ranks in others if absent[0] not in ranks][:_MORE_STACKS]:
        lines += [f"rank {first}'s stack:", *render.indent(statuses[first].stack)]
    cause = replace(cause, detail="\n".join(lines))
    return cause if len(absent) == 1 else replace(cause, host=None, pid=None)
