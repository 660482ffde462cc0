"""The ancestor of every process of a job, which ends them all when the launcher has gone."""

import functools
import json
import os
import signal
import socket
import sys
from typing import NoReturn

from adjourn._control.channel import Channel, Message
from adjourn._group.launcher_client import STANDBY_VARIABLE
from adjourn._launch import registry
from adjourn._launch.start import children
from adjourn._os import console, processes
from adjourn._os.threads import poll

GRACE_SECONDS = 3.0  # between asking a leftover process to end and killing it
_LAST_WORD_SECONDS = 0.3  # for ranks to tell other machines that the launcher has gone
# Schedulers signal every process of a job at once. What that means is the launcher's to decide.
SHRUGGED_OFF = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def main(connection: socket.socket, folder: str) -> NoReturn:
    os.setsid()
    for number in SHRUGGED_OFF:
        signal.signal(number, lambda *_: None)
    processes.adopt_orphans()
    registry.mark_as_member(folder)
    connection.set_inheritable(False)
    channel = Channel(connection)
    incoming = children.orders(channel)
    for order in incoming:
        if order["type"] == "dismiss":
            os._exit(0)
        if children.fork(channel, order):
            incoming.close()
            if order["type"] == "fork_server":
                from adjourn._launch.start import fork_server

                fork_server.main(folder, order)
            _exec(order)
    pid = os.getpid()
    poll(lambda: not processes.descendants(pid), _LAST_WORD_SECONDS)
    if processes.LINUX:
        processes.end_all(lambda: processes.descendants(pid), GRACE_SECONDS)
    else:
        processes.end_all(functools.partial(registry.still_there, folder, set()), GRACE_SECONDS)
    processes.reap()
    registry.remove(folder)
    os._exit(0)


def _exec(order: Message) -> NoReturn:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # as torchrun does, with what the shell left open
    if config := order.get("standby"):
        consoles = [os.dup(1), os.dup(2)]
        for descriptor in consoles:
            os.set_inheritable(descriptor, True)
        os.environ[STANDBY_VARIABLE] = json.dumps({**json.loads(config), "consoles": consoles})
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores for itself
        signal.signal(number, signal.SIG_DFL)
    command = order["command"]
    try:
        children.become_rank(order)
        os.execvp(command[0], command)
    except OSError as error:
        console.say(f"cannot run {command[0]}: {error.strerror}")
        sys.stderr.flush()
        os._exit(127)
