"""Telling, from their responders, which other launchers have gone."""

import selectors
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from adjourn._launch.nodes import responder
from adjourn._model.timeouts import KEEP_ALIVE_SECONDS
from adjourn._os import clock, sync
from adjourn._os.threads import Task, poll

K = TypeVar("K")

ASK_SECONDS = 1.5
_LOOK_SECONDS = 0.25


def ask_all(
    asks: Mapping[K, Callable[[], bytes]],
    seconds: float,
    are_enough: Callable[[dict[K, bytes]], object] = lambda _: False,
) -> dict[K, bytes]:
    """Ask several responders at once. One that has not answered by the end has said nothing."""
    tasks = {key: Task(ask, or_inline=True) for key, ask in asks.items()}

    def answers() -> dict[K, bytes]:
        return {key: task.result(0) if task.wait(0) else b"" for key, task in tasks.items()}

    def is_done() -> object:
        return all(task.wait(0) for task in tasks.values()) or are_enough(answers())

    poll(is_done, seconds, 0.005)
    return answers()


def wait_while_alive(ready: Callable[[], object], where: tuple[str, int], silence: float) -> bool:
    """Wait for something that one node has to do. False if it goes, or falls silent, first."""
    heard = clock.now()
    while not poll(ready, _LOOK_SECONDS, 0.01):
        if (answer := responder.ask(*where, ASK_SECONDS)) in (responder.RUNNING, responder.STOPPED):
            heard = clock.now()
        elif answer == responder.REFUSED or clock.now() > heard + silence:
            return bool(ready())
    return True


def _is_open(connection: socket.socket) -> bool:
    try:
        return bool(connection.recv(16))
    except OSError:
        return False


def _hold(where: tuple[str, int]) -> socket.socket:
    connection = responder.connect(*where, ASK_SECONDS)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):  # firewalls forget idle connections
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, int(KEEP_ALIVE_SECONDS))
    return connection


def deaths(responders: Mapping[int, tuple[str, int]], is_over: Callable[[], bool]) -> Iterator[int]:
    """The nodes whose launchers die, as they do. This holds a connection to each responder.

    The end of one proves nothing, since a firewall may have reset it. Neither does a refusal at a
    port that has never been reached. A death is the one followed by the other.
    """
    held: dict[int, socket.socket] = {}
    ended: set[int] = set()
    with selectors.DefaultSelector() as selector:
        try:
            untried = set(responders)
            while not is_over():
                for node in sorted(untried | ended):
                    try:
                        held[node] = _hold(responders[node])
                    except OSError as error:
                        if not (isinstance(error, ConnectionRefusedError) and node in ended):
                            continue
                        yield node
                    else:
                        selector.register(held[node], selectors.EVENT_READ, node)
                    ended.discard(node)
                untried.clear()
                for key, _ in selector.select(0.02 if ended else _LOOK_SECONDS):
                    if not _is_open(held[key.data]):
                        selector.unregister(key.fileobj)
                        held.pop(key.data).close()
                        ended.add(key.data)
                sync.sleep(0.005)  # a proxy may accept each connection, and end it at once
        finally:
            for connection in held.values():
                connection.close()
