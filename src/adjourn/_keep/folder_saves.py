"""Writes a memory to `folder=` on a thread, and gives up on a file system that does not answer.

The launcher runs this, or each rank if it has no launcher or has lost it. `folder_writer.py` does
the writing. That needs torch, and so is imported only when there is something to write.
"""

import errno
from collections.abc import Callable
from typing import TypeVar

from adjourn._keep.catalog import Refused
from adjourn._keep.slots import Memory
from adjourn._model.cause import AdjournError
from adjourn._model.timeouts import FOLDER_STALL_SECONDS
from adjourn._os import clock, debug, sync, threads
from adjourn._os.errors import reason_of

T = TypeVar("T")
Progress = Callable[[], None]

_STOP_SECONDS = 1.0


class Cancelled(Exception):
    """Ends a write that nobody waits for any more."""

    pass


def watched(
    work: Callable[[Progress], T], patience: Callable[[], float] = lambda: FOLDER_STALL_SECONDS
) -> T:
    """Returns the result of `work`, which runs on a thread with a function to show progress.

    Raises TimeoutError if it shows none for `patience()` seconds. `patience` is called often, and
    may raise to end the wait. After either, `work` gets Cancelled at its next progress.
    """
    progress_at, is_given_up = clock.now(), False

    def progress() -> None:
        nonlocal progress_at
        progress_at = clock.now()
        if is_given_up:
            raise Cancelled

    task = threads.Task(lambda: work(progress), or_inline=True)
    try:
        while not task.wait(0.1):
            if clock.now() - progress_at > (seconds := patience()):
                raise TimeoutError(errno.ETIMEDOUT, f"no answer in {seconds:g} s")
    finally:
        is_given_up = True
        task.wait(_STOP_SECONDS / 2)
    return task.result(0)


class FolderSaves:
    """Writes one memory to one directory: snapshots in the background, and the last save."""

    def __init__(self, directory: str, memory: Memory, say: Callable[[str], None]) -> None:
        self.directory, self._memory, self._say = directory, memory, say
        self._lock = sync.RLock()
        self._task: threads.Task[None] | None = None
        self._is_wanted = self._is_running = self._is_stopped = self._is_failing = False

    def write_held(self) -> None:
        """Begins to write the snapshots that are held for that, and returns at once."""
        with self._lock:
            self._is_wanted = True
            if self._is_running or self._is_stopped:
                return
            on_error = threads.warn("writing the kept state", f"{self.directory} is out of date")
            self._task = threads.background(self._while_wanted, on_error)
            self._is_running = True

    def _while_wanted(self) -> None:
        """Runs on the thread, and writes until no request has come during the last write."""
        while True:
            with self._lock:
                is_wanted, self._is_wanted = self._is_wanted and not self._is_stopped, False
                self._is_running = is_wanted
            if not is_wanted:
                return
            try:
                self._write_held()
            except BaseException:
                self._is_running = False
                raise

    def _patience(self) -> float:
        if self._is_stopped:
            raise Cancelled
        return FOLDER_STALL_SECONDS

    def _write_held(self) -> None:
        """Writes the held entries, and then releases their slots whether or not that has worked."""
        if not (held := [each for each in self._memory.entries() if each.is_held]):
            return
        from adjourn._keep import folder_writer

        try:
            watched(
                lambda progress: folder_writer.write_snapshot(
                    self.directory, self._memory, held, progress
                ),
                self._patience,
            )
            if self._is_failing:
                self._say(f"keep(): {self.directory} is written again")
            self._is_failing = False
        except Cancelled:
            debug.log("the write to %s was stopped", self.directory)
        except (OSError, Refused, AdjournError) as error:
            if not (self._is_failing or self._is_stopped):
                self._say(
                    f"warning: keep(): cannot write to {self.directory} ({reason_of(error)}). "
                    "The state is whole in memory, and the write is tried again later."
                )
            self._is_failing = True
        for entry in held:
            if slot := self._memory.find(entry):
                slot.mark(entry, is_held=False)

    def stop(self) -> None:
        """Stops the writes. One under way ends at its next piece, and removes its draft."""
        self._is_stopped = True
        if self._task:
            self._task.wait(_STOP_SECONDS)

    def write_last(self, patience: Callable[[], float]) -> str:
        """Writes the newest state, when the job ends without success.

        Returns an error message, or an empty text if all went well.
        """
        from adjourn._keep import folder_writer

        self.stop()
        try:
            label = watched(
                lambda progress: folder_writer.write_newest(self.directory, self._memory, progress),
                patience,
            )
        except (OSError, Refused, AdjournError) as error:
            return f"keep() could not save the state ({reason_of(error)}) in {self.directory}"
        if label:
            self._say(f"keep(): step {label.step} is saved in {self.directory}")
        return ""
