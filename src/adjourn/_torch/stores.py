"""Serves c10d stores and connects to them, for the launcher and for ranks."""

import ctypes
import os
import socket
from datetime import timedelta

import psutil
from torch.distributed import PrefixStore, Store, TCPStore

from adjourn._os import network


def serve(listener: socket.socket, shared: bool = False) -> Store:
    """Serves a new, empty store on a copy of the socket. The caller's keeps the port reserved.

    If `shared`, torch uses this store for any server that it is asked to open on that port.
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
    """Returns a client of the same keys with its own connection, or else the store itself.

    A wait blocks all other users of the same client.
    """
    try:
        return store.clone()
    except (AttributeError, NotImplementedError):
        return store
    except RuntimeError:
        if address(store):
            raise
        return store  # a store written in Python need not have `clone`


def address(store: Store) -> tuple[str, int] | None:
    """Returns the host and port of the store's server, or None if it is not a TCPStore."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, TCPStore) else None


def is_served_here(where: tuple[str, int] | None) -> bool:
    """Whether this process listens on the port of that address."""
    try:
        sockets = psutil.Process().net_connections("tcp") if where else []
    except psutil.Error:  # /proc is another namespace's
        return False
    ports = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
    return where is not None and where[1] in ports


def leak(thing: object) -> None:
    """Makes sure that the object is never freed.

    This is for one whose destructor would block, such as a store's server in a forked child.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
