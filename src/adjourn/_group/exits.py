"""When the interpreter ends with a group still open, or with a failure that was told already."""

import atexit
import contextlib
import os
import socket
import sys
from types import TracebackType

from adjourn._group import exceptions, process
from adjourn._group.guard import Guard
from adjourn._os import console, frames
from adjourn._os.threads import bounded, poll
from adjourn._torch import world

DOCS_PAGE = "docs/lifecycle.md"

_failed: Guard | None = None


def opened() -> None:
    global _failed
    if _failed:
        _failed.board.close()
    _failed = None
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _on_uncaught


def closed(guard: Guard) -> None:
    global _failed
    if guard.ending.cause:
        _failed = guard
    else:
        guard.board.close()
    if sys.excepthook is _on_uncaught and not process.guards and not guard.ending.cause:
        sys.excepthook = sys.__excepthook__


def _on_uncaught(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """Not an exit hook: the interpreter is whole, and so is the CUDA driver."""
    if console.is_interactive():
        return sys.__excepthook__(kind, error, trace)
    for guard in reversed(process.guards.copy()):
        error = guard.close(error) or error
        closed(guard)
    cause = exceptions.told(error)
    if cause is None:
        sys.__excepthook__(type(error), error, error.__traceback__)
    elif cause.host not in (None, socket.gethostname()) and os.environ.get("LOCAL_RANK") == "0":
        console.say(f"stopped because {cause}")  # the account is in another machine's log


def _at_exit() -> None:
    """An exit hook, so it talks to the store and to nothing else."""
    for guard in reversed(process.guards.copy()):
        if guard.for_script or guard.closing:
            continue
        with contextlib.suppress(Exception):
            warn(guard)
        if not (guard.link and guard.link.runs_script):
            guard.leave_open()
    world.never_free()
    if _failed and not _failed.link:
        with contextlib.suppress(Exception):
            _let_peers_close(_failed)


def _let_peers_close(guard: Guard) -> None:
    """The first rank to exit has torchrun signal the others, or takes the store with it."""
    board, seconds = guard.board, guard.ending.deadline.remaining()
    if guard.ending.cause and guard.ending.cause.kind != "lost":
        bounded(
            lambda: poll(lambda: board.store.add("closed", 0) >= board.count("stopped"), seconds),
            seconds,
        )


def warn(guard: Guard) -> None:
    key = f"warned/{socket.gethostname()}"
    if not guard.world_is_gone and bounded(lambda: guard.board.store.add(key, 1), 2.0) == 1:
        console.say(
            f"warning: the process group opened at {frames.location(guard.opened_at)} was never "
            f"closed. Use `with` or call close(): see {DOCS_PAGE}"
        )
