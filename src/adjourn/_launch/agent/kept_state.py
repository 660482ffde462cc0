"""The memory that the launcher holds for `keep()`, from one attempt to the next."""

import collections
import functools
import os
import socket
import weakref
from collections.abc import Callable

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._keep import ownership, slots, undo
from adjourn._keep.catalog import COMMIT, NOTES
from adjourn._keep.slots import Memory
from adjourn._os import console, debug, threads
from adjourn._os.errors import suppress_system_errors
from adjourn._os.processes import Process

_FOLDER_SECONDS = 10.0


class KeptState:
    def __init__(self) -> None:
        self._memories: dict[messages.Training, Memory] = collections.defaultdict(Memory)
        self._keeping: messages.Keeping | None = None
        self._directories: dict[str, str] = {}  # with this launcher's name in the record there
        self._locking: dict[str, threads.Task[None]] = {}
        self._members: weakref.WeakSet[Channel] = weakref.WeakSet()

    def answer(
        self, request: messages.KeepRequest, channel: Channel, is_member: Callable[[Process], bool]
    ) -> None:
        """Every answer is one byte, with a descriptor unless the request has failed."""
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
        memory = self._memories[request.training]
        if isinstance(request, messages.OpenSlot):
            return os.dup(memory.slot(request.name).descriptor)
        if isinstance(request, messages.FreeSlots):
            memory.close()
        with open(slots.new_file("listing"), "wb") as listing:
            listing.write(b"".join(entry.pack() for entry in memory.entries()))
            return os.dup(listing.fileno())

    def on_keeping(self, keeping: messages.Keeping) -> None:
        self._keeping, folder = keeping, keeping.folder
        if folder:
            self._directories[keeping.training.directory] = keeping.launcher
        if folder and folder not in self._locking:
            on_error = threads.warn(f"locking {folder}", "another job could take it")
            self._locking[folder] = threads.background(
                lambda: ownership.hold(folder), on_error, or_inline=True
            )

    def status(self) -> tuple[int | None, str]:
        """The last committed step, and a fault that the state is not protected from."""
        if (keeping := self._keeping) is None:
            return None, ""
        memory = self._memories.get(keeping.training)
        commits = [
            each.label for each in (memory.entries() if memory else ()) if each.kind == COMMIT
        ]
        return max(commits).step if commits else keeping.step, keeping.gap

    def finish(self) -> None:
        """When the job has succeeded."""
        for directory, launcher in self._directories.items():
            on_error = threads.warn(
                f"marking {directory} as finished", "the next job resumes from it"
            )
            mark = functools.partial(ownership.finish, directory, launcher)
            threads.background(mark, on_error, or_inline=True).wait(_FOLDER_SECONDS)

    def write_folders(self, is_hurried: Callable[[], bool]) -> None:
        """When the job ends without success."""
        for training, memory in self._memories.items():
            on_error = threads.warn("putting back a repeated step's files", "see .adjourn-undo-*")
            putting_back = functools.partial(undo.recover, memory)
            threads.background(putting_back, on_error, or_inline=True).wait(_FOLDER_SECONDS)
            if (path := training.directory) and any(e.kind in NOTES for e in memory.entries()):
                from adjourn._keep import folder_writer

                on_error = threads.warn("writing the kept state", f"{path} is as it was")
                write = functools.partial(folder_writer.write_and_say, path, memory, console.say)
                task = threads.background(write, on_error, or_inline=True)
                while not task.wait(0.1):
                    if is_hurried():
                        return console.say(f"keep(): writing to {path} was interrupted")

    def close(self) -> None:
        while self._memories:
            self._memories.popitem()[1].close()
        while self._locking:
            folder, task = self._locking.popitem()
            if task.wait(0):
                ownership.release(folder)
