"""The code of the keeper process, and of the fork server below it.

The keeper is the launcher's child, and the ancestor of all ranks and standbys. It starts them on
request and reports their exits. It adopts their orphans, and ends every descendant once the
launcher has gone, also if that was by SIGKILL.

The fork server is a child of the keeper that has imported torch and done nothing else. It forks
ranks, which so skip that import. Both processes serve the launcher's requests with `_requests` and
`_fork`.
"""

import contextlib
import fcntl
import functools
import importlib
import math
import os
import select
import signal
import socket
import sys
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import NoReturn

from adjourn._control import messages, variables
from adjourn._control.channel import Channel
from adjourn._control.messages import ForkServerReady, StartForkServer, StartRank
from adjourn._control.variables import STANDBY_VARIABLE, saving_path
from adjourn._launch import registry
from adjourn._launch.standby import isolation
from adjourn._model import codec
from adjourn._model.codec import Message
from adjourn._model.timeouts import FOLDER_STALL_SECONDS
from adjourn._os import clock, console, files, processes
from adjourn._os.threads import poll
from adjourn._torch import preload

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
    """Returns whether this is torch's manager of shared memory, which should be left to exit.

    It holds no GPU. Two seconds after its last client has gone, it removes their files from
    /dev/shm and exits. A signal would keep it from that.
    """
    return process.name() == "torch_shm_manager"


def main(connection: socket.socket, folder: str) -> NoReturn:
    """Serves the launcher until it hangs up, and then ends all descendants and cleans up."""
    os.setsid()
    for number in IGNORED_SIGNALS:
        signal.signal(number, lambda *_: None)
    processes.adopt_orphans()
    registry.mark_as_member(folder)
    connection.set_inheritable(False)
    channel = Channel(connection, messages.ToKeeper)
    requests = _requests(channel)
    for request in requests:
        match request:
            case messages.Detach():
                os._exit(0)
            case messages.StartRank(key) if _fork(channel, key):
                requests.close()
                _exec(request)
            case messages.StartForkServer(key) if _fork(channel, key):
                requests.close()
                _serve_forks(folder, request)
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
    """Waits while the ranks of a killed launcher write their kept state to its folder.

    They hold a lock on one file meanwhile, and touch it as they make progress. If they stop
    touching it, the wait ends.
    """
    # The file does not exist in a job that keeps nothing in a folder.
    with contextlib.suppress(OSError), open(saving_path(folder), "rb+") as file:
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
    """Turns a forked child of the keeper into a rank or a standby, by executing its command."""
    # As under torchrun, a rank inherits no descriptors that the shell left open. They are closed
    # one by one, since some builds of Python close a range by trying each number in it. That takes
    # minutes in a container without `ulimit -n`.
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
        _become_rank(request)
        os.execvp(command[0], command)
    except OSError as error:
        console.say(f"cannot run {command[0]}: {error.strerror}")
        sys.stderr.flush()
        os._exit(127)


def _serve_forks(folder: str, request: StartForkServer) -> NoReturn:
    """Runs the fork server. Each rank that it forks goes on from here into the user's program."""
    from adjourn._launch.script import run as script

    preload.load_torch()
    _preload([*preload.OURS, *request.modules])
    channel = Channel.connect(variables.socket_path(folder), StartRank)
    channel.send(ForkServerReady())
    start = _next_rank(channel)
    _become_rank(start)
    preload.refresh()
    script.run(request.program.for_rank(start.spec.local_rank))


def _preload(modules: Iterable[str]) -> None:
    with preload.frozen():
        for name in [each for each in modules if each not in sys.modules]:
            if name == preload.COMPILER:
                preload.load_compiler()
            else:
                importlib.import_module(name)


def _next_rank(channel: Channel) -> StartRank:
    """Forks ranks until the launcher has gone. It returns only in a new rank, with its request."""
    with contextlib.closing(_requests(channel)) as requests:
        for request in requests:
            assert isinstance(request, StartRank)
            _preload(request.modules)
            if _fork(channel, request.key):
                return request
    os._exit(0)


def _requests(channel: Channel) -> Generator[Message, None, None]:
    """Yields the launcher's messages until it has gone, and meanwhile reports each child's exit.

    A forked child closes this generator, which undoes all that it has set up.
    """
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    poller = select.poll()
    for descriptor in woken, channel.socket.fileno():
        poller.register(descriptor, select.POLLIN)
    try:
        while True:
            for pid, code in processes.reap():
                channel.send(messages.Exited(pid, code))
            ready = dict(poller.poll())
            if woken in ready:
                os.read(woken, 4096)
            if channel.socket.fileno() in ready:
                if (received := channel.read()) is None:
                    return
                yield from received
    finally:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(woken)
        os.close(wake)
        channel.close()


def _fork(channel: Channel, key: str) -> bool:
    """Forks, and tells the launcher the pid or the error. Returns True in the child."""
    try:
        pid = os.fork()
    except OSError as error:
        channel.send(messages.StartFailed(key, str(error.strerror)))
        return False
    if pid == 0:
        os.setsid()
        return True
    child = processes.Process.find(pid)  # it stays a zombie until we reap it
    channel.send(messages.ProcessStarted(key, pid, child.start if child else 0))
    return False


def _become_rank(request: messages.StartRank) -> None:
    """Gives this process a rank's signal handlers, environment, output files and CPU affinity."""
    for number in request.default_signals:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(request.spec.environment)
    for descriptor, path in enumerate(request.spec.outputs, start=1):
        isolation.redirect(descriptor, path)
    if request.spec.cpus:
        os.sched_setaffinity(0, request.spec.cpus)
