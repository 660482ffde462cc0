"""Checks and raises the launcher's limit on open files.

A store that reaches the limit stops accepting connections, and the job hangs.
"""

import contextlib
import os
import resource

from adjourn._launch.config import Job
from adjourn._model.cause import UsageError
from adjourn._model.program import EXECUTABLE

# The launcher and its store hold about 24, and for each rank a socket and three store clients.
_BASE, _PER_RANK, _PER_STANDBY = 32, 4, 3
_FOR_RENDEZVOUS = 16
_SUGGESTED = 4096
_HIGHEST = 1 << 20


def needed(job: Job, ranks: int) -> int:
    """Returns how many descriptors the launcher needs, beside those that it has open already."""
    per_rank = 0 if job.program.kind == EXECUTABLE else _PER_RANK
    if job.max_restarts and not job.cold:
        per_rank += _PER_STANDBY
    if job.logs.tee != "0":
        per_rank += 2
    return _BASE + (_FOR_RENDEZVOUS if job.rendezvous.max_nodes > 1 else 0) + per_rank * ranks


def _raise_to(limit: int) -> int:
    """Raises the soft limit as far towards `limit` as allowed, and returns the soft limit."""
    soft, hard = (
        _HIGHEST if each == resource.RLIM_INFINITY else each
        for each in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < min(limit, hard):
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower maximum of its own
            kept = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(limit, hard), kept))
            return min(limit, hard)
    return soft


def check(job: Job, ranks: int) -> None:
    """Makes sure that the limit suffices for this many ranks, or raises `UsageError`.

    The ranks inherit the limit, so it is raised only if the job could not run otherwise.
    """
    wanted = needed(job, ranks) + len(os.listdir("/dev/fd"))
    if (limit := _raise_to(wanted)) < wanted:
        raise UsageError(
            f"the limit on open files is {limit}, but {ranks} rank(s) need at least {wanted}. "
            f"Raise it with `ulimit -n {max(_SUGGESTED, 2 * wanted)}`, or lower --nproc-per-node."
        )


def lift() -> None:
    """Raises the limit as far as possible, since this launcher's store may serve every node.

    Call it once the keeper has started, so that the ranks do not inherit the new limit.
    """
    _raise_to(_HIGHEST)
