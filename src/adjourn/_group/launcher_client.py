"""A rank's connection to `adjourn run`, if that started it.

A process has one `LauncherClient` at most, which `find` returns, and which outlives its groups. Any
thread may send. One thread, the listener, reads the launcher's messages and acts on them: it
answers requests for a status, and ends the attempt when it is told to or the launcher has died.
That works with no group open, so a rank that is still loading its data is stopped too.

This module does not import torch.
"""

import contextlib
import faulthandler
import functools
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from adjourn._control import messages, variables
from adjourn._control.channel import Channel
from adjourn._control.variables import RankConfig
from adjourn._group import async_raise, events, exceptions
from adjourn._model import render
from adjourn._model.cause import Cause, interrupted
from adjourn._model.codec import Message
from adjourn._model.log_entries import Notice, Outcome
from adjourn._model.rank_status import Init, RankStatus
from adjourn._model.stragglers import StepsReply, StepsRequest
from adjourn._model.timeouts import UNWAKEABLE_SECONDS
from adjourn._os import console, debug, files, frames, internals, sync, threads
from adjourn._os.seal import Seal
from adjourn._os.writers import Writers
from adjourn._torch import waits

_WELCOME_SECONDS = 600.0  # the launcher answers nobody until it has imported torch

_on_error = threads.warn("the connection to the launcher", "a request was lost")


@dataclass(frozen=True)
class ShutdownRequest:
    """The launcher's request to stop, after it has had a signal. Its times are real ones."""

    signal: int
    since: float
    due: float
    forwarded: bool  # the signal itself comes too, because the script has a handler for it


@dataclass(frozen=True, eq=False)
class OpenGroup:
    """What an open guard gives the listener, to answer the launcher and to end the group."""

    opened: messages.GroupOpened
    status: Callable[[bool], RankStatus]  # takes `thorough`
    examine_steps: Callable[[float], StepsReply]
    end: Callable[[Cause], object]


