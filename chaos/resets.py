"""These functions drop a job's connections, as a firewall does. A test or the storm calls them."""

import contextlib
import ctypes
import errno
import os
import socket

import psutil
import pytest

PIDFD_GETFD = 438


def connections(jobs, ports):
    """The clients' ends, of launchers and ranks alike."""
    found = []
    for process in (process for job in jobs for process in job.processes()):
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            found += [
                (process.pid, each.fd, each.laddr.port)
                for each in sockets
                if each.status == psutil.CONN_ESTABLISHED and each.raddr.port in ports
            ]
    return sorted(found)


def drop(pid, descriptor, port):
    """Through a copy of the descriptor, so that no other connection can be hit.

    False if the descriptor is no longer that connection. OSError if its peer has closed it.
    """
    handle = os.pidfd_open(pid)
    copy = ctypes.CDLL(None, use_errno=True).syscall(PIDFD_GETFD, handle, descriptor, 0)
    os.close(handle)
    if copy < 0 and ctypes.get_errno() != errno.EBADF:
        pytest.skip("this machine does not let a process copy its children's descriptors")
    if copy < 0:
        return False
    with socket.socket(fileno=copy) as connection:
        if connection.family != socket.AF_UNIX and connection.getsockname()[1] == port:
            connection.shutdown(socket.SHUT_RDWR)
            return True
    return False
