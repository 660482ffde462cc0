"""ADJ003 and ADJ004: calls in places that one rank may reach long before the others."""

import ast
import re
from collections.abc import Iterator

from adjourn._check.analysis.effects import Effect, Effects, Report
from adjourn._check.analysis.scopes import Scope, last_name, words
from adjourn._check.analysis.torch_api import Kind, argument
from adjourn._check.analysis.values import varies

_ONE_PROCESS = re.compile(r"fake|threaded|mock")  # backends for tests, with no peer to wait for
_IN_DEL = "is in __del__, which each rank runs at its own time."
_IN_FINALLY = "is in `finally`, where one rank's error can deadlock it."


def check(effects: Effects, scopes: list[Scope]) -> Iterator[Report]:
    for scope in scopes:
        for effect in effects.of(scope):
            kind, statement = effect.api.kind, effect.step.place.final
            if scope.name == "__del__" and kind in (Kind.DESTROY, Kind.COLLECTIVE, Kind.NEW_GROUP):
                yield Report("ADJ004", effect, _IN_DEL)
            elif statement and (kind is Kind.DESTROY or effect.api.operation.endswith("barrier")):
                is_harmless = (
                    _only_on_success(effect, statement)
                    or _releases_the_others(effects, effect, statement)
                    or _has_no_peers(effects, scope)
                )
                if not is_harmless:
                    yield Report("ADJ003", effect, _IN_FINALLY)


def _only_on_success(effect: Effect, statement: ast.Try) -> bool:
    """Success is told by testing the exception, or something that the `try` sets."""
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
    guards = effect.step.place.guards
    tests = [each.test for each in guards if final.intersection(ast.walk(each.test))]
    if not effect.likely:
        tests.append(effect.step.call)  # as in `cleanup(succeeded)`
    return any(signs.intersection(words(test)) for test in tests)


def _releases_the_others(effects: Effects, effect: Effect, statement: ast.Try) -> bool:
    """In "rank 0 first" the others already wait at a barrier, and `finally` lets them go."""
    if effect.api.kind is Kind.DESTROY:
        return False
    ranks = effects.reaching(effect) & effect.ranks
    others = [
        each for each in effects.of(effect.scope) if each.api.operation == effect.api.operation
    ]
    if any(not ranks & effects.reaching(each) & each.ranks for each in others):
        return True
    match statement.body:
        case [ast.If(test, _, [])]:
            is_by_rank = any("rank" in word for word in words(test))
            return is_by_rank or varies(effects.ranks.of(test, effect.scope))
    return False


def _has_no_peers(effects: Effects, scope: Scope) -> bool:
    calls = [each.origin[1] for each in effects.of(scope) if each.api.kind is Kind.OPEN]
    return bool(calls) and all(
        _ONE_PROCESS.match(str(getattr(argument(call, 0, "backend"), "value", "")))
        or getattr(argument(call, 3, "world_size"), "value", None) == 1
        for call in calls
    )
