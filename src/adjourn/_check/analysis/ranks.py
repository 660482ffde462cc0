"""Works out which ranks pass a condition, for `adjourn check`.

Conditions are evaluated for each rank of a pretend job, with whatever cannot be known left unknown.
So `rank == 0`, `not rank` and `local_rank in (-1, 0)` come out alike, and `local_rank != -1` is
true everywhere. `values.py` has the arithmetic on such values.
"""

import ast
import functools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from adjourn._check.analysis import libraries
from adjourn._check.analysis.flow import Condition, Flows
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
from adjourn._check.analysis.variables import Variable, VariableSources

_MAX_DEPTH = 40
_MAIN_ONLY = re.compile(
    r"on_(local_)?(main|last)_process|on_(local_)?process"
    r"|(main|master|rank_?(0|zero))(_process|_rank)?_only"
    r"|(run_)?(only_on|only|on)_(main|master|rank_?(0|zero))(_process|_rank)?"
)
_TOTAL = re.compile(r"(?i)size|count|gpus|nproc|devices|world")  # every rank is below one of these
_OTHER_RANKS = ("len", "dim", "ndim", "ndimension", "matrix_rank")  # of tensors and matrices


class RankConditions:
    """Evaluates expressions for each rank of the pretend job, following variables and calls."""

    def __init__(self, names: Names, flows: Flows) -> None:
        self._names, self._flows = names, flows
        self.variables = VariableSources(names, flows)
        self._bound: dict[Binding, Values] = {}
        self._held: dict[Variable, Values] = {}
        self._brought: dict[object, Values] = {}  # attributes, by their object and their name
        self.entering = functools.cache(self._entering)
        self._passing = functools.cache(self._passing_one)

    def passing(self, guards: Iterable[Condition], scope: Scope) -> frozenset[int]:
        """Returns the ranks that may get past all of these conditions."""
        return EVERYONE.intersection(*(self._passing(guard, scope) for guard in guards))

    def _passing_one(self, guard: Condition, scope: Scope) -> set[int]:
        values = self.of(guard.test, scope, hopeful=bool(guard.exit) and not guard.holds)
        return {
            rank
            for rank, value in enumerate(values)
            if value is UNKNOWN or bool(value) == guard.holds
        }

    def _entering(self, function: Scope) -> frozenset[int]:
        """Returns the ranks that a function's decorators, such as `rank_zero_only`, let in."""
        if function.name == "prepare_data" and function.parent:  # Lightning calls it on rank 0
            if any(map(libraries.class_named, self._names.unseen_bases(function.parent))):
                return frozenset({0})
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
        """Yields the names of a module's rank-dependent variables, functions and decorators."""
        for name, bindings in module.bindings.items():
            for each in bindings:
                is_wrapper = isinstance(each, Scope) and not each.is_class and each.children
                if varies(self._binding(each, module, 0)):
                    yield name
                elif isinstance(each, Scope) and is_wrapper and self._wrapped_on(each) != EVERYONE:
                    yield name

    def _wrapped_on(self, decorator: Scope) -> frozenset[int]:
        """Returns the ranks on which a decorator's wrapper calls the function that it wraps."""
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
        """Returns an expression's value on each rank. `given` has the values of some parameters.

        With `hopeful`, the unknown part of `rank == 0 and converged` is taken to come true.
        """

        def of(part: ast.expr) -> Values:
            return self.of(part, scope, given, hopeful and isinstance(node, ast.BoolOp), depth + 1)

        match node if depth < _MAX_DEPTH else None:
            case ast.Constant(value):
                return same(value)
            case ast.Name(name) if given and name in given:
                return same(given[name])
            case ast.Name() as variable:
                return self._variable(self.variables.at(variable, scope), depth)
            case ast.Attribute() as attribute:
                return self._attribute(attribute, scope, depth)
            case ast.Call(ast.Name("getattr"), [holder, ast.Constant(str(name)), *_]):
                return of(ast.Attribute(holder, name, ast.Load()))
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
            case ast.Subscript(value, entry) if last_name(value) == "environ":
                return environment(entry)
            case ast.Subscript(_, ast.Constant(str(key))):
                return by_name(key)
            case ast.Subscript(ast.Call() as call, ast.Constant(int(index))):
                return self._item(call, index, scope, depth)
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
        """Evaluates one comparison. An unknown value compared with a rank gets a stand-in."""
        # `rank == source` and `rank in members` pick some ranks, whichever those are.
        if {left, right} == {RANKS, NOTHING}:
            if isinstance(kind, ast.In | ast.NotIn):
                right = same((0, 1))
            elif isinstance(kind, ast.Eq | ast.NotEq):
                # Where a loop gives each rank its turn, all of them come by in the end.
                if not any(self.variables.at(node, scope).is_set_by_a_loop for node in nodes):
                    left, right = RANKS, same(0)
            elif not any(_TOTAL.search(word) for node in nodes for word in words(node)):
                left, right = (same(2) if side == NOTHING else side for side in (left, right))
        return apply(OPERATORS[type(kind)], left, right)

    def _call(self, call: ast.Call, scope: Scope, depth: int) -> Values:
        """Evaluates a call as a read of the environment, by its callee's result, or by its name."""
        target = self._names.resolve(call.func, scope)
        name = target.rpartition(".")[2] if isinstance(target, str) else last_name(call)
        is_get = name == "get" and last_name(getattr(call.func, "value", call)) == "environ"
        if call.args and (is_get or name == "getenv"):
            return environment(call.args[0])
        if isinstance(target, Scope) and varies(values := self._binding(target, scope, depth)):
            return values
        return NOTHING if call.args and name == "rank" else by_name(name)

    def _item(self, call: ast.Call, index: int, scope: Scope, depth: int) -> Values:
        """Evaluates one item of a function's result, as in `rank, size = get_dist_info()`."""
        if not (callee := self._names.callee(call, scope)):
            return NOTHING
        rows = [getattr(each, "elts", [])[index:] for each in self._flows[callee].returns]
        items = [Assigned(row[0] if row else None, callee) for row in rows]
        return self._agreed(items, callee, depth) or NOTHING

    def _agreed(self, bindings: Iterable[Binding], scope: Scope, depth: int) -> Values | None:
        """Returns a variable's values if every non-constant binding depends on rank, or None."""
        values = [self._binding(each, scope, depth) for each in bindings if not _is_constant(each)]
        if not values or not all(map(varies, values)):
            return None
        return next((each for each in values if not isinstance(each[0], str)), values[0])

    def _attribute(self, node: ast.Attribute, scope: Scope, depth: int) -> Values:
        """Evaluates an attribute by its bindings or name, or else by its object's origin."""
        variable = self.variables.at(node, scope)
        values = self._variable(variable, depth)
        if values != NOTHING or variable.bindings:
            return values
        is_named = isinstance(node.value, ast.Name | ast.Attribute)
        key = (self.variables.at(node.value, scope) if is_named else node.value, node.attr)
        if key not in self._brought:
            self._brought[key] = NOTHING  # ends cycles
            sources = self.variables.sources(node.value, node.attr, scope)
            self._brought[key] = self._agreed(sources, scope, depth) or NOTHING
        return self._brought[key]

    def _variable(self, variable: Variable, depth: int) -> Values:
        if variable not in self._held:
            self._held[variable] = by_name(variable.name)  # ends cycles
            self._held[variable] = self._held_by(variable, depth)
        return self._held[variable]

    def _held_by(self, variable: Variable, depth: int) -> Values:
        """Evaluates a variable by its bindings, and falls back on what its name suggests."""
        name, bindings, scope = variable.name, variable.bindings, variable.scope
        written = [each.value for each in bindings if isinstance(each, Assigned)]
        if variable.is_set_by_a_loop or any(
            value and last_name(value) in _OTHER_RANKS for value in written
        ):
            return NOTHING
        if found := self._agreed(bindings, scope, depth):
            return found
        if by_name(name) == NOTHING or bindings:
            if found := self._agreed(self.variables.stored(variable), scope, depth):
                return found
        if len(bindings) != 1:
            return by_name(name)
        only = self._binding(bindings[0], scope, depth)
        if _is_constant(bindings[0]):
            return only if name.isupper() and not _TOTAL.search(name) else NOTHING
        return only if only != NOTHING and isinstance(only[0], int) else by_name(name)

    def _binding(self, binding: Binding, scope: Scope, depth: int) -> Values:
        if binding not in self._bound:
            self._bound[binding] = NOTHING  # ends cycles
            self._bound[binding] = self._value_of(binding, scope, depth + 1)
        return self._bound[binding]

    def _value_of(self, binding: Binding, scope: Scope, depth: int) -> Values:
        """Evaluates one binding: an assignment, a function's result, or a parameter's arguments."""
        if isinstance(binding, Assigned):
            return self.of(binding.value, binding.scope, depth=depth)
        if isinstance(binding, Scope):
            returns = self._flows[binding].returns
            computed = [each for each in returns if not isinstance(each, ast.Constant)]
            values = [self.of(each, binding, depth=depth) for each in computed]
            return values[0] if values and all(map(varies, values)) else NOTHING
        if not isinstance(binding, ast.arg):
            return NOTHING
        if scope.positional[:1] == [binding.arg] and self.variables.is_spawned(scope):
            return RANKS
        if by_name(binding.arg) != NOTHING:
            return NOTHING  # its name tells enough, and its callers need not be read
        passed = self.variables.arguments(scope, binding.arg)
        is_ever_fixed = any(map(_is_constant, passed))
        return (not is_ever_fixed and self._agreed(passed, scope, depth)) or NOTHING


def _is_constant(binding: Binding) -> bool:
    """True for an assigned constant, which is often a first value or a single-process fallback."""
    return isinstance(binding, Assigned) and isinstance(binding.value, ast.Constant)


def _flat(*items: object) -> object:
    """Returns the items as a tuple, or `UNKNOWN` if one of them is a tuple itself.

    Tuples of tuples could double in size with each assignment.
    """
    return UNKNOWN if any(isinstance(item, tuple) for item in items) else items
