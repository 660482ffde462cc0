"""Makes the drill's planned faults, inside the rank that is to suffer each. Imports no torch."""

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
    """The kernel cuts the file short and sends SIGXFSZ, whichever library or thread is writing.

    The handler is libc's `_exit`, so the rank ends as if by SIGKILL, and dumps no core.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGXFSZ, libc._exit)
    resource.setrlimit(resource.RLIMIT_FSIZE, (_BYTES_BEFORE_THE_KILL, _BYTES_BEFORE_THE_KILL))


def _wait_for_sigterm() -> None:
    """The drill sends it to the launcher once it has read our record."""
    launcher = launcher_client.find()
    threads.poll(lambda: launcher and launcher.shutdown, _SIGNAL_SECONDS)


def stand_still() -> NoReturn:
    """Until the drill kills this rank. So the script's last lines, which may publish, never run."""
    console.flush()
    while True:
        time.sleep(60)


class Faults:
    """Of one life, which has at most one."""

    def __init__(self, fault: Fault | None, rank: int, record_strike: Callable[[], None]) -> None:
        """`fault` is this life's, which may be for another rank."""
        self.fault, self._rank, self._record_strike = fault, rank, record_strike
        self.has_struck = self._has_raised = False

    def reach(self, kind: str, done: int | None, has_tensors: bool = False) -> None:
        """The script is at a moment of that kind."""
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
