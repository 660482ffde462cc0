"""ADJ003 and ADJ004 of `adjourn check`: calls that one rank may reach long before the others.

ADJ003 is a destroy or a barrier in `finally`, which a rank that has raised reaches alone. ADJ004 is
a destroy, a collective or a new group in `__del__`.
"""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator

from adjourn._check.analysis.effects import Effect, GroupEffects, RuleHit
from adjourn._check.analysis.scopes import Scope, last_name, words
from adjourn._check.analysis.torch_api import Kind, argument, is_pretend
from adjourn._check.analysis.values import varies

_IN_DEL = "is in __del__, which each rank runs at its own time."
_IN_FINALLY = "is in `finally`, where one rank's error can deadlock it."


def check(effects: GroupEffects, scopes: list[Scope]) -> Iterator[RuleHit]:
    for scope in scopes:
        excuses = _Excuses(effects, scope)
        for effect in effects.of(scope):
            kind, statement = effect.api.kind, effect.step.place.final
            if scope.name == "__del__" and kind in (Kind.DESTROY, Kind.COLLECTIVE, Kind.NEW_GROUP):
                yield RuleHit("ADJ004", effect, _IN_DEL)
            elif statement and (kind is Kind.DESTROY or effect.api.operation.endswith("barrier")):
                if not excuses.cover(effect, statement):
                    yield RuleHit("ADJ003", effect, _IN_FINALLY)


def _success(statement: ast.Try) -> tuple[set[str], set[ast.AST]]:
    """Returns the names that may show whether a `try` has succeeded, and its `finally` nodes.

    Those names are what its other blocks assign, `exc_info` and `exception`, and what the `finally`
    derives from them.
    """
    parts = [*statement.body, *statement.handlers, *statement.orelse]
    nodes = [node for part in parts for node in ast.walk(part)]
    signs = {last_name(node) for node in nodes if isinstance(getattr(node, "ctx", 0), ast.Store)}
    signs = signs - {"rank", "local_rank", "world_size", "distributed"} | {"exc_info", "exception"}
    final = {node for part in statement.finalbody for node in ast.walk(part)}
    signs |= {
        last_name(target)
        for node in final
        if isinstance(node, ast.Assign) and signs.intersection(words(node.value))
        for target in ast.walk(node.targets[0])
    }
    return signs, final


class _Excuses:
    """Recognises the cases in which a call in one function's `finally` is harmless."""

    def __init__(self, effects: GroupEffects, scope: Scope) -> None:
        self._effects, self._scope = effects, scope
        self._successes: dict[ast.Try, tuple[set[str], set[ast.AST]]] = {}

    def cover(self, effect: Effect, statement: ast.Try) -> bool:
        """True if this call in the `finally` of `statement` is harmless."""
        return (
            self._only_on_success(effect, statement)
            or self._releases_the_others(effect, statement)
            or self._has_no_peers
        )

    def _only_on_success(self, effect: Effect, statement: ast.Try) -> bool:
        """True if the call depends on a test of the exception, or of something the `try` sets."""
        if statement not in self._successes:
            self._successes[statement] = _success(statement)
        signs, final = self._successes[statement]
        guards = effect.step.place.guards
        tests = [each.test for each in guards if final.intersection(ast.walk(each.test))]
        if not effect.likely:
            tests.append(effect.step.call)  # as in `cleanup(succeeded)`
        return any(signs.intersection(words(test)) for test in tests)

    def _releases_the_others(self, effect: Effect, statement: ast.Try) -> bool:
        """True for the barrier of "rank 0 first", at which the other ranks are waiting already.

        There it is right that `finally` lets them go.
        """
        if effect.api.kind is Kind.DESTROY:
            return False
        ranks = self._effects.reaching(effect) & effect.ranks
        if any(not ranks & others for others in self._callers[effect.api.operation]):
            return True
        match statement.body:
            case [ast.If(test, _, [])]:
                is_by_rank = any("rank" in word for word in words(test))
                return is_by_rank or varies(self._effects.ranks.of(test, self._scope))
        return False

    @functools.cached_property
    def _callers(self) -> dict[str, set[frozenset[int]]]:
        """For each operation in the function, the sets of ranks that make a call of it."""
        found = defaultdict(set)
        for each in self._effects.of(self._scope):
            found[each.api.operation].add(self._effects.reaching(each) & each.ranks)
        return found

    @functools.cached_property
    def _has_no_peers(self) -> bool:
        """True if the function opens groups, and each has one rank or a backend for tests."""
        effects = self._effects.of(self._scope)
        calls = [each.origin[1] for each in effects if each.api.kind is Kind.OPEN]
        return bool(calls) and all(
            is_pretend(call) or getattr(argument(call, 3, "world_size"), "value", None) == 1
            for call in calls
        )
