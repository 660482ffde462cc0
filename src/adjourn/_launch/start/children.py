"""What the keeper and the fork server share: taking orders, starting ranks, reporting exits."""

import os
import select
import signal
from collections.abc import Generator

from adjourn._control.channel import Channel, Message
from adjourn._launch.standby import isolation
from adjourn._os import processes


def orders(channel: Channel) -> Generator[Message, None, None]:
    """The launcher's messages until it has gone. A forked child closes this to leave no trace."""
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
                channel.send("exited", pid=pid, code=code)
            ready = dict(poller.poll())
            if woken in ready:
                os.read(woken, 4096)
            if channel.socket.fileno() in ready:
                if (messages := channel.read()) is None:
                    return
                yield from messages
    finally:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(woken)
        os.close(wake)
        channel.close()


def fork(channel: Channel, order: Message) -> bool:
    """Start the process that the order asks for, and be True in it."""
    try:
        pid = os.fork()
    except OSError as error:
        channel.send("started", key=order["key"], error=error.strerror)
        return False
    if pid == 0:
        os.setsid()
        return True
    child = processes.Process.find(pid)  # it stays a zombie until we reap it
    channel.send("started", key=order["key"], pid=pid, start=child.start if child else 0)
    return False


def become_rank(order: Message) -> None:
    for number in order["signals"]:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(order["environment"])
    for descriptor, path in enumerate(order["outputs"], start=1):
        isolation.redirect(descriptor, path)
    if order["cpus"]:
        os.sched_setaffinity(0, order["cpus"])
