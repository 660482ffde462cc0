"""Opens listening sockets, and answers questions about addresses and TCP connections.

Launchers and ranks both use it. A server's socket is opened before anyone is told where to connect,
so that no other process can take the port in between.
"""

import errno
import ipaddress
import os
import random
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

LOOPBACK = "127.0.0.1"
_BACKLOG = 65535


def is_loopback_address(host: str) -> bool:
    """Whether `host` is a numeric loopback address. No name is, not even `localhost`."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    return host == "localhost" or is_loopback_address(host)


def loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)


def _resolve(host: str, port: int) -> Any:
    """Returns one entry of `getaddrinfo` for the host, an IPv4 one if there is any."""
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    return min(found, key=lambda entry: entry[0] != socket.AF_INET)


def is_not_ours(error: OSError) -> bool:
    """Whether an error from `listen` means that the name is unknown, or is another machine's."""
    elsewhere = errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT
    return isinstance(error, socket.gaierror) or error.errno in elsewhere


def listen(host: str, port: int, for_other_nodes: bool = False) -> socket.socket:
    """Listens on `host` alone, or on every interface if other nodes could not reach us there.

    They could not if it is a name for loopback: Debian maps a machine's own name to 127.0.1.1, and
    TorchX gives node 0 `localhost`. Nor can we bind a service's address, or a name that Kubernetes
    has not published yet.
    """
    try:
        family, *_, address = _resolve(host, port)
        if not (for_other_nodes and is_loopback(address[0]) and not is_loopback_address(host)):
            return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        if not (for_other_nodes and is_not_ours(error)) or is_loopback_address(host):
            raise
    if socket.has_dualstack_ipv6() and is_ours("::1"):  # containers often turn IPv6 off
        return socket.create_server(
            ("", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
        )
    return socket.create_server(("", port), backlog=_BACKLOG)


def listen_within(host: str, ports: Sequence[int], for_other_nodes: bool = False) -> socket.socket:
    """Listens as `listen` does, on a free port from the first to the last of `ports`, or on any."""
    if not ports:
        return listen(host, 0, for_other_nodes)
    count = ports[-1] - ports[0] + 1
    start = random.SystemRandom().randrange(count)  # the script's own generator is left alone
    for offset in range(count):
        try:
            return listen(host, ports[0] + (start + offset) % count, for_other_nodes)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, f"all of --ports={ports[0]}-{ports[-1]} are in use")


def is_ours(host: str) -> bool:
    """Whether `host` resolves, by now, to an address of this machine."""
    try:
        listen(host, 0).close()
    except OSError:
        return False
    return True


def is_on_every_interface(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_unspecified


def address_towards(host: str) -> str:
    """Returns this machine's address on the route to `host`. It sends nothing."""
    family, *_, address = _resolve(host, 9)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def address_of(interface: str) -> str:
    """Returns an address of that interface, an IPv4 one if there is any, or else an empty text."""
    found = sorted(psutil.net_if_addrs().get(interface, ()), key=lambda each: each.family)
    usable = (each.address for each in found if each.family in (socket.AF_INET, socket.AF_INET6))
    return next((address for address in usable if "%" not in address), "")  # not link-local


def knock(host: str, port: int) -> None:
    """Connects and hangs up. Raises OSError unless something listens there."""
    socket.create_connection((host.strip("[]"), port), timeout=2.0).close()


def accepts(host: str, port: int) -> bool:
    """Whether something listens at this address. It may block for some seconds."""
    try:
        knock(host, port)
    except OSError:
        return False
    return True


def is_sending(apart_from_port: int | None) -> bool:
    """Whether a TCP socket of this process holds data that its peer has not acknowledged."""
    busy = set()
    try:
        for table in Path("/proc/self/net").glob("tcp*"):
            for fields in map(str.split, table.read_text().splitlines()[1:]):
                ports = [int(address.rpartition(":")[2], 16) for address in fields[1:3]]
                if int(fields[4].partition(":")[0], 16) and apart_from_port not in ports:
                    busy.add(f"socket:[{fields[9]}]")
        links = map(os.path.realpath, Path("/proc/self/fd").iterdir())
        return bool(busy) and not busy.isdisjoint(map(os.path.basename, links))
    except OSError:  # we cannot tell
        return True
