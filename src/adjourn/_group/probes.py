"""Builds this rank's status, and collects all ranks' statuses to explain a wait or a failure.

`StatusSource` says where the owner is, which collectives it waits for, and which exception it has.
The owner may be blocked, so other threads read all that from its stack and from torch's flight
recorder.

A *probe* is an entry in the group's log, which every rank's watchdog answers with its status. The
functions from `collect` on make probes, and pass the answers to `_model/deadlock.py` and
`_model/blame.py`. They block, on a thread that the watchdog has started or on the one that has the
error. On the watchdog itself they would wait in vain for its own answer.
"""

import contextlib
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType

from adjourn._control.store_client import StoreLog
from adjourn._control.variables import STACK_SIGNAL
from adjourn._group import exceptions
from adjourn._group.launcher_client import LauncherClient
from adjourn._group.owned_groups import OwnedGroups
from adjourn._model import blame, codec, deadlock, render
from adjourn._model.cause import Cause
from adjourn._model.codec import Message
from adjourn._model.log_entries import (
    FAILURE_PROBE,
    FIRST_PROBE,
    LONG_WAIT_PROBE,
    SECOND_PROBE,
    StatusProbe,
)
from adjourn._model.rank_status import (
    BROKEN,
    FINISHED,
    LOADER,
    RUNNING,
    WAITING,
    Op,
    RankStatus,
    TimedOut,
    Transfer,
)
from adjourn._os import clock, frames, internals, source_code, sync, threads
from adjourn._os.threads import never
from adjourn._torch import contract, ddp, errors, wait_detector, waits
from adjourn._torch.wait_detector import WaitDetector

_WORKER_SECONDS = 0.2

_STILL_SECONDS = 0.2

_BETWEEN_PROBES_SECONDS = 0.25
_LATE_RANK_SECONDS = 1.0  # for ranks whose arrival may show who is in the minority
_SETTLE_SECONDS = 0.3
_SUSPECTED = "suspected"


def _model_evidence(status: RankStatus, models: ddp.Models, frame: FrameType | None) -> RankStatus:
    """Adds what the DDP models show: unused parameters, or a forward that only some ranks run."""
    if waits.call(frames.of_frame(frame)) == "backward":
        return status
    is_alone = ddp.is_forward_for_some_ranks(frame)
    return replace(status, unused=models.unused_parameters(), forward_alone=is_alone)


def _loader_evidence(status: RankStatus, frame: FrameType | None, path: str) -> RankStatus:
    """Adds the stack of the DataLoader worker that the rank waits for, if it waits for one.

    A forked worker has inherited the rank's signal handler that writes stacks to `path`.
    """
    if status.call != LOADER or not (found := waits.awaited_worker(frame)):
        return status
    number, worker = found
    lines = [f"its DataLoader's worker {number} (pid {worker.pid})"]
    if worker.state() == "D":
        lines[0] += " is in uninterruptible sleep, as on a file system that does not answer"
    elif STACK_SIGNAL and worker.catches(STACK_SIGNAL):
        if (start := frames.dump_size(path)) is not None:
            worker.send_to_main_thread(STACK_SIGNAL)
            stack = frames.wait_for_dump(path, start, _WORKER_SECONDS)
            lines = [
                f"{lines[0]}:",
                *render.indent(frames.summary_lines(waits.worker_frames(stack))),
            ]
    return replace(status, stack=(*status.stack, *lines))


def _timeout_evidence(status: RankStatus, error: BaseException) -> RankStatus:
    """Adds what the rank was waiting for when it timed out.

    Torch's error does not say, so that comes from the traceback.
    """
    stack = frames.of_traceback(error.__traceback__)
    call, location = waits.call(stack), frames.location(stack)
    innermost = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
    if transfer := innermost and wait_detector.transfer_in_frame(innermost[0], {}):
        wait = TimedOut(call, location, transfer=transfer)
    elif waits.is_making_group(stack):
        wait = TimedOut(call, location, (Op(str(status.known_until - 1), 0, "new_group"),))
    elif errors.is_store_timeout(error) or call == "monitored_barrier":  # which names the ranks
        return status
    else:
        ops = tuple(replace(op, awaited=True) for op in status.recent[-1:])
        wait = TimedOut(call or "wait", location, ops)
    return replace(status, timed_out=wait)


