"""Makes the drill's planned faults, inside the rank that is to suffer each. It imports no torch."""

import ctypes
import os
import resource
import signal
import time
from collections.abc import Callable
from typing import NoReturn

from adjourn._group import launcher_client
from adjourn._os import console, threads
from adjourn._probe import records
from adjourn._probe.records import Fault

_BYTES_BEFORE_THE_KILL = 256
_SIGNAL_SECONDS = 10.0


class PlannedFault(RuntimeError):
    """The exception that `adjourn drill` raises in a step."""


def _kill() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def _die_in_the_next_write() -> None:
    """Makes this process die in the middle of its next write to a file, by a limit on file sizes.

    The kernel cuts the file short and sends SIGXFSZ, whichever library or thread is writing. The
    handler is libc's `_exit`, so the rank ends as if by SIGKILL, and dumps no core.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGXFSZ, libc._exit)
    resource.setrlimit(resource.RLIMIT_FSIZE, (_BYTES_BEFORE_THE_KILL, _BYTES_BEFORE_THE_KILL))


def _wait_for_sigterm() -> None:
    """Waits for the pre-emption. The drill signals the launcher once it has read our `Strike`."""
    launcher = launcher_client.find()
    threads.poll(lambda: launcher and launcher.shutdown, _SIGNAL_SECONDS)


def stand_still() -> NoReturn:
    """Sleeps until the drill kills this rank, so that the script never goes on to publish."""
    console.flush()
    while True:
        time.sleep(60)


class Faults:
    """Makes the planned fault of one life, which has at most one."""

    def __init__(self, fault: Fault | None, rank: int, record_strike: Callable[[], None]) -> None:
        """`fault` is this life's, which may be for another rank."""
        self.fault, self._rank, self._record_strike = fault, rank, record_strike
        self.has_struck = self._has_raised = False

    def reach(self, kind: str, done: int | None, has_tensors: bool = False) -> None:
        """Makes the fault if it is due for this rank at a moment of this kind.

        `done` is the number of complete steps, or None before this life's first update.
        """
        if self._has_raised and kind == records.FORWARD:
            _kill()  # the script has caught the exception, and the other faults need a restart
        fault = self.fault
        if self.has_struck or not fault or (fault.kind, fault.rank) != (kind, self._rank):
            return
        is_due = fault.is_at_once if done is None else done >= fault.done
        if not is_due or (fault.needs_tensors and not has_tensors):
            return
        self.has_struck = True
        self._record_strike()
        if kind == records.EXCEPTION:
            self._has_raised = True
            raise PlannedFault("adjourn drill has raised this on purpose")
        if kind == records.SAVE:
            _die_in_the_next_write()
        elif kind == records.PREEMPTION:
            _wait_for_sigterm()
        else:
            _kill()
