"""Finds where a variable gets its values: assignments, the calls of its function, and other files.

This is part of `adjourn check`. `ranks.py` and `objects.py` evaluate the expressions that it finds.
"""

import ast
import functools
import re
from collections import defaultdict
from dataclasses import dataclass

from adjourn._check.analysis.flow import Flows
from adjourn._check.analysis.names import Names
from adjourn._check.analysis.scopes import Assigned, Binding, Scope, last_name
from adjourn._check.analysis.torch_api import argument
from adjourn._check.inputs.source import Source

_MAX_NEIGHBOURS = 16  # more would have us parse a whole library to learn one value
_MAX_BINDINGS = 32
_IMPORT = re.compile(r"\n[ \t]*(?:from|import) ([^\n]*)")
_Site = tuple[Scope, ast.Call]


@dataclass(frozen=True, eq=False)
class Variable:
    """A name, or an attribute of some object. Every use of it gets the same record."""

    name: str
    bindings: list[Binding]
    scope: Scope  # that owns the name; for an attribute, the module that uses it
    holder: str = ""  # `args` for `args.rank`

    @functools.cached_property
    def is_set_by_a_loop(self) -> bool:
        return any(isinstance(each, Assigned) and each.over for each in self.bindings)


class VariableSources:
    """Looks up variables and their sources. It parses only files whose text looks relevant."""

    def __init__(self, names: Names, flows: Flows) -> None:
        self._names, self._flows, self._project = names, flows, names.project
        self._known: dict[object, Variable] = {}
        self._calls = functools.cache(self._calls_by_name)
        self._sites = functools.cache(self._sites_by_callee)
        self._neighbours = functools.cache(self._linked_files)

    def at(self, node: ast.expr, scope: Scope) -> Variable:
        """Returns the variable that a name or an attribute refers to in this scope."""
        name, holder = last_name(node), ""
        if isinstance(node, ast.Attribute):
            owner, holder = scope.module, last_name(node.value)
            key: object = (owner, self._names.resolve(node.value, scope), holder, name)
        else:
            owner = scope.owner(name) or scope
            key = (owner, type(node), name)
        if key not in self._known:
            self._known[key] = Variable(name, self._names.bindings(node, scope), owner, holder)
        return self._known[key]

    def written(self, node: ast.expr | None, scope: Scope) -> ast.expr | None:
        """Returns the value of a variable that is set once, or else the expression itself."""
        match self.at(node, scope).bindings if node else None:
            case [Assigned(value)] if value:
                return value
        return node

    def stored(self, variable: Variable) -> list[Assigned]:
        """Returns the assignments to an attribute from outside its class, as `args.gpu = rank`."""
        if variable.holder in ("", "self"):
            return []
        others = [
            self._project.load(each)
            for each in self._neighbours(variable.scope)
            if f"{variable.holder}.{variable.name}" in each.text
        ]
        key = (variable.holder, variable.name)
        return [
            each for module in (variable.scope, *others) if module for each in module.stores[key]
        ]

    def sources(self, holder: ast.expr, name: str, scope: Scope) -> list[Assigned]:
        """Traces the attribute `name` of `holder` one step back, to where that object came from.

        It returns expressions for the same attribute in a caller, an assignment or a function's
        result, or the argument of a constructor.
        """
        origins: list[Assigned] = []
        if not isinstance(holder, ast.Call):
            variable = self.at(holder, scope)
            for each in variable.bindings[:_MAX_BINDINGS]:
                if isinstance(each, ast.arg) and each.arg != variable.scope.receiver:
                    origins += self.arguments(variable.scope, each.arg)
                elif isinstance(each, Assigned):
                    origins.append(each)
        elif isinstance(callee := self._names.resolve(holder.func, scope), Scope):
            if callee.is_class:  # a dataclass or a named tuple
                position = list(callee.declared).index(name) if name in callee.declared else None
                return [Assigned(argument(holder, position, name), scope)]
            origins += [Assigned(each, callee) for each in self._flows[callee].returns]
        elif last_name(holder)[:1].isupper():
            return [Assigned(argument(holder, None, name), scope)]
        return [
            Assigned(ast.Attribute(each.value, name, ast.Load()), each.scope)
            for each in origins
            if not isinstance(each.value, ast.Constant | None)
        ]

    def arguments(self, function: Scope, name: str) -> list[Assigned]:
        """Returns what each call of a function in the checked files passes for a parameter."""
        called_as = {function.name}
        if function.name == "__init__" and function.parent:
            called_as.add(function.parent.name)
        others = [
            self._project.load(each)
            for each in self._importers(function.source)
            if any(f"{word}(" in each.text for word in called_as)
        ]
        return [
            Assigned(self._names.passed(call, scope, function, name), scope, line=call.lineno)
            for module in (function.module, *others)
            if module
            for word in sorted(called_as)
            for scope, call in self._sites(module, word).get(function, ())
            if scope is not function
        ]

    def is_spawned(self, function: Scope) -> bool:
        """True if a function's own file passes it to `spawn`, which calls it with the rank."""
        return function.source.mentions("spawn") and any(
            last_name(each) == function.name
            for _, call in self._calls(function.module).get("spawn", ())
            for each in (*call.args[:1], *(keyword.value for keyword in call.keywords))
        )

    def _calls_by_name(self, module: Scope) -> dict[str, list[_Site]]:
        calls = defaultdict(list)
        for scope in module.family():
            for step in self._flows[scope].steps:
                calls[last_name(step.call)].append((scope, step.call))
        return calls

    def _sites_by_callee(self, module: Scope, name: str) -> dict[Scope | None, list[_Site]]:
        """Returns a module's calls of something named `name`, grouped by the function they run."""
        sites = defaultdict(list)
        for scope, call in self._calls(module).get(name, ()):
            sites[self._names.callee(call, scope)].append((scope, call))
        return sites

    @functools.cached_property
    def _by_imported_word(self) -> dict[str, list[Source]]:
        """The files that have each word in an import line.

        This is read from the text, so that files need not be parsed to find who imports what.
        """
        index = defaultdict(list)
        for source in self._project.sources:
            lines = " ".join(_IMPORT.findall(f"\n{source.text}"))
            for word in set(re.findall(r"\w+", lines)):
                index[word].append(source)
        return index

    def _importers(self, source: Source) -> list[Source]:
        """Returns the files that seem to import this one, or none if there are too many."""
        found = self._by_imported_word.get(source.path.stem, [])
        return (
            [each for each in found if each is not source] if len(found) <= _MAX_NEIGHBOURS else []
        )

    def _linked_files(self, module: Scope) -> list[Source]:
        """Returns the files that a module imports, and those that seem to import it."""
        linked = {*self._project.imported_by(module), *self._importers(module.source)}
        return sorted(linked, key=lambda each: each.path)
