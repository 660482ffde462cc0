"""The fork-and-reap loop of the keeper and the fork server."""

import os
import select
import signal
from collections.abc import Generator

from adjourn._control import messages
from adjourn._control.channel import Channel
from adjourn._launch.standby import isolation
from adjourn._model.codec import Message
from adjourn._os import processes


def requests(channel: Channel) -> Generator[Message, None, None]:
    """The launcher's messages until it has gone. Meanwhile, it is told of each child's exit.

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


def fork(channel: Channel, key: str) -> bool:
    """Fork, and tell the launcher. Gives True in the child."""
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


def become_rank(request: messages.StartRank) -> None:
    for number in request.default_signals:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(request.spec.environment)
    for descriptor, path in enumerate(request.spec.outputs, start=1):
        isolation.redirect(descriptor, path)
    if request.spec.cpus:
        os.sched_setaffinity(0, request.spec.cpus)