class LauncherClient:
    """The rank's end of the launcher's socket, and what it has heard there.

    With `displaces`, it asks for the rank's place even if a process above this one has it.
    """

    def __init__(self, folder: str, config: RankConfig, displaces: bool = False) -> None:
        self.config, self._displaces = config, displaces
        self.cause: Cause | None = None  # why the attempt has ended
        self.ended = sync.Flag()  # set once the groups and the script have been told of `cause`
        self.is_killed = False  # the launcher has died
        self.shutdown: ShutdownRequest | None = None
        self.runs_script = False  # `_launch/script/run.py` is beneath the script, and will exit
        self.is_wrapped = False  # a wrapper runs the script, and `exits.py` watches for its end
        self.init: Init | None = None
        self.exits_quickly = False  # without interpreter shutdown, even after success
        self.script_is_over = sync.Flag()
        # The files that are written since a group's failure, at which a save may have begun.
        self.writers: Writers | None = None
        self.stack_descriptor, self.stack_file = -1, ""
        self._welcomed, self.is_refused = sync.Flag(), False
        self._key = ""
        self._groups: list[OpenGroup] = []  # outermost first
        self._folder = folder
        self._lock = sync.RLock()
        self._socket: tuple[Channel, files.WatchedDescriptor] | None = None
        self._has_lost_touch = False
        self._connect()

    def _connect(self) -> None:
        with Channel.connect(variables.socket_path(self._folder), messages.ToRank).socket as low:
            number = files.high_copy(low.fileno())
        channel = Channel(socket.socket(fileno=number), messages.ToRank)
        self._socket = channel, files.WatchedDescriptor(number)
        stack_file = self._open_stack_file(self._folder)
        rank, attempt = self.config.rank, self.config.attempt
        channel.send(messages.Hello(rank, attempt, threads.main_id(), stack_file, self._displaces))
        for group in self._groups[-1:]:
            channel.send(group.opened)
        threads.background(lambda: self._listen(channel), _on_error)

    def _channel(self) -> Channel | None:
        """Returns the open channel. It connects again if the script has closed our descriptor."""
        with self._lock:
            if self._socket and self._socket[1].is_lost():
                self._close_socket()
                try:
                    self._connect()
                except (OSError, threads.ThreadStartError) as error:
                    self._has_lost_touch = True
                    console.say(f"warning: this rank has lost touch with its launcher ({error})")
            return self._socket[0] if self._socket else None

    def _close_socket(self) -> None:
        opened, self._socket = self._socket, None
        if opened and opened[1].is_lost():
            opened[0].socket.detach()  # the number may be one of the script's files by now
        elif opened:
            opened[0].close()

    def disconnect(self) -> None:
        """Closes the connection, so that all further messages are dropped.

        It replaces the lock, since in a forked child a thread that no longer exists may hold it.
        """
        self._lock = sync.RLock()
        self._close_socket()

    def send(self, message: Message) -> None:
        if channel := self._channel():
            channel.send(message)

    def send_if_room(self, message: Message) -> None:
        """Sends the message, unless the launcher has long read none, as when it is stopped."""
        if (channel := self._channel()) and channel.has_room():
            channel.send(message)

    def _listen(self, channel: Channel) -> None:
        while self._channel() is channel and (received := channel.read()) is not None:
            for message in received:
                debug.log("from the launcher: %.300r", message)
                threads.call_reporting(functools.partial(self._handle, message), _on_error)
        if self._channel() is channel:
            self._on_hang_up()

    def is_accepted(self) -> bool:
        """Whether the launcher takes this process for the rank. Waits for its answer."""
        return self._welcomed.wait(_WELCOME_SECONDS) and not self.is_refused

    def seal(self) -> Seal:
        """Returns the seal of the attempt's store. Waits for the launcher's answer.

        If the attempt is over, that is a seal which no other process has.
        """
        self._welcomed.wait(_WELCOME_SECONDS)
        return Seal(bytes.fromhex(self._key)) if self._key else Seal.random()

    def set_init(self, init: Init | None, unless_closed: bool = False) -> None:
        """Tells the launcher of the rank's init, or with None that its group has closed.

        With `unless_closed`, a late update from another thread does not bring a closed group back.
        """
        if init != self.init and not (unless_closed and self.init is None):
            self.init = init
            self.send(messages.InitChanged(init))

    def _open_stack_file(self, folder: str) -> str:
        """Opens the file for faulthandler's stacks, at a crash or at the launcher's signal.

        Returns its name, or "" if it cannot be made. The name is random, since our pid may be 1 in
        every rank's own pid namespace.
        """
        name = variables.STACK_FILE_PREFIX + os.urandom(8).hex()
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        try:
            self.stack_file = os.path.join(folder, name)
            low = os.open(self.stack_file, flags, 0o600)
            self.stack_descriptor = files.high_copy(low)
            os.close(low)
        except OSError as error:
            debug.log("a crash will have no stack: %s", error)
            return ""
        if not faulthandler.is_enabled():
            faulthandler.enable(self.stack_descriptor)
        if variables.STACK_SIGNAL is not None:
            # The handler takes no lock, and can crash on the stack of a thread that is running.
            faulthandler.register(variables.STACK_SIGNAL, self.stack_descriptor, all_threads=False)
        return name

    @contextlib.contextmanager
    def watching(self, group: OpenGroup) -> Iterator[None]:
        """Makes `group` the one that answers the launcher's requests, for the length of a block."""
        self.writers = None
        self._groups.append(group)
        self.send(group.opened)
        try:
            yield
        finally:
            self._groups.remove(group)
            if self._groups:
                self.send(self._groups[-1].opened)

    def fail(self, cause: Cause) -> None:
        """Ends the attempt, and waits for the launcher to confirm.

        If the rank exited first, the launcher might report its exit status in place of the cause.
        """
        self.send(Outcome(cause, self.config.rank, fatal=True))
        if self._has_lost_touch:
            return console.announce(render.failure(cause))
        self._welcomed.wait(_WELCOME_SECONDS)
        self.ended.wait(self.config.timeouts.close)

    def _on_hang_up(self) -> None:
        if self.is_refused:
            return
        # The launcher has died. Failing the group is how other machines hear of that at once. On
        # this one, the keeper is about to end us.
        rank, self.is_killed = self.config.rank, True
        self._end(Cause("lost", (rank,), f"lost rank {rank}: its launcher was killed"))

    def _handle(self, message: Message) -> None:
        match message:
            case messages.Welcome(is_refused, key):
                self.is_refused, self._key = is_refused, key or self._key
                self._welcomed.set()
            case messages.RankStatusRequest(number, thorough):
                self.send(messages.RankStatusReply(number, self._status(thorough)))
            case StepsRequest(seconds):
                for group in self._groups[-1:]:
                    self.send(group.examine_steps(seconds))
            case messages.Stop(number, seconds, forwarded):
                self._stop(number, seconds, forwarded)
            case messages.End(cause):
                self._end(cause)

    def _stop(self, number: int, seconds: float, forwarded: bool | None) -> None:
        """Records the launcher's request to stop.

        If `forwarded` is None, the launcher could not see the script's handlers. Then we send the
        signal ourselves if there is one for it, and otherwise end the attempt.
        """
        is_handled = signal.getsignal(number) != signal.SIG_DFL if forwarded is None else forwarded
        now = time.perf_counter()
        self.shutdown = ShutdownRequest(number, now, now + seconds, is_handled)
        if forwarded is None and is_handled:
            os.kill(os.getpid(), number)
        elif forwarded is None:
            self._end(interrupted(number))
        if signal.getsignal(number) is signal.default_int_handler:
            self._leave_init(interrupted(number))

    def _status(self, thorough: bool) -> RankStatus:
        if groups := self._groups.copy():
            return groups[-1].status(thorough)
        blank = RankStatus(self.config.rank, host=socket.gethostname(), pid=os.getpid())
        return waits.placed(blank, frames.of_thread(threads.main_id()))

    def _end(self, cause: Cause) -> None:
        """Ends the attempt in this rank: tells each open group, and has the script interrupted."""
        if self.cause is not None:
            return
        self.cause = cause
        try:
            events.cause_known(cause)
            for group in self._groups.copy():
                group.end(cause)
            handles_signal = self.shutdown is not None and self.shutdown.forwarded
            if (self.runs_script or self.is_wrapped) and not handles_signal:
                self._raise_in_script(cause)
        finally:
            self.ended.set()
            self._welcomed.set()
        self._leave_init(cause)

    def _leave_init(self, cause: Cause) -> None:
        """Exits the process if it stays blocked in an init that has no guard.

        Nothing wakes that init, so the rank would otherwise wait to be killed.
        """
        if self._groups or not (self.init and self.init.is_opening):
            return
        waiting, writers = self.init, Writers()

        def is_blocked() -> bool:
            is_handling = internals.exception_in_flight(threads.main_id()) is not None
            return self.init is waiting and not is_handling and not writers.paths()

        if not threads.poll(lambda: not is_blocked(), UNWAKEABLE_SECONDS):
            files.close_unclosed()
            console.flush()
            os._exit(cause.exit_code)

    def _raise_in_script(self, cause: Cause) -> None:
        """Has the cause raised in the main thread until the script is over, even with no group.

        The process is ending, so the exception does not wait for an import to finish.
        """
        # Under torchrun, the peers of a rank that has left fail only once it has saved and exited.
        has_left = cause.kind == "left" and self.config.rank in cause.ranks
        request = async_raise.RaiseRequest(
            self._exception,
            self.script_is_over,
            on_clean_up=lambda: self.send(messages.CleaningUp()),
            spares_files=has_left or self.writers is not None,
            writers=self.writers or Writers(all_are_new=has_left),
        )
        if has_left:
            request.on_clean_up()
        async_raise.submit(request.timed_for(cause, self.config.rank, self.config.timeouts))

    def _exception(self) -> BaseException:
        assert self.cause
        if self.shutdown:
            return exceptions.for_signal(self.shutdown.signal)
        return exceptions.for_cause(self.cause)


