"""A rank from its start to its exit: the user's program, run as Python itself would run it."""

import atexit
import builtins
import contextlib
import functools
import gc
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import threading
import types
from typing import Any, NoReturn

from adjourn._group import current, exceptions, interrupter
from adjourn._group import link as links
from adjourn._launch import unchanged
from adjourn._launch.job import MODULE, Program
from adjourn._os import console, files
from adjourn._torch import preload


def _is_archive(program: Program) -> bool:
    """A folder or a zip file with a `__main__.py`."""
    return program.kind != MODULE and pkgutil.get_importer(program.target) is not None


def first_path(program: Program) -> str:
    """What Python puts at the head of `sys.path` for this program."""
    if program.kind == MODULE:
        return os.getcwd()
    if _is_archive(program):
        return os.path.abspath(program.target)
    return os.path.dirname(os.path.realpath(program.target))


@functools.cache
def set_stage(program: Program) -> None:
    """`sys.path` and `sys.argv`, which even the program's first import may look at."""
    if _is_archive(program) or not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, first_path(program))
    flag = ["-m"] if program.kind == MODULE else []
    sys.orig_argv = [sys.executable, "-u", *flag, program.target, *program.arguments]
    sys.argv = [*(flag or [program.target]), *program.arguments]


def _execute(program: Program) -> None:
    main: Any = types.ModuleType("__main__")
    main.__builtins__, main.__annotations__ = builtins, {}
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # multiprocessing's alias, made when it was preloaded
        sys.modules["__mp_main__"] = main
    run_as_main = vars(runpy)["_run_module_as_main"]
    set_stage(program)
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
            else loader.source_to_code(loader.get_data(path), path)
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
            gc.unfreeze()  # or what the template imported would never be finalised
            sys.exit(0)
    # Interpreter shutdown would take most of a restart's time, so we do what matters by hand.
    try:
        if error is not None:
            error = _close_groups(error, scripts_too=False) or error
            with contextlib.suppress(Exception):
                _report(link, error)
        _wind_down()
        _close_groups(error, scripts_too=True)
        files.close_unclosed()
        console.flush()
    finally:
        os._exit(link.cause.status % 256 or 1 if link.cause else 1)


def run(program: Program) -> NoReturn:
    link, pid = links.find(), os.getpid()
    if link is None:
        sys.exit("adjourn: the launcher has gone")
    link.runs_script = True
    unchanged.install()
    error = None
    with interrupter.installed():
        try:
            if link.cause is None:
                _execute(program)
        except BaseException as raised:
            if os.getpid() != pid:
                raise
            error = raised
        if os.getpid() != pid:  # a child that the script forked has run to its end
            sys.exit(0)
        _exit(link, error)
