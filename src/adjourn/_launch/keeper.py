"""The ancestor of every process of a job, which ends them all when the launcher has gone."""

import functools
import os
import signal
import socket
import sys
from typing import NoReturn

from adjourn._launch import parenting, registry
from adjourn._os import console, processes
from adjourn._os.channel import Channel, Message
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
    incoming = parenting.orders(channel)
    for order in incoming:
        if order["type"] == "dismiss":
            os._exit(0)
        if parenting.fork(channel, order):
            incoming.close()
            if order["type"] == "template":
                from adjourn._launch import template

                template.main(folder, order)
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
    parenting.become_rank(order)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores for itself
        signal.signal(number, signal.SIG_DFL)
    command = order["command"]
    try:
        if order["cpus"]:
            os.sched_setaffinity(0, order["cpus"])
        os.execvp(command[0], command)
    except OSError as error:
        console.say(f"cannot run {command[0]}: {error.strerror}")
        sys.stderr.flush()
        os._exit(127)
