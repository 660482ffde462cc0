"""Whether a script would notice that torch was imported before it began. Only reads source."""

import ast
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from adjourn._launch import commands, sources
from adjourn._launch.job import EXECUTABLE, MODULE, Program

# Variables that torch, NumPy or their native libraries read once, while they load.
_READ_AT_IMPORT = re.compile(
    r"(OMP|KMP|GOMP|MKL|OPENBLAS|GOTO|BLIS|VECLIB|NPY|NUMPY|ATEN|DNNL|ONEDNN|TRITON|GLOG|C10|THP)_"
    r"|PYTORCH(?!_NVML_BASED)|CUDA_MODULE_LOADING|TORCH(?!_NCCL_|ELASTIC_|_HOME$|_CUDA_ARCH_LIST$|_EXTENSIONS_DIR$)"
)
NEEDS_COMPILER = re.compile(rb"optim|compile|[pP]arallel|fsdp|distributed\.tensor|checkpoint")


@dataclass(frozen=True)
class Plan:
    warm: bool
    reason: str = ""  # for a cold start that the user would not expect
    compiler: bool = False


def settings(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if _READ_AT_IMPORT.match(name)}


def shadowing(folder: str) -> str | None:
    """A module of the user's that has the name of one that is loaded already."""
    for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        name, path = entry.removesuffix(".py"), os.path.join(folder, entry)
        origin = path if entry.endswith(".py") else os.path.join(path, "__init__.py")
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if loaded and name != "__main__" and os.path.isfile(origin):
            if os.path.realpath(loaded) != os.path.realpath(origin):
                return f"{entry} has the name of a module that is loaded with torch"
    return None


def plan(program: Program, folder: str, environment: Mapping[str, str]) -> Plan:
    """`folder` is where the program's own modules are."""
    if program.kind == EXECUTABLE or sys.platform != "linux":
        return Plan(warm=False)
    if commands.interpreter() != sys.executable:
        return Plan(False, "PYTHON_EXEC names another interpreter")
    reader = _Reader(folder, environment)
    if program.kind == MODULE:
        # Installed or not, the program's own package is read.
        reader.follow(f"{program.target}.__main__", [folder, *sys.path])
    elif os.path.isdir(program.target):
        reader.read(os.path.join(program.target, "__main__.py"))
    else:
        reader.read(program.target)
    if reader.reason:
        return Plan(False, reader.reason)
    return Plan(reader.torch_seen or reader.foreign, compiler=reader.compiler or reader.foreign)


def _is_environ(node: ast.AST) -> bool:
    return getattr(node, "attr", getattr(node, "id", "")) in ("environ", "environb")


def _writes(node: ast.AST) -> Iterator[tuple[ast.AST | None, ast.AST | None, bool]]:
    """The name and value of each variable that a node sets, and whether it keeps an old value."""
    if isinstance(node, (ast.Assign, ast.Delete, ast.AugAssign)):
        for target in [node.target] if isinstance(node, ast.AugAssign) else node.targets:
            if isinstance(target, ast.Subscript) and _is_environ(target.value):
                yield target.slice, node.value if isinstance(node, ast.Assign) else None, False
            elif isinstance(node, ast.AugAssign) and _is_environ(target):
                yield None, None, False
    elif isinstance(node, ast.Call):
        method = getattr(node.func, "attr", getattr(node.func, "id", ""))
        on_environ = _is_environ(getattr(node.func, "value", node))
        first = node.args[0] if node.args else None
        if method in ("putenv", "unsetenv") or (on_environ and method in ("setdefault", "pop")):
            yield first, None, method == "setdefault"
        elif on_environ and method == "update":
            for keyword in node.keywords:
                yield ast.Constant(keyword.arg), keyword.value, False
            if isinstance(first, ast.Dict):
                for key, value in zip(first.keys, first.values, strict=True):
                    yield key, value, False
            elif first:
                yield None, None, False
        elif method == "load_dotenv":
            yield None, None, False


class _Reader:
    """Walks a program and its own modules in the order of their source."""

    def __init__(self, folder: str, environment: Mapping[str, str]) -> None:
        self._folder, self._environment = folder, environment
        self._seen: set[str] = set()
        self.reason = ""
        self.torch_seen = self.compiler = False
        self.foreign = False  # it runs code that we do not read, which may well use torch

    def read(self, path: str) -> None:
        if path in self._seen or len(self._seen) >= sources.MAX_FILES or self.reason:
            return
        self._seen.add(path)
        if (parsed := sources.parse(path)) is None:
            self.foreign = True
            return
        source, tree = parsed
        self.compiler |= NEEDS_COMPILER.search(source) is not None
        for node in sorted(ast.walk(tree), key=lambda node: getattr(node, "lineno", 0)):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                self._imports(node, path)
            for name, value, keeps in _writes(node):
                if what := self._matters(getattr(name, "value", None), value, keeps):
                    line = getattr(node, "lineno", 0)
                    self.reason = self.reason or f"{os.path.basename(path)}:{line} {what}"

    def _matters(self, name: object, value: ast.AST | None, keeps: bool) -> str | None:
        if not isinstance(name, str):
            return None if self.torch_seen else "changes the environment before torch is imported"
        old = self._environment.get(name)
        unchanged = old is not None and (keeps or getattr(value, "value", None) == old)
        if _READ_AT_IMPORT.match(name) and not unchanged:
            return f"sets {name}, which is read when torch is imported"
        return None

    def _imports(self, node: ast.Import | ast.ImportFrom, path: str) -> None:
        module, level = getattr(node, "module", None), getattr(node, "level", 0)
        folder = path if level else self._folder
        for _ in range(level):
            folder = os.path.dirname(folder)
        for alias in node.names:
            name = f"{module}.{alias.name}" if module else alias.name
            top = name.partition(".")[0]
            if not self.follow(name, [folder]) and not level:
                self.torch_seen |= top in ("torch", "adjourn")
                self.foreign |= top not in (*sys.stdlib_module_names, "torch", "adjourn", "numpy")

    def follow(self, name: str, folders: list[str]) -> bool:
        """Read each package on the way to `name`. False if even the first is not in `folders`."""
        paths = [path for _, path in sources.on_the_way_to(name, folders) if path]
        for path in paths:
            self.read(path)
        return bool(paths)
