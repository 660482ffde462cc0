"""Runs the user's program in a rank or a standby, as Python itself would run it.

`entry.py` calls `run` in a new interpreter, and the fork server calls it in a forked one. A rank
connects to its launcher before the program starts. A standby does so only when it is released.
"""

import builtins
import importlib.machinery
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from adjourn._control import messages
from adjourn._control.variables import STANDBY_VARIABLE, StandbyConfig
from adjourn._group import async_raise, exits, launcher_client
from adjourn._group.launcher_client import LauncherClient
from adjourn._launch.script import patched_init
from adjourn._launch.standby import api as standby_api
from adjourn._launch.standby import pause_point
from adjourn._launch.standby.import_watcher import Imports
from adjourn._launch.standby.main import Standby
from adjourn._model import codec
from adjourn._model.program import MODULE, Program
from adjourn._os import frames, internals, threads


def _join(imports: Imports) -> LauncherClient | None:
    """Connects to the launcher as a rank. Returns None, and runs unguarded, if that fails."""
    launcher = launcher_client.find()
    if launcher is None:
        launcher_client.step_aside("this rank cannot reach its launcher")
        launcher_client.instead_of_connecting = threads.never
        return None
    launcher.runs_script = True
    imports.report_to(launcher)
    return launcher


def _on_standby_call(standby: Standby | None, frame: types.FrameType) -> None:
    """Handles the script's first `adjourn.standby()`: a standby pauses, and a rank reports it."""
    if standby and standby.is_waiting:
        standby.pause(frame, is_at_call=True)
    if launcher := launcher_client.find():  # the next standby may run as far as this rank has
        launcher.send(messages.ReachedStandbyCall(pause_point.callers(frame)))


@async_raise.protected
def run(program: Program, preloaded: Collection[str] = ()) -> NoReturn:
    """Runs the program as `__main__`, and then ends the process.

    `preloaded` names the modules that a plain interpreter would not have imported.
    """
    pid, imports = os.getpid(), Imports(_own_package(program))
    config = codec.decode(StandbyConfig, os.environ.pop(STANDBY_VARIABLE, ""))
    standby = Standby(config, imports, lambda: _join(imports)) if config else None
    launcher = None if standby else _join(imports)
    standby_api.on_first_call = lambda frame: _on_standby_call(standby, frame)
    patched_init.install()
    imports.watch()
    _set_up_interpreter(program, preloaded)
    error = None
    with async_raise.installed():
        try:
            if standby:
                standby.start()
            if launcher is None or launcher.cause is None:
                _execute(program, imports.read)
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
        exits.exit_rank(launcher, error)


def _is_archive(program: Program) -> bool:
    """Returns whether the program is a folder or a zip file, whose `__main__.py` Python runs."""
    return program.kind != MODULE and pkgutil.get_importer(program.target) is not None


def _first_path(program: Program) -> str:
    """Returns what Python puts at the head of `sys.path` for this program."""
    if program.kind == MODULE:
        return os.getcwd()
    if _is_archive(program):
        return os.path.abspath(program.target)
    return os.path.dirname(os.path.realpath(program.target))


def _own_package(program: Program) -> str | None:
    """Returns the package that `-m` or a console script runs, or None for a plain script."""
    if program.kind == MODULE:
        return program.target.partition(".")[0]
    if program.target.endswith(".py") or not os.path.isfile(program.target):
        return None
    return frames.package_of(program.target)


def _set_up_interpreter(program: Program, preloaded: Collection[str]) -> None:
    """Sets `sys.path`, `sys.argv` and `__main__` as Python would have set them for the program."""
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


@async_raise.interruptible
def _execute(program: Program, read: Callable[[str], bytes]) -> None:
    """Runs the program's code in `__main__`. `read` returns the source of a script."""
    main: Any = sys.modules["__main__"]
    if program.kind == MODULE:
        internals.run_module_as_main(program.target)
    elif _is_archive(program):
        internals.run_module_as_main("__main__", alter_argv=False)
    else:
        path = os.path.join(os.getcwd(), program.target)
        machinery = importlib.machinery
        compiled = path.endswith(".pyc")
        kind = machinery.SourcelessFileLoader if compiled else machinery.SourceFileLoader
        main.__file__, main.__cached__, main.__loader__ = path, None, kind("__main__", path)
        loader = main.__loader__
        code = loader.get_code("__main__") if compiled else loader.source_to_code(read(path), path)
        exec(code, vars(main))
