"""The launcher's handle on the keeper and the template: starting ranks, and sweeping up."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from adjourn._group.link import RANK_VARIABLE
from adjourn._launch import commands, keeper, registry
from adjourn._launch.hub import Hub
from adjourn._launch.job import Job
from adjourn._launch.warmth import Plan
from adjourn._model import codec
from adjourn._os import console, processes
from adjourn._os.channel import Channel, Message
from adjourn._os.processes import Process
from adjourn._os.threads import poll

_TEMPLATE = "template"
# These change with every attempt. Any other change means that the rank has been reassigned.
_PER_ATTEMPT = {
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_ERROR_FILE",
    "MASTER_PORT",
    RANK_VARIABLE,
}


@dataclass(frozen=True)
class _Standby:
    process: Process
    channel: Channel
    made_for: dict[str, str]
    read: list[str]

    def fits(self, environment: dict[str, str]) -> bool:
        changed = dict(environment.items() ^ self.made_for.items())
        return changed.keys() <= _PER_ATTEMPT.difference(self.read) and self.process.is_alive()


def _is_reaped(pid: int) -> bool:
    return os.waitpid(pid, os.WNOHANG)[0] == pid


def _is_idle(process: Process, templates: Iterable[Process]) -> bool:
    """One of the templates, or a spare of theirs: a rank has left for a session of its own."""
    return process.session() in {template.pid for template in templates}


class Pool:
    def __init__(self, job: Job, plan: Plan, folder: str, hub: Hub) -> None:
        self._job, self._plan, self._folder, self._hub = job, plan, folder, hub
        self._keeper: Process | None = None
        self._to_keeper: Channel | None = None
        self._template: Process | None = None
        self._to_template: Channel | None = None
        self._template_asked = False
        self._modules: list[str] = []
        self._standbys: dict[int, _Standby] = {}
        self._waiting: dict[str, dict[str, Any]] = {}  # orders that no parent has confirmed

    def start_keeper(self, fork_without: Iterable[socket.socket] | None = None) -> None:
        """A fork hands down the torch that we have imported. It needs a process without threads."""
        ours, theirs = socket.socketpair()
        if fork_without is None:
            arguments = ["keeper", str(theirs.fileno()), self._folder]
            command = [sys.executable, "-u", commands.ENTRY, *arguments]
            self._child = subprocess.Popen(command, pass_fds=[theirs.fileno()])
            pid = self._child.pid
        elif (pid := os.fork()) == 0:
            for inherited in ours, *fork_without:
                inherited.close()
            keeper.main(theirs, self._folder)
        theirs.close()
        self._keeper, self._to_keeper = Process.find(pid), Channel(ours)
        self._template = self._to_template = None
        self._template_asked = False
        self._hub.attach(self._to_keeper)
        self._ask_for_template()

    def _ask_for_template(self) -> None:
        if self._plan.warm and not self._template_asked and self._to_keeper:
            self._template_asked = True
            program = codec.encode(self._job.program)
            self._to_keeper.send(
                "template", key=_TEMPLATE, program=program, compiler=self._plan.compiler
            )

    def preload(self, modules: Iterable[str]) -> None:
        """Have the template import these too, before it next forks."""
        self._modules = list(modules)

    def go_cold(self, reason: str) -> None:
        if self._plan.warm:
            self._plan = Plan(warm=False)
            console.say(f"starting cold: {reason}")
            self._dispatch()

    def start(self, key: str, **order: Any) -> None:
        if self._keeper is None or not self._keeper.is_alive():
            self.start_keeper()
        signals = [*keeper.SHRUGGED_OFF, *self._job.signals]
        self._waiting[key] = {"key": key, "signals": signals, "sent": False, **order}
        self._dispatch()

    def _dispatch(self) -> None:
        self._ask_for_template()
        parent = self._to_template if self._plan.warm else self._to_keeper
        restarts = self._job.max_restarts > 0 or self._job.rendezvous.max_nodes > 1
        for order in self._waiting.values():
            if order["sent"]:
                continue
            standby = self._standbys.get(order["slot"])
            if standby and not (self._plan.warm and standby.fits(order["environment"])):
                self._standbys.pop(order["slot"]).process.send(signal.SIGKILL)
                standby = None
            if channel := standby.channel if standby else parent:
                order["sent"] = True
                channel.send("rank", modules=self._modules, restarts=restarts, **order)

    def cancel(self) -> list[str]:
        """Drop the orders that still wait for the template, and give their keys."""
        keys = [key for key, order in self._waiting.items() if not order["sent"]]
        for key in keys:
            del self._waiting[key]
        return keys

    def notice(self, message: Message) -> str | None:
        """Keep track of our own processes. Gives the reason if the ranks cannot be relied on."""
        kind, channel = message["type"], message.get("from")
        if kind == "started" and message["key"] != _TEMPLATE:
            self._waiting.pop(message["key"], None)
        elif kind == "started" and "pid" in message:
            self._template = Process(message["pid"], message["start"])
        elif kind == "started":
            self.go_cold(f"the template could not be forked: {message['error']}")
        elif kind == "ready":
            self._to_template = channel
            if message["obstacle"]:
                self.go_cold(message["obstacle"])
            self._dispatch()
        elif kind == "standby" and channel and (process := Process.find(message["pid"])):
            standby = _Standby(process, channel, message["made_for"], message["read"])
            self._standbys[message["slot"]] = standby
        elif kind == "closed" and any(s.channel is channel for s in self._standbys.values()):
            if any(o["sent"] and o["slot"] in self._standbys for o in self._waiting.values()):
                return "a template process was killed while it started a rank"
        elif kind == "cold":
            self.go_cold(message["reason"])
        elif kind == "closed" and channel is self._to_keeper:
            if self._keeper:
                with contextlib.suppress(ChildProcessError):
                    poll(functools.partial(_is_reaped, self._keeper.pid), 1.0)
            self._keeper = self._to_keeper = None
            return "the keeper process was killed"
        elif kind == "closed" and channel is self._to_template:
            # Its ranks pass to the keeper, and run on. The next attempt gets a new template.
            self._template = self._to_template = None
            self._template_asked = False
            if any(order["sent"] for order in self._waiting.values()):
                return "the template process was killed while it started the ranks"
        elif kind == "exited" and self._template and message["pid"] == self._template.pid:
            if self._to_template is None:
                self._template = None
                self.go_cold(f"the template ended with status {message['code']}")
        return None

    def _templates(self) -> list[Process]:
        return [*filter(None, [self._template]), *(s.process for s in self._standbys.values())]

    def _processes(self, known: set[Process]) -> list[Process]:
        if processes.LINUX and self._keeper and self._keeper.is_alive():
            return processes.descendants(self._keeper.pid)
        return [p for p in registry.still_there(self._folder, known) if p != self._keeper]

    def sweep(self, ranks: Iterable[Process], hurry: Callable[[], object]) -> None:
        """End what an attempt has left. Nothing of it may hold a GPU when the next one starts."""
        self._waiting.clear()
        spared = self._templates()
        if self._keeper is None:
            for template in spared:
                template.send(signal.SIGKILL)
            spared = []
        ranks = list(ranks)
        known = set(ranks)

        def leftovers() -> list[Process]:
            if self._job.keep_children:
                return [rank for rank in ranks if rank.is_alive()]
            return [p for p in self._processes(known) if p in ranks or not _is_idle(p, spared)]

        for process in processes.end_all(leftovers, keeper.GRACE_SECONDS, hurry):
            console.say(f"warning: process {process.pid} is still there after SIGKILL")

    def close(self) -> None:
        templates, kept = self._templates(), self._keeper
        ours = {*templates, *(p for p in self._processes(set()) if _is_idle(p, templates))}
        for process in ours:
            process.send(signal.SIGKILL)
        poll(lambda: not kept or all(Process.find(p.pid) != p for p in ours), 1.0, 0.005)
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
