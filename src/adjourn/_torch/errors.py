"""Recognises torch's errors by their text, since most of them are a plain RuntimeError.

`contract.ERRORS` lists the texts, so that a test finds them in each version. This module does not
import torch.
"""

import re

_BROKEN = re.compile(
    r"gloo.*(Connection (closed|reset) by peer|Connection refused|Read error|Broken pipe"
    r"|[Ss]ocket (unexpectedly )?closed|writev? )|Application timeout caused pair closure"
    r"|NCCL communicator was aborted|ncclRemoteError|remote process exited|^NCCL operation failed$",
    re.DOTALL,
)
_STORE_TIMEOUT = re.compile("wait timeout after")
_TIMEOUT = re.compile(f"Timed out waiting|Operation timed out|{_STORE_TIMEOUT.pattern}")
_NO_GROUP = re.compile(
    "Default process group has not been initialized|Process group cannot be None"
    "|Invalid process group specified|is not registered, please create group"
    "|is not initialized in the world group map|Could not resolve the process group"
)


def _matches(pattern: re.Pattern[str], error: BaseException) -> bool:
    text = error.args[0] if error.args else None
    return isinstance(text, str) and pattern.search(text[:4000]) is not None


def is_broken_connection(error: BaseException) -> bool:
    """Whether a peer, or our own abort, closed a connection under a collective."""
    return isinstance(error, RuntimeError) and _matches(_BROKEN, error)


def is_timeout(error: BaseException) -> bool:
    """Whether a collective, or a wait for a key in the store, has timed out."""
    return isinstance(error, RuntimeError) and _matches(_TIMEOUT, error)


def is_store_timeout(error: BaseException) -> bool:
    return _matches(_STORE_TIMEOUT, error)


def is_missing_group(error: BaseException) -> bool:
    """Whether torch has refused a call because its group was destroyed, or never made."""
    return _matches(_NO_GROUP, error)
