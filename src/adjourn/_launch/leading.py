"""Which installed modules a program imports before any code of the user's has an effect."""

import ast
import contextlib
import importlib.machinery
import importlib.util
import sys

from adjourn._launch import sources
from adjourn._launch.job import MODULE, Program
from adjourn._os import frames

Import = tuple[str, tuple[str, ...]]  # a module, and the names taken from it


class _Stop(Exception):
    """From here on, the user's own code could change what an import does."""


def imports(program: Program, folder: str) -> list[Import]:
    """`folder` is where the program's own modules are."""
    walker = _Walker([folder, *sys.path])
    with contextlib.suppress(_Stop, ImportError, RecursionError):
        if program.kind == MODULE:
            walker.enter(f"{program.target}.__main__")
        else:
            walker.walk(program.target, package="")
    return walker.found


def _has_effect(statement: ast.stmt) -> bool:
    if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return False
    if isinstance(statement, ast.Assign):
        plain = all(isinstance(target, ast.Name) for target in statement.targets)
        calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
        return not plain or any(getattr(call.func, "attr", "") != "getLogger" for call in calls)
    return not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))


class _Walker:
    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self._seen: set[str] = set()
        self.found: list[Import] = []

    def enter(self, module: str) -> None:
        for name, path in sources.on_the_way_to(module, self._folders):
            if path and path not in self._seen:
                self.walk(path, name if path.endswith("__init__.py") else name.rpartition(".")[0])

    def walk(self, path: str, package: str) -> None:
        self._seen.add(path)
        if len(self._seen) > sources.MAX_FILES or not (parsed := sources.parse(path)):
            raise _Stop
        for statement in parsed[1].body:
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    self._import(alias.name, ())
            elif isinstance(statement, ast.ImportFrom):
                written = "." * statement.level + (statement.module or "")
                names = tuple(alias.name for alias in statement.names)
                self._import(importlib.util.resolve_name(written, package), names)
            elif _has_effect(statement):
                raise _Stop

    def _import(self, module: str, names: tuple[str, ...]) -> None:
        top = module.partition(".")[0]
        if top in sys.stdlib_module_names or top == "adjourn":
            return
        spec = importlib.machinery.PathFinder.find_spec(top, self._folders)
        origin = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
        if origin and frames.installed_name(origin):
            self.found.append((module, names))
        elif not origin or ("*" in names and not origin.endswith(f"{module}.py")):
            raise _Stop  # from a package, `*` may import any of its modules
        else:
            for each in module, *(f"{module}.{name}" for name in names):
                self.enter(each)
