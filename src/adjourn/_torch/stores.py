"""Connections to c10d stores."""

import ctypes
import os
import socket
from datetime import timedelta

import psutil
from torch.distributed import PrefixStore, Store, TCPStore

from adjourn._os import network


def serve(listener: socket.socket, shared: bool = False) -> Store:
    """A new, empty store on a socket that stays ours, so that its port is never free.

    If `shared`, torch uses it for any server that it is asked to open on that port.
    """
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": network.LOOPBACK, "::": "::1"}.get(host, host)
    return TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=shared,
        master_listen_fd=os.dup(listener.fileno()),
    )


def connect(host: str, port: int, timeout: timedelta = timedelta(minutes=5)) -> Store:
    host = network.LOOPBACK if host == "localhost" else host.strip("[]")
    return TCPStore(host, port, is_master=False, timeout=timeout)


def another(store: Store) -> Store:
    """The same keys over a connection of its own, since a wait blocks all users of a client."""
    try:
        return store.clone()
    except (AttributeError, NotImplementedError):
        return store
    except RuntimeError:
        if address(store):
            raise
        return store  # a store written in Python need not have `clone`


def address(store: Store) -> tuple[str, int] | None:
    """Of its server, if it is a TCPStore."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, TCPStore) else None


def is_served_here(where: tuple[str, int] | None) -> bool:
    try:
        sockets = psutil.Process().net_connections("tcp") if where else []
    except psutil.Error:  # /proc is another namespace's
        return False
    ports = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
    return where is not None and where[1] in ports


def leak(thing: object) -> None:
    """For what would block if it were freed, such as a server in a forked child."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
