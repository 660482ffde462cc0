"""Running the user's program as Python itself would run it."""

import builtins
import importlib.machinery
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

from adjourn._group import async_raise
from adjourn._model.program import MODULE, Program
from adjourn._os import frames, internals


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


def own_package(program: Program) -> str | None:
    """The package that `-m` or a console script runs."""
    if program.kind == MODULE:
        return program.target.partition(".")[0]
    if program.target.endswith(".py") or not os.path.isfile(program.target):
        return None
    return frames.package_of(program.target)


def set_up_interpreter(program: Program, preloaded: Collection[str]) -> None:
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


@async_raise.interruptible
def execute(program: Program, read: Callable[[str], bytes]) -> None:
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
