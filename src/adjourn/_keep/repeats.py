"""Counts an error that comes again after a restore, and decides which states it rules out.

A state can be spoiled in a way that we cannot see, and only the script's own check shows it. So
each repeat sends the next attempt to an older state, and in the end to the script's own. These are
pure functions, so every rank decides alike.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from adjourn._keep.catalog import Candidate, Version

_SOON_STEPS = 100  # an error that takes longer to come again is a new one


@dataclass(frozen=True)
class Failure:
    """The last exception, with the history of its repeats."""

    run: int
    step: int  # the furthest at which it has come
    error: str  # its type and line
    restored: int | None  # the step of the kept state that the run began from
    count: int = 1
    interval: int | None = None  # the steps since the repeat before
    barred_from: int | None = None  # the states from this step on are under suspicion
    is_innocent: bool = False  # no kept state is at fault, so the furthest is the best
    is_hopeless: bool = False  # the same step has failed from the script's own state too
    sources: dict[str, int] = field(default_factory=dict)  # the CRC-32 of each file on its stack


def latest(failures: Iterable[Failure | None]) -> Failure | None:
    return max(filter(None, failures), key=lambda each: (each.run, each.step), default=None)


def after_failure(last: Failure | None, new: Failure) -> Failure:
    if last is None:
        return new
    is_falling_back = last.barred_from is not None
    has_gone_on = (new.restored or 0) > last.step + 1 or new.step > last.step + _SOON_STEPS
    if new.error != last.error or has_gone_on:
        return last if is_falling_back and new.step <= last.step else new
    interval = new.step - last.step
    again = replace(new, step=max(new.step, last.step), count=last.count + 1, interval=interval)
    is_same_step = interval == 0
    if last.is_innocent or (is_falling_back and new.restored is None):
        return replace(again, is_innocent=True, is_hopeless=is_same_step)
    if new.restored is None:
        return new
    # A script checks its state at fixed intervals, and a passing fault keeps to none.
    if is_falling_back or is_same_step or interval == last.interval:
        tried = new.restored, last.barred_from, last.restored if last.count > 1 else None
        return replace(again, barred_from=min(each for each in tried if each is not None))
    return again


def for_next_job(failure: Failure, is_edited: bool) -> Failure:
    """A new job always tries: its user may have mended the code or the data."""
    if is_edited:
        return Failure(failure.run, failure.step, "", None, is_innocent=True)
    return replace(failure, is_hopeless=False)


def for_last_try(failure: Failure) -> Failure:
    """If the script has a checkpoint. That is likelier to be sound than a slightly older copy."""
    return failure if failure.barred_from is None else replace(failure, barred_from=0)


def is_under_suspicion(label: Version, failure: Failure | None) -> bool:
    if failure is None or failure.barred_from is None:
        return False
    return label.run <= failure.run and label.step >= failure.barred_from


def in_order_to_try(newest_first: list[Candidate], failure: Failure | None) -> list[Candidate]:
    if failure and failure.is_innocent:
        return sorted(newest_first, key=lambda state: -state.label.step)
    return newest_first
