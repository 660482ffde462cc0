"""Decides what follows a failed attempt: whether to restart, when, and on which nodes.

The functions are pure. Every launcher calls `record_failure` and `next_step` with the same facts,
so all of them come to the same decision. `plan_swaps` and `node_order` assign the node ranks when
the nodes change. With `record_strike`, a node counts its own failures that look like bad hardware.
"""

import re
import signal
import zlib
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from adjourn._model.cause import Cause

YOUNG_SECONDS = 5.0  # an attempt that ran for longer, apart from its imports, has made progress
LONGEST_WAIT_SECONDS = 60.0

Signature = tuple[str, ...]


@dataclass(frozen=True)
class RestartPolicy:
    """The user's settings for the wait before a restart, for giving up, and for refunds."""

    first_wait: float = 2.0
    stop_after_repeats: int | None = None
    refill_after: float | None = None


@dataclass(frozen=True)
class FailureHistory:
    """What the failures so far mean for the next attempt."""

    wait: float = 0.0  # seconds before the next attempt starts
    refunded: int = 0  # restarts that no longer count against the budget
    last_wait: float = 0.0  # the latest such wait since the job last made progress
    errors: frozenset[Signature] = frozenset()  # those seen since the job last made progress
    last: Signature = ()
    repeats: int = 0  # how many failures in a row have had the signature `last`


def signature(cause: Cause) -> Signature:
    """Returns a key that is equal for failures that differ only in numbers, such as ranks."""
    words = (re.sub(r"\b\w*\d\w*", "#", text) for text in (cause.message, cause.detail))
    return (cause.kind, cause.location or "", str(cause.status), *words)


def _error_kind(cause: Cause) -> Signature:
    """Returns a coarser key than `signature`: the exception's type and its location.

    It decides whether to wait before a restart. An outage words its error in many ways, and a
    needless wait costs little.
    """
    return cause.kind, cause.location or "", str(cause.status), cause.message.partition(":")[0]


def record_failure(
    policy: RestartPolicy,
    history: FailureHistory,
    cause: Cause | None,
    seconds: float,
    restarts: int,
) -> FailureHistory:
    """Returns the history with one more attempt, which ran for `seconds` after so many `restarts`.

    If an error comes again without progress in between, the next attempt waits, and twice as long
    each time. A death by signal and a lost node cause no wait.
    """
    if policy.refill_after is not None and seconds >= policy.refill_after:
        history = FailureHistory(refunded=restarts)
    if seconds >= YOUNG_SECONDS:
        history = replace(history, last_wait=0.0, errors=frozenset())
    if cause is None or cause.kind == "interrupt":
        return replace(history, wait=0.0)
    repeats = history.repeats + 1 if signature(cause) == history.last else 1
    history = replace(history, wait=0.0, last=signature(cause), repeats=repeats)
    if cause.kind in ("signal", "lost"):
        return history
    if _error_kind(cause) not in history.errors:
        return replace(history, errors=history.errors | {_error_kind(cause)})
    wait = max(policy.first_wait, min(2 * history.last_wait, LONGEST_WAIT_SECONDS))
    return replace(history, wait=wait, last_wait=wait)


def has_repeated_too_often(policy: RestartPolicy, history: FailureHistory) -> bool:
    return policy.stop_after_repeats is not None and history.repeats >= policy.stop_after_repeats


STOP = "stop"
RESTART = "restart"  # the same nodes, at the cost of one restart
REPLACE = "replace"  # a new rendezvous, at the cost of one restart
RESIZE = "resize"  # a new rendezvous, at no cost


@dataclass(frozen=True)
class AttemptFacts:
    """What `next_step` needs to know about an attempt that has ended, and about the nodes."""

    cause: Cause | None
    restarts_left: int
    nodes: int = 1
    min_nodes: int = 1
    can_reform: bool = False  # the rendezvous can take place again
    leaving: int = 0  # nodes that were told to stop
    lost: int = 0
    joining: bool = False
    replaceable: int = 0  # of the leaving nodes, those whose place a spare can take
    must_stop: bool = False  # a signal is meant for the whole job, as Ctrl-C is


def next_step(facts: AttemptFacts) -> str:
    """Returns `STOP`, `RESTART`, `REPLACE` or `RESIZE`."""
    if facts.cause is None or facts.cause.kind == "repeat" or facts.must_stop:
        return STOP
    gone = facts.leaving + facts.lost
    are_enough = gone < facts.nodes and facts.nodes - gone + facts.replaceable >= facts.min_nodes
    if facts.can_reform and (gone or facts.joining) and are_enough:
        return RESIZE
    if facts.cause.kind == "interrupt" or facts.leaving or facts.restarts_left <= 0:
        return STOP
    if facts.lost:
        return REPLACE if facts.can_reform else STOP
    return RESTART


