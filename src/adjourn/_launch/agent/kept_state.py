"""The memory that the launcher holds for `keep()`, from one attempt to the next."""

import collections
import functools
import os
import socket
import weakref
from collections.abc import Callable

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._keep import slots
from adjourn._keep.memory import Memory
from adjourn._os import console, debug, threads
from adjourn._os.errors import suppress_system_errors
from adjourn._os.processes import Process


class KeptState:
    def __init__(self) -> None:
        self._by_folder: dict[str, Memory] = collections.defaultdict(Memory)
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
        memory = self._by_folder[request.folder]
        if isinstance(request, messages.OpenSlot):
            return os.dup(memory.slot(request.name).descriptor)
        if isinstance(request, messages.FreeSlots):
            memory.close()
        with open(slots.new_file("listing"), "wb") as listing:
            listing.write(b"".join(entry.pack() for entry in memory.entries()))
            return os.dup(listing.fileno())

    def write_folders(self, is_hurried: Callable[[], bool]) -> None:
        """When the job ends without success."""
        for path, memory in self._by_folder.items():
            if path and memory.entries():
                from adjourn._keep import folder

                on_error = threads.warn("writing the kept state", f"{path} is as it was")
                write = functools.partial(folder.write_and_say, path, memory, console.say)
                task = threads.background(write, on_error, or_inline=True)
                while not task.wait(0.1):
                    if is_hurried():
                        return console.say(f"keep(): writing to {path} was interrupted")

    def close(self) -> None:
        while self._by_folder:
            self._by_folder.popitem()[1].close()