_client: LauncherClient | None = None
_is_forked = False
# What `find` calls in a standby, which is no rank yet, and in a rank that could not connect.
instead_of_connecting: Callable[[], object] | None = None


def find(displaces: bool = False) -> LauncherClient | None:
    """Returns the client, and connects on first use.

    It returns None without a launcher, in a rank's forked child, and in a process to which another
    launcher below the rank has given other numbers.
    """
    if instead_of_connecting:
        instead_of_connecting()
    elif _client is None and not _is_forked and (config := variables.own_config()):
        connect(os.environ.get(variables.JOB_VARIABLE, ""), config, displaces)
    return _client


def is_below_rank() -> bool:
    """Whether this process is neither run by the launcher nor has taken a rank's place."""
    has_place = _client is not None and (_client.runs_script or _client.is_wrapped)
    return not has_place and instead_of_connecting is None


def ask_for_place(config: RankConfig, displaces: bool) -> LauncherClient | None:
    """Asks the launcher to take this process for the rank. Returns the client, or None if not.

    With `displaces`, it also gets the place from a process above it that has no open group.
    """
    global _client
    is_new = _client is None
    if is_new:
        connect(os.environ.get(variables.JOB_VARIABLE, ""), config, displaces)
    if _client is None or _client.is_accepted():
        return _client
    if is_new:
        _client.disconnect()
        _client = None
    return None


def connect(folder: str, config: RankConfig, displaces: bool = False) -> None:
    global _client
    with contextlib.suppress(OSError):  # the launcher has gone
        _client = LauncherClient(folder, config, displaces)


def record_group_closed() -> None:
    if _client:
        _client.set_init(None)


def step_aside(reason: str) -> None:
    """Tells the user that the script runs without a guard, and why."""
    text = f"note: the guard is off, since {reason}. Deadlocks go undiagnosed."
    if _client:
        _client.send(Notice(text, once=True))
    else:
        console.say(text)


def _on_fork() -> None:
    global _client, _is_forked
    if _client is not None:
        _client.disconnect()
        _client, _is_forked = None, True


os.register_at_fork(after_in_child=_on_fork)
