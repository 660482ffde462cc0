"""Listening sockets, opened before anyone is told where to connect."""

import errno
import ipaddress
import socket
from typing import Any

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)


def _resolve(host: str, port: int) -> Any:
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    return min(found, key=lambda entry: entry[0] != socket.AF_INET)


def listen(host: str, port: int, for_other_nodes: bool = False) -> socket.socket:
    """Listen on `host` alone, unless other nodes could not reach us there."""
    family, *_, address = _resolve(host, port)
    # Debian maps a machine's own name to 127.0.1.1, and a service's address is not ours at all.
    if not (for_other_nodes and is_loopback(str(address[0])) and not is_loopback(host)):
        try:
            return socket.create_server(address, family=family, backlog=65535)
        except OSError as error:
            if not for_other_nodes or error.errno != errno.EADDRNOTAVAIL:
                raise
    return socket.create_server(("", port), family=family, backlog=65535)


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Sends nothing."""
    family, *_, address = _resolve(host, 9)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def knock(host: str, port: int) -> None:
    """Connect and hang up. Raises OSError unless something listens there."""
    socket.create_connection((host.strip("[]"), port), timeout=2.0).close()


def accepts(host: str, port: int) -> bool:
    try:
        knock(host, port)
    except OSError:
        return False
    return True
