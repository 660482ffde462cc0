"""The one state that a process keeps at a time, and the memory that outlasts it."""

import contextlib
import os
from dataclasses import replace

from adjourn._control import variables
from adjourn._group import events, exceptions
from adjourn._keep import setup, unguarded
from adjourn._keep.ending import Ending
from adjourn._keep.job import Job
from adjourn._keep.memory import LaunchersMemory, Memory
from adjourn._model.cause import AdjournError, Cause

_calls: list[str] = []  # the folder of each so far, or an empty text
_before_failure: int | None = None  # how many came before the attempt that has just failed
_memory: tuple[tuple[str, int], Memory] | None = None  # with its folder and the call's number


def _memory_for(folder: str, number: int, job: Job) -> Memory:
    """Only a first call gets the launcher's, since a restart may skip one and renumber the rest."""
    global _memory
    if _memory and _memory[0] == (folder, number):
        return _memory[1]
    job_folder = os.environ.get(variables.JOB_VARIABLE, "")
    is_shared = job.launcher and job_folder and not number
    _memory = (folder, number), LaunchersMemory(job_folder, folder) if is_shared else Memory()
    return _memory[1]


def _number_of_call(folder: str, job: Job) -> int:
    """A retry in `attempts()` makes the failed attempt's calls again. Any other call is new."""
    global _before_failure
    if _before_failure is not None and any(guard.retries for guard in job.guards):
        del _calls[_before_failure:]
    _before_failure = None
    return _calls.count(folder)


def _count_call(folder: str, job: Job) -> None:
    count = len(_calls)
    _calls.append(folder)

    def note_failure() -> None:
        global _before_failure
        if job.may_retry and job.has_failed():
            _before_failure = count  # the guard runs its earliest callback last

    if job.guards:
        job.guards[0].cleanup.callback(note_failure)


class Current:
    """Making this ends the state before it, and restores the new one."""

    def __init__(self, options: setup.Options) -> None:
        exceptions.has_used_library = True
        self._job = job = Job()
        self._pid = os.getpid()
        if isinstance(events.listener, Current):
            events.listener.close()
        number, earlier = _number_of_call(options.folder, job), _memory and _memory[1]
        memory = _memory_for(options.folder, number, job)
        if number and (options.folder or (job.launcher and job.launcher.config.may_restart)):
            job.say_once(
                "a restart will not restore this state, since the script has called keep() before. "
                "Give each call a folder= of its own."
            )
        self._ending: Ending | None = setup.start(
            replace(options, folder="") if number else options, memory, job
        )
        self.step = self._ending.steps.committed.step
        if earlier and earlier is not memory:  # every rank has left it by now
            if isinstance(earlier, LaunchersMemory):
                earlier.free()
            earlier.close()
        _count_call(options.folder, job)
        self._watching = contextlib.ExitStack()
        if not (job.launcher and job.launcher.runs_script):
            takes_sigterm = bool(options.folder) and not job.launcher
            self._watching.enter_context(unguarded.watching(job.is_stopping, takes_sigterm))
        events.listener = self

    def commit(self) -> None:
        if self._ending is None:
            raise AdjournError(
                "commit() was called on a state that has ended, by a failure or by a later keep(). "
                "Call keep() again, once, with all objects."
            )
        steps = self._ending.steps
        try:
            steps.commit()
        finally:
            self.step = steps.committed.step
        for guard in self._job.guards:
            if not guard.state.is_closing:
                guard.handlers.raise_deferred()

    def _is_ours(self, guard: object) -> bool:
        return guard is None or guard in self._job.guards

    def on_cause(self, cause: Cause) -> None:
        if ending := self._ending:
            ending.on_cause(cause)

    def on_closing(self, guard: object) -> None:
        if self._ending and self._is_ours(guard):
            self._ending.on_closing()

    def on_ending(self, facts: events.Ending) -> None:
        if (ending := self._ending) and self._is_ours(facts.guard):
            try:
                ending.on_closing()
                ending.save(facts)
            finally:
                self.close()

    def on_dropped(self) -> None:
        """The script has let go of its state, and may want the model's memory back."""
        if os.getpid() == self._pid and not self._job.is_stopping():
            self.close()

    def close(self) -> None:
        ending, self._ending = self._ending, None
        if events.listener is self:
            events.listener = None
        self._watching.close()
        if ending:
            ending.close()
