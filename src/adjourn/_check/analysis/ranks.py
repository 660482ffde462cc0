"""Which ranks pass a condition.

Conditions are worked out for each rank of a pretend job, with whatever cannot be known left
unknown. So `rank == 0`, `not rank` and `local_rank in (-1, 0)` come out alike, and
`local_rank != -1` is true everywhere.
"""

import ast
import functools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from adjourn._check.analysis.flow import Flows, Guard
from adjourn._check.analysis.names import Names
from adjourn._check.analysis.scopes import Assigned, Binding, Scope, last_name, words
from adjourn._check.analysis.values import (
    BUILTINS,
    EVERYONE,
    NOTHING,
    OPERATORS,
    RANKS,
    SIZE,
    UNKNOWN,
    Values,
    apply,
    by_name,
    combine,
    environment,
    same,
    varies,
)

_MAX_DEPTH = 40
_MAIN_ONLY = re.compile(
    r"on_(local_)?(main|last)_process|on_(local_)?process"
    r"|(main|master|rank_?(0|zero))(_process|_rank)?_only"
    r"|(run_)?(only_on|only|on)_(main|master|rank_?(0|zero))(_process|_rank)?"
)
_TOTAL = re.compile(r"(?i)size|count|gpus|nproc|devices|world")  # every rank is below one of these
_OTHER_RANKS = ("len", "dim", "ndim", "ndimension", "matrix_rank")  # of tensors and matrices


