"""When the interpreter ends with a group still open, or with a failure that has been reported."""

import atexit
import contextlib
import os
import socket
import sys
from types import TracebackType

from adjourn._control import connections
from adjourn._group import connect, exceptions, process
from adjourn._group.guard import Guard
from adjourn._model.guard_state import BlockExit
from adjourn._model.timeouts import STORE_AFTER_FAILURE_SECONDS
from adjourn._os import console
from adjourn._torch import world

DOCS_PAGE = "docs/lifecycle.md"

_failed: Guard | None = None  # its connection stays open, for the retry vote and the exit


def opened() -> None:
    global _failed
    if _failed:
        _failed.connection.close()
    _failed = None
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _on_uncaught


def closed(guard: Guard) -> None:
    global _failed
    if guard.state.cause:
        _failed = guard
    else:
        guard.connection.close()
        if sys.excepthook is _on_uncaught and not process.guards:
            sys.excepthook = sys.__excepthook__


def _on_uncaught(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """This runs before the exit hooks, while the interpreter and the CUDA driver are whole."""
    if console.is_interactive():
        return sys.__excepthook__(kind, error, trace)
    process.swallowed_error = None
    for guard in reversed(process.guards.copy()):
        error = guard.close(error) or error
        closed(guard)
    cause = exceptions.reported_cause(error)
    if cause is None:
        sys.__excepthook__(type(error), error, error.__traceback__)
    elif cause.host not in (None, socket.gethostname()) and os.environ.get("LOCAL_RANK") == "0":
        console.say(f"stopped because {cause}")  # the full message is in another machine's log


def _at_exit() -> None:
    """An exit hook, so it talks to the store and never to a device."""
    uncaught = None if console.is_interactive() else getattr(sys, "last_value", None)
    for guard in reversed(process.guards.copy()):
        if guard.state.mode.is_implicit or guard.state.is_closing:
            continue
        _warn_of_open_group(guard)
        if not (guard.launcher and guard.launcher.runs_script):  # that closes it properly
            guard.close(uncaught, BlockExit.INTERPRETER_EXIT)
            guard.connection.close()
    world.never_free()
    connect.forget_if_closed()
    connections.wait_for_late_calls()
    if process.swallowed_error:
        console.say("warning: the retry loop was left although its last attempt had failed")
    if _failed and not _failed.launcher:
        if _failed.state.cause and _failed.state.cause.kind != "lost":
            _failed.agreement.wait_for_stopped_peers(_failed.deadline.remaining())
        _failed.connection.close()


def after_script(guard: Guard) -> None:
    """Under the launcher, once an unchanged script has succeeded and its group is closed."""
    connect.forget_if_closed()
    guard.agreement.stay_for_scripts_store()
    if connections.has_stalled() or not guard.watchdog.has_stopped():
        # Our threads may be waiting for a launcher that is stopped, and must end before we do.
        with contextlib.suppress(connections.StoreError):  # then they have their answer too
            guard.connection.log_while_running.outcome()
        guard.watchdog.close(STORE_AFTER_FAILURE_SECONDS)
        connections.wait_for_late_calls()


def _warn_of_open_group(guard: Guard) -> None:
    if not guard.groups.world_is_gone and guard.connection.is_first_on_host("warned"):
        console.say(
            f"warning: the process group opened at {guard.status_source.opened_at} was never "
            f"closed. Use `with` or call close(): see {DOCS_PAGE}"
        )
