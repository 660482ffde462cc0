"""ADJ003 and ADJ004: calls in places that one rank may reach long before the others."""

import ast
from collections.abc import Iterator

from adjourn._check.effects import Effect, Effects, Report, report, words
from adjourn._check.scopes import Scope, last_name
from adjourn._check.torch_api import Kind


def check(effects: Effects, scopes: list[Scope]) -> Iterator[Report]:
    for scope in scopes:
        for effect in effects.of(scope):
            kind = effect.api.kind
            if scope.name == "__del__" and kind in (Kind.DESTROY, Kind.COLLECTIVE, Kind.NEW_GROUP):
                yield report(
                    "ADJ004", effect, "is in __del__, which each rank runs at its own time."
                )
            elif (kind is Kind.DESTROY or effect.api.name == "barrier") and _runs_on_failure(
                effect
            ):
                yield report(
                    "ADJ003", effect, "is in `finally`, where one rank's error can deadlock it."
                )


def _runs_on_failure(effect: Effect) -> bool:
    statement = effect.step.place.final
    if statement is None:
        return False
    # A test of something that the `try` sets, or of the exception, is how success is told.
    parts = [*statement.body, *statement.handlers, *statement.orelse]
    signs = {"exc_info", "exception"} | {
        last_name(node)
        for part in parts
        for node in ast.walk(part)
        if isinstance(getattr(node, "ctx", None), ast.Store)
    }
    final = {node for part in statement.finalbody for node in ast.walk(part)}
    signs |= {
        last_name(target)
        for node in final
        if isinstance(node, ast.Assign) and signs.intersection(words(node.value))
        for root in node.targets
        for target in ast.walk(root)
    }
    signs -= {"rank", "local_rank", "world_size", "distributed"}
    tests = [
        each.test for each in effect.step.place.guards if final.intersection(ast.walk(each.test))
    ]
    if not effect.is_direct and not effect.likely:
        tests.append(effect.step.call)  # as in `cleanup(succeeded)`
    return not any(signs.intersection(words(test)) for test in tests)
