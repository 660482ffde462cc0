"""Collecting every rank's snapshot, and drawing conclusions. One rank does it for all."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from adjourn._control.store_client import StoreLog
from adjourn._model import blame, codec, deadlock
from adjourn._model.cause import Cause
from adjourn._model.codec import Message
from adjourn._model.log_entries import (
    FAILURE_PROBE,
    FIRST_PROBE,
    LONG_WAIT_PROBE,
    SECOND_PROBE,
    StatusProbe,
)
from adjourn._model.rank_status import BROKEN, WAITING, Op, RankStatus, Transfer
from adjourn._os import sync
from adjourn._os.threads import never

_BETWEEN_PROBES_SECONDS = 0.25
_LATE_RANK_SECONDS = 1.0  # for ranks whose arrival may show who is in the minority
_SETTLE_SECONDS = 0.3
_SUSPECTED = "suspected"


@dataclass(frozen=True)
class _Suspicion:
    cause: Cause
    locations: dict[str, str]  # of the waiting ranks


def collect(
    log: StoreLog,
    rank: int,
    purpose: str,
    start: int | None = None,
    is_moot: Callable[[], bool] = never,
) -> dict[int, RankStatus] | None:
    """Everyone's snapshot. With `start`, None if another rank has asked since that slot."""

    def is_same(other: Message | None) -> bool:
        return start is not None and isinstance(other, StatusProbe) and other.purpose == purpose

    slot = log.post(StatusProbe(purpose, f"{rank}.{time.monotonic_ns()}"), start, unless=is_same)
    seconds = {LONG_WAIT_PROBE: 2.0, FAILURE_PROBE: 1.5}.get(purpose, 0.5) + log.size / 1000
    return None if slot is None else log.gather(slot, seconds, is_moot)


def _issued(snapshot: RankStatus) -> list[Op | Transfer | None]:
    return [snapshot.transfer, *(replace(op, awaited=True) for op in snapshot.ops)]


def find_deadlock(log: StoreLog, rank: int, start: int, over: sync.Flag) -> Cause | None:
    """A deadlock counts only if two probes prove the same, with no waiting rank having moved."""
    snapshots = collect(log, rank, FIRST_PROBE, start, over.is_set) or {}
    proof = deadlock.diagnose(snapshots)
    give_up = time.monotonic() + _LATE_RANK_SECONDS
    while proof is not None and not over.wait(_BETWEEN_PROBES_SECONDS):
        before, earlier = snapshots, proof.cause
        snapshots = collect(log, rank, SECOND_PROBE, is_moot=over.is_set) or {}
        proof = deadlock.diagnose(snapshots)
        if proof is None and (suspected := deadlock.but_for_timeouts(snapshots)):
            places = {str(n): s.location for n, s in snapshots.items() if s.state == WAITING}
            log.store.set({_SUSPECTED: codec.encode(_Suspicion(suspected.cause, places))})
        steady = all(
            number in snapshots and _issued(snapshots[number]) == _issued(snapshot)
            for number, snapshot in before.items()
            if snapshot.state == WAITING
        )
        late = time.monotonic() > give_up
        if proof and steady and proof.cause.kind == earlier.kind and (proof.complete or late):
            return proof.cause
        if time.monotonic() > give_up + _LATE_RANK_SECONDS:
            break
    return None


def suspected_deadlock(log: StoreLog, rank: int, location: str | None) -> Cause | None:
    """The deadlock that was left to the program's own timeout, which it has not got over."""
    found = codec.decode(_Suspicion, log.store.get(_SUSPECTED) or b"")
    return found.cause if found and found.locations.get(str(rank)) == location else None


def explain_timeout(log: StoreLog, me: RankStatus, over: sync.Flag) -> Cause | None:
    """Who was absent when torch ended this rank's wait."""
    snapshots = collect(log, me.rank, FAILURE_PROBE, is_moot=over.is_set) or {}
    return blame.for_timeout({**snapshots, me.rank: me}, log.size)


def explain_abort(log: StoreLog, me: RankStatus, over: sync.Flag) -> Cause | None:
    """The mismatch over which gloo is about to abort this process."""
    give_up = time.monotonic() + _LATE_RANK_SECONDS
    while True:
        snapshots = collect(log, me.rank, FAILURE_PROBE, is_moot=over.is_set) or {}
        proof = deadlock.behind_abort({**snapshots, me.rank: me}, me.rank)
        is_final = proof is None or proof.complete or time.monotonic() > give_up
        if is_final or over.wait(_BETWEEN_PROBES_SECONDS):
            return proof.cause if proof else None


def explain_broken_connection(
    log: StoreLog, me: RankStatus, silence: float, over: sync.Flag
) -> Cause | None:
    """Why our connection broke. A rank that gives no answer for `silence` seconds is lost."""
    began = time.monotonic()
    if not log.store.claim("explaining") and over.wait(silence + 2):
        return None
    while not over.is_set():
        # A rank that was killed never answers, but the launcher soon names it.
        snapshots = collect(log, me.rank, FIRST_PROBE, is_moot=over.is_set) or {}
        snapshots[me.rank] = replace(me, state=BROKEN)
        limit = silence if blame.silent(snapshots, log.size) else _SETTLE_SECONDS
        patient = time.monotonic() < began + limit
        cause = blame.for_broken_connection(snapshots, log.size, patient)
        if cause or not patient:
            return cause
        over.wait(0.02)
    return None
