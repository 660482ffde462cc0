"""Ends a rank: it reports the error, runs the program's own clean-up, and closes the groups.

All of this runs on the rank's main thread. How we learn that the program has ended depends on who
started it.

- If the launcher did, our code is beneath the script, and calls `exit_rank` when the script ends.
- If a wrapper or another launcher did, we learn of it from `sys.excepthook` and from an exit hook.
  A process behind a wrapper has its failure printed at once. It ends the attempt only through the
  wrapper's exit status, since the wrapper may get over the failure.

A rank whose main thread is stuck never gets here, and `deadline.py` ends it instead. This module
imports torch only once a group has been opened.
"""

import atexit
import contextlib
import gc
import inspect
import os
import socket
import sys
import traceback
from collections.abc import Callable, Collection
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from adjourn._control import connections, messages
from adjourn._group import async_raise, events, exceptions, process, saves
from adjourn._group.launcher_client import LauncherClient
from adjourn._model.guard_state import BlockExit
from adjourn._model.log_entries import Outcome
from adjourn._model.timeouts import STORE_AFTER_FAILURE_SECONDS
from adjourn._os import console, debug, files, frames, internals, source_code, threads
from adjourn._torch import patch, preload

if TYPE_CHECKING:
    from adjourn._group.guard import Guard

DOCS_PAGE = "docs/lifecycle.md"

_failed: "Guard | None" = None  # its connection stays open, for the retry vote and the exit
_is_hooked_early = False
# These are for a process that has taken a rank's place behind a wrapper.
_wrapped: LauncherClient | None = None
_last_exit: SystemExit | None = None  # that `sys.exit` has raised, if it is a failure
_until_exit = contextlib.ExitStack()


# A script that the launcher runs.


@async_raise.protected
def exit_rank(launcher: LauncherClient, error: BaseException | None) -> NoReturn:
    """Ends the process, after its script has returned or has raised `error`."""
    launcher.script_is_over.set()
    events.closing(None)
    if not exceptions.is_failure(error):
        error = process.swallowed_error or error
    process.swallowed_error = None
    if launcher.exits_quickly or launcher.cause or exceptions.is_failure(error):
        preload.skip_operator_cleanup()
    if not exceptions.is_failure(error):
        _run_programs_clean_up()
        error = _close_groups(None, implicit_too=True)
        if error is None and (guard := process.last_script_guard):
            _finish_after_success(guard)
        if error is None and launcher.cause is None:
            _exit_cleanly(launcher)
    try:
        _clean_up_after_failure(launcher, error)
    finally:
        os._exit(launcher.cause.exit_code if launcher.cause else 1)


def _exit_cleanly(launcher: LauncherClient) -> NoReturn:
    if launcher.shutdown:  # the script has stopped early, so `keep()` must save its state
        events.ending(events.RankEnding(None))
    launcher.send(messages.ClosedCleanly())
    if launcher.exits_quickly:
        files.close_unclosed()
        console.flush()
        os._exit(0)
    gc.unfreeze()  # or what the fork server imported would never be finalised
    sys.exit(0)


def _clean_up_after_failure(launcher: LauncherClient, error: BaseException | None) -> None:
    """Does by hand what matters of interpreter shutdown, which would take most of a restart."""
    launcher.send(messages.CleaningUp())
    if error is not None:
        error = _close_groups(error, implicit_too=False) or error
        try:
            _fail_attempt(launcher, error)
        except BaseException:  # from one of the script's signal handlers, such as an alarm's
            on_error = threads.warn("reporting a failure", "only the exit status is known")
            threads.call_reporting(lambda: _fail_attempt(launcher, error), on_error)
        try:
            _call_scripts_excepthook(error)
        except Exception:  # the script's exit hooks must still run
            debug.log("the script's excepthook raised", exc_info=True)
    _run_programs_clean_up()
    saves.wait_for_other_threads()
    _close_groups(error, implicit_too=True)
    events.ending(events.RankEnding(None, launcher.cause, error))
    if exceptions.own(error):  # under torchrun, its peers die of SIGTERM and run no destructors
        _run_destructors()
    _close_files(error, [launcher.stack_descriptor])
    console.flush()


def _run_programs_clean_up() -> None:
    """Joins the script's threads and runs its exit hooks, while they can still use the group."""
    with contextlib.suppress(KeyboardInterrupt, exceptions.Terminated):  # it only ends the wait
        internals.join_threads()
    internals.run_exit_hooks()


