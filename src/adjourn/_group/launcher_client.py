"""A rank's connection to `adjourn run`, if that started it. Imports no torch."""

import contextlib
import faulthandler
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from adjourn._control.channel import Channel, Message
from adjourn._group import exceptions, process
from adjourn._group.signals import async_raise
from adjourn._model import codec, event
from adjourn._model.cause import Cause, PeerFailed
from adjourn._model.event import Event
from adjourn._model.snapshot import Snapshot
from adjourn._os import frames
from adjourn._os.threads import Task
from adjourn._torch import waits

JOB_VARIABLE = "ADJOURN_JOB"
RANK_VARIABLE = "ADJOURN_RANK"
STANDBY_VARIABLE = "ADJOURN_STANDBY"
SOCKET_NAME = "control"
_WELCOME_SECONDS = 600.0  # the launcher answers nobody until it has imported torch
# Makes a rank write its stack without the GIL. Without real-time signals we do without.
STACK_SIGNAL: int | None = signal.SIGRTMAX - 2 if hasattr(signal, "SIGRTMAX") else None


def stack_file(folder: str, pid: int) -> str:
    return os.path.join(folder, f"stack.{pid}")


@dataclass(frozen=True)
class RankConfig:
    """What the launcher tells a rank, in `ADJOURN_RANK`."""

    rank: int
    size: int
    host: str  # of this attempt's store
    port: int
    run_id: str
    attempt: int
    close_timeout: float
    hang_timeout: float | None = None
    node_timeout: float = 0.0
    may_restart: bool = False


@dataclass(frozen=True)
class Stopping:
    """The launcher was told to stop."""

    number: int
    since: float
    due: float
    forwarded: bool  # the signal itself comes too, because the script has a handler for it


class LauncherClient:
    def __init__(self, folder: str, orders: RankConfig) -> None:
        self.orders = orders
        self.cause: Cause | None = None
        self.ended = threading.Event()
        self._welcomed = threading.Event()
        self.stopping: Stopping | None = None
        self.runs_script = False  # our bootstrap is beneath the script, and sees to the exit
        self.exits_quickly = False  # without interpreter shutdown, even after success
        self._request: async_raise.Request | None = None
        self.script_over = False
        self._lock = threading.Lock()
        self._channel = Channel.connect(os.path.join(folder, SOCKET_NAME))
        self.send = self._channel.send
        self.dump_file = -1
        dumps = self._prepare_dumps(folder)
        main = threading.main_thread().ident
        place = {"rank": orders.rank, "attempt": orders.attempt}
        self.send("hello", **place, pid=os.getpid(), thread=main, dumps=dumps)
        Task(self._listen)

    def _prepare_dumps(self, folder: str) -> bool:
        with contextlib.suppress(OSError):
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            self.dump_file = file = os.open(stack_file(folder, os.getpid()), flags, 0o600)
            if not faulthandler.is_enabled():
                faulthandler.enable(file)
            if STACK_SIGNAL is not None:
                faulthandler.register(STACK_SIGNAL, file)
                return True
        return False

    def pass_on(self, entry: Event) -> None:
        self.send("event", event=codec.encode(entry))

    def fail(self, cause: Cause, generation: int = -1) -> None:
        """End the attempt, and wait to hear that the launcher knows why before we exit."""
        self.pass_on(Event(event.VERDICT, self.orders.rank, cause, True, generation))
        self._welcomed.wait(_WELCOME_SECONDS)
        self.ended.wait(self.orders.close_timeout)

    def script_is_over(self) -> None:
        with self._lock:
            self.script_over = True
            if self._request:
                self._request.withdrawn.set()

    def _listen(self) -> None:
        for message in self._channel:
            with contextlib.suppress(Exception):  # no error of ours may deafen the rank
                getattr(self, f"_on_{message['type']}")(message)
        # This is how other machines hear of it at once. Here, the keeper is about to end us.
        self._end(
            Cause(
                "lost",
                (self.orders.rank,),
                f"lost rank {self.orders.rank}: its launcher was killed",
            )
        )

    def _on_welcome(self, message: Message) -> None:
        self._welcomed.set()

    def _on_look(self, message: Message) -> None:
        if process.guards:
            snapshot = process.guards[-1].witness.snapshot(
                exact=True, device_stacks=message["thorough"]
            )
        else:
            stack = frames.of_frame(sys._current_frames().get(threading.main_thread().ident or 0))
            blank = Snapshot(self.orders.rank, host=socket.gethostname(), pid=os.getpid())
            snapshot = waits.placed(blank, stack)
        self.send("snapshot", number=message["number"], snapshot=codec.encode(snapshot))

    def _on_stop(self, message: Message) -> None:
        now = time.monotonic()
        self.stopping = Stopping(
            message["number"], now, now + message["seconds"], message["forwarded"]
        )

    def _on_end(self, message: Message) -> None:
        self._end(codec.decode(Cause, message["cause"]))

    def _end(self, cause: Cause | None) -> None:
        if cause is None or self.cause is not None:
            return
        self.cause = cause
        with self._lock:
            on_its_own = self.stopping is not None and self.stopping.forwarded
            if self.runs_script and not self.script_over and not on_its_own:
                blamed = cause.kind == "exception" and self.orders.rank in cause.ranks
                patience = math.inf if blamed else self.orders.close_timeout / 2
                self._request = async_raise.Request(self.error, patience, imports=1 << 30)
        for guard in process.guards.copy():
            guard.ending.begin(Event(event.VERDICT, cause=cause, fatal=True))
        if self._request:
            async_raise.submit(self._request)
        self.ended.set()
        self._welcomed.set()

    def error(self) -> BaseException:
        assert self.cause
        return (
            exceptions.for_signal(self.stopping.number) if self.stopping else PeerFailed(self.cause)
        )


_link: LauncherClient | None = None
_forked = False
instead_of_connecting: Callable[[], None] | None = None  # in a standby, which is no rank yet


def find() -> LauncherClient | None:
    """The link, made on first use. A child of a rank that is a job of its own has none."""
    if instead_of_connecting:
        instead_of_connecting()
    elif _link is None and not _forked:
        orders = codec.decode(RankConfig, os.environ.get(RANK_VARIABLE, ""))
        names = "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"
        seen = [os.environ.get(name) for name in names]
        if orders and seen == [str(orders.rank), str(orders.size), orders.run_id]:
            connect(os.environ.get(JOB_VARIABLE, ""), orders)
    return _link


def connect(folder: str, orders: RankConfig) -> None:
    global _link
    with contextlib.suppress(OSError):  # the launcher has gone
        _link = LauncherClient(folder, orders)


def _disown() -> None:
    global _link, _forked
    if _link is not None:
        _link._channel.close()
        _link, _forked = None, True


os.register_at_fork(after_in_child=_disown)
