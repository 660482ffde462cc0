"""A rank from its start to its exit, around the user's program."""

import atexit
import contextlib
import gc
import os
import sys
import threading
import traceback
import types
from collections.abc import Collection
from typing import NoReturn

from adjourn._group import exceptions, process
from adjourn._group import launcher_client as links
from adjourn._group.signals import async_raise
from adjourn._launch.config import Program
from adjourn._launch.script import patched_init
from adjourn._launch.script import program as programs
from adjourn._launch.standby import api as standby_api
from adjourn._launch.standby import pause_point
from adjourn._launch.standby.import_watcher import Imports
from adjourn._launch.standby.main import Config, Standby
from adjourn._model import codec
from adjourn._os import console, files, frames
from adjourn._torch import preload


def _wind_down() -> None:
    """The script's threads and exit hooks may still use the group, so they go before it does."""
    with contextlib.suppress(KeyboardInterrupt, exceptions.Terminated):
        vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()


def _close_groups(error: BaseException | None, scripts_too: bool) -> BaseException | None:
    for guard in reversed(process.guards.copy()):
        if scripts_too or not guard.for_script:
            error = guard.close(error) or error
    return error


def _report(link: links.LauncherClient, error: BaseException) -> None:
    guard = process.last_script_guard
    cause = exceptions.told(error)
    if cause is None and guard is not None:
        if not guard.closing:
            guard.fail(error)
        cause = guard.ending.cause or guard.witness.explain(error)
    elif cause is None:
        cause = exceptions.describe(error, link.orders.rank)
    if cause is not None and link.cause is None:
        link.fail(cause)


def _call_excepthook(error: BaseException) -> None:
    """Only the script's own: the launcher prints the traceback."""
    wants_hook = isinstance(error, Exception) and not exceptions.is_echo(error)
    hook_file = getattr(getattr(sys.excepthook, "__code__", None), "co_filename", __file__)
    if wants_hook and not hook_file.startswith(frames.PACKAGE):
        if not hook_file.endswith("distributed_c10d.py"):  # that one would only print it again
            sys.excepthook(type(error), error, error.__traceback__)


def _flush_files(link: links.LauncherClient, error: BaseException | None) -> None:
    """Searching all objects for files would take a third of a restart, so we avoid it if we can."""
    if files.has_open_for_writing(apart_from=[0, 1, 2, link.dump_file]):
        return files.close_unclosed()
    # There may still be a second wrapper around stdout, or one around a socket.
    trace = traceback.walk_tb(error.__traceback__ if error else None)
    namespaces = [vars(sys.modules["__main__"]), *(frame.f_locals for frame, _ in trace)]
    files.close_unclosed([value for names in namespaces for value in list(names.values())])


@async_raise.protected
def _exit(link: links.LauncherClient, error: BaseException | None) -> NoReturn:
    link.script_is_over()
    if link.exits_quickly or link.cause or exceptions.is_failure(error):
        preload.skip_operator_cleanup()
    if not exceptions.is_failure(error):
        _wind_down()
        error = _close_groups(None, scripts_too=True)
        if error is None and link.cause is None:
            link.send("orderly")
            if link.exits_quickly:
                files.close_unclosed()
                console.flush()
                os._exit(0)
            gc.unfreeze()  # or what the fork server imported would never be finalised
            sys.exit(0)
    # Interpreter shutdown would take most of a restart's time, so we do what matters by hand.
    try:
        if error is not None:
            error = _close_groups(error, scripts_too=False) or error
            for _ in range(2):  # one of the script's signal handlers may raise in the middle
                with contextlib.suppress(BaseException):
                    _report(link, error)
                    break
            with contextlib.suppress(Exception):
                _call_excepthook(error)
        _wind_down()
        _close_groups(error, scripts_too=True)
        _flush_files(link, error)
        console.flush()
    finally:
        os._exit(link.cause.status % 256 or 1 if link.cause else 1)


def _join(imports: Imports) -> links.LauncherClient:
    """From here on, this process is a rank."""
    link = links.find()
    if link is None:
        console.say("the launcher has gone")
        os._exit(1)
    link.runs_script = True
    imports.report_to(link)
    return link


def _on_standby_call(standby: Standby | None, frame: types.FrameType) -> None:
    if standby and standby.is_waiting:
        standby.pause(frame)
    if link := links.find():  # the next standby may run as far as this rank has
        link.send("standby_call", route=[*map(codec.encode, pause_point.callers(frame))])


def run(program: Program, preloaded: Collection[str] = ()) -> NoReturn:
    """`preloaded` names the modules that a plain interpreter would not have imported."""
    pid, imports = os.getpid(), Imports(programs.own_package(program))
    config = codec.decode(Config, os.environ.pop(links.STANDBY_VARIABLE, ""))
    standby = Standby(config, imports, lambda: _join(imports)) if config else None
    link = None if standby else _join(imports)
    standby_api.on_first_call = lambda frame: _on_standby_call(standby, frame)
    patched_init.install()
    imports.watch()
    programs.set_stage(program, preloaded)
    error = None
    with async_raise.installed():
        try:
            if standby:
                standby.start()
            if link is None or link.cause is None:
                programs.execute(program, imports.read)
        except BaseException as raised:
            if os.getpid() != pid:
                raise
            error = raised
        if os.getpid() != pid:  # a child that the script forked has run to its end
            sys.exit(0)
        if standby and standby.is_waiting:
            standby.finish(error)
        link = links.find()
        assert link
        _exit(link, error)
