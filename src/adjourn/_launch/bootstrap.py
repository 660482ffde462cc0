"""A rank from its start to its exit: the user's program, run as Python itself would run it."""

import atexit
import builtins
import contextlib
import gc
import importlib.machinery
import os
import pkgutil
import re
import runpy
import sys
import threading
import traceback
import types
from collections.abc import Collection
from typing import Any, NoReturn

from adjourn._group import current, exceptions, interrupter
from adjourn._group import link as links
from adjourn._launch import pause_point, standby_call, unchanged
from adjourn._launch.imports import Imports
from adjourn._launch.job import MODULE, Program
from adjourn._launch.standby import Config, Standby
from adjourn._model import codec
from adjourn._os import console, files
from adjourn._torch import preload


def _is_archive(program: Program) -> bool:
    """A folder or a zip file with a `__main__.py`."""
    return program.kind != MODULE and pkgutil.get_importer(program.target) is not None


def _first_path(program: Program) -> str:
    """What Python puts at the head of `sys.path` for this program."""
    if program.kind == MODULE:
        return os.getcwd()
    if _is_archive(program):
        return os.path.abspath(program.target)
    return os.path.dirname(os.path.realpath(program.target))


def _own_package(program: Program) -> str | None:
    """The package that `-m` or a console script runs."""
    if program.kind == MODULE:
        return program.target.partition(".")[0]
    if program.target.endswith(".py") or not os.path.isfile(program.target):
        return None
    with open(program.target, errors="replace") as file:
        text = file.read(4096)
    found = re.search(r"^from (\w+)\S* import (\w+)$.*sys\.exit\(\2\b", text, re.M | re.S)
    return found[1] if found else None


def _set_stage(program: Program, preloaded: Collection[str]) -> None:
    """`sys.path`, `sys.argv` and `__main__`, as Python would have set them."""
    if _is_archive(program) or not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, _first_path(program))
        # A module of the user's, such as `signal.py`, must not be hidden by one that we imported.
        hidden = {
            name
            for name in set(preloaded).difference(sys.builtin_module_names, ["adjourn"])
            if "." not in name
            and (spec := importlib.machinery.PathFinder.find_spec(name, sys.path[:1]))
            and spec.origin
        }
        for name in preloaded:
            if name.partition(".")[0] in hidden:
                del sys.modules[name]
    flag = ["-m"] if program.kind == MODULE else []
    sys.orig_argv = [sys.executable, "-u", *flag, program.target, *program.arguments]
    sys.argv = [*(flag or [program.target]), *program.arguments]
    main: Any = types.ModuleType("__main__")
    main.__builtins__, main.__annotations__ = builtins, {}
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # multiprocessing's alias, made in the fork server
        sys.modules["__mp_main__"] = main


def _execute(program: Program, imports: Imports) -> None:
    main: Any = sys.modules["__main__"]
    run_as_main = vars(runpy)["_run_module_as_main"]
    if program.kind == MODULE:
        run_as_main(program.target)
    elif _is_archive(program):
        run_as_main("__main__", alter_argv=False)
    else:
        path = os.path.join(os.getcwd(), program.target)
        machinery = importlib.machinery
        compiled = path.endswith(".pyc")
        kind = machinery.SourcelessFileLoader if compiled else machinery.SourceFileLoader
        main.__file__, main.__cached__, main.__loader__ = path, None, kind("__main__", path)
        loader = main.__loader__
        code = (
            loader.get_code("__main__")
            if compiled
            else loader.source_to_code(imports.read(path), path)
        )
        exec(code, vars(main))


def _wind_down() -> None:
    """The script's threads and exit hooks may still use the group, so they go before it does."""
    with contextlib.suppress(KeyboardInterrupt, exceptions.Terminated):
        vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()


def _close_groups(error: BaseException | None, scripts_too: bool) -> BaseException | None:
    for guard in reversed(current.guards.copy()):
        if scripts_too or not guard.for_script:
            error = guard.close(error) or error
    return error


def _report(link: links.Link, error: BaseException) -> None:
    guard = current.last_script_guard
    cause = exceptions.told(error)
    if cause is None and guard is not None:
        if not guard.closing:
            guard.fail(error)
        cause = guard.ending.cause or guard.witness.explain(error)
    elif cause is None:
        cause = exceptions.describe(error, link.orders.rank)
    if cause is not None and link.cause is None:
        link.fail(cause)
    wants_hook = isinstance(error, Exception) and not exceptions.is_echo(error)
    hook_file = getattr(getattr(sys.excepthook, "__code__", None), "co_filename", __file__)
    if wants_hook and not hook_file.startswith(os.path.dirname(os.path.dirname(__file__))):
        if not hook_file.endswith("distributed_c10d.py"):  # that one would only print it again
            sys.excepthook(type(error), error, error.__traceback__)


def _flush_files(link: links.Link, error: BaseException | None) -> None:
    """Searching all objects for files would take a third of a restart, so we avoid it if we can."""
    if files.has_open_for_writing(apart_from=[0, 1, 2, link.dump_file]):
        return files.close_unclosed()
    # There may still be a second wrapper around stdout, or one around a socket.
    trace = traceback.walk_tb(error.__traceback__ if error else None)
    namespaces = [vars(sys.modules["__main__"]), *(frame.f_locals for frame, _ in trace)]
    files.close_unclosed([value for names in namespaces for value in list(names.values())])


@interrupter.protected
def _exit(link: links.Link, error: BaseException | None) -> NoReturn:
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
            with contextlib.suppress(Exception):
                _report(link, error)
        _wind_down()
        _close_groups(error, scripts_too=True)
        _flush_files(link, error)
        console.flush()
    finally:
        os._exit(link.cause.status % 256 or 1 if link.cause else 1)


def _join(imports: Imports) -> links.Link:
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
    pid, imports = os.getpid(), Imports(_own_package(program))
    config = codec.decode(Config, os.environ.pop(links.STANDBY_VARIABLE, ""))
    standby = Standby(config, imports, lambda: _join(imports)) if config else None
    link = None if standby else _join(imports)
    standby_call.on_first_call = lambda frame: _on_standby_call(standby, frame)
    unchanged.install()
    imports.watch()
    _set_stage(program, preloaded)
    error = None
    with interrupter.installed():
        try:
            if standby:
                standby.start()
            if link is None or link.cause is None:
                _execute(program, imports)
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
