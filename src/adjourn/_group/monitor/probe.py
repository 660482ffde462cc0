"""Asking every rank where it stands, and drawing conclusions. One rank does it for all."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from adjourn._control.store_log import Board
from adjourn._model import blame, deadlock, event
from adjourn._model.cause import Cause
from adjourn._model.event import Event
from adjourn._model.snapshot import BROKEN, WAITING, Snapshot

_SECOND_LOOK_SECONDS = 0.25
_LATECOMER_SECONDS = 1.0  # for ranks whose arrival may show who is in the minority
_SETTLE_SECONDS = 0.3


def survey(
    board: Board,
    rank: int,
    purpose: int,
    start: int | None = None,
    is_moot: Callable[[], bool] = bool,
) -> dict[int, Snapshot] | None:
    """Everyone's snapshot. With `start`, None if another rank has asked since that slot."""
    probe = Event(event.PROBE, rank, number=purpose, text=str(time.monotonic_ns()))

    def same(other: Event) -> bool:
        return start is not None and (other.type, other.number) == (event.PROBE, purpose)

    slot = board.post(probe, start, unless=same)
    patience = (2.0 if purpose == event.LONG_WAIT else 0.5) + board.size / 1000
    return None if slot is None else board.gather(slot, patience, is_moot)


def find_deadlock(board: Board, rank: int, start: int, over: threading.Event) -> Cause | None:
    """A deadlock counts only if two looks prove the same, with no waiter having moved."""
    snapshots = survey(board, rank, event.FIRST_LOOK, start, over.is_set) or {}
    proof = deadlock.diagnose(snapshots)
    give_up = time.monotonic() + _LATECOMER_SECONDS
    while proof is not None and not over.wait(_SECOND_LOOK_SECONDS):
        before, earlier = snapshots, proof.cause
        snapshots = survey(board, rank, event.SECOND_LOOK, is_moot=over.is_set) or {}
        proof = deadlock.diagnose(snapshots)
        steady = all(
            number in snapshots and snapshots[number].ops == snapshot.ops
            for number, snapshot in before.items()
            if snapshot.state == WAITING
        )
        late = time.monotonic() > give_up
        if proof and steady and proof.cause.kind == earlier.kind and (proof.complete or late):
            return proof.cause
        if time.monotonic() > give_up + _LATECOMER_SECONDS:
            break
    return None


def broken_connection(
    board: Board, me: Snapshot, grace: float, over: threading.Event
) -> Cause | None:
    """Why our connection broke. A rank that is silent for `grace` seconds counts as lost."""
    began = time.monotonic()
    if board.store.add("inquest", 1) > 1 and over.wait(grace + 2):
        return None
    while not over.is_set():
        # A rank that was killed never answers, but the launcher soon names it.
        snapshots = survey(board, me.rank, event.FIRST_LOOK, is_moot=over.is_set) or {}
        snapshots[me.rank] = replace(me, state=BROKEN)
        limit = grace if blame.silent(snapshots, board.size) else _SETTLE_SECONDS
        patient = time.monotonic() < began + limit
        cause = blame.for_broken_connection(snapshots, board.size, patient)
        if cause or not patient:
            return cause
        over.wait(0.02)
    return None
