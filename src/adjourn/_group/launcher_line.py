"""A rank's socket to its launcher, which is opened again if the script closes its descriptor."""

import functools
import socket
from collections.abc import Callable

from adjourn._control import messages, variables
from adjourn._control.channel import Channel
from adjourn._model.codec import Message
from adjourn._os import console, debug, files, sync, threads


class Line:
    def __init__(
        self,
        folder: str,
        greeting: Callable[[], list[Message]],
        on_message: Callable[[Message], None],
        on_hang_up: Callable[[], None],
    ) -> None:
        self._path = variables.socket_path(folder)
        self._greeting, self._on_message, self._on_hang_up = greeting, on_message, on_hang_up
        self._on_error = threads.warn("the connection to the launcher", "a request was lost")
        self._lock = sync.RLock()
        self._open: tuple[Channel, files.WatchedDescriptor] | None = None
        self.is_given_up = False

    def connect(self) -> None:
        with Channel.connect(self._path, messages.ToRank).socket as low:
            number = files.high_copy(low.fileno())
        channel = Channel(socket.socket(fileno=number), messages.ToRank)
        self._open = channel, files.WatchedDescriptor(number)
        for message in self._greeting():
            channel.send(message)
        threads.background(lambda: self._listen(channel), self._on_error)

    def send(self, message: Message) -> None:
        if channel := self._channel():
            channel.send(message)

    def send_if_room(self, message: Message) -> None:
        """Drops the message if the launcher has long read none, as when it is stopped."""
        if (channel := self._channel()) and channel.has_room():
            channel.send(message)

    def _channel(self) -> Channel | None:
        with self._lock:
            if self._open and self._open[1].is_lost():
                self.close()
                try:
                    self.connect()
                except (OSError, threads.ThreadStartError) as error:
                    self.is_given_up = True
                    console.say(f"warning: this rank has lost touch with its launcher ({error})")
            return self._open[0] if self._open else None

    def _listen(self, channel: Channel) -> None:
        def is_ours() -> bool:
            return self._channel() is channel

        while is_ours() and (received := channel.read()) is not None:
            for message in received:
                debug.log("from the launcher: %.300r", message)
                threads.call_reporting(functools.partial(self._on_message, message), self._on_error)
        if is_ours():
            self._on_hang_up()

    def close(self) -> None:
        """Takes no lock, since a forked child calls it."""
        opened, self._open = self._open, None
        if opened and opened[1].is_lost():
            opened[0].socket.detach()  # the number may be one of the script's files by now
        elif opened:
            opened[0].close()