class Ranks:
    def __init__(self, names: Names, flows: Flows) -> None:
        self._names, self._flows = names, flows
        self._bound: dict[Binding, Values] = {}
        self._passing = functools.cache(self._passing_one)

    def passing(self, guards: Iterable[Guard], scope: Scope) -> frozenset[int]:
        """The ranks that may get past all of these."""
        return EVERYONE.intersection(*(self._passing(guard, scope) for guard in guards))

    def _passing_one(self, guard: Guard, scope: Scope) -> set[int]:
        values = self.of(guard.test, scope, hopeful=guard.after_exit and not guard.holds)
        return {
            rank
            for rank, value in enumerate(values)
            if value is UNKNOWN or bool(value) == guard.holds
        }

    def entering(self, function: Scope) -> frozenset[int]:
        """The ranks that a function's decorators let in."""
        for node in function.decorators:
            outer = function.parent or function
            decorator = self._names.resolve(
                node.func if isinstance(node, ast.Call) else node, outer
            )
            if isinstance(decorator, Scope) and (inside := self._wrapped_on(decorator)) != EVERYONE:
                return inside
            name = decorator.rpartition(".")[2] if isinstance(decorator, str) else last_name(node)
            if _MAIN_ONLY.fullmatch(name.strip("_")):
                return frozenset({0})
        return EVERYONE

    def telling_names(self, module: Scope) -> Iterator[str]:
        """A module's variables, functions and decorators that depend on the rank."""
        for name, bindings in module.bindings.items():
            for each in bindings:
                is_wrapper = isinstance(each, Scope) and not each.is_class and each.children
                if varies(self._binding(each, module, 0)):
                    yield name
                elif isinstance(each, Scope) and is_wrapper and self._wrapped_on(each) != EVERYONE:
                    yield name

    def _wrapped_on(self, decorator: Scope) -> frozenset[int]:
        passing = [
            self.passing(step.place.guards, scope)
            for scope in decorator.family()
            for step in self._flows[scope].steps
            if isinstance(step.call.func, ast.Name)
            and (owner := scope.owner(step.call.func.id))
            and owner is not scope
            and owner.is_parameter(step.call.func.id)
        ]
        return frozenset().union(*passing) or EVERYONE

    def of(
        self,
        node: ast.expr | None,
        scope: Scope,
        given: Mapping[str, Any] | None = None,
        hopeful: bool = False,
        depth: int = 0,
    ) -> Values:
        """An expression's value on each rank, with `given` parameters.

        With `hopeful`, the unknown part of `rank == 0 and converged` is taken to come true.
        """

        def of(part: ast.expr) -> Values:
            return self.of(part, scope, given, hopeful and isinstance(node, ast.BoolOp), depth + 1)

        match node if depth < _MAX_DEPTH else None:
            case ast.Constant(value):
                return same(value)
            case ast.Name(name) if given and name in given:
                return same(given[name])
            case (ast.Name() | ast.Attribute()) as variable:
                return self._variable(variable, scope, depth)
            case ast.NamedExpr(_, value):
                return of(value)
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return apply(_flat, *map(of, items))
            case ast.UnaryOp(ast.Not() | ast.USub() as sign, operand):
                return apply(
                    operator.not_ if isinstance(sign, ast.Not) else operator.neg, of(operand)
                )
            case ast.BoolOp(kind, values):
                return combine([of(value) for value in values], isinstance(kind, ast.Or), hopeful)
            case ast.BinOp(left, kind, right) if type(kind) in OPERATORS:
                first, second = of(left), of(right)
                if first == RANKS and second == NOTHING and isinstance(kind, ast.Mod):
                    second = same(SIZE // 2)  # as in `rank % gpus_per_node`
                return apply(OPERATORS[type(kind)], first, second)
            case ast.IfExp(_, body, orelse):
                return next(filter(varies, (of(body), of(orelse))), NOTHING)
            case ast.Compare(left, kinds, rest):
                pairs = zip([left, *rest], kinds, rest, strict=False)
                parts = [self._compare(of(a), kind, of(b), (a, b), scope) for a, kind, b in pairs]
                return combine(parts, False, False)
            case ast.Subscript(value, key) if last_name(value) == "environ":
                return environment(key)
            case ast.Call(ast.Name(name), arguments) if name in BUILTINS:
                return apply(BUILTINS[name], *map(of, arguments))
            case ast.Call() as call:
                return self._call(call, scope, depth)
        return NOTHING

    def _compare(
        self,
        left: Values,
        kind: ast.cmpop,
        right: Values,
        nodes: tuple[ast.expr, ...],
        scope: Scope,
    ) -> Values:
        # `rank == source` and `rank in members` pick some ranks, whichever those are.
        if {left, right} == {RANKS, NOTHING}:
            if isinstance(kind, ast.In | ast.NotIn):
                right = same((0, 1))
            elif isinstance(kind, ast.Eq | ast.NotEq):
                # Where a loop gives each rank its turn, all of them come by in the end.
                bindings = [each for node in nodes for each in self._names.bindings(node, scope)]
                if not any(getattr(binding, "by_loop", False) for binding in bindings):
                    left, right = RANKS, same(0)
            elif not any(_TOTAL.search(word) for node in nodes for word in words(node)):
                left, right = (same(2) if side == NOTHING else side for side in (left, right))
        return apply(OPERATORS[type(kind)], left, right)

    def _call(self, call: ast.Call, scope: Scope, depth: int) -> Values:
        target = self._names.resolve(call.func, scope)
        name = target.rpartition(".")[2] if isinstance(target, str) else last_name(call)
        is_get = name == "get" and last_name(getattr(call.func, "value", call)) == "environ"
        if call.args and (is_get or name == "getenv"):
            return environment(call.args[0])
        if isinstance(target, Scope) and varies(values := self._binding(target, scope, depth)):
            return values
        return NOTHING if call.args and name == "rank" else by_name(name)

    def _variable(self, node: ast.expr, scope: Scope, depth: int) -> Values:
        bindings = self._names.bindings(node, scope)
        written = [each.value for each in bindings if isinstance(each, Assigned)]
        if any(getattr(each, "by_loop", False) for each in bindings) or any(
            value and last_name(value) in _OTHER_RANKS for value in written
        ):
            return NOTHING
        # A constant is the stand-in for a run without torchrun, or a first value.
        computed = [
            each for each in bindings if not isinstance(getattr(each, "value", None), ast.Constant)
        ]
        if len(bindings) == 1 and not computed:
            is_fixed = last_name(node).isupper() and not _TOTAL.search(last_name(node))
            return self._binding(bindings[0], scope, depth) if is_fixed else NOTHING
        owner = scope.owner(node.id) if isinstance(node, ast.Name) else None
        values = [self._binding(each, owner or scope, depth) for each in computed]
        if values and all(map(varies, values)):
            return next((each for each in values if not isinstance(each[0], str)), values[0])
        if len(bindings) == 1 and values[0] != NOTHING and isinstance(values[0][0], int):
            return values[0]
        return by_name(last_name(node))

    def _binding(self, binding: Binding, scope: Scope, depth: int) -> Values:
        if binding not in self._bound:
            self._bound[binding] = NOTHING  # ends cycles
            self._bound[binding] = self._value_of(binding, scope, depth + 1)
        return self._bound[binding]

    def _value_of(self, binding: Binding, scope: Scope, depth: int) -> Values:
        if isinstance(binding, Assigned):
            return self.of(binding.value, binding.scope, depth=depth)
        if isinstance(binding, Scope):
            returns = self._flows[binding].returns
            computed = [each for each in returns if not isinstance(each, ast.Constant)]
            values = [self.of(each, binding, depth=depth) for each in computed]
            return values[0] if values and all(map(varies, values)) else NOTHING
        is_first = isinstance(binding, ast.arg) and scope.positional[:1] == [binding.arg]
        return RANKS if is_first and is_spawned(scope, self._flows) else NOTHING


def _flat(*items: object) -> object:
    """Tuples of tuples could double in size with each assignment."""
    return UNKNOWN if any(isinstance(item, tuple) for item in items) else items


def is_spawned(function: Scope, flows: Flows) -> bool:
    """Whether its file passes it to `spawn`, which calls it with the rank."""
    return "spawn" in function.source.text and any(
        last_name(step.call) == "spawn"
        and function.name
        in map(last_name, [*step.call.args[:1], *(each.value for each in step.call.keywords)])
        for scope in function.module.family()
        for step in flows[scope].steps
    )