class StatusSource:
    """Builds the status of this rank. It must be made on the owner, and any thread may ask it."""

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
        """The cause for this rank's own exception, if `record_failure` has seen one."""
        return self._at_failure.error if self._at_failure else None

    def device_seems_stuck(self) -> bool:
        return self._detector.queue.seems_stuck

    def is_in_debugger(self) -> bool:
        """Whether the owner is at a debugger's prompt. Only a stack that stands still is read."""
        if clock.now() - self._detector.since < _STILL_SECONDS:
            return False
        return frames.is_in_debugger(internals.frames_by_thread().get(self._detector.owner))

    def place(self) -> str:
        """Returns where the owner is, as text for a message."""
        return self._detector.locate().place or self.opened_at

    def cause_here(self, kind: str, message: str, status: int = 1) -> Cause:
        """Returns a cause that names this rank, at the owner's present line."""
        me = self._detector.locate()
        return Cause(kind, (me.rank,), message, me.location or None, me.host, me.pid, status)

    def brief(self) -> RankStatus:
        """Returns where the rank is or where it failed, without its collectives."""
        error = internals.exception_in_flight(self._detector.owner)
        return self._at_failure or self._with_exception(self._detector.locate(), error)

    def full(self, exact: bool = False, thorough: bool = False) -> RankStatus:
        """Returns the rank's status with its collectives.

        `exact` reads the flight recorder even if the rank is not waiting, which holds the GIL for a
        moment. `thorough` adds costlier evidence, and only such a status can prove a deadlock.
        """
        error = internals.exception_in_flight(self._detector.owner)
        is_torchs = error is not None and errors.is_timeout(error)
        exact = exact or is_torchs or exceptions.is_secondary(error, self.earlier_error)
        status = self._detector.status(exact, thorough)
        if thorough:
            status = self._with_evidence(self._with_escapes(status))
        if self._groups.world_is_gone:
            status = replace(status, state=FINISHED, ops=(), transfer=None)
        return self._with_exception(status, error)

    def for_failure(self) -> RankStatus:
        """Returns a thorough status, for a probe by a rank that has failed.

        If this rank has failed too, and is busy asking why, it is shown where it failed.
        """
        status, failed = self.full(exact=True, thorough=True), self._at_failure
        if failed is None or status.state != RUNNING or status.error:
            return status
        return replace(failed, groups=status.groups, recent=status.recent)

    def _with_escapes(self, status: RankStatus) -> RankStatus:
        """Adds whether the program may catch the error with which torch could end this wait.

        A wait that the program gets out of in that way is no deadlock.
        """
        waits: list[Op | Transfer] = [op for op in status.ops if op.awaited and not op.on_device]
        waits += filter(None, [status.transfer])
        is_short = any(wait.times_out for wait in waits)
        is_script = not self.entered_at  # in a block, a rank that has finished waits for the others
        if not (waits and (is_short or is_script)):
            return status
        is_wrapped = is_script and self._launcher and self._launcher.is_wrapped
        stack = frames.of_thread(self._detector.owner)
        # A wrapper may get over the error too, by running the program again.
        if not (is_wrapped or source_code.may_catch(stack, self.entered_at)):
            return status
        return replace(status, survives_timeout=is_short, survives_departure=is_script)

    def _with_evidence(self, status: RankStatus) -> RankStatus:
        if self._detector.owner == threads.own_id():
            return status
        frame = internals.frames_by_thread().get(self._detector.owner)
        path = self._launcher.stack_file if self._launcher else ""
        with ddp.tolerating_changes():
            status = _model_evidence(status, self.models, frame)
        with contract.tolerated(contract.LOADER_WORKERS):
            status = _loader_evidence(status, frame, path)
        return status

    def find_unreduced(self) -> str | None:
        """Returns where a DDP model was made that is trained without any gradient being reduced."""
        # The recorder's dump queries events, which fails in a broken context.
        with ddp.tolerating_changes(), contextlib.suppress(RuntimeError):
            return self.models.find_unreduced(self._detector.history)
        return None

    def after(self, error: BaseException) -> RankStatus:
        """Returns the `last` status, with what `error` shows."""
        return self._with_exception(self.last(), error)

    def last(self) -> RankStatus:
        """Returns a status with exact counts of collectives, also after a destroy."""
        return self._at_finish or self._detector.status(exact=True)

    def record_finish(self, error: BaseException | None) -> RankStatus:
        """Marks the rank as finished, and returns the status that stands for it from here on."""
        self._at_finish = replace(self._detector.status(exact=True), ops=())
        self.finished_at = clock.now()
        return self._with_exception(self._at_finish, error or self.uncaught)

    def record_failure(self, error: BaseException) -> None:
        """Remembers where `error` was raised, since the owner's stack has unwound by now."""
        place = self._detector.locate(frames.of_traceback(error.__traceback__))
        self._at_failure = self._with_exception(place, error)

    def _with_exception(self, status: RankStatus, error: BaseException | None) -> RankStatus:
        """Adds the rank's own error, or marks it as broken if `error` comes from a peer."""
        earlier = self.earlier_error
        if self.finished_at is not None:
            status = replace(status, state=FINISHED)
        if (own := exceptions.own(error, earlier)) and not exceptions.is_interrupt(own):
            if errors.is_timeout(handled := exceptions.behind_exit(own, earlier)):
                with contract.tolerated(contract.TRANSFERS):
                    status = _timeout_evidence(status, handled)
            return replace(status, error=exceptions.describe(own, status.rank, earlier))
        if exceptions.is_secondary(error, earlier) and not status.ops:
            first = [e for e in exceptions.chain(error) if exceptions.is_secondary(e, earlier)][-1]
            place = self._detector.locate(frames.of_traceback(first.__traceback__))
            return replace(status, state=BROKEN, call=place.call, location=place.location)
        return status


