"""Decides whether a standby can run the statements on a line early, without anyone noticing.

`pause_point.py` calls this on the standby's main thread. The tables at the top list the calls that
are safe: each changes nothing outside the process, and returns the same result whenever it runs. A
call that is missing from them only makes the standby pause earlier.

A line is judged just before it runs, so its names are looked up in the real namespace. None of the
user's code is run for that. A call to a function of the user's is allowed, since its own lines will
be judged when they run.
"""

import ast
import builtins
import collections
import enum
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any


def _dotted_names(by_module: dict[str, str]) -> frozenset[str]:
    """Expands `{"math": "ceil floor"}` to `{"math.ceil", "math.floor"}`."""
    return frozenset(f"{m}.{name}" for m, names in by_module.items() for name in names.split())


_VERBOSITY = (
    "get_logger set_verbosity set_verbosity_debug set_verbosity_info set_verbosity_warning "
    "set_verbosity_error disable_progress_bar enable_default_handler enable_explicit_format"
)

# These return text, numbers, containers, paths, loggers or nothing.
RETURN_DATA = _dotted_names(
    {
        "builtins": "abs all any bool bytes callable dict enumerate float frozenset hasattr int "
        "isinstance issubclass len list range repr round set str sum tuple zip",
        "collections": "OrderedDict",
        "importlib.metadata": "version",
        "logging": "Formatter NullHandler StreamHandler addLevelName captureWarnings disable "
        "getLogger",
        "math": "ceil exp floor log log2 sqrt",
        "os": "cpu_count fspath getcwd getenv putenv unsetenv",
        "os.path": "abspath basename dirname expanduser join normpath split splitext",
        "packaging.version": "Version parse",
        "pathlib": "Path Path.cwd Path.home PurePath",
        "platform": "machine python_version system",
        "re": "compile escape match search sub",
        "sys": "setrecursionlimit",
        "warnings": "filterwarnings resetwarnings simplefilter",
        "accelerate.logging": "get_logger",
        "datasets.logging": _VERBOSITY,
        "datasets.utils.logging": _VERBOSITY,
        "diffusers.utils": "check_min_version",
        "diffusers.utils.logging": _VERBOSITY,
        "matplotlib": "use",
        "torch": "device set_default_dtype set_float32_matmul_precision set_num_threads",
        "torch.distributed": "is_available",
        "torch.multiprocessing": "set_sharing_strategy",
        "transformers.logging": _VERBOSITY,
        "transformers.utils": "check_min_version is_torch_available",
        "transformers.utils.logging": _VERBOSITY,
        "transformers.utils.versions": "require_version",
    }
)

# These return an object that we know nothing about.
RETURN_OBJECTS = _dotted_names(
    {
        "builtins": "__import__ object type",
        "click": "Choice Path",
        "collections": "namedtuple",
        "dataclasses": "field",
        "enum": "auto",
        "functools": "partial",
        "importlib": "import_module",
        "importlib.util": "find_spec",
        "typing": "NamedTuple NewType ParamSpec TypedDict TypeVar cast",
    }
)

# These, and what they return, may be applied to a function or a class.
DECORATORS = _dotted_names(
    {
        "abc": "abstractmethod",
        "builtins": "classmethod property staticmethod",
        "click": "argument command group option pass_context",
        "contextlib": "contextmanager",
        "dataclasses": "dataclass",
        "enum": "unique",
        "functools": "cache cached_property lru_cache total_ordering wraps",
        "hydra": "main",
        "lightning_utilities.core.rank_zero": "rank_zero_only",
        "torch": "compile enable_grad inference_mode no_grad",
        "torch.distributed.elastic.multiprocessing.errors": "record",
        "typing": "final overload runtime_checkable",
        "typing_extensions": "override",
    }
)

CONTEXT_MANAGERS = _dotted_names({"contextlib": "suppress", "warnings": "catch_warnings"})

# Without an argument, these would take their seed from the moment.
SEEDS = _dotted_names({"numpy.random": "seed", "random": "seed", "torch": "manual_seed"})

