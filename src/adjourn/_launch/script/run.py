"""A rank from its start to its exit, around the user's program."""

import contextlib
import gc
import os
import sys
import types
from collections.abc import Collection
from typing import NoReturn

from adjourn._control import messages
from adjourn._control.variables import STANDBY_VARIABLE, StandbyConfig
from adjourn._group import async_raise, events, exceptions, launcher_client, process, saves
from adjourn._group.launcher_client import LauncherClient
from adjourn._launch.script import finalize, patched_init
from adjourn._launch.script import program as programs
from adjourn._launch.standby import api as standby_api
from adjourn._launch.standby import pause_point
from adjourn._launch.standby.import_watcher import Imports
from adjourn._launch.standby.main import Standby
from adjourn._model import codec
from adjourn._model.program import Program
from adjourn._os import console, debug, files, frames, internals, threads
from adjourn._torch import preload


def _wind_down() -> None:
    """The script's threads and exit hooks may still use the group, so they go before it does."""
    with contextlib.suppress(KeyboardInterrupt, exceptions.Terminated):  # it only ends the wait
        internals.join_threads()
    internals.run_exit_hooks()


def _close_groups(error: BaseException | None, scripts_too: bool) -> BaseException | None:
    for guard in reversed(process.guards.copy()):
        if scripts_too or not guard.state.mode.is_implicit:
            error = guard.close(error) or error
    return error


def _report(launcher: LauncherClient, error: BaseException) -> None:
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


def _call_excepthook(error: BaseException) -> None:
    """Only the script's own: the launcher prints the traceback."""
    wants_hook = isinstance(error, Exception) and not exceptions.is_secondary(error)
    hook_file = getattr(getattr(sys.excepthook, "__code__", None), "co_filename", __file__)
    if wants_hook and not hook_file.startswith(frames.PACKAGE):
        if not hook_file.endswith("distributed_c10d.py"):  # that one would only print it again
            sys.excepthook(type(error), error, error.__traceback__)


@async_raise.protected
def _exit(launcher: LauncherClient, error: BaseException | None) -> NoReturn:
    launcher.script_is_over.set()
    events.closing(None)
    if not exceptions.is_failure(error):
        error = process.swallowed_error or error
    process.swallowed_error = None
    if launcher.exits_quickly or launcher.cause or exceptions.is_failure(error):
        preload.skip_operator_cleanup()
    if not exceptions.is_failure(error):
        _wind_down()
        error = _close_groups(None, scripts_too=True)
        if error is None and (guard := process.last_script_guard):
            from adjourn._group import exit_hooks

            exit_hooks.after_script(guard)
        if error is None and launcher.cause is None:
            if launcher.shutdown:
                events.ending(events.RankEnding(None))
            launcher.send(messages.ClosedCleanly())
            if launcher.exits_quickly:
                files.close_unclosed()
                console.flush()
                os._exit(0)
            gc.unfreeze()  # or what the fork server imported would never be finalised
            sys.exit(0)
    # Interpreter shutdown would take most of a restart's time, so we do what matters by hand.
    try:
        launcher.send(messages.CleaningUp())
        if error is not None:
            error = _close_groups(error, scripts_too=False) or error
            try:
                _report(launcher, error)
            except BaseException:  # from one of the script's signal handlers, such as an alarm's
                on_error = threads.warn("reporting a failure", "only the exit status is known")
                threads.call_reporting(lambda: _report(launcher, error), on_error)
            try:
                _call_excepthook(error)
            except Exception:  # the script's exit hooks must still run
                debug.log("the script's excepthook raised", exc_info=True)
        _wind_down()
        saves.wait_for_other_threads()
        _close_groups(error, scripts_too=True)
        events.ending(events.RankEnding(None, launcher.cause, error))
        if exceptions.own(error):  # under torchrun, its peers die of SIGTERM with no destructors
            finalize.run_destructors()
        finalize.close_files(error, [launcher.stack_descriptor])
        console.flush()
    finally:
        os._exit(launcher.cause.exit_code if launcher.cause else 1)


def _join(imports: Imports) -> LauncherClient | None:
    """From here on, this process is a rank."""
    launcher = launcher_client.find()
    if launcher is None:
        launcher_client.step_aside("this rank cannot reach its launcher")
        launcher_client.instead_of_connecting = threads.never
        return None
    launcher.runs_script = True
    imports.report_to(launcher)
    return launcher


def _on_standby_call(standby: Standby | None, frame: types.FrameType) -> None:
    if standby and standby.is_waiting:
        standby.pause(frame, is_at_call=True)
    if launcher := launcher_client.find():  # the next standby may run as far as this rank has
        launcher.send(messages.ReachedStandbyCall(pause_point.callers(frame)))


@async_raise.protected
def run(program: Program, preloaded: Collection[str] = ()) -> NoReturn:
    """`preloaded` names the modules that a plain interpreter would not have imported."""
    pid, imports = os.getpid(), Imports(programs.own_package(program))
    config = codec.decode(StandbyConfig, os.environ.pop(STANDBY_VARIABLE, ""))
    standby = Standby(config, imports, lambda: _join(imports)) if config else None
    launcher = None if standby else _join(imports)
    standby_api.on_first_call = lambda frame: _on_standby_call(standby, frame)
    patched_init.install()
    imports.watch()
    programs.set_up_interpreter(program, preloaded)
    error = None
    with async_raise.installed():
        try:
            if standby:
                standby.start()
            if launcher is None or launcher.cause is None:
                programs.execute(program, imports.read)
        except BaseException as raised:
            if os.getpid() != pid:
                raise
            error = raised
        if os.getpid() != pid:  # a child that the script forked has run to its end
            sys.exit(0)
        if standby and standby.is_waiting:
            standby.finish(error)
        launcher = launcher_client.find()
        if launcher is None:
            raise error or SystemExit(0)
        _exit(launcher, error)
