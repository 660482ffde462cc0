"""The launcher's client for the keeper and the fork server. It runs on the launcher's main thread.

It asks them for ranks and standbys, knows which processes belong to the job, and ends what an
attempt has left. Requests are not waited for: the answers arrive as events, which `on_event` takes.
"""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable

from adjourn._control import messages
from adjourn._control.channel import BufferedChannel, Channel
from adjourn._control.messages import RankSpec
from adjourn._control.variables import StandbyConfig
from adjourn._launch import registry
from adjourn._launch.config import Job
from adjourn._launch.event_queue import Disconnected, EventQueue, LauncherEvent
from adjourn._launch.script import command as commands
from adjourn._launch.start import keeper, stuck
from adjourn._model.cause import UsageError
from adjourn._os import console, debug, processes
from adjourn._os.processes import Process
from adjourn._os.threads import poll

_FORK_SERVER = "fork_server"


def _is_reaped(pid: int) -> bool:
    return os.waitpid(pid, os.WNOHANG)[0] == pid


class KeeperClient:
    """Starts the job's processes through the keeper, and replaces a keeper that has died."""

    def __init__(self, job: Job, folder: str, events: EventQueue) -> None:
        self._job, self._folder, self._events = job, folder, events
        self.signals = (*keeper.IGNORED_SIGNALS, *job.signals)  # all that may stop a job
        self._forks = job.fork_server
        self._environment = dict(os.environ)  # before the rendezvous adds its own settings
        self._keeper: Process | None = None
        self._to_keeper: Channel | None = None
        self._server: Process | None = None
        self._to_server: Channel | None = None
        self._server_asked = False
        self._ready: dict[int, Channel] = {}  # those who say they are the fork server, by pid
        self._modules: tuple[str, ...] = ()
        self._unsent: dict[str, RankSpec] = {}  # these wait for the fork server
        self._unconfirmed: set[str] = set()  # keys of the starts that have no answer yet

    def start_keeper(self, fork_without: Iterable[socket.socket] | None = None) -> None:
        """Starts the keeper, as a fork of this process or as a new interpreter.

        On Linux it forks if `fork_without` is given, and the child closes those sockets. A fork is
        quick, and hands down torch if we have imported it, but this process must have no threads
        yet.
        """
        stuck.stop_watching()
        ours, theirs = socket.socketpair()
        if fork_without is None or not processes.LINUX:
            arguments = ["keeper", str(theirs.fileno()), self._folder]
            command = [sys.executable, "-u", commands.ENTRY, *arguments]
            self._child = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], env=self._environment
            )
            pid = self._child.pid
        elif (pid := os.fork()) == 0:
            for inherited in ours, *fork_without:
                inherited.close()
            keeper.main(theirs, self._folder)
        theirs.close()
        stuck.watch(self._events.signals)
        self._keeper = Process.find(pid)
        self._to_keeper = BufferedChannel(ours, messages.FromParent)
        self._server = self._to_server = None
        self._server_asked = False
        self._events.attach(self._to_keeper)
        _pass_on_ctrl_z(self.processes)
        self._ask_for_server()

    def restore_folder(self) -> None:
        """Recreates the job's folder and its socket if they are missing.

        A cleaner of temporary files may remove them at any time, and new ranks need the socket.
        """
        try:
            registry.restore(self._folder)
            self._events.bind_again(self._folder)
        except (OSError, UsageError) as error:  # then new ranks run without the guard
            debug.log("cannot restore %s: %s", self._folder, error)

    def _ask_for_server(self) -> None:
        if self._forks and not self._server_asked and self._to_keeper:
            self._server_asked = True
            request = messages.StartForkServer(_FORK_SERVER, self._job.program, self._modules)
            self._to_keeper.send(request)

    def preload(self, modules: Iterable[str]) -> None:
        """Has the fork server import these modules too, before it next forks."""
        self._modules = tuple(modules)

    def _do_without_server(self, reason: str) -> None:
        if self._forks:
            self._forks = False
            console.say(f"starting new interpreters, since the fork server {reason}")
            self._dispatch()

    def start(self, key: str, spec: RankSpec) -> None:
        """Asks for a rank. The answer is a `ProcessStarted` or a `StartFailed` with this key."""
        if self._keeper is None or not self._keeper.is_alive():
            self.start_keeper()
        self._unsent[key] = spec
        self._dispatch()

    @property
    def is_lost(self) -> bool:
        """Whether the keeper has died. A new one is started with the next attempt's ranks."""
        return self._to_keeper is None

    def start_standby(self, key: str, spec: RankSpec, config: StandbyConfig) -> None:
        if self._to_keeper:
            self._to_keeper.send(messages.StartRank(key, spec, self.signals, standby=config))

    def _dispatch(self) -> None:
        """Sends the pending requests, unless they have to wait for the fork server."""
        self._ask_for_server()
        if parent := self._to_server if self._forks else self._to_keeper:
            for key, spec in self._unsent.items():
                parent.send(messages.StartRank(key, spec, self.signals, self._modules))
            self._unconfirmed.update(self.cancel())

    def cancel(self) -> list[str]:
        """Drops the requests that still wait for the fork server, and returns their keys."""
        keys, self._unsent = list(self._unsent), {}
        return keys

    def is_forged(self, event: LauncherEvent) -> bool:
        """Returns whether the event reports a start or an exit, but is not from a parent of ranks.

        Only the keeper and the fork server may say that a rank has exited, or name its pid.
        """
        is_parent = event.channel and event.channel in (self._to_keeper, self._to_server)
        return isinstance(event.message, messages.FromParent) and not is_parent

    def is_member(self, process: Process) -> bool:
        """Returns whether the process belongs to this job."""
        if self._keeper and processes.descends_from(process, self._keeper):
            return True
        return registry.is_marked(self._folder, process)

    def on_event(self, event: LauncherEvent) -> str | None:
        """Follows the keeper and the fork server through the launcher's events.

        Returns a reason if one of them was lost so that the attempt cannot go on.
        """
        # As a container's first process, we inherit its orphans. Whoever waits for a child of ours
        # has to allow for its having been reaped here.
        if os.getpid() == 1:
            processes.reap()
        message, channel = event
        match message:
            case messages.ProcessStarted(key, pid, start_time) if key == _FORK_SERVER:
                self._server = Process(pid, start_time)
                self._connect_server()
            case messages.ForkServerReady() if channel:
                self._ready[channel.peer_pid()] = channel
                self._connect_server()
            case messages.StartFailed(key, reason) if key == _FORK_SERVER:
                self._do_without_server(f"could not be started: {reason}")
            case messages.ProcessStarted(key) | messages.StartFailed(key):
                self._unconfirmed.discard(key)
            case Disconnected() if channel is self._to_keeper:
                if self._keeper:
                    with contextlib.suppress(ChildProcessError):  # it has been reaped already
                        poll(functools.partial(_is_reaped, self._keeper.pid), 1.0)
                self._keeper = self._to_keeper = None
                return "the keeper process was killed"
            case Disconnected() if channel is self._to_server:
                # Its ranks pass to the keeper, and run on. The next attempt gets a new fork server.
                self._server = self._to_server = None
                self._server_asked = False
                if self._unconfirmed:
                    return "the fork server was killed while it started the ranks"
            case Disconnected():
                self._ready = {pid: each for pid, each in self._ready.items() if each != channel}
            case messages.Exited(pid, code) if self._server and pid == self._server.pid:
                if self._to_server is None:
                    self._server = None
                    self._do_without_server(f"ended with status {code}")
        return None

    def _connect_server(self) -> None:
        """Starts using the fork server, once the keeper has named its pid and it is ready."""
        if self._server and self._server.pid in self._ready:
            self._to_server = self._ready.pop(self._server.pid)
            self._dispatch()

    def processes(self, known: set[Process] | None = None) -> list[Process]:
        """Returns all of the job's processes, apart from the launcher and the keeper."""
        if processes.LINUX and self._keeper and self._keeper.is_alive():
            return processes.descendants(self._keeper.pid)
        found = registry.still_there(self._folder, set() if known is None else known)
        return [process for process in found if process != self._keeper]

    def of_programs(self, known: set[Process]) -> list[Process]:
        """Returns the ranks, the standbys, and the processes that they have started."""
        found = self.processes(known)
        return [each for each in found if each != self._server and not keeper.ends_by_itself(each)]

    def clean_up(
        self,
        ranks: list[Process],
        without_standbys: Callable[[list[Process]], list[Process]],
        is_cancelled: Callable[[], object],
    ) -> None:
        """Ends the processes that an attempt has left, so that none holds a GPU in the next one.

        If the user has asked to keep the ranks' children, it ends only the `ranks` themselves.
        """
        self._unconfirmed.clear()
        if self._keeper is None and self._server:
            self._server.send(signal.SIGKILL)
            self._server = None
        known = set(ranks)

        def leftovers() -> list[Process]:
            if self._job.keep_children:
                return [rank for rank in ranks if rank.is_alive()]
            return without_standbys(self.of_programs(known))

        for process in processes.end_all(leftovers, keeper.GRACE_SECONDS, is_cancelled):
            console.say(f"warning: process {process.pid} is still there after SIGKILL")

    def close(self) -> None:
        """Hangs up on the keeper, waits for it to exit, and removes the job's folder."""
        server, kept = self._server, self._keeper
        if server:
            server.send(signal.SIGKILL)
            poll(lambda: not kept or Process.find(server.pid) != server, 1.0, 0.005)
        if kept and self._to_keeper:
            if self._job.keep_children:
                self._to_keeper.send(messages.Detach())
            self._to_keeper.hang_up()
            kept.send(signal.SIGCONT)
            if not poll(lambda: not kept.is_alive(), 3 * keeper.GRACE_SECONDS, 0.005):
                kept.send(signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):  # it has been reaped already
                os.waitpid(kept.pid, os.WNOHANG)
        registry.remove(self._folder)


_SUSPEND_ROUNDS = 5  # a process may fork just before it stops


def _pass_on_ctrl_z(find: Callable[[], Iterable[Process]]) -> None:
    """Makes Ctrl-Z stop the processes that `find` returns too, until the launcher is continued.

    The ranks have sessions of their own, so the terminal stops only the launcher.
    """

    def suspend(number: int, frame: object) -> None:
        stopped: set[Process] = set()
        for _ in range(_SUSPEND_ROUNDS):
            running = {each for each in find() if each.state() != "T"} - stopped
            if not running:
                break
            for process in running:
                process.send(signal.SIGSTOP)
            stopped |= running
        os.kill(os.getpid(), signal.SIGSTOP)
        for process in stopped:
            process.send(signal.SIGCONT)

    if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
        signal.signal(signal.SIGTSTP, suspend)