# Methods that are harmless on anything that RETURN_DATA returns. `replace` is missing because
# `Path.replace` renames a file.
METHODS = frozenset(
    "absolute addFilter addHandler as_posix endswith expanduser format get getChild items join "
    "joinpath keys lower lstrip partition removeprefix removesuffix rpartition rsplit rstrip "
    "setFormatter setLevel split startswith strip upper values with_name with_suffix".split()
)


_BUILTIN_DATA = (str, bytes, int, float, tuple, list, dict, set, frozenset, type(os.environ))
_UNKNOWN = object()
_DATA = object()  # not computed yet, but of a kind that `METHODS` is harmless on

# Nodes that do nothing beyond evaluating their parts.
_PLAIN_STATEMENTS = (
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Delete, ast.Expr, ast.Assert, ast.Return),
    *(ast.If, ast.Try, ast.ExceptHandler, ast.Pass, ast.Break, ast.Continue, ast.Global),
    *(ast.Nonlocal, ast.Import, ast.ImportFrom),
)
_PLAIN_EXPRESSIONS = (
    *(ast.BoolOp, ast.IfExp, ast.NamedExpr, ast.Starred, ast.Slice, ast.GeneratorExp),
    *(ast.keyword, ast.arguments, ast.arg, ast.operator, ast.boolop, ast.unaryop, ast.cmpop),
    *(ast.expr_context, ast.alias),
)
_DATA_EXPRESSIONS = (
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.JoinedStr, ast.FormattedValue),
    *(ast.List, ast.Tuple, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp),
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = (ast.stmt, ast.ExceptHandler)

Statement = ast.stmt | ast.ExceptHandler


def _header(statement: Statement) -> list[ast.AST]:
    """Returns the parts of a statement, without the statements inside it."""
    return [part for part in ast.iter_child_nodes(statement) if not isinstance(part, _BLOCKS)]


def _header_nodes(statement: Statement) -> Iterator[ast.AST]:
    return (node for part in _header(statement) for node in ast.walk(part))


def by_line(source: bytes) -> dict[int, list[Statement]]:
    """Returns the statements on each line, in order. A compound one is on its header's lines."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gives them itself, as it compiles the file
        tree = ast.parse(source)
    found = collections.defaultdict(list)
    statements = [node for node in ast.walk(tree) if isinstance(node, _BLOCKS)]
    for statement in sorted(statements, key=lambda node: (node.lineno, node.col_offset)):
        lines = [statement.lineno]
        for node in _header_nodes(statement):
            lines += filter(None, (getattr(node, end, 0) for end in ("lineno", "end_lineno")))
        for line in range(min(lines), max(lines) + 1):
            found[line].append(statement)
    return dict(found)


def are_safe(
    statements: Iterable[Statement], names: Mapping[str, Any], is_users: Callable[[str], bool]
) -> bool:
    """True if all the statements may run early, given the namespace `names`.

    `is_users` says whether the lines of a file are judged too, so that its functions may be called.
    """
    judge = _Judge(names, is_users)
    try:
        for statement in statements:
            judge.statement(statement)
    except _Unsafe:
        return False
    return True


class _Unsafe(Exception):
    """Raised at the first part of a statement that is not known to be safe."""

    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Unsafe


def _is_a(thing: object, *kinds: type) -> bool:
    """Like `isinstance`, but does not ask a lazy proxy for `__class__`, which can run any code."""
    return issubclass(type(thing), kinds)


def _attribute(thing: object, name: str) -> object:
    """Returns an attribute without running a property or `__getattr__`, or else `_UNKNOWN`."""
    return inspect.getattr_static(thing, name, _UNKNOWN)


def _find(dotted: str) -> object:
    """Returns the object of a dotted name if it is loaded already, or else `_UNKNOWN`."""
    top, *parts = dotted.split(".")
    thing: object = sys.modules.get(top, _UNKNOWN)
    for part in parts:
        thing = thing if thing is _UNKNOWN else _attribute(thing, part)
    return thing


@dataclass(frozen=True)
class _Value:
    """What is known of an expression without running it: its object and its dotted name."""

    thing: Any = _UNKNOWN
    name: str = ""  # from the module's name on, for what a lazy module has not loaded yet

    def is_one_of(self, names: Iterable[str]) -> bool:
        """True if this has one of the dotted names, or is the same object under an alias."""
        known = self.thing is not _UNKNOWN
        return any(name == self.name or (known and _find(name) is self.thing) for name in names)

    @property
    def is_data(self) -> bool:
        """True for text, numbers, built-in containers, `os.environ`, paths and logging objects."""
        kinds = map(_find, ("pathlib.PurePath", "logging.Logger", "logging.Handler"))
        loaded = [kind for kind in kinds if isinstance(kind, type)]
        return self.thing is _DATA or _is_a(self.thing, *_BUILTIN_DATA, *loaded)

    @property
    def is_passive(self) -> bool:
        """True if reading from it runs no code that could reach outside, as a client's might."""
        return (
            self.thing is _UNKNOWN
            or self.is_data
            or _is_a(self.thing, ModuleType, type, FunctionType, enum.Enum, property, range)
            or type(self.thing).__module__ in ("typing", "typing_extensions", "types")
        )


