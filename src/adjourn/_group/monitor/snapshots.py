"""What a rank can say of itself: where it is, what it has issued, and why it has failed."""

import contextlib
import sys
from dataclasses import replace

from adjourn._group import exceptions
from adjourn._group.launcher_client import LauncherClient
from adjourn._group.monitor import evidence
from adjourn._group.owned_groups import OwnedGroups
from adjourn._model.cause import Cause
from adjourn._model.rank_status import BROKEN, FINISHED, RUNNING, Op, RankStatus, Transfer
from adjourn._os import clock, frames, internals, source_code, threads
from adjourn._torch import ddp, errors, missing
from adjourn._torch.wait_detector import WaitDetector

_STILL_SECONDS = 0.2


class Snapshots:
    """Made on the thread that opens the group, and asked from any."""

    def __init__(
        self, detector: WaitDetector, groups: OwnedGroups, launcher: LauncherClient | None
    ) -> None:
        self._detector, self._groups, self._launcher = detector, groups, launcher
        self.models = ddp.Models()
        self.rank, self.seconds_waited = detector.rank, detector.seconds_waited
        self.opened_at = frames.location(frames.here())
        self.earlier_error = sys.exc_info()[1]  # a group may be opened inside an `except` block
        self.entered_at: frames.Stack = ()  # where the library's block began
        self.uncaught: BaseException | None = None  # behind a wrapper, where it fails no group
        self.finished_at: float | None = None
        self._at_finish: RankStatus | None = None
        self._at_failure: RankStatus | None = None

    @property
    def has_broken(self) -> bool:
        """Whether this rank has failed because a connection to a peer broke."""
        return self._at_failure is not None and self._at_failure.state == BROKEN

    @property
    def own_cause(self) -> Cause | None:
        return self._at_failure.error if self._at_failure else None

    def device_seems_stuck(self) -> bool:
        return self._detector.queue.seems_stuck

    def is_in_debugger(self) -> bool:
        """Only the stack of a thread that stands still is looked at."""
        if clock.now() - self._detector.since < _STILL_SECONDS:
            return False
        return frames.is_in_debugger(internals.frames_by_thread().get(self._detector.owner))

    def place(self) -> str:
        return self._detector.locate().place or self.opened_at

    def cause_here(self, kind: str, message: str, status: int = 1) -> Cause:
        me = self._detector.locate()
        return Cause(kind, (me.rank,), message, me.location or None, me.host, me.pid, status)

    def brief(self) -> RankStatus:
        """Where the rank is or where it failed, without its collectives."""
        error = internals.exception_in_flight(self._detector.owner)
        return self._at_failure or self._with_exception(self._detector.locate(), error)

    def full(self, exact: bool = False, thorough: bool = False) -> RankStatus:
        """Only a `thorough` one can prove a deadlock."""
        error = internals.exception_in_flight(self._detector.owner)
        is_torchs = error is not None and errors.is_timeout(error)
        exact = exact or is_torchs or exceptions.is_secondary(error, self.earlier_error)
        snapshot = self._detector.snapshot(exact, thorough)
        if thorough:
            snapshot = self._with_evidence(self._with_escapes(snapshot))
        if self._groups.world_is_gone:
            snapshot = replace(snapshot, state=FINISHED, ops=(), transfer=None)
        return self._with_exception(snapshot, error)

    def for_failure(self) -> RankStatus:
        """As `full`. A rank that has failed too, and is asking why, is still where that was."""
        snapshot, failed = self.full(exact=True, thorough=True), self._at_failure
        if failed is None or snapshot.state != RUNNING or snapshot.error:
            return snapshot
        return replace(failed, groups=snapshot.groups, recent=snapshot.recent)

    def _with_escapes(self, snapshot: RankStatus) -> RankStatus:
        """The ways in which torch may end the wait with an error that the program gets over."""
        waits: list[Op | Transfer] = [op for op in snapshot.ops if op.awaited and not op.on_device]
        waits += filter(None, [snapshot.transfer])
        is_short = any(wait.times_out for wait in waits)
        is_script = not self.entered_at  # in a block, a rank that has finished waits for the others
        if not (waits and (is_short or is_script)):
            return snapshot
        is_wrapped = is_script and self._launcher and self._launcher.is_wrapped
        stack = frames.of_thread(self._detector.owner)
        # A wrapper may get over the error too, by running the program again.
        if not (is_wrapped or source_code.may_catch(stack, self.entered_at)):
            return snapshot
        return replace(snapshot, survives_timeout=is_short, survives_departure=is_script)

    def _with_evidence(self, snapshot: RankStatus) -> RankStatus:
        if self._detector.owner == threads.own_id():
            return snapshot
        frame = internals.frames_by_thread().get(self._detector.owner)
        path = self._launcher.stack_file if self._launcher else ""
        with ddp.tolerating_changes():
            snapshot = evidence.of_models(snapshot, self.models, frame)
        with missing.tolerated("DataLoader state", "a worker's stack is not shown"):
            snapshot = evidence.of_loader(snapshot, frame, path)
        return snapshot

    def find_unreduced(self) -> str | None:
        # The recorder's dump queries events, which fails in a broken context.
        with ddp.tolerating_changes(), contextlib.suppress(RuntimeError):
            return self.models.find_unreduced(self._detector.history)
        return None

    def after(self, error: BaseException) -> RankStatus:
        return self._with_exception(self.last(), error)

    def last(self) -> RankStatus:
        """With exact counts of its collectives, also after the groups have been destroyed."""
        return self._at_finish or self._detector.snapshot(exact=True)

    def note_finish(self, error: BaseException | None) -> RankStatus:
        self._at_finish = replace(self._detector.snapshot(exact=True), ops=())
        self.finished_at = clock.now()
        return self._with_exception(self._at_finish, error or self.uncaught)

    def note_failure(self, error: BaseException) -> None:
        place = self._detector.locate(frames.of_traceback(error.__traceback__))
        self._at_failure = self._with_exception(place, error)

    def _with_exception(self, snapshot: RankStatus, error: BaseException | None) -> RankStatus:
        earlier = self.earlier_error
        if self.finished_at is not None:
            snapshot = replace(snapshot, state=FINISHED)
        if (own := exceptions.own(error, earlier)) and not exceptions.is_interrupt(own):
            if errors.is_timeout(handled := exceptions.behind_exit(own, earlier)):
                with missing.tolerated("frame of send or recv", "a timeout names no absent rank"):
                    snapshot = evidence.of_timeout(snapshot, handled)
            return replace(snapshot, error=exceptions.describe(own, snapshot.rank, earlier))
        if exceptions.is_secondary(error, earlier) and not snapshot.ops:
            first = [e for e in exceptions.chain(error) if exceptions.is_secondary(e, earlier)][-1]
            place = self._detector.locate(frames.of_traceback(first.__traceback__))
            return replace(snapshot, state=BROKEN, call=place.call, location=place.location)
        return snapshot
