"""Whether the failures so far point to this machine's hardware."""

import re
import signal
import zlib
from dataclasses import dataclass, replace

from adjourn._model.cause import Cause

_STRIKES = 2
_CLEARS_SECONDS = 3600.0  # an attempt this long shows that leaving the last node out has helped
_CRASHES = {128 + number for number in (signal.SIGSEGV, signal.SIGILL, signal.SIGABRT)}
# Not a device-side assert, nor a lack of memory: both follow the data.
_DEVICE_ERRORS = re.compile(
    "uncorrectable (ECC|NVLink) error|unspecified launch failure|illegal memory access"
    "|illegal instruction|launch timed out|CUDA (error: )?unknown error|busy or unavailable"
    "|CUDA driver initialization failed|No CUDA GPUs are available|no CUDA-capable device"
)


@dataclass(frozen=True)
class Suspicion:
    strikes: int = 0
    error: int = 0  # that the last attempt has ended of, if it looks like hardware
    own_error: int = 0  # of the last strike
    excluded_for: int = 0  # an error for which a node has been left out
    is_repeated: bool = False  # the last attempt gives reason to leave this node out


def error_of(cause: Cause | None) -> int:
    """A number for the kind of error, or 0 if it does not look like hardware."""
    if cause and cause.kind == "signal" and cause.status in _CRASHES:
        return cause.status
    found = cause and cause.kind == "exception" and _DEVICE_ERRORS.search(cause.message)
    return zlib.crc32(found[0].encode()) if found else 0


def record(last: Suspicion, cause: Cause | None, is_ours: bool, seconds: float) -> Suspicion:
    """Add an attempt that has worked for `seconds`. `is_ours`: its cause arose on this node."""
    error, excluded_for = error_of(cause), 0 if seconds >= _CLEARS_SECONDS else last.excluded_for
    new = replace(last, error=error, excluded_for=excluded_for, is_repeated=False)
    if not error or error == excluded_for:  # then the program is at fault
        return new
    if not is_ours:
        return replace(new, strikes=0) if error == last.own_error else new
    strikes = last.strikes + 1
    return replace(new, strikes=strikes, own_error=error, is_repeated=strikes >= _STRIKES)
