"""Tells a script's trainings apart, so that none ever gets another's state.

A *training* is one call of `keep()`: a fold, a phase, or the only one. It is known by the calls
that lead to it, and by the values of the loops around those. Each has a memory of its own, and its
own directory in `folder=`. This runs in a rank, inside `keep()`.
"""

import atexit
import hashlib
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from adjourn._control import messages
from adjourn._keep import claims, ownership, slots
from adjourn._keep.catalog import FINISHED, Header
from adjourn._keep.claims import Claim
from adjourn._keep.context import RankContext
from adjourn._keep.save import FailureSaver
from adjourn._keep.script import Script
from adjourn._keep.slots import LaunchersMemory, Memory
from adjourn._keep.start import Options
from adjourn._keep.undo import Undo
from adjourn._model.cause import AdjournError

_SHARE_FOR_FINISHED = 0.1  # of the free memory, for the last states of all finished trainings
_MOST_SAVED, _MOST_MARKED = 8, 64  # finished trainings, each of which takes file descriptors

_PROCESS = uuid.uuid4().hex  # stands for the launcher in a folder's record, if there is none
_calls: list[tuple[str, str]] = []  # the name and the folder of each `keep()` so far
_before_failure: int | None = None  # how many of those came before the attempt that has failed
_memories: dict[messages.TrainingName, Memory] = {}
_last: "Training | None" = None
_finished_bytes = 0


@dataclass
class Training:
    """One training in this rank, with its memory and its claim on the folder."""

    name: messages.TrainingName
    call: tuple[str, str]  # the name without the number of a repeat, and the folder
    memory: Memory
    claim: Claim
    job: RankContext
    is_leader: bool  # this is the first of the ranks that share the memory
    is_saved: bool = False
    has_failed: bool = False
    repeat: Undo | None = None

    @property
    def folder(self) -> str:
        return self.call[1]

    def abandon(self) -> None:
        """Releases the folder after `keep()` has raised, unless an earlier training uses it."""
        _release_if_unused(self.folder)

    def confirm(self, repeat: Undo | None) -> None:
        """Records that `keep()` has succeeded, in this process and in the folder.

        `repeat` is given if this training had finished before a fault, and so runs again. It
        protects the files that the training overwrites.
        """
        global _last
        _last, self.repeat = self, repeat
        if repeat:
            atexit.register(self._let_files_stand)
        self.claim.confirm(self.job)
        count, job = len(_calls), self.job
        _calls.append(self.call)

        def record_failure() -> None:
            global _before_failure
            self.has_failed |= job.has_failed()
            if job.may_retry and job.has_failed():
                _before_failure = count  # the guard runs its earliest callback last

        if job.guards:
            job.guards[0].cleanup.callback(record_failure)

    def save_last_state(self, saver: FailureSaver) -> None:
        """Saves the final state if there is room, so that a restart need not train it again."""
        global _finished_bytes
        size = 2 * saver.size  # the last state, and a snapshot beside it
        fits = _finished_bytes + size <= _SHARE_FOR_FINISHED * slots.free_bytes()
        if fits and len(_calls) <= _MOST_SAVED and (self.job.may_restart or self.folder):
            self.is_saved = saver.save_finished()
            _finished_bytes += size if self.is_saved else 0

    def on_failure(self) -> None:
        self.has_failed = True
        self._put_files_back()

    def _let_files_stand(self) -> None:
        """Keeps the files that a repeated training wrote, if the program ends without a failure.

        This is an exit hook. Those run after a failure too, and before `on_failure`, so it has to
        check.
        """
        if self.repeat and not self.job.is_stopping():
            self.repeat.let_stand()

    def _put_files_back(self) -> None:
        """Puts back the files that a repeated training has overwritten.

        A later training may have written them in the first run, and may not do so again.
        """
        if repeat := self.repeat:
            self.repeat = None
            atexit.unregister(self._let_files_stand)
            repeat.stop()
            repeat.put_back([])

    def end(self, is_same_call: bool, is_retry: bool) -> None:
        """Frees the memory or marks it as finished, once all ranks have begun another training.

        `is_same_call` is true if the same statements and loop values have led to that other
        training.
        """
        self._put_files_back()
        if is_retry and self.has_failed:
            return
        # A restart that skips this call would give its state to the next, if both look alike.
        if self.is_leader and (is_same_call or not self.is_saved):
            self.memory.free()
        is_marked = self.job.may_restart and len(_calls) <= _MOST_MARKED
        if self.is_leader and is_marked and not (is_same_call or self.has_failed):
            self.memory.put(Header(FINISHED, self.job.rank, self.job.size, 0, 0), b"")
        if self.memory.is_launchers and not (is_same_call or self.has_failed):
            self.claim.record_gone_on()
        if self.memory.is_launchers:
            _memories.pop(self.name).close()


def _release_if_unused(folder: str) -> None:
    if not any(path == folder for _, path in _calls):
        ownership.release(folder)


def launcher_name(job: RankContext) -> str:
    """Returns the name of this rank's launcher in a folder's record, or else this process's."""
    return os.path.basename(job.job_folder) or f"{_PROCESS}-{os.getpid()}"


def begin(
    options: Options,
    settings: object,
    caller: Script,
    gather: Callable[[Any], list[Any]],
    job: RankContext,
) -> Training:
    """Begins a training, and ends the previous one. This is a collective.

    Rank 0 names the training and claims the folder. `settings` tell it from an earlier training
    that the same calls have led to.
    """
    global _before_failure
    if is_retry := _before_failure is not None and any(guard.retries for guard in job.guards):
        del _calls[_before_failure:]  # a retry in `attempts()` makes those calls again
    _before_failure = None
    own_name = launcher_name(job)
    identity = caller.training()
    call = " > ".join(identity.calls + identity.values)
    launchers, (call, *_) = map(list, zip(*gather([own_name, call]), strict=True))
    name = call
    if repeats := _calls.count((call, options.folder)):
        more = hashlib.sha256(repr([identity.arguments, settings]).encode()).hexdigest()
        name = gather(f"{call} > call {repeats + 1}, {more[:16]}")[0]
    key, claim = messages.TrainingName(name, options.folder), Claim()
    if key not in _memories:
        _memories[key] = LaunchersMemory(job.job_folder, key) if job.job_folder else Memory()
    if options.folder:
        command, memory = ownership.own_command(), _memories[key]
        wanted = ownership.OwnerRecord(
            command, name, identity.calls, sorted({*launchers}), options.step
        )
        try:
            claim = claims.make(options.folder, wanted, caller.has_statements, memory, gather, job)
        except AdjournError:
            _release_if_unused(options.folder)
            raise
    if _last and _last.name != key and _last.name in _memories:
        _last.end(is_same_call=_last.call == (call, options.folder), is_retry=is_retry)
    is_leader = launchers.index(own_name) == job.rank
    return Training(key, (call, options.folder), _memories[key], claim, job, is_leader)
