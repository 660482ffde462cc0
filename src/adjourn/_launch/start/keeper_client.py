"""The launcher's handle on the keeper and the fork server: starting processes, and sweeping up."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass

from adjourn._control.channel import Channel, Message
from adjourn._launch import registry
from adjourn._launch.config import Job
from adjourn._launch.event_queue import EventQueue
from adjourn._launch.script import command as commands
from adjourn._launch.start import keeper
from adjourn._model import codec
from adjourn._os import console, processes
from adjourn._os.processes import Process
from adjourn._os.threads import poll

_FORK_SERVER = "fork_server"


@dataclass(frozen=True)
class RankSpec:
    """How to start one rank."""

    local_rank: int
    command: list[str]
    environment: dict[str, str]  # beyond the launcher's own
    outputs: tuple[str, str]  # files for stdout and stderr, or empty for the console
    cpus: list[int]  # empty for all


def _is_reaped(pid: int) -> bool:
    return os.waitpid(pid, os.WNOHANG)[0] == pid


class KeeperClient:
    def __init__(self, job: Job, folder: str, events: EventQueue) -> None:
        self._job, self._folder, self._events = job, folder, events
        self._forks = job.fork_server
        self._environment = dict(os.environ)  # before the rendezvous adds its own settings
        self._keeper: Process | None = None
        self._to_keeper: Channel | None = None
        self._server: Process | None = None
        self._to_server: Channel | None = None
        self._server_asked = False
        self._modules: list[str] = []
        self._unsent: dict[str, RankSpec] = {}  # these wait for the fork server
        self._unconfirmed: set[str] = set()

    def start_keeper(self, fork_without: Iterable[socket.socket] | None = None) -> None:
        """A fork is quick, and hands down torch if we have it. We must have no threads yet."""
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
        self._keeper, self._to_keeper = Process.find(pid), Channel(ours)
        self._server = self._to_server = None
        self._server_asked = False
        self._events.attach(self._to_keeper)
        self._ask_for_server()

    def _ask_for_server(self) -> None:
        if self._forks and not self._server_asked and self._to_keeper:
            self._server_asked = True
            program = codec.encode(self._job.program)
            self._to_keeper.send(
                "fork_server", key=_FORK_SERVER, program=program, modules=self._modules
            )

    def preload(self, modules: Iterable[str]) -> None:
        """Have the fork server import these too, before it next forks."""
        self._modules = list(modules)

    def _do_without_server(self, reason: str) -> None:
        if self._forks:
            self._forks = False
            console.say(f"starting new interpreters, since the fork server {reason}")
            self._dispatch()

    def start(self, key: str, order: RankSpec) -> None:
        if self._keeper is None or not self._keeper.is_alive():
            self.start_keeper()
        self._unsent[key] = order
        self._dispatch()

    def start_standby(self, key: str, order: RankSpec, config: str) -> None:
        if self._to_keeper:
            self._send(self._to_keeper, key, order, standby=config)

    def _send(self, parent: Channel, key: str, order: RankSpec, **more: object) -> None:
        signals = [*keeper.SHRUGGED_OFF, *self._job.signals]
        parent.send("rank", key=key, signals=signals, **asdict(order), **more)

    def _dispatch(self) -> None:
        self._ask_for_server()
        if parent := self._to_server if self._forks else self._to_keeper:
            for key, order in self._unsent.items():
                self._send(parent, key, order, modules=self._modules)
            self._unconfirmed.update(self.cancel())

    def cancel(self) -> list[str]:
        """Drop the orders that still wait for the fork server, and give their keys."""
        keys, self._unsent = list(self._unsent), {}
        return keys

    def notice(self, message: Message) -> str | None:
        """Keep track of our own processes. Gives the reason if the ranks cannot be relied on."""
        kind, channel = message["type"], message.get("from")
        if kind == "started" and message["key"] != _FORK_SERVER:
            self._unconfirmed.discard(message["key"])
        elif kind == "started" and "pid" in message:
            self._server = Process(message["pid"], message["start"])
        elif kind == "started":
            self._do_without_server(f"could not be started: {message['error']}")
        elif kind == "ready":
            self._to_server = channel
            self._dispatch()
        elif kind == "closed" and channel is self._to_keeper:
            if self._keeper:
                with contextlib.suppress(ChildProcessError):
                    poll(functools.partial(_is_reaped, self._keeper.pid), 1.0)
            self._keeper = self._to_keeper = None
            return "the keeper process was killed"
        elif kind == "closed" and channel is self._to_server:
            # Its ranks pass to the keeper, and run on. The next attempt gets a new fork server.
            self._server = self._to_server = None
            self._server_asked = False
            if self._unconfirmed:
                return "the fork server was killed while it started the ranks"
        elif kind == "exited" and self._server and message["pid"] == self._server.pid:
            if self._to_server is None:
                self._server = None
                self._do_without_server(f"ended with status {message['code']}")
        return None

    def processes(self, known: set[Process] | None = None) -> list[Process]:
        """All of the job's, but the launcher and the keeper."""
        if processes.LINUX and self._keeper and self._keeper.is_alive():
            return processes.descendants(self._keeper.pid)
        found = registry.still_there(self._folder, set() if known is None else known)
        return [process for process in found if process != self._keeper]

    def sweep(
        self,
        ranks: list[Process],
        without_standbys: Callable[[list[Process]], list[Process]],
        hurry: Callable[[], object],
    ) -> None:
        """End what an attempt has left. Nothing of it may hold a GPU when the next one starts."""
        self._unconfirmed.clear()
        if self._keeper is None and self._server:
            self._server.send(signal.SIGKILL)
            self._server = None
        known = set(ranks)

        def leftovers() -> list[Process]:
            if self._job.keep_children:
                return [rank for rank in ranks if rank.is_alive()]
            return without_standbys([p for p in self.processes(known) if p != self._server])

        for process in processes.end_all(leftovers, keeper.GRACE_SECONDS, hurry):
            console.say(f"warning: process {process.pid} is still there after SIGKILL")

    def close(self) -> None:
        server, kept = self._server, self._keeper
        if server:
            server.send(signal.SIGKILL)
            poll(lambda: not kept or Process.find(server.pid) != server, 1.0, 0.005)
        if kept and self._to_keeper:
            if self._job.keep_children:
                self._to_keeper.send("dismiss")
            self._to_keeper.hang_up()
            kept.send(signal.SIGCONT)
            if not poll(lambda: not kept.is_alive(), 2 * keeper.GRACE_SECONDS, 0.005):
                kept.send(signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(kept.pid, os.WNOHANG)
        registry.remove(self._folder)
