"""Telling, from their witnesses, which other launchers have gone."""

import selectors
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import cast

from adjourn._launch.nodes import witness
from adjourn._model.timeouts import KEEP_ALIVE_SECONDS
from adjourn._os import clock
from adjourn._os.threads import poll

ASK_SECONDS = 1.5
_LOOK_SECONDS = 0.25


def wait_while_alive(ready: Callable[[], object], where: tuple[str, int], silence: float) -> bool:
    """Wait for something that one node has to do. False if it goes, or falls silent, first."""
    heard = clock.now()
    while not poll(ready, _LOOK_SECONDS, 0.01):
        if (answer := witness.ask(*where, ASK_SECONDS)) in (witness.RUNNING, witness.STOPPED):
            heard = clock.now()
        elif answer == witness.REFUSED or clock.now() > heard + silence:
            return bool(ready())
    return True


def _is_open(connection: socket.socket) -> bool:
    try:
        return bool(connection.recv(16))
    except OSError:
        return False


def deaths(witnesses: Mapping[int, tuple[str, int]], is_over: Callable[[], bool]) -> Iterator[int]:
    """The nodes whose launchers die, as they do. This holds a connection to each witness.

    The end of one proves nothing, since a firewall may have reset it. Neither does a refusal at a
    port that has never been reached. A death is the one followed by the other.
    """
    missing, reached = set(witnesses), set()
    with selectors.DefaultSelector() as selector:

        def hang_up(key: selectors.SelectorKey) -> None:
            cast(socket.socket, selector.unregister(key.fileobj).fileobj).close()
            missing.add(key.data)

        renewed = clock.now()
        try:
            while not is_over():
                for node in sorted(missing):
                    missing.remove(node)
                    try:
                        connection = witness.connect(*witnesses[node], ASK_SECONDS)
                    except OSError as error:
                        if isinstance(error, ConnectionRefusedError) and node in reached:
                            yield node
                        elif isinstance(error, ConnectionResetError):  # it is dying just now
                            missing.add(node)
                    else:
                        reached.add(node)
                        selector.register(connection, selectors.EVENT_READ, node)
                for key, _ in selector.select(_LOOK_SECONDS):
                    if not _is_open(cast(socket.socket, key.fileobj)):
                        hang_up(key)
                if clock.now() > renewed + KEEP_ALIVE_SECONDS:  # firewalls forget idle connections
                    for key in list(selector.get_map().values()):
                        hang_up(key)
                    missing, renewed = set(witnesses), clock.now()
        finally:
            for key in list(selector.get_map().values()):
                hang_up(key)
