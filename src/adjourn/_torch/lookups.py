"""Keeping the name server out of connections to a store on this machine.

For its log messages, torch (2.9 to 2.16) asks for the name of each address that it connects to.
It asks in the IPv6 form, which /etc/hosts does not answer, and a query that gets lost costs 5 s.
After one query has failed, torch asks no more in that process. So we make the first one fail.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

import torch

from adjourn._os import network

_ERRORS_ONLY = 2
_first = threading.Lock()


class _Resolver(ctypes.Structure):
    """The head of this thread's `_res`: see resolver(3)."""

    _fields_ = (("retrans", ctypes.c_int), ("retry", ctypes.c_int))


@contextlib.contextmanager
def skipped_for(address: str) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if network.is_loopback(address) and _first.acquire(blocking=False):
            with contextlib.suppress(AttributeError, ValueError, OSError):  # another libc or torch
                _fail_quietly(undo)
        yield


def _fail_quietly(undo: contextlib.ExitStack) -> None:
    native = ctypes.CDLL(torch._C.__file__)
    level = ctypes.c_int.in_dll(native, "FLAGS_caffe2_log_level")
    native["__res_init"]()
    state = native["__res_state"]
    state.restype = ctypes.POINTER(_Resolver)
    resolver = state().contents
    undo.callback(setattr, resolver, "retry", resolver.retry)
    undo.callback(setattr, level, "value", level.value)
    resolver.retry, level.value = 0, max(level.value, _ERRORS_ONLY)
