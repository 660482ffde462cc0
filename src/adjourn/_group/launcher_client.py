"""A rank's connection to `adjourn run`, if that started it. Imports no torch."""

import contextlib
import faulthandler
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from adjourn._control import messages, variables
from adjourn._control.channel import Channel
from adjourn._control.variables import RankConfig
from adjourn._group import exceptions
from adjourn._group.signals import async_raise
from adjourn._model import codec
from adjourn._model.cause import Cause, PeerFailed
from adjourn._model.codec import Message
from adjourn._model.entries import Outcome
from adjourn._model.snapshot import Snapshot
from adjourn._os import debug, frames, threads
from adjourn._torch import waits

_WELCOME_SECONDS = 600.0  # the launcher answers nobody until it has imported torch


@dataclass(frozen=True)
class Shutdown:
    """The launcher has had a signal."""

    signal: int
    since: float
    due: float
    forwarded: bool  # the signal itself comes too, because the script has a handler for it


@dataclass(frozen=True, eq=False)
class OpenGroup:
    """What the launcher may want of a guard."""

    opened: messages.GroupOpened
    snapshot: Callable[[bool], Snapshot]  # takes `device_stacks`
    end: Callable[[Cause], object]


class LauncherClient:
    def __init__(self, folder: str, config: RankConfig) -> None:
        self.config = config
        self.cause: Cause | None = None
        self.ended = threading.Event()
        self.shutdown: Shutdown | None = None
        self.runs_script = False  # `_launch/script/run.py` is beneath the script, and will exit
        self.exits_quickly = False  # without interpreter shutdown, even after success
        self.script_is_over = threading.Event()
        self.stack_descriptor = -1
        self._welcomed = threading.Event()
        self._groups: list[OpenGroup] = []  # outermost first
        self._channel = Channel.connect(variables.socket_path(folder), messages.ToRank)
        self.send = self._channel.send
        main_thread = threads.main_id()
        stack_file = self._open_stack_file(folder)
        self.send(messages.Hello(config.rank, config.attempt, main_thread, stack_file))
        self._on_error = threads.warn("the connection to the launcher", "a request was lost")
        threads.background(self._listen, self._on_error)

    def _open_stack_file(self, folder: str) -> str:
        """Its name is not our pid, which may be 1 in every rank's own pid namespace."""
        name = f"stack.{os.urandom(8).hex()}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        try:
            self.stack_descriptor = os.open(os.path.join(folder, name), flags, 0o600)
        except OSError as error:
            debug.log("a crash will have no stack: %s", error)
            return ""
        if not faulthandler.is_enabled():
            faulthandler.enable(self.stack_descriptor)
        if variables.STACK_SIGNAL is not None:
            faulthandler.register(variables.STACK_SIGNAL, self.stack_descriptor)
        return name

    @contextlib.contextmanager
    def watching(self, group: OpenGroup) -> Iterator[None]:
        self._groups.append(group)
        self.send(group.opened)
        try:
            yield
        finally:
            self._groups.remove(group)
            if self._groups:
                self.send(self._groups[-1].opened)

    def fail(self, cause: Cause) -> None:
        """End the attempt, and wait to hear that the launcher knows why before we exit."""
        self.send(Outcome(cause, self.config.rank, fatal=True))
        self._welcomed.wait(_WELCOME_SECONDS)
        self.ended.wait(self.config.timeouts.close)

    def _listen(self) -> None:
        for message in self._channel:
            debug.log("from the launcher: %.300r", message)
            threads.call_reporting(functools.partial(self._handle, message), self._on_error)
        # This is how other machines hear of it at once. Here, the keeper is about to end us.
        rank = self.config.rank
        self._end(Cause("lost", (rank,), f"lost rank {rank}: its launcher was killed"))

    def _handle(self, message: Message) -> None:
        match message:
            case messages.Welcome():
                self._welcomed.set()
            case messages.SnapshotRequest(number, device_stacks):
                self.send(messages.SnapshotReply(number, self._snapshot(device_stacks)))
            case messages.Stop(number, seconds, forwarded):
                now = time.monotonic()
                self.shutdown = Shutdown(number, now, now + seconds, forwarded)
            case messages.End(cause):
                self._end(cause)

    def _snapshot(self, device_stacks: bool) -> Snapshot:
        if groups := self._groups.copy():
            return groups[-1].snapshot(device_stacks)
        blank = Snapshot(self.config.rank, host=socket.gethostname(), pid=os.getpid())
        return waits.placed(blank, frames.of_thread(threads.main_id()))

    def _end(self, cause: Cause) -> None:
        if self.cause is not None:
            return
        self.cause = cause
        try:
            for group in self._groups.copy():
                group.end(cause)
            handles_signal = self.shutdown is not None and self.shutdown.forwarded
            if self.runs_script and not handles_signal:
                # The process is ending, so no import needs to be left whole.
                patience = async_raise.patience(cause, self.config.rank, self.config.timeouts)
                async_raise.submit(
                    async_raise.Request(self._exception, patience, self.script_is_over)
                )
        finally:
            self.ended.set()
            self._welcomed.set()

    def _exception(self) -> BaseException:
        assert self.cause
        if self.shutdown:
            return exceptions.for_signal(self.shutdown.signal)
        return PeerFailed(self.cause)

    def close_in_child(self) -> None:
        self._channel.close()


_client: LauncherClient | None = None
_is_forked = False
instead_of_connecting: Callable[[], None] | None = None  # in a standby, which is no rank yet


def find() -> LauncherClient | None:
    """The client, made on first use. A child of a rank that is a job of its own has none."""
    if instead_of_connecting:
        instead_of_connecting()
    elif _client is None and not _is_forked:
        config = codec.decode(RankConfig, os.environ.get(variables.RANK_VARIABLE, ""))
        names = "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"
        seen = [os.environ.get(name) for name in names]
        if config and seen == [str(config.rank), str(config.size), config.run_id]:
            connect(os.environ.get(variables.JOB_VARIABLE, ""), config)
    return _client


def connect(folder: str, config: RankConfig) -> None:
    global _client
    with contextlib.suppress(OSError):  # the launcher has gone
        _client = LauncherClient(folder, config)


def _on_fork() -> None:
    global _client, _is_forked
    if _client is not None:
        _client.close_in_child()
        _client, _is_forked = None, True


os.register_at_fork(after_in_child=_on_fork)
