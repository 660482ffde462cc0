"""Finds the modules, classes and functions of a file, and what each name in them is bound to.

This is pure, and part of `adjourn check`. It also has the small helpers for syntax trees that the
rest of the checker shares.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from adjourn._check.findings import Unreadable
from adjourn._check.inputs.source import TOO_DEEP, Source

MAX_NESTING = 200
Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Imported:
    """A binding by an import."""

    dotted: str  # a relative import keeps its leading dots


@dataclass(frozen=True)
class Assigned:
    """A binding by an assignment, a `with` or a loop, whose value is evaluated in `scope`.

    `value` is None where it is not written out, as for the target of a loop.
    """

    value: ast.expr | None
    scope: "Scope"
    over: ast.expr | None = None  # what the loop goes through, for its target
    line: int = 0  # the last line of the assignment
    until: int = 0  # the last line of its block; below that, it may not have run


def blocks(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    """Yields a statement's body, handlers or cases, `else` and `finally`, even if empty."""
    yield getattr(statement, "body", [])
    for part in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield part.body
    yield getattr(statement, "orelse", [])
    yield getattr(statement, "finalbody", [])


def last_name(node: ast.AST) -> str:
    """Returns `c` for `a.b.c`, `a.b.c()` and `c`, and "" for any other kind of expression."""
    if isinstance(node, ast.Call):
        node = node.func
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def words(node: ast.AST) -> list[str]:
    """Returns the names and strings in an expression."""
    found = (
        getattr(each, "value", "") if isinstance(each, ast.Constant) else last_name(each)
        for each in ast.walk(node)
    )
    return [word for word in found if word and isinstance(word, str)]


def shape(node: ast.AST) -> object:
    """Returns a key that is equal for expressions which are written alike.

    `ast.dump` would overflow the stack on a long sum.
    """
    return tuple(
        (type(each), last_name(each), each.value if isinstance(each, ast.Constant) else None)
        for each in ast.walk(node)
    )


