"""`Cause`, the record of why an attempt ended, and the exceptions that adjourn raises.

The launcher and the ranks both build causes, and send them to each other as JSON.
"""

import os
import signal
from dataclasses import dataclass

from adjourn._model import rank_sets


@dataclass(frozen=True)
class Cause:
    """The first thing that went wrong in an attempt.

    `kind` is one of exception, exit, signal, left, mismatch, stall, lost, interrupt, repeat and
    unsaved. `ranks` are those at fault, `location` is `file.py:LINE`, `status` is what the launcher
    exits with, and `detail` holds a traceback or a list of where the ranks were.
    """

    kind: str
    ranks: tuple[int, ...]
    message: str
    location: str | None = None
    host: str | None = None
    pid: int | None = None
    status: int = 1
    detail: str = ""

    @property
    def exit_code(self) -> int:
        """`status` as a process can exit with it: only its low byte, and never 0."""
        return self.status % 256 or 1

    @property
    def headline(self) -> str:
        """The first line of the failure message, which says who failed and where."""
        who = rank_sets.name(self.ranks)
        if self.host and len(self.ranks) == 1:
            who += f" (host {self.host}, pid {self.pid})" if self.pid else f" (host {self.host})"
        at = f" at {self.location}" if self.location else ""
        if self.kind == "exception":
            return f"{who} failed{at}"
        if self.kind in ("exit", "signal") or (self.kind == "interrupt" and self.ranks):
            return f"{who} {self.message}{at}"
        if self.kind == "left":
            return f"{who} finished{at} {self.message}"
        return self.message

    def __str__(self) -> str:
        return f"{self.headline}: {self.message}" if self.kind == "exception" else self.headline


class AdjournError(RuntimeError):
    """The base of every error that adjourn raises."""

    __module__ = "adjourn"


class PeerFailed(AdjournError):
    """This rank was stopped because of `cause`, which arose elsewhere."""

    __module__ = "adjourn"

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


class UsageError(AdjournError):
    """A command line that cannot be run. The command prints one line and exits with status 2."""


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def interrupt_status(number: int) -> int:
    """Returns the exit status for a job that this signal has stopped.

    SIGUSR1 is how schedulers announce pre-emption, so it counts as SIGTERM.
    """
    return 128 + (signal.SIGTERM if number == signal.SIGUSR1 else number)


def interrupted(number: int, rank: int | None = None) -> Cause:
    """Returns the cause for a signal that asked `rank`, or with no rank the launcher, to stop."""
    message = f"interrupted by {signal_name(number)}"
    if rank is None:
        return Cause("interrupt", (), message, status=interrupt_status(number))
    return Cause("interrupt", (rank,), f"was {message}", status=interrupt_status(number))


def unsaved(message: str, after: Cause) -> Cause:
    """Returns the cause for a failed last save, in a job that was ending because of `after`.

    After an interrupt the status changes, so that a scheduler does not see a clean pre-emption.
    """
    status = os.EX_IOERR if after.kind == "interrupt" else after.status
    detail = "The next job resumes from what that folder held before."
    return Cause("unsaved", (), message, status=status, detail=detail)


def died(rank: int, code: int, host: str, pid: int) -> Cause:
    """Returns the cause for a rank that ended with `code`, which is negative for a signal."""
    if code < 0:
        message = f"was killed by {signal_name(-code)}"
        return Cause("signal", (rank,), message, None, host, pid, 128 - code)
    return Cause("exit", (rank,), f"exited with status {code}", None, host, pid, code)