class SwapPlan(NamedTuple):
    """Which unfit nodes are left out of the next attempt, and which spares come in."""

    excluded: list[int]  # those of the unfit nodes that the job can do without
    swaps: dict[int, int] | None  # a spare for each node rank that is vacant; None if some lack one


def plan_swaps(
    shapes: Sequence[Hashable],
    gone: Collection[int],
    unfit: Collection[int],
    spares: Sequence[Hashable],
    min_nodes: int,
) -> SwapPlan:
    """Assigns spares to the places of the nodes that are `gone`, and then of the `unfit` ones.

    A spare fits a node of the same shape, which is its role and its number of ranks. An unfit node
    for which there is no spare is left out only if `min_nodes` remain.
    """
    free, swaps = dict(enumerate(spares)), dict[int, int]()

    def swap(node: int) -> bool:
        spare = next((number for number in free if free[number] == shapes[node]), None)
        if spare is not None:
            swaps[node] = spare
            del free[spare]
        return spare is not None

    vacant = sum(not swap(node) for node in sorted(gone))
    # A problem that most nodes share is not theirs, and the kept state would leave with them.
    is_common = 2 * len(unfit) > len(shapes) - len(gone)
    excluded = []
    for node in () if is_common else sorted(unfit):
        if swap(node):
            excluded.append(node)
        elif len(shapes) - vacant > min_nodes:
            excluded.append(node)
            vacant += 1
    return SwapPlan(excluded, None if vacant else swaps)


def node_order(earlier: Sequence[int | None]) -> list[int]:
    """Returns, for each node rank, the index of the node that gets it.

    `earlier` has each node's last node rank, which it keeps where that is possible.
    """
    holders: dict[int, int] = {}
    for index, rank in enumerate(earlier):
        if rank is not None and 0 <= rank < len(earlier):
            holders.setdefault(rank, index)
    placed = set(holders.values())
    others = (index for index in range(len(earlier)) if index not in placed)
    return [holders[rank] if rank in holders else next(others) for rank in range(len(earlier))]


_STRIKES = 2
_CLEARS_SECONDS = 3600.0  # an attempt this long shows that leaving the last node out has helped
_CRASHES = {128 + number for number in (signal.SIGSEGV, signal.SIGILL, signal.SIGABRT)}
# Device-side asserts and out-of-memory errors are not listed, since the data causes both.
_DEVICE_ERRORS = re.compile(
    "uncorrectable (ECC|NVLink) error|unspecified launch failure|illegal memory access"
    "|illegal instruction|launch timed out|CUDA (error: )?unknown error|busy or unavailable"
    "|CUDA driver initialization failed|No CUDA GPUs are available|no CUDA-capable device"
)


@dataclass(frozen=True)
class HardwareStrikes:
    """One node's count of the failures that it has caused and that look like bad hardware.

    The errors are numbers from `hardware_error`.
    """

    count: int = 0
    error: int = 0  # the one that ended the last attempt, on whichever node
    own_error: int = 0  # the one behind this node's last strike
    excluded_for: int = 0  # an error for which a node has been left out
    is_repeated: bool = False  # the last attempt gives reason to leave this node out


def hardware_error(cause: Cause | None) -> int:
    """Returns a number for the kind of error, or 0 if it does not look like bad hardware."""
    if cause and cause.kind == "signal" and cause.status in _CRASHES:
        return cause.status
    found = cause and cause.kind == "exception" and _DEVICE_ERRORS.search(cause.message)
    return zlib.crc32(found[0].encode()) if found else 0


def record_strike(
    last: HardwareStrikes, cause: Cause | None, is_ours: bool, seconds: float
) -> HardwareStrikes:
    """Returns the strikes after an attempt that has worked for `seconds`.

    `is_ours` says that its cause arose on this node. An error that also arises on another node, or
    that persists after a node was left out for it, is taken for the program's fault.
    """
    error, excluded_for = (
        hardware_error(cause),
        0 if seconds >= _CLEARS_SECONDS else last.excluded_for,
    )
    new = replace(last, error=error, excluded_for=excluded_for, is_repeated=False)
    if not error or error == excluded_for:  # then the program is at fault
        return new
    if not is_ours:
        return replace(new, count=0) if error == last.own_error else new
    count = last.count + 1
    return replace(new, count=count, own_error=error, is_repeated=count >= _STRIKES)