class _Judge:
    """Walks the statements of one line, and raises `_Unsafe` for anything not known to be safe."""

    def __init__(self, names: Mapping[str, Any], is_users: Callable[[str], bool]) -> None:
        self._names, self._is_users = collections.ChainMap(names, vars(builtins)), is_users  # type: ignore[arg-type]
        self._rebound: dict[str, _Value] = {}  # names that this line binds, before it has run

    def statement(self, statement: Statement) -> None:
        """Judges a statement without its body, and records the names that it binds."""
        for node in _header_nodes(statement):
            if isinstance(node, (ast.comprehension, ast.NamedExpr)):
                self._forget(ast.walk(node.target))
            if isinstance(node, ast.comprehension) and isinstance(node.target, ast.Name):
                items = self._value(node.iter).thing  # such as `sys.path`
                if type(items) in (list, tuple) and all(type(item) is str for item in items):
                    self._rebound[node.target.id] = _Value(_DATA)
        parts = _header(statement)
        if isinstance(statement, _DEFINITIONS):
            for decorator in statement.decorator_list:
                self._decorator(decorator)
            self._rebound[statement.name] = _Value()
        elif isinstance(statement, ast.With):
            parts = [item.context_expr for item in statement.items]
            for manager in parts:
                callee = self._value(manager.func) if isinstance(manager, ast.Call) else _Value()
                _require(callee.is_one_of(CONTEXT_MANAGERS))
        elif isinstance(statement, ast.For):
            _require(self._value(statement.iter).is_passive)
        elif isinstance(statement, ast.Raise):
            _require(statement.exc and self._exits_after_main(statement.exc))
        else:
            _require(isinstance(statement, _PLAIN_STATEMENTS))
        for part in parts:
            self._value(part)
        self._forget(_header_nodes(statement))
        self._record_imports(statement)

    def _forget(self, nodes: Iterable[ast.AST]) -> None:
        """Marks the names that these nodes assign or delete as having an unknown value."""
        for node in nodes:
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                self._rebound[node.id] = _Value()

    def _record_imports(self, statement: Statement) -> None:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                self._rebound[alias.asname or name] = _Value(_find(name), name)
        elif isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                name = f"{'.' * statement.level}{statement.module}.{alias.name}"
                self._rebound[alias.asname or alias.name] = _Value(_find(name), name)

    def _value(self, node: ast.AST) -> _Value:
        """Judges an expression, and returns what is known of its value."""
        if isinstance(node, ast.Constant):
            return _Value(node.value)
        if isinstance(node, ast.Name):
            return self._name(node.id)
        if isinstance(node, ast.Attribute):
            return self._member(node)
        if isinstance(node, ast.Subscript):
            return self._item(node)
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.Lambda):  # its body runs only if it is called
            return self._value(node.args)
        if isinstance(node, ast.comprehension):
            _require(self._value(node.iter).is_passive)
        else:
            _require(isinstance(node, (*_PLAIN_EXPRESSIONS, *_DATA_EXPRESSIONS)))
        for part in ast.iter_child_nodes(node):
            self._value(part)
        return _Value(_DATA if isinstance(node, _DATA_EXPRESSIONS) else _UNKNOWN)

    def _name(self, name: str) -> _Value:
        if name in self._rebound:
            return self._rebound[name]
        thing = self._names.get(name, _UNKNOWN)
        module = _attribute(thing, "__name__") if _is_a(thing, ModuleType) else ""
        return _Value(thing, module if isinstance(module, str) else "")

    def _member(self, node: ast.Attribute) -> _Value:
        owner = self._value(node.value)
        name = owner.name and f"{owner.name}.{node.attr}"
        if name.startswith("torch.backends."):  # flags, behind objects of torch's own
            return _Value(name=name)
        _require(owner.is_passive)
        _require(isinstance(node.ctx, ast.Load) or owner.name or owner.thing is not _UNKNOWN)
        if owner.is_data:  # such as `path.parent`
            return _Value(_DATA)
        known = owner.thing is not _UNKNOWN
        return _Value(_attribute(owner.thing, node.attr) if known else _UNKNOWN, name)

    def _item(self, node: ast.Subscript) -> _Value:
        owner = self._value(node.value)
        self._value(node.slice)
        _require(owner.is_passive if isinstance(node.ctx, ast.Load) else owner.is_data)
        holds_text = owner.is_one_of(["os.environ", "sys.argv"]) or owner.thing is _DATA
        return _Value(_DATA if holds_text else _UNKNOWN)

    def _call(self, call: ast.Call) -> _Value:
        for argument in *call.args, *call.keywords:
            self._value(argument)
        if isinstance(call.func, ast.Attribute):
            owner = self._value(call.func.value)
            if owner.is_data:
                return self._method(call, owner, call.func.attr)
        callee = self._value(call.func)
        if callee.is_one_of(RETURN_DATA):
            return _Value(_DATA)
        if callee.is_one_of(["os.path.realpath"]):
            _require(_is_about_own_file(call))
            return _Value(_DATA)
        if callee.is_one_of(["logging.basicConfig"]):
            _require(not {keyword.arg for keyword in call.keywords} & {"filename", None})
        elif callee.is_one_of(["builtins.min", "builtins.max", "builtins.sorted"]):
            _require(not call.keywords)  # `key` would be called
        elif callee.is_one_of(SEEDS):
            _require(call.args)
        else:
            listed = RETURN_OBJECTS | DECORATORS | CONTEXT_MANAGERS
            _require(
                self._is_users_function(callee)
                or callee.is_one_of(listed)
                or self._exits_after_main(call)
            )
        return _Value()

    @staticmethod
    def _method(call: ast.Call, owner: _Value, name: str) -> _Value:
        """Judges a method call on a value that `is_data`."""
        if type(owner.thing) in _BUILTIN_DATA:
            _require(name != "sort")  # its `key` would be called
            holds_text = owner.thing is os.environ or type(owner.thing) is str
            return _Value(_DATA if holds_text else _UNKNOWN)
        _require(name in METHODS or (name == "resolve" and _is_about_own_file(call)))
        return _Value(_DATA)

    def _decorator(self, node: ast.expr) -> None:
        if isinstance(node, ast.Attribute) and _is_a(self._value(node.value).thing, property):
            return  # `@name.setter`
        callee = self._value(node.func if isinstance(node, ast.Call) else node)
        _require(self._is_users_function(callee) or callee.is_one_of(DECORATORS))

    def _is_users_function(self, value: _Value) -> bool:
        return _is_a(value.thing, FunctionType) and self._is_users(value.thing.__code__.co_filename)

    def _exits_after_main(self, node: ast.expr) -> bool:
        """True for `sys.exit(main())` with a `main` of the user's, as in every console script."""
        return (
            isinstance(node, ast.Call)
            and self._value(node.func).is_one_of(["sys.exit", "builtins.SystemExit"])
            and len(node.args) == 1
            and isinstance(node.args[0], ast.Call)
            and self._is_users_function(self._value(node.args[0].func))
        )


def _is_about_own_file(call: ast.Call) -> bool:
    """True if a call resolves only a path made from `__file__`, as `Path(__file__).resolve()`.

    Any other link, such as `latest`, may point elsewhere by the time of the restart.
    """
    nodes = list(ast.walk(call))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    helpers = {"os", "osp", "path", "pathlib", "Path", "dirname", "realpath"}
    return names - helpers == {"__file__"} and not any(text.strip("./") for text in texts)