class Scope:
    """A module, a class or a function, with the bindings of its names and its nested scopes.

    The constructor raises `Unreadable` if blocks are nested too deeply.
    """

    def __init__(
        self, node: ast.Module | ast.ClassDef | Function, source: Source, parent: "Scope | None"
    ) -> None:
        self.node, self.source, self.parent = node, source, parent
        self.module: Scope = parent.module if parent else self
        self.name: str = getattr(node, "name", "")
        self.is_class = isinstance(node, ast.ClassDef)
        self.is_method = bool(parent and parent.is_class and not self.is_class)
        self.decorators: list[ast.expr] = getattr(node, "decorator_list", [])
        self.children: list[Scope] = []
        self.bindings: dict[str, list[Binding]] = defaultdict(list)
        self.fields: dict[str, list[Binding]] = defaultdict(list)  # a class's `self.x = ...`
        self.declared: dict[str, ast.expr] = {}  # a class's `x: int`, with no value
        # In a module: each `args.x = ...`, at any depth, by those two names.
        self.stores: dict[tuple[str, str], list[Assigned]] = defaultdict(list)
        self.last_line = (node.body[-1].end_lineno or 0) if node.body else 0
        self.imports: list[str] = []  # in a module: all of them, at any depth
        self.stars: list[str] = []
        self.positional: list[str] = []
        self.defaults: dict[str, ast.expr] = {}
        self._globals: set[str] = set()
        if isinstance(node, Function):
            self._bind_parameters(node.args)
        self._bind_block(node.body, 0)

    @property
    def receiver(self) -> str:
        """The name of a method's `self` or `cls` parameter, or "" if there is none."""
        is_static = any(last_name(node) == "staticmethod" for node in self.decorators)
        return self.positional[0] if self.is_method and self.positional and not is_static else ""

    def family(self) -> Iterator["Scope"]:
        """Yields this scope, and all the scopes that are nested in it."""
        yield self
        for child in self.children:
            yield from child.family()

    def owner(self, name: str) -> "Scope | None":
        """Returns the scope whose binding of `name` is seen from here, or None."""
        scope: Scope | None = self
        while scope and (name not in scope.bindings or (scope.is_class and scope is not self)):
            scope = scope.parent
        return scope

    def is_parameter(self, name: str) -> bool:
        return any(isinstance(binding, ast.arg) for binding in self.bindings.get(name, ()))

    def _bind_parameters(self, arguments: ast.arguments) -> None:
        positional = arguments.posonlyargs + arguments.args
        for parameter in (*positional, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg):
            if parameter:
                self.bindings[parameter.arg].append(parameter)
        self.positional = [parameter.arg for parameter in positional]
        self.defaults = dict(zip(self.positional[::-1], arguments.defaults[::-1], strict=False))
        for parameter, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
            if default:
                self.defaults[parameter.arg] = default

    def _bind_block(self, block: list[ast.stmt], depth: int) -> None:
        if block and depth > MAX_NESTING:
            raise Unreadable(TOO_DEEP, self.source.cell_and_line(block[0].lineno)[1])
        for statement in block:
            if isinstance(statement, Function | ast.ClassDef):
                self.children.append(Scope(statement, self.source, self))
                self.bindings[statement.name].append(self.children[-1])
                continue
            self._bind_statement(statement, block[-1].end_lineno or 0)
            if hasattr(statement, "body") or isinstance(statement, ast.Match):
                for inner in blocks(statement):
                    self._bind_block(inner, depth + 1)

    def _bind_statement(self, statement: ast.stmt, until: int) -> None:
        """Records the names that a statement binds. `until` is the last line of its block."""

        def assigned(value: ast.expr | None, over: ast.expr | None = None) -> Assigned:
            return Assigned(value, self, over, (value or over or statement).end_lineno or 0, until)

        match statement:
            case ast.Assign(targets, value):
                for target in targets:
                    self._bind(target, assigned(value))
            case ast.AnnAssign(target, _, value) if value:
                self._bind(target, assigned(value))
            case ast.AnnAssign(ast.Name(name), annotation) if self.is_class:
                self.declared[name] = annotation
            case ast.AugAssign(target):
                self._bind(target, assigned(None))
            case ast.For(target, iterable) | ast.AsyncFor(target, iterable):
                self._bind(target, assigned(None, over=iterable))
            case ast.With(items) | ast.AsyncWith(items):
                for item in items:
                    self._bind(item.optional_vars, assigned(item.context_expr))
            case ast.Global(names):
                self._globals.update(names)
            case ast.Import(aliases):
                for alias in aliases:
                    top = alias.name.partition(".")[0]
                    imported = Imported(alias.name if alias.asname else top)
                    self.bindings[alias.asname or top].append(imported)
                    self.module.imports.append(alias.name)
            case ast.ImportFrom(module, aliases, level):
                self._bind_from("." * level + (f"{module}." if module else ""), aliases)

    def _bind_from(self, prefix: str, aliases: list[ast.alias]) -> None:
        for alias in aliases:
            self.module.imports.append(prefix + alias.name)
            if alias.name == "*":
                self.module.stars.append(prefix)
            else:
                self.bindings[alias.asname or alias.name].append(Imported(prefix + alias.name))

    def _bind(self, target: ast.expr | None, given: Assigned) -> None:
        match target:
            case ast.Name(name):
                scope = self.module if name in self._globals else self
                scope.bindings[name].append(given)
                self._bind_fields(name, given)
            case ast.Attribute(ast.Name(name), field) if self.parent and name == self.receiver:
                self.parent.fields[field].append(given)
                self._bind_fields(field, given)
            case ast.Attribute(holder, field):
                self.module.stores[last_name(holder), field].append(given)
            case ast.Tuple(parts) | ast.List(parts):
                for index, part in enumerate(parts):
                    self._bind(part, replace(given, value=_item(given.value, index, parts)))

    def _bind_fields(self, holder: str, given: Assigned) -> None:
        """Records a constructor's keyword arguments as attributes of the variable `holder`.

        A dataclass or a namespace keeps them so.
        """
        if isinstance(given.value, ast.Call) and last_name(given.value)[:1].isupper():
            for each in given.value.keywords:
                self.module.stores[holder, each.arg or ""].append(replace(given, value=each.value))


def _item(value: ast.expr | None, index: int, targets: list[ast.expr]) -> ast.expr | None:
    """Returns the expression for one target of a tuple assignment, or None if it is unknown."""
    if any(isinstance(each, ast.Starred) for each in targets):
        return None
    if isinstance(value, ast.Tuple) and len(value.elts) == len(targets):
        return value.elts[index]
    if isinstance(value, ast.Call):
        return ast.Subscript(value, ast.Constant(index), ast.Load())
    return None


Binding = Imported | Assigned | Scope | ast.arg
