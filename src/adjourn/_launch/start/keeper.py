"""The ancestor of every process of a job, which ends them all when the launcher has gone."""

import contextlib
import fcntl
import functools
import math
import os
import signal
import socket
import sys
from dataclasses import replace
from typing import NoReturn

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._control.variables import STANDBY_VARIABLE, saving_path
from adjourn._launch import registry
from adjourn._launch.start import children
from adjourn._model import codec
from adjourn._model.timeouts import FOLDER_STALL_SECONDS
from adjourn._os import clock, console, files, processes
from adjourn._os.threads import poll

GRACE_SECONDS = 3.0  # between asking a leftover process to end and killing it
_NOTIFY_SECONDS = 0.3  # for ranks to tell other machines that the launcher has gone
# Schedulers signal every process of a job at once. What that means is the launcher's to decide.
IGNORED_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def ends_by_itself(process: processes.Process) -> bool:
    """Torch's manager of shared memory, which holds no GPU.

    Two seconds after its last client has gone, it removes their files from /dev/shm and exits. A
    signal would keep it from that.
    """
    return process.name() == "torch_shm_manager"


def main(connection: socket.socket, folder: str) -> NoReturn:
    os.setsid()
    for number in IGNORED_SIGNALS:
        signal.signal(number, lambda *_: None)
    processes.adopt_orphans()
    registry.mark_as_member(folder)
    connection.set_inheritable(False)
    channel = Channel(connection, messages.ToKeeper)
    requests = children.requests(channel)
    for request in requests:
        match request:
            case messages.Detach():
                os._exit(0)
            case messages.StartRank(key) if children.fork(channel, key):
                requests.close()
                _exec(request)
            case messages.StartForkServer(key) if children.fork(channel, key):
                requests.close()
                from adjourn._launch.start import fork_server

                fork_server.main(folder, request)
    pid = os.getpid()

    def others() -> list[processes.Process]:
        return [each for each in processes.descendants(pid) if not ends_by_itself(each)]

    _wait_for_saves(folder)
    poll(lambda: not others(), _NOTIFY_SECONDS)
    if processes.LINUX:
        processes.end_all(others, GRACE_SECONDS)
        poll(lambda: not processes.descendants(pid), GRACE_SECONDS)
        processes.end_all(lambda: processes.descendants(pid), GRACE_SECONDS)
    else:
        processes.end_all(functools.partial(registry.still_there, folder, set()), GRACE_SECONDS)
    processes.reap()
    registry.remove(folder)
    os._exit(0)


def _wait_for_saves(folder: str) -> None:
    """The ranks of a killed launcher write their kept state. They touch the file as they go on."""
    with contextlib.suppress(OSError), open(saving_path(folder), "rb+") as file:  # no `folder=`
        touched_at, due = 0, clock.now() + FOLDER_STALL_SECONDS

        def is_over() -> bool:
            nonlocal touched_at, due
            if (now := os.fstat(file.fileno()).st_mtime_ns) != touched_at:
                touched_at, due = now, clock.now() + FOLDER_STALL_SECONDS
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return clock.now() > due
            return True

        poll(is_over, math.inf)


def _exec(request: messages.StartRank) -> NoReturn:
    # Torchrun's ranks do not inherit what the shell left open either. Some builds of Python try
    # each number of a range, which takes minutes in a container without `ulimit -n`.
    for descriptor, _ in files.open_descriptors():
        if descriptor > 2:
            os.close(descriptor)
    if request.standby:
        consoles = os.dup(1), os.dup(2)
        for descriptor in consoles:
            os.set_inheritable(descriptor, True)
        os.environ[STANDBY_VARIABLE] = codec.encode(replace(request.standby, consoles=consoles))
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores for itself
        signal.signal(number, signal.SIG_DFL)
    command = request.spec.command
    try:
        children.become_rank(request)
        os.execvp(command[0], command)
    except OSError as error:
        console.say(f"cannot run {command[0]}: {error.strerror}")
        sys.stderr.flush()
        os._exit(127)
