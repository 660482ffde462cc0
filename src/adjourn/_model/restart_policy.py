"""When to restart, and when to give up. Every launcher works this out from the same facts."""

import re
from dataclasses import dataclass, replace

from adjourn._model.cause import Cause

YOUNG_SECONDS = 5.0  # an attempt that ran for longer, apart from its imports, has made progress
LONGEST_WAIT_SECONDS = 60.0

Signature = tuple[str, ...]


@dataclass(frozen=True)
class Policy:
    first_wait: float = 2.0
    stop_after_repeats: int | None = None
    refill_after: float | None = None


@dataclass(frozen=True)
class History:
    """What the failures so far mean for the next attempt."""

    wait: float = 0.0  # before it starts
    refunded: int = 0  # restarts that no longer count against the budget
    last_wait: float = 0.0  # since the last progress
    errors: frozenset[Signature] = frozenset()  # since the last progress
    last: Signature = ()
    repeats: int = 0  # of `last`, in a row


def signature(cause: Cause) -> Signature:
    """Equal for two failures that differ only in their numbers: ranks, steps, times and ids."""
    words = (re.sub(r"\w*\d\w*", "#", text) for text in (cause.message, cause.detail))
    return (cause.kind, cause.location or "", str(cause.status), *words)


def _error(cause: Cause) -> Signature:
    """The type and the line. An outage words its error in many ways, and waiting costs little."""
    return cause.kind, cause.location or "", str(cause.status), cause.message.partition(":")[0]


def record(
    policy: Policy, history: History, cause: Cause | None, seconds: float, restarts: int
) -> History:
    """Add an attempt that ran for `seconds`, and came after so many `restarts`."""
    if policy.refill_after is not None and seconds >= policy.refill_after:
        history = History(refunded=restarts)
    if seconds >= YOUNG_SECONDS:
        history = replace(history, last_wait=0.0, errors=frozenset())
    if cause is None or cause.kind == "interrupt":
        return replace(history, wait=0.0)
    repeats = history.repeats + 1 if signature(cause) == history.last else 1
    history = replace(history, wait=0.0, last=signature(cause), repeats=repeats)
    if cause.kind in ("signal", "lost"):
        return history
    if _error(cause) not in history.errors:
        return replace(history, errors=history.errors | {_error(cause)})
    wait = max(policy.first_wait, min(2 * history.last_wait, LONGEST_WAIT_SECONDS))
    return replace(history, wait=wait, last_wait=wait)


def has_repeated_too_often(policy: Policy, history: History) -> bool:
    return policy.stop_after_repeats is not None and history.repeats >= policy.stop_after_repeats
