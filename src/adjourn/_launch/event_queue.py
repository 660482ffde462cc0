"""The launcher's one queue: messages from its sockets, signals, and news from its own threads."""

import functools
import os
import queue
import selectors
import signal
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from adjourn._control import messages, variables
from adjourn._control.channel import BufferedChannel, Channel, short_path
from adjourn._model.cause import Cause
from adjourn._os import debug, sync, threads

# These records come from the launcher itself. No line on a socket can be decoded as one of them.


@dataclass(frozen=True)
class Signal:
    number: int


@dataclass(frozen=True)
class Disconnected:
    pass


@dataclass(frozen=True)
class NodeLost:
    round: int
    cause: Cause
    is_cut_off: bool  # from the store, so there is nobody to agree with


@dataclass(frozen=True)
class NodeWaiting:
    """Another node wants to join."""

    round: int


class LauncherEvent(NamedTuple):
    message: object
    channel: Channel | None = None  # that it came over


class EventQueue:
    def __init__(self, signals: Iterable[int]) -> None:
        self._queue: sync.Queue[LauncherEvent | BaseException] = sync.Queue()
        self.signals: list[int] = []  # every one so far, for code that is not reading the queue
        self._listener: socket.socket | None = None
        for number in signals:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        self.signals.append(number)
        self.put(Signal(number))

    def put(self, message: object) -> None:
        self._queue.put(LauncherEvent(message))

    def fail(self, error: BaseException) -> None:
        """For a thread that the launcher cannot do without: `get` raises its error."""
        self._queue.put(error)

    def get(self, seconds: float) -> LauncherEvent | None:
        try:
            event = self._queue.get(timeout=min(max(seconds, 0), 3600))
        except queue.Empty:
            return None
        if isinstance(event, BaseException):
            raise event
        debug.log("%.300r", event.message)
        return event

    def bind(self, folder: str) -> socket.socket:
        self._listener = socket.socket(socket.AF_UNIX)
        with short_path(variables.socket_path(folder)) as name:
            self._listener.bind(name)
            os.chmod(name, 0o600)
        self._listener.listen(4096)
        return self._listener

    def bind_again(self, folder: str) -> None:
        """If the socket's file has been removed. The old socket is still served."""
        if not os.path.exists(variables.socket_path(folder)):
            self._listen(self.bind(folder))

    def _listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    @functools.cached_property
    def _selector(self) -> selectors.BaseSelector:
        """Made on first use, so that the forked keeper has no copy of it."""
        return selectors.DefaultSelector()

    def attach(self, channel: Channel) -> None:
        self._selector.register(channel.socket, selectors.EVENT_READ, channel)

    def serve(self) -> None:
        """Starts a thread, so it comes after any fork."""
        assert self._listener
        self._listen(self._listener)
        threads.background(self._read_all, self.fail)

    def _read_all(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.data is None:
                    self._accept(key.fileobj)
                else:
                    self._read(key.data)

    def _accept(self, listener: Any) -> None:
        try:
            self.attach(BufferedChannel(listener.accept()[0], messages.ToLauncher))
        except OSError as error:  # it has hung up, or we are out of descriptors for now
            debug.log("cannot accept a connection: %s", error)
            time.sleep(0.01)

    def _read(self, channel: Channel) -> None:
        if (received := channel.read()) is None:
            self._selector.unregister(channel.socket)
            self._queue.put(LauncherEvent(Disconnected(), channel))
        for message in received or ():
            self._queue.put(LauncherEvent(message, channel))
