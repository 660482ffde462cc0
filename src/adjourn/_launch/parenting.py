"""What the keeper and the templates share: taking orders, starting ranks, reporting exits."""

import contextlib
import math
import os
import select
import signal
import time
from collections.abc import Callable, Generator

from adjourn._os import processes
from adjourn._os.channel import Channel, Message

IDLE: Message = {"type": "idle"}


def orders(
    channel: Channel, due: Callable[[], float] = lambda: math.inf
) -> Generator[Message, None, None]:
    """The launcher's messages until it has gone, and IDLE when none has come by `due`.

    A forked child closes this to leave no trace.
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
                channel.send("exited", pid=pid, code=code)
            seconds = max(due() - time.monotonic(), 0)
            ready = dict(poller.poll(None if seconds == math.inf else seconds * 1000))
            if not ready:
                yield IDLE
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
    take_place(order["environment"], order["outputs"])


def take_place(environment: dict[str, str], outputs: list[str]) -> None:
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, start=1):
        if path:
            with contextlib.suppress(
                OSError
            ):  # with a full disk, the console is better than nothing
                file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                os.dup2(file, descriptor)
                os.close(file)
