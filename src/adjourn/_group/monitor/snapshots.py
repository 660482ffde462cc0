"""What a rank can say of itself: where it stands, what it has issued, and why it has failed."""

import contextlib
import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from adjourn._group import exceptions
from adjourn._group.monitor import probe
from adjourn._model.cause import Cause, PeerFailed
from adjourn._model.snapshot import BROKEN, FINISHED, Snapshot
from adjourn._os import frames
from adjourn._os.threads import bounded

if TYPE_CHECKING:
    from adjourn._group.guard import Guard


class Witness:
    def __init__(self, guard: "Guard") -> None:
        self._guard, self._observer = guard, guard.observer
        self.before = sys.exc_info()[1]  # a group may be opened inside an exception's handler
        self.departed_at: float | None = None
        self._departure: Snapshot | None = None
        self._failure: Snapshot | None = None

    @property
    def broken(self) -> bool:
        return self._failure is not None and self._failure.state == BROKEN

    def cause_here(self, kind: str, message: str, status: int = 1) -> Cause:
        me = self._observer.glance()
        return Cause(kind, (me.rank,), message, me.location or None, me.host, me.pid, status)

    def glance(self) -> Snapshot:
        """Where a verdict finds this rank."""
        error = exceptions.in_flight(self._observer.owner)
        return self._failure or self._with_exception(self._observer.glance(), error)

    def snapshot(self, exact: bool = False, device_stacks: bool = False) -> Snapshot:
        error = exceptions.in_flight(self._observer.owner)
        exact = exact or exceptions.is_echo(error, self.before)
        snapshot = self._observer.snapshot(exact, device_stacks)
        if self._guard.world_is_gone:
            snapshot = replace(snapshot, state=FINISHED, ops=())
        return self._with_exception(snapshot, error)

    def note_departure(self, error: BaseException | None) -> Snapshot:
        self._departure = replace(self._observer.snapshot(exact=True), ops=())
        self.departed_at = time.monotonic()
        return self._with_exception(self._departure, error)

    def note_failure(self, error: BaseException) -> None:
        place = self._observer.glance(frames.of_traceback(error.__traceback__))
        self._failure = self._with_exception(place, error)

    def _with_exception(self, snapshot: Snapshot, error: BaseException | None) -> Snapshot:
        if self.departed_at is not None:
            snapshot = replace(snapshot, state=FINISHED)
        if (own := exceptions.own(error, self.before)) and not exceptions.is_interrupt(own):
            return replace(snapshot, error=exceptions.describe(own, snapshot.rank))
        if exceptions.is_echo(error, self.before) and not snapshot.ops:
            first = [e for e in exceptions.chain(error) if exceptions.is_echo(e, self.before)][-1]
            place = self._observer.glance(frames.of_traceback(first.__traceback__))
            return replace(snapshot, state=BROKEN, call=place.call, location=place.location)
        return snapshot

    def explain(self, error: BaseException) -> Cause | None:
        """The cause behind an exception of this rank, or None if another rank has named it."""
        guard, link = self._guard, self._guard.link
        if own := exceptions.own(error, self.before):
            noted = self._failure and self._failure.error
            return noted or exceptions.describe(own, guard.rank)
        if isinstance(error, PeerFailed):
            return error.cause
        over = link.ended if guard.released and link else guard.ending.decided
        grace = 5.0 if link else 0.8  # a launcher reports a death that we can only guess at
        me, cause = self._departure or self._observer.snapshot(exact=True), None
        with contextlib.suppress(TimeoutError, RuntimeError):
            cause = bounded(
                lambda: probe.broken_connection(guard.board, me, grace, over), 3 * grace + 2
            )
        return None if over.is_set() else cause or exceptions.describe(error, guard.rank)
