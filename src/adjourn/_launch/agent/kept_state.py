"""The launcher's side of `keep()`: it holds the ranks' saved state from one attempt to the next.

The state is in memory files, called slots. A rank asks for a slot over its socket and receives a
file descriptor, so the contents outlive the rank. With `folder=`, the launcher also writes the
state to that folder.
"""

import collections
import contextlib
import functools
import os
import signal
import socket
import weakref
from collections.abc import Callable

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._keep import folder_saves, ownership, slots, undo
from adjourn._keep.catalog import COMMIT, NOTES
from adjourn._keep.folder_saves import FolderSaves
from adjourn._keep.slots import Memory
from adjourn._model.timeouts import FOLDER_STALL_SECONDS
from adjourn._os import console, debug, threads
from adjourn._os.errors import reason_of, suppress_system_errors
from adjourn._os.processes import Process

_FOLDER_SECONDS = 10.0
_HURRIED_SECONDS = 10.0  # of no progress in the last save, once one more signal has come


def _hold_if_there(folder: str) -> None:
    with contextlib.suppress(OSError):  # an outage, which rank 0 has named
        ownership.hold(folder)


class KeptState:
    """The slots and the folder saves of this node, for each training of the job."""

    def __init__(self) -> None:
        self.memories: dict[messages.TrainingName, Memory] = collections.defaultdict(Memory)
        self._keeping: messages.Keeping | None = None
        self._has_trainer = self._has_advised = False
        self._directories: dict[str, str] = {}  # this launcher's name in each directory's record
        self._saves: dict[messages.TrainingName, FolderSaves] = {}
        self.without_second_copy: set[int] = set()  # ranks of this attempt
        self._locking: dict[str, threads.Task[None]] = {}
        self._members: weakref.WeakSet[Channel] = weakref.WeakSet()

    def answer(
        self, request: messages.KeepRequest, channel: Channel, is_member: Callable[[Process], bool]
    ) -> None:
        """Answers a rank's request for slots with one byte, and a descriptor unless it has failed.

        Only a process that belongs to the job gets a descriptor.
        """
        if not channel.has_room():  # `keep()` reads each answer before it asks again
            return channel.hang_up()
        if channel not in self._members:
            if (sender := Process.find(channel.peer_pid())) and is_member(sender):
                self._members.add(channel)
        opened = []
        try:
            if channel in self._members:
                opened.append(self._open(request))
        except OSError as error:
            debug.log("cannot answer %s: %s", request, error)
        with suppress_system_errors():  # the rank has gone
            socket.send_fds(channel.socket, [b"\n"], opened)
        for descriptor in opened:
            os.close(descriptor)

    def _open(self, request: messages.KeepRequest) -> int:
        """Returns a descriptor of the slot that was asked for, or else of a file that lists all."""
        memory = self.memories[request.training]
        if isinstance(request, messages.OpenSlot):
            return os.dup(memory.slot(request.name).descriptor)
        if isinstance(request, messages.FreeSlots):
            if saves := self._saves.pop(request.training, None):
                saves.stop()
            memory.close()
        with open(slots.new_memfd("listing"), "wb") as listing:
            listing.write(b"".join(entry.pack() for entry in memory.entries()))
            return os.dup(listing.fileno())

    def on_keeping(self, keeping: messages.Keeping) -> None:
        """Records a rank's call of `keep()`. If it names a folder, this takes the folder's lock."""
        self._keeping, training, folder = keeping, keeping.training, keeping.training.folder
        if folder and training not in self._saves:
            memory = self.memories[training]
            self._saves[training] = FolderSaves(keeping.directory, memory, console.say)
        if folder:
            self._directories[keeping.directory] = keeping.launcher
            self.write_held(training)  # a rank may have been killed before it could ask for this
        if folder and folder not in self._locking:
            on_error = threads.warn(f"locking {folder}", "another job could take it")
            lock = functools.partial(_hold_if_there, folder)
            self._locking[folder] = threads.background(lock, on_error, or_inline=True)

    def on_trainer(self, found: messages.TrainerFound) -> None:
        self._has_trainer = True
        self._has_advised |= found.is_declined

    def advise(self, has_flag: bool, has_succeeded: bool) -> None:
        """Says, once, that nothing is kept and why. Call it after a success or before a restart.

        `has_flag` says whether `--keep` was given.
        """
        text = ""
        if has_flag and (has_succeeded or not self._has_trainer):
            text = (
                "--keep has found no Trainer of transformers or Lightning, so nothing was kept. "
                "In a loop of your own, call adjourn.keep()."
            )
        elif self._has_trainer and not (has_flag or has_succeeded):
            text = "note: with --keep, a Trainer goes on at the step of the fault after a restart"
        if text and not (self._keeping or self._has_advised):
            self._has_advised = True
            console.say(text)

    def write_held(self, training: messages.TrainingName) -> None:
        """Starts writing the snapshots that the ranks have set aside for the training's folder."""
        if saves := self._saves.get(training):
            with contextlib.suppress(threads.ThreadStartError):  # the next request tries again
                saves.write_held()

    def status(self) -> tuple[int | None, str]:
        """Returns the last committed step, and any fault that the state is not protected from."""
        if (keeping := self._keeping) is None:
            return None, ""
        memory = self.memories.get(keeping.training)
        commits = [
            each.label for each in (memory.entries() if memory else ()) if each.kind == COMMIT
        ]
        gap = keeping.gap or ("the state has no second copy" if self.without_second_copy else "")
        return max(commits).step if commits else keeping.step, gap

    def finish(self) -> None:
        """Marks the folders as finished after a success, so that the next job does not resume."""
        for saves in self._saves.values():
            saves.stop()
        for directory, launcher in self._directories.items():
            try:
                mark = functools.partial(ownership.finish, directory, launcher)
                threads.bounded(mark, _FOLDER_SECONDS)
            except OSError as error:
                console.say(
                    f"warning: keep(): cannot mark {directory} as finished "
                    f"({reason_of(error)}), so the next job would resume from it"
                )

    def write_folders(self, signals: list[int]) -> list[str]:
        """Writes the last state to its folders, when the job ends without success.

        Returns a message for each save that has failed. `signals` is the launcher's growing list of
        signals. One more Ctrl-C cancels the write, and any other new signal shortens the wait for a
        write that has stalled.
        """
        count, ctrl_c, problems = len(signals), max(signals.count(signal.SIGINT), 1), []

        def patience() -> float:
            if signals.count(signal.SIGINT) > ctrl_c:
                raise folder_saves.Cancelled
            return _HURRIED_SECONDS if len(signals) > count else FOLDER_STALL_SECONDS

        for training, memory in self.memories.items():
            on_error = threads.warn("putting back a repeated step's files", "see .adjourn-undo-*")
            putting_back = functools.partial(undo.recover, memory)
            threads.background(putting_back, on_error, or_inline=True).wait(_FOLDER_SECONDS)
            if (saves := self._saves.get(training)) and any(
                e.kind in NOTES for e in memory.entries()
            ):
                try:
                    problems.append(saves.write_last(patience))
                except folder_saves.Cancelled:
                    console.say(f"keep(): writing to {saves.directory} was interrupted")
                    break
        return [*filter(None, problems)]

    def close(self) -> None:
        """Frees all state without writing it, and unlocks the folders."""
        while self._saves:
            self._saves.popitem()[1].stop()
        while self.memories:
            self.memories.popitem()[1].close()
        while self._locking:
            folder, task = self._locking.popitem()
            if task.wait(0):
                ownership.release(folder)
