"""The launcher's one event queue, which its main thread reads.

Three sources fill it: a thread that reads the sockets of the keeper, the ranks and the standbys;
the signal handlers, which do nothing else; and the launcher's other threads.
"""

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
    """The launcher has received a signal."""

    number: int


@dataclass(frozen=True)
class Disconnected:
    """The other end of the event's channel has closed it."""

    pass


@dataclass(frozen=True)
class NodeLost:
    """A thread of the launcher has found a failure that ends the attempt of that round.

    That is the loss of a node or of its store, or else an expired file timer.
    """

    round: int
    cause: Cause
    is_cut_off: bool  # node 0's store is out of reach, so the launchers cannot agree on the cause


@dataclass(frozen=True)
class NodeWaiting:
    """Another node wants to join the job."""

    round: int


class LauncherEvent(NamedTuple):
    """One item of the queue: a message from a socket, or one of the launcher's own records."""

    message: object
    channel: Channel | None = None  # the one that it came over, if it came from a socket


class EventQueue:
    """The queue, and the Unix socket on which the job's processes connect to the launcher.

    Creating it installs handlers for `signals`.
    """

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
        """Adds an event. Any thread may call this, and so may a signal handler."""
        self._queue.put(LauncherEvent(message))

    def fail(self, error: BaseException) -> None:
        """Makes `get` raise the error of a thread that the launcher cannot do without."""
        self._queue.put(error)

    def get(self, seconds: float) -> LauncherEvent | None:
        """Returns the next event, or None if none comes within `seconds`."""
        try:
            event = self._queue.get(timeout=min(max(seconds, 0), 3600))
        except queue.Empty:
            return None
        if isinstance(event, BaseException):
            raise event
        debug.log("%.300r", event.message)
        return event

    def bind(self, folder: str) -> socket.socket:
        """Creates the listening socket in the job's folder, for this user alone, and returns it."""
        self._listener = socket.socket(socket.AF_UNIX)
        with short_path(variables.socket_path(folder)) as name:
            self._listener.bind(name)
            os.chmod(name, 0o600)
        self._listener.listen(4096)
        return self._listener

    def bind_again(self, folder: str) -> None:
        """Creates a new socket if the old one's file was removed. The old one is still served."""
        if not os.path.exists(variables.socket_path(folder)):
            self._listen(self.bind(folder))

    def _listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    @functools.cached_property
    def _selector(self) -> selectors.BaseSelector:
        """The selector of all sockets, made on first use so that the forked keeper has no copy."""
        return selectors.DefaultSelector()

    def attach(self, channel: Channel) -> None:
        """Has the channel's messages put on the queue."""
        self._selector.register(channel.socket, selectors.EVENT_READ, channel)

    def serve(self) -> None:
        """Starts the thread that accepts and reads connections. Call it after any fork."""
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
