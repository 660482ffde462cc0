"""Forks that a template makes while the job runs, so that a restart need not wait for them.

A spare stays in its template's session until it becomes a rank. The sweep knows it by that.
"""

import contextlib
import math
import os
import socket
import time

from adjourn._os.channel import Channel, Message
from adjourn._os.processes import Process

_START_SECONDS = 0.05  # for each rank on the machine: while they start, the cores are theirs


class Spares:
    def __init__(self) -> None:
        self._idle: list[tuple[Process, Channel]] = []
        self._slots: set[int] = set()
        self.due = math.inf

    def replace(self, order: Message) -> None:
        """Plan a spare for the rank that this order starts."""
        self._slots.add(order["slot"])
        ranks = int(order["environment"]["LOCAL_WORLD_SIZE"])
        self.due = time.monotonic() + ranks * _START_SECONDS

    def fork(self) -> Channel | None:
        """Make one. In the spare itself, this gives the channel on which its order will come."""
        due, self.due = self.due, math.inf
        with contextlib.suppress(OSError):  # then the restart forks for itself
            ours, theirs = socket.socketpair()
            if (pid := os.fork()) == 0:
                ours.close()
                return Channel(theirs)
            theirs.close()
            if process := Process.find(pid):
                self._idle.append((process, Channel(ours)))
                self.due = due if len(self._idle) < len(self._slots) else math.inf
        return None

    def hand_over(self, order: Message) -> Process | None:
        while self._idle:
            process, channel = self._idle.pop()
            with contextlib.closing(channel):
                if process.is_alive():
                    channel.send(**order)
                    return process
        return None

    def disown(self) -> None:
        """In a child. A spare exits when its channel closes, which our copy would prevent."""
        for _, channel in self._idle:
            channel.close()


def wait_for_order(channel: Channel) -> Message:
    with contextlib.closing(channel):
        for order in channel:
            os.setsid()
            return order
    os._exit(0)