def _close_groups(error: BaseException | None, implicit_too: bool) -> BaseException | None:
    """Closes the open groups, innermost first, and returns the error that is left."""
    for guard in reversed(process.guards.copy()):
        if implicit_too or not guard.state.mode.is_implicit:
            error = guard.close(error) or error
    return error


def _fail_attempt(launcher: LauncherClient, error: BaseException) -> None:
    """Tells the launcher the cause behind `error`, which may be another rank's failure."""
    guard = process.last_script_guard
    cause = exceptions.reported_cause(error)
    if cause is None and guard is not None:
        if not guard.state.is_closing:
            guard.activity.close()
            guard.agreement.propose_error(error)
        cause = guard.state.cause or guard.agreement.explain(error)
    elif cause is None:
        cause = exceptions.describe(error, launcher.config.rank)
    if cause is not None and launcher.cause is None:
        launcher.fail(cause)


def _call_scripts_excepthook(error: BaseException) -> None:
    """Calls a hook that the script has set. Python's and torch's would only repeat our message."""
    wants_hook = isinstance(error, Exception) and not exceptions.is_secondary(error)
    hook_file = getattr(getattr(sys.excepthook, "__code__", None), "co_filename", __file__)
    if wants_hook and not hook_file.startswith(frames.PACKAGE):
        if not hook_file.endswith("distributed_c10d.py"):
            sys.excepthook(type(error), error, error.__traceback__)


def _run_destructors() -> None:
    """Runs the destructors of the user's own classes, which often remove temporary files."""
    if not any(b"__del__" in text for text in source_code.texts.values()):
        return
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if _has_users_destructor(kind)}
    for each in [each for each in objects if type(each) in kinds]:
        try:
            each.__del__()
        except Exception:  # Python ignores these too
            debug.log("a destructor raised", exc_info=True)


def _has_users_destructor(kind: type) -> bool:
    code = getattr(inspect.getattr_static(kind, "__del__", None), "__code__", None)
    return code is not None and code.co_filename in source_code.texts


def _close_files(error: BaseException | None, ours: Collection[int]) -> None:
    """Flushes and closes the files that the script has left open.

    A search of all objects would take a third of a restart, so it is made only if some file is open
    for writing.
    """
    if files.has_open_for_writing(apart_from=[0, 1, 2, *ours]):
        return files.close_unclosed()
    # There may still be a second wrapper around stdout, or one around a socket.
    trace = traceback.walk_tb(error.__traceback__ if error else None)
    namespaces = [vars(sys.modules["__main__"]), *(frame.f_locals for frame, _ in trace)]
    files.close_unclosed([value for names in namespaces for value in list(names.values())])


def _finish_after_success(guard: "Guard") -> None:
    """Ends our traffic with the store, once an unchanged script's group has closed cleanly."""
    from adjourn._group import connect

    connect.forget_if_closed()
    guard.agreement.stay_for_scripts_store()
    if connections.has_stalled() or not guard.watchdog.has_stopped():
        # Our threads may be waiting for a launcher that is stopped, and must end before we do.
        with contextlib.suppress(connections.StoreError):  # then they have their answer too
            guard.connection.log_while_running.outcome()
        guard.watchdog.close(STORE_AFTER_FAILURE_SECONDS)
        connections.wait_for_late_calls()


# A program that something else runs.


def hook_early() -> None:
    """Registers the exit hook as torch is imported, in a process below a rank.

    Exit hooks run in reverse order, so those of the program can then still use its group.
    """
    global _is_hooked_early
    if not _is_hooked_early:
        _is_hooked_early = True
        atexit.register(_at_exit)


def watch_wrapped(launcher: LauncherClient) -> None:
    """Watches for the end of a process that has just taken a rank's place behind a wrapper."""
    import multiprocessing

    global _wrapped
    _wrapped = launcher
    _until_exit.enter_context(async_raise.installed())
    _until_exit.enter_context(patch.wrapped(sys, "exit", _record_exit))
    hook_early()
    _hook_uncaught_errors()
    if multiprocessing.parent_process():  # which catches every exception of its target
        from multiprocessing.util import Finalize  # its import registers an exit hook

        Finalize(None, lambda: _report_wrapped(sys.exc_info()[1]), exitpriority=0)


def on_group_opened() -> None:
    """Installs the hooks, as `process_group()` or `attempts()` opens a group."""
    global _failed
    if _failed:
        _failed.connection.close()
    _failed = None
    if not _is_hooked_early:
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)
    _hook_uncaught_errors()


