"""Resolves what an expression refers to, through aliases, imports, classes and other files.

This is part of `adjourn check`. Whatever is ambiguous or too deeply nested resolves to None.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from adjourn._check.analysis import torch_api
from adjourn._check.analysis.project import Parts, Project
from adjourn._check.analysis.scopes import Assigned, Binding, Imported, Scope, last_name

_MAX_HOPS = 24
_MAX_STARS = 32  # a facade with more would have us parse a whole library to find one name


@dataclass(frozen=True)
class Instance:
    """An object of a class that is defined in the checked files."""

    of: Scope


# What an expression refers to: a dotted name outside of the checked files, the place of a module
# among them, a function or class, an object, or None if it is unknown.
Target = str | Parts | Scope | Instance | None


class Names:
    """Resolves names across the files of a project, and caches the results."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self._known: dict[tuple[Scope, str], Target] = {}
        self._lineages: dict[Scope, list[Scope]] = {}

    def resolve(self, node: ast.expr | None, scope: Scope, hops: int = 0) -> Target:
        """Returns what a name, an attribute or a constructor call refers to, or None if unknown."""
        if hops > _MAX_HOPS:
            return None
        match node:
            case ast.Name(name):
                return self._name(name, scope, hops + 1)
            case ast.Attribute(value, name):
                return self._member(self.resolve(value, scope, hops + 1), name, hops + 1)
            case ast.Call(ast.Name("super")) if scope.is_method and scope.parent:
                bases = self.lineage(scope.parent)[1:]
                return Instance(bases[0]) if bases else None
            case ast.Call(function):
                target = self.resolve(function, scope, hops + 1)
                return Instance(target) if isinstance(target, Scope) and target.is_class else None
        return None

    def api(self, node: ast.expr, scope: Scope) -> torch_api.Api | None:
        """Returns the entry of `torch_api` that an expression names, or None."""
        return torch_api.lookup(self.resolve(node, scope))

    def lineage(self, cls: Scope, hops: int = 0) -> list[Scope]:
        """Returns a class, followed by those of its bases that are defined in the checked files."""
        if hops > _MAX_HOPS:
            return [cls]
        if cls not in self._lineages:
            self._lineages[cls] = [cls]
            bases = [
                self.resolve(base, cls.parent or cls) for base in getattr(cls.node, "bases", ())
            ]
            above = [
                each
                for base in bases
                if isinstance(base, Scope)
                for each in self.lineage(base, hops + 1)
            ]
            self._lineages[cls] = list(dict.fromkeys([cls, *above]))
        return self._lineages[cls]

    def unseen_bases(self, cls: Scope) -> list[str]:
        """Returns the dotted names of a class's bases whose source is not in the checked files."""
        bases = [
            self.resolve(base, each.parent or each)
            for each in self.lineage(cls)
            for base in getattr(each.node, "bases", ())
        ]
        return [base for base in bases if isinstance(base, str)]

    def bindings(self, node: ast.expr, scope: Scope) -> list[Binding]:
        """Returns every binding of a variable or an attribute."""
        if isinstance(node, ast.Name):
            owner = scope.owner(node.id)
            return list(self._origins(owner, node.id)) if owner else []
        if not isinstance(node, ast.Attribute):
            return []
        match self.resolve(node.value, scope):
            case Instance(cls):
                return self._class_bindings(cls, node.attr)[1]
            case tuple(place) if module := self.project.module_at(place):
                return module.bindings.get(node.attr, [])
        return []

    def _origins(self, owner: Scope, name: str) -> Iterator[Binding]:
        """Yields a name's bindings. For an import, it yields those in the source module."""
        for binding in owner.bindings[name]:
            if isinstance(binding, Imported):
                path, _, last = binding.dotted.rpartition(".")
                place = self._import(path if path.strip(".") else f"{path}.", owner, 0)
                if isinstance(place, tuple) and (module := self.project.module_at(place)):
                    yield from module.bindings.get(last, ())
            else:
                yield binding

    def _class_bindings(self, cls: Scope, name: str) -> tuple[Scope, list[Binding]]:
        """Returns the first class in the lineage that binds an attribute, and those bindings."""
        for each in self.lineage(cls):
            if found := each.bindings.get(name, []) + each.fields.get(name, []):
                return each, found
        return cls, []

    def _name(self, name: str, scope: Scope, hops: int) -> Target:
        owner = scope.owner(name) or scope.module
        if name == owner.receiver and owner.parent:
            return Instance(owner.parent)
        if (owner, name) not in self._known:
            self._known[owner, name] = None  # ends cycles
            self._known[owner, name] = (
                self._agreed(owner.bindings[name], owner, hops)
                if name in owner.bindings
                else self._starred(name, owner, hops)
            )
        return self._known[owner, name]

    def _starred(self, name: str, module: Scope, hops: int) -> Target:
        """Resolves a name that may come from a `from ... import *`."""
        for prefix in module.stars if len(module.stars) <= _MAX_STARS else ():
            target = self._import(prefix + name, module, hops)
            if target and (not isinstance(target, str) or torch_api.is_known(target)):
                return target
        return None

    def _agreed(self, bindings: list[Binding], owner: Scope, hops: int) -> Target:
        """Returns the one target that all bindings agree on, or None.

        A constant fallback, such as `dist = None`, does not count. Of several definitions the last
        wins.
        """
        real = [each for each in bindings if not _is_placeholder(each)]
        if real and all(isinstance(each, Scope) for each in real):
            return self._follow(real[-1], owner, hops)
        targets = {self._follow(binding, owner, hops) for binding in real}
        return targets.pop() if len(targets) == 1 else None

    def _follow(self, binding: Binding, owner: Scope, hops: int) -> Target:
        """Returns the target of one binding. A parameter is resolved by its annotation."""
        match binding:
            case Imported(dotted):
                return self._import(dotted, owner, hops)
            case Assigned(value, scope):
                return self.resolve(value, scope, hops + 1)
            case ast.arg(annotation=annotation):
                cls = self.resolve(annotation, owner.parent or owner, hops + 1)
                return Instance(cls) if isinstance(cls, Scope) and cls.is_class else None
        return binding if isinstance(binding, Scope) else None

    def _import(self, dotted: str, scope: Scope, hops: int) -> Target:
        """Resolves an import within the checked files, or else returns its dotted name."""
        # Even when torch's own source is given, its calls mean what the table says.
        start = None if torch_api.is_known(dotted) else self.project.start(dotted, scope.source)
        if start is None:
            return dotted
        target: Target = start[0]
        for name in filter(None, start[1]):
            target = self._member(target, name, hops + 1)
        return target or dotted

    def _member(self, target: Target, name: str, hops: int) -> Target:
        """Resolves the attribute `name` of a target."""
        if hops > _MAX_HOPS:
            return None
        match target:
            case str(dotted):
                return f"{dotted}.{name}"
            case tuple(place):
                return self._in_module(place, name, hops)
            case Instance(cls) | (Scope(is_class=True) as cls):
                owner, bindings = self._class_bindings(cls, name)
                if (owner, f".{name}") not in self._known:
                    self._known[owner, f".{name}"] = None
                    self._known[owner, f".{name}"] = self._agreed(bindings, owner, hops)
                return self._known[owner, f".{name}"]
        return None

    def _in_module(self, place: Parts, name: str, hops: int) -> Target:
        """Resolves a name in a checked module or package, where it may also be a submodule."""
        module = self.project.module_at(place)
        submodule = (*place, name) if self.project.has((*place, name)) else None
        if module is None or (submodule and name not in module.bindings):
            return submodule
        return self._name(name, module, hops + 1) or submodule

    def callee(self, call: ast.Call, scope: Scope) -> Scope | None:
        """Returns the function in the checked files that a call runs, or None.

        That is `__init__` for a class, and `__call__` or `forward` for an object.
        """
        match self.resolve(call.func, scope):
            case Scope(is_class=True) as cls:
                target = self._member(cls, "__init__", 0)
            case Instance() as instance:
                target = self._member(instance, "__call__", 0) or self._member(
                    instance, "forward", 0
                )
            case other:
                target = other
        return target if isinstance(target, Scope) and not target.is_class else None

    def passed(self, call: ast.Call, scope: Scope, callee: Scope, name: str) -> ast.expr | None:
        """Returns the argument that `call` passes for the callee's parameter `name`, or None."""
        positional = callee.positional
        if callee.receiver and not self._names_the_receiver(call, scope, callee):
            positional = positional[1:]
        return torch_api.argument(
            call, positional.index(name) if name in positional else None, name
        )

    def _names_the_receiver(self, call: ast.Call, scope: Scope, callee: Scope) -> bool:
        """True if a call passes `self` explicitly, as in `Base.method(self)`."""
        if not isinstance(call.func, ast.Attribute) or call.func.attr != callee.name:
            return False
        is_bound = any(last_name(node) == "classmethod" for node in callee.decorators)
        return not is_bound and isinstance(self.resolve(call.func.value, scope), Scope)


def _is_placeholder(binding: Binding) -> bool:
    return isinstance(binding, Assigned) and isinstance(binding.value, ast.Constant)