@dataclass(frozen=True)
class _Suspicion:
    """Waits that would be a deadlock but for a timeout that the program may catch."""

    cause: Cause
    locations: dict[str, str]  # of the waiting ranks


def collect(
    log: StoreLog,
    rank: int,
    purpose: str,
    start: int | None = None,
    is_cancelled: Callable[[], bool] = never,
) -> dict[int, RankStatus] | None:
    """Probes all ranks, and returns the statuses of those that answer in time or have finished.

    With `start`, it returns None if another rank has made the same probe since that slot of the
    log. So many waiting ranks do not each probe all the others.
    """

    def is_same(other: Message | None) -> bool:
        return start is not None and isinstance(other, StatusProbe) and other.purpose == purpose

    slot = log.post(StatusProbe(purpose, f"{rank}.{time.monotonic_ns()}"), start, unless=is_same)
    seconds = {LONG_WAIT_PROBE: 2.0, FAILURE_PROBE: 1.5}.get(purpose, 0.5) + log.size / 1000
    return None if slot is None else log.gather(slot, seconds, is_cancelled)


def _issued(status: RankStatus) -> list[Op | Transfer | None]:
    return [status.transfer, *(replace(op, awaited=True) for op in status.ops)]


def find_deadlock(log: StoreLog, rank: int, start: int, over: sync.Flag) -> Cause | None:
    """Probes the ranks, and returns the deadlock that they are in, if any. `over` cancels it.

    The statuses of one probe are taken at different moments. So a deadlock counts only if two
    probes in a row prove the same, with no waiting rank having moved.
    """
    statuses = collect(log, rank, FIRST_PROBE, start, over.is_set) or {}
    proof = deadlock.diagnose(statuses)
    give_up = clock.now() + _LATE_RANK_SECONDS
    while proof is not None and not over.wait(_BETWEEN_PROBES_SECONDS):
        before, earlier = statuses, proof.cause
        statuses = collect(log, rank, SECOND_PROBE, is_cancelled=over.is_set) or {}
        proof = deadlock.diagnose(statuses)
        if proof is None and (suspected := deadlock.diagnose_ignoring_timeouts(statuses)):
            places = {str(n): s.location for n, s in statuses.items() if s.state == WAITING}
            log.store.set({_SUSPECTED: codec.encode(_Suspicion(suspected.cause, places))})
        steady = all(
            number in statuses and _issued(statuses[number]) == _issued(status)
            for number, status in before.items()
            if status.state == WAITING
        )
        late = clock.now() > give_up
        if proof and steady and proof.cause.kind == earlier.kind and (proof.complete or late):
            return proof.cause
        if clock.now() > give_up + _LATE_RANK_SECONDS:
            break
    return None


def suspected_deadlock(log: StoreLog, rank: int, location: str | None) -> Cause | None:
    """Returns the deadlock that was left to the program's timeout, if this rank was in it here.

    The caller has torch's error from `location`, so the program has not got over that timeout.
    """
    found = codec.decode(_Suspicion, log.store.get(_SUSPECTED) or b"")
    return found.cause if found and found.locations.get(str(rank)) == location else None


def explain_timeout(log: StoreLog, me: RankStatus, over: sync.Flag) -> Cause | None:
    """Returns a cause that names the ranks which were absent when this rank's wait timed out."""
    statuses = collect(log, me.rank, FAILURE_PROBE, is_cancelled=over.is_set) or {}
    return blame.for_timeout({**statuses, me.rank: me}, log.size)


def explain_abort(log: StoreLog, me: RankStatus, over: sync.Flag) -> Cause | None:
    """Returns the mismatch over which gloo is about to abort this process, if it can be proved."""
    give_up = clock.now() + _LATE_RANK_SECONDS
    while True:
        statuses = collect(log, me.rank, FAILURE_PROBE, is_cancelled=over.is_set) or {}
        proof = deadlock.diagnose_gloo_abort({**statuses, me.rank: me}, me.rank)
        is_final = proof is None or proof.complete or clock.now() > give_up
        if is_final or over.wait(_BETWEEN_PROBES_SECONDS):
            return proof.cause if proof else None


def explain_broken_connection(
    log: StoreLog, me: RankStatus, silence: float, over: sync.Flag
) -> Cause | None:
    """Returns why this rank's connection to a peer broke, or None if it is not found out here.

    A rank that gives no answer for `silence` seconds is taken for lost. Many ranks see the break at
    once, so the first one probes, and the others wait for `over` before they try.
    """
    began = clock.now()
    if not log.store.claim("explaining") and over.wait(silence + 2):
        return None
    while not over.is_set():
        # A rank that was killed never answers, but the launcher soon names it.
        statuses = collect(log, me.rank, FIRST_PROBE, is_cancelled=over.is_set) or {}
        statuses[me.rank] = replace(me, state=BROKEN)
        limit = silence if blame.silent(statuses, log.size) else _SETTLE_SECONDS
        patient = clock.now() < began + limit
        cause = blame.for_broken_connection(statuses, log.size, patient)
        if cause or not patient:
            return cause
        over.wait(0.02)
    return None