def on_group_closed(guard: "Guard") -> None:
    """Removes the excepthook, unless the program may still die of this group's failure."""
    global _failed
    if guard.state.cause:
        _failed = guard
    else:
        guard.connection.close()
        if sys.excepthook is _on_uncaught and not (process.guards or _wrapped):
            sys.excepthook = sys.__excepthook__


def _hook_uncaught_errors() -> None:
    if sys.excepthook is sys.__excepthook__:  # the program's own hook is left alone
        sys.excepthook = _on_uncaught


def _record_exit(original: Callable[..., Any], *args: Any) -> None:
    """Wraps `sys.exit`, since Python shows a `SystemExit` to no hook."""
    global _last_exit
    try:
        original(*args)
    except SystemExit as error:
        _last_exit = error if exceptions.is_failure(error) else None
        raise


def _has_ended_program(error: BaseException) -> bool:
    """Returns whether nothing caught `error`: the last frame that it reached went no further."""
    if (trace := error.__traceback__) is None:
        return False
    # Python 3.10 adds frames to the error's traceback only when a handler sees it.
    is_unseen = trace.tb_frame.f_code is _record_exit.__code__
    return is_unseen or trace.tb_frame.f_lasti == trace.tb_lasti


@async_raise.protected
def _on_uncaught(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """Prints an error unless its cause has been printed, so that a failure is shown only once.

    This runs before the exit hooks, while the interpreter and the CUDA driver are still whole.
    """
    if console.is_interactive():
        return sys.__excepthook__(kind, error, trace)
    if _wrapped and process.last_script_guard:
        return None if _report_wrapped(error) else sys.__excepthook__(kind, error, trace)
    process.swallowed_error = None
    for guard in reversed(process.guards.copy()):
        error = guard.close(error) or error
        on_group_closed(guard)
    cause = exceptions.reported_cause(error)
    if cause is None:
        sys.__excepthook__(type(error), error, error.__traceback__)
    elif cause.host not in (None, socket.gethostname()) and os.environ.get("LOCAL_RANK") == "0":
        console.say(f"stopped because {cause}")  # the full message is in another machine's log


@async_raise.protected
def _report_wrapped(error: BaseException | None) -> bool:
    """Has the launcher print a wrapped program's failure. Returns False if it cannot."""
    guard = process.last_script_guard
    if not (_wrapped and guard and error and exceptions.is_failure(error)):
        return False
    _wrapped.script_is_over.set()
    guard.status_source.uncaught = error
    if _wrapped.cause or guard.state.cause or exceptions.reported_cause(error):
        return True
    log = guard.connection.log.with_timeout(STORE_AFTER_FAILURE_SECONDS)
    try:
        if log.first_failure() is None and (cause := guard.agreement.explain(error)):
            if log.first_failure(cause) == cause and log.store.claim("printing"):
                _wrapped.send(Outcome(cause, guard.rank, generation=log.generation))
    except connections.StoreError:
        return False
    return True


@async_raise.protected
def _at_exit() -> None:
    """Closes what is still open. It is an exit hook, so it talks to the store but to no device."""
    if exceptions.has_used_library:
        _close_library_groups()
    if _wrapped and (guard := process.last_script_guard):
        _close_wrapped_group(_wrapped, guard)


def _close_library_groups() -> None:
    from adjourn._group import connect
    from adjourn._torch import world

    uncaught = None if console.is_interactive() else getattr(sys, "last_value", None)
    for guard in reversed(process.guards.copy()):
        if guard.state.mode.is_implicit or guard.state.is_closing:
            continue
        if not guard.groups.world_is_gone and guard.connection.is_first_on_host("warned"):
            console.say(
                f"warning: the process group opened at {guard.status_source.opened_at} was never "
                f"closed. Use `with` or call close(): see {DOCS_PAGE}"
            )
        if not (guard.launcher and guard.launcher.runs_script):  # or `exit_rank` closes it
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


def _close_wrapped_group(launcher: LauncherClient, guard: "Guard") -> None:
    from adjourn._torch import world

    launcher.script_is_over.set()
    launcher.send(messages.CleaningUp())
    if guard.status_source.uncaught is None and not console.is_interactive():
        # The program has its own excepthook, or has called `sys.exit`.
        errors = filter(None, [_last_exit, getattr(sys, "last_value", None)])
        _report_wrapped(next(filter(_has_ended_program, errors), None))
    guard.close(None, BlockExit.INTERPRETER_EXIT)
    world.never_free()
    if not (guard.status_source.uncaught or guard.state.cause):
        _finish_after_success(guard)
    guard.connection.close()
