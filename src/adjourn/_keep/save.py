"""Saves a rank's state when its attempt fails or is asked to stop.

`active.py` passes the guard's events on to `FailureSaver`. `on_cause` may run on any thread, and
the rest runs on the thread that closes the group or ends the program.

A rank can die just after a commit that its peers have yet to reach. They see its note, and hold the
failure back until they have committed too, so that this step is not lost. When a node is
drained, the ranks of a sharded model finish their step too, since all shards must be of one step.

The save itself comes once the collectives are aborted. It records the exception and the samples of
the step in flight, and copies the tensors into memory. A rank that has no launcher, or whose
launcher was killed, then writes `folder=` from the slots that it has open.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from adjourn._control import variables
from adjourn._control.messages import Holding
from adjourn._group import accelerator, async_raise, events, exceptions
from adjourn._keep import catalog, restore, serialize
from adjourn._keep.catalog import CHECK, COMMIT, FAILURE, Refused, RepeatedFailure
from adjourn._keep.context import KeepGroup, RankContext
from adjourn._keep.folder_saves import FolderSaves
from adjourn._keep.slots import LaunchersMemory, Memory
from adjourn._keep.steps import HOLD_SECONDS, Steps, handled_signals
from adjourn._keep.writer import Writer
from adjourn._model import codec
from adjourn._model.cause import Cause
from adjourn._model.timeouts import FOLDER_STALL_SECONDS, LONGEST_SAVE_SECONDS
from adjourn._os import console, debug, frames, threads
from adjourn._os.errors import is_from_signal_handler

_LOOK_SECONDS = 1.0  # for the launcher to list its slots, or for a source file
_SHORT_STEP_SECONDS = 1.0  # a peer may finish such a step while this rank hears of a signal
_GRANTED_SECONDS = 15.0  # the time that the save gets after each sign of progress


@dataclass
class FailureSaver:
    """Answers the guard's events for one state, and owns the parts that keep that state."""

    job: RankContext
    memory: Memory
    peers: KeepGroup
    steps: Steps
    writer: Writer
    folder: FolderSaves | None
    size: int  # of a copy, in bytes
    last_failure: RepeatedFailure | None
    next_failure: RepeatedFailure  # the record of this run's failure, still without step and error
    _has_held_for_signal: bool = False

    def on_cause(self, cause: Cause) -> None:
        """Holds the failure back if the failed rank may be a commit ahead, so that we can catch up.

        It also tells the launcher of a hold, and lets the failure interrupt a running backward.
        """
        steps = self.steps
        if cause.kind == "interrupt":
            self.on_signal(cause.status - 128)
        if (
            cause.ranks
            and self.peers.rank not in cause.ranks
            and not self.writer.placement.is_apart
        ):
            try:
                held = self.memory.entries(_LOOK_SECONDS)
            except OSError as error:
                return debug.log("cannot tell how far the other ranks are: %s", error)
            theirs = [e.label for e in held if e.rank in cause.ranks and e.kind == COMMIT]
            is_elsewhere = self.peers.leaders[cause.ranks[0] % self.peers.size] != self.peers.leader
            with steps.update.lock:
                is_behind = any(label > steps.committed.label for label in theirs)
                may_be_behind = is_elsewhere and not theirs and steps.backward.has_run
                if (is_behind or may_be_behind) and not self.job.is_closing:
                    steps.update.hold()
        if steps.update.is_held and self.job.launcher:
            self.job.launcher.send(Holding(max(async_raise.hold.bound, HOLD_SECONDS)))
        with steps.update.lock:
            if not self.job.is_closing:
                steps.backward.make_interruptible()

    def on_signal(self, number: int) -> None:
        """Holds a request to stop back until the next commit, if a peer may still reach that.

        If a peer stops before it, a collective fails, and this rank stays at the last commit too.
        """
        steps, is_sharded = self.steps, self.writer.placement.is_sharded
        if is_sharded and self._may_go_on(number) and not self._has_held_for_signal:
            with steps.update.lock:
                is_quick = time.monotonic() < steps.committed_at + _SHORT_STEP_SECONDS
                if (steps.backward.has_run or is_quick) and not self.job.is_closing:
                    self._has_held_for_signal = True
                    steps.update.hold()

    def _may_go_on(self, number: int) -> bool:
        """Whether another attempt may follow a request to stop by this signal."""
        launcher = self.job.launcher
        return bool(launcher and launcher.config.may_resize and number != signal.SIGINT)

    def on_closing(self) -> None:
        """Ends the update's hold, and keeps `on_cause` from taking another."""
        with self.steps.update.lock:
            self.job.is_closing = True
        # A signal that was held back would only cut the closing short.
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            self.steps.update.release()

    @async_raise.protected
    def save(self, facts: events.RankEnding) -> None:
        """Saves what the next attempt needs. Signals are held back, and a refusal only warns."""
        with async_raise.signals_held_back(handled_signals(), LONGEST_SAVE_SECONDS):
            progress = self._asking_for_time(facts.grant)
            self._take_over_if_orphaned()
            if facts.may_call_device:
                self._settle(progress)
            if self.peers.server:
                self.peers.server.drain()
            try:
                self._take_over_if_orphaned()
                self._record_failure(facts.error)
                self._record_checks(facts)
                if self._is_wanted(facts):
                    self._save_state(facts, progress)
            except (Refused, OSError, RuntimeError) as error:
                self._say_unsaved(str(error).partition("\n")[0])
            self._take_over_if_orphaned()
            if self.folder and not self.memory.is_launchers:

                def patience() -> float:
                    progress()
                    return FOLDER_STALL_SECONDS

                if problem := self.folder.write_last(patience):
                    console.say(problem)
            if self.job.launcher:
                self.job.launcher.send(Holding(0))

    def _settle(self, progress: Callable[[], object]) -> None:
        try:
            self.steps.settle(progress)
        except (Refused, OSError, RuntimeError) as error:  # as from a broken device
            debug.log("the last notes or the last snapshot are lost: %s", error)

    def _take_over_if_orphaned(self) -> None:
        launcher = self.job.launcher
        if launcher and launcher.is_killed and isinstance(self.memory, LaunchersMemory):
            self.memory.take_over()

    def _asking_for_time(self, grant: Callable[[float], object]) -> Callable[[], None]:
        """Returns a function to call as the save makes progress, so that nobody ends it early.

        About once a second, that function moves the guard's deadline, tells the launcher, and
        touches the file that the keeper watches.
        """
        began, asked = time.monotonic(), [0.0]

        def progress() -> None:
            if (now := time.monotonic()) > asked[0] + 1:
                asked[0] = now
                grant(_GRANTED_SECONDS)
                if self.job.launcher:
                    self.job.launcher.send(Holding(now - began + _GRANTED_SECONDS))
                if self.job.launcher and self.folder:
                    with contextlib.suppress(FileNotFoundError):  # the job's folder was removed
                        os.utime(variables.saving_path(self.job.job_folder))

        progress()
        return progress

    def _is_wanted(self, facts: events.RankEnding) -> bool:
        """Whether a restart or a later job could use a copy, which may take seconds to make."""
        cause, launcher = facts.cause, self.job.launcher
        is_orphan = launcher and launcher.is_killed
        has_lost_rank = cause and cause.kind in ("signal", "lost") and not is_orphan
        if self.writer.placement.is_apart and has_lost_rank:
            return False  # a shard is missing, and this one would replace a snapshot
        if self.folder or is_orphan:
            return bool(self.folder)
        if exceptions.is_interrupt(facts.error) or (launcher and launcher.shutdown):
            return self._may_go_on(
                launcher.shutdown.signal if launcher and launcher.shutdown else 0
            )
        return self.job.may_restart

    def _save_state(self, facts: events.RankEnding, progress: Callable[[], None]) -> None:
        """Copies the tensors into memory if they match a place, and otherwise may say why not."""
        if self.job.uses_device and not facts.may_call_device:
            advice = "Use adjourn.process_group()"
            return self._say_unsaved(f"the program has ended with its group open. {advice}")
        cause = facts.cause
        is_blamed = bool(cause and cause.kind == "exception" and self.peers.rank in cause.ranks)
        with accelerator.passing_fence():
            if not isinstance(header := self.steps.header_for_copy(), str):
                self.writer.save(header._replace(is_suspect=is_blamed), progress)
            elif header:
                self._say_unsaved(header)

    def save_finished(self) -> bool:
        """Saves the last state of a training that has finished, and returns whether that worked."""
        self._settle(threads.never)
        with contextlib.suppress(Refused, OSError):  # a restart then trains it again, and says so
            if not isinstance(header := self.steps.header_for_copy(), str):
                self.writer.save(header, lambda: None)
                return True
        return False

    def _record_checks(self, facts: events.RankEnding) -> None:
        """Stores the samples of the step in flight, for the next attempt to compare with."""
        if self.job.may_restart and (facts.may_call_device or not self.job.uses_device):
            with accelerator.passing_fence():
                data = self.steps.checks.dumps()
            if data:
                header = self.steps.committed._replace(kind=CHECK, run=self.next_failure.run)
                self.memory.put(header, serialize.dumps({CHECK: data}))

    def _say_unsaved(self, reason: str) -> None:
        self.job.warn(f"a rank's state is not saved, since {reason}")

    def _record_failure(self, error: BaseException | None) -> None:
        """Stores this rank's own exception, so that the next attempt can tell whether it repeats.

        An `OSError` is left out, since an outage of a disk or of the network is not the state's
        fault. So is an error from a signal handler, such as an alarm's.
        """
        own = exceptions.own(error)
        own = own and exceptions.behind_exit(own)
        is_outage = any(isinstance(each, OSError) for each in exceptions.chain(own))
        if is_outage or not isinstance(own, Exception) or is_from_signal_handler(own):
            return
        stack, sources = frames.of_traceback(own.__traceback__), {}
        paths = {each.file for each in frames.user_frames(stack) if self.folder}
        with contextlib.suppress(TimeoutError):  # their file system hangs, and the save comes first
            sources = threads.bounded(lambda: restore.source_checksums(paths), _LOOK_SECONDS)
        committed = self.steps.committed
        new = replace(
            self.next_failure,
            step=committed.step,
            error=f"{type(own).__name__} at {frames.location(stack)}",
            sources=sources,
        )
        record = codec.encode(catalog.after_failure(self.last_failure, new))
        self.memory.put(committed._replace(kind=FAILURE, run=new.run), record.encode())

    def close(self) -> None:
        """Stops the threads and removes the hooks. It calls no device, and waits for no peer."""
        if self.folder:
            self.folder.stop()
        if self.peers.server:
            self.peers.server.hang_up()
        self.steps.close()
