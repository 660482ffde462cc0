"""Tells whether the condition of an early exit is related to the conditions of a later call.

If so, the exit may never be taken when the call is made, and `adjourn check` does not blame it.
`effects.py` asks this for each exit that only some ranks take.
"""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from adjourn._check.analysis.flow import Condition
from adjourn._check.analysis.ranks import RankConditions
from adjourn._check.analysis.scopes import Assigned, Scope, shape
from adjourn._check.analysis.values import NOTHING

_MAX_DEPTH = 6
_MAX_BINDINGS = 32
_NEGATED: dict[type, type] = {
    ast.NotEq: ast.Eq,
    ast.IsNot: ast.Is,
    ast.NotIn: ast.In,
    ast.GtE: ast.Lt,
    ast.LtE: ast.Gt,
}


@dataclass(frozen=True)
class _Claim:
    """One part of a condition, such as `not sharded` or `mode == "fsdp"`."""

    subject: object
    test: object
    holds: bool


class Correlation:
    """Compares conditions by splitting them into claims, and looking for two that conflict."""

    def __init__(self, ranks: RankConditions) -> None:
        self._ranks = ranks
        self._claims = functools.cache(lambda *given: frozenset(self._parts(*given)))

    def may_exclude(self, leaving: Condition, others: list[Condition], scope: Scope) -> bool:
        """True if it may be that no rank takes the exit `leaving` when the `others` hold.

        After `if not sharded and rank != 0: return`, every rank is there under `if sharded:`.
        """
        return any(self._is_set_on_the_way(leaving, each, scope) for each in others) or any(
            claim.subject == other.subject and claim != other
            for claim in self._claims(leaving.test, not leaving.holds, scope)
            for guard in others
            for other in self._claims(guard.test, guard.holds, scope)
        )

    def _is_set_on_the_way(self, leaving: Condition, later: Condition, scope: Scope) -> bool:
        """True if the branch with the exit also turns off a flag that the later call depends on."""
        test, holds = later.test, later.holds
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test, holds = test.operand, not holds
        if not leaving.exit or not isinstance(test, ast.Name | ast.Attribute):
            return False
        return any(
            isinstance(each, Assigned)
            and each.scope is scope
            and each.line < leaving.exit.lineno <= each.until < test.lineno
            and isinstance(each.value, ast.Constant)
            and bool(each.value.value) != holds
            for each in self._ranks.variables.at(test, scope).bindings[:_MAX_BINDINGS]
        )

    def _parts(self, test: ast.expr, holds: bool, scope: Scope, depth: int = 0) -> Iterator[_Claim]:
        """Yields the claims in a condition, and follows variables that are set only once."""
        match test if depth < _MAX_DEPTH else None:
            case ast.BoolOp(_, values):
                for value in values:
                    yield from self._parts(value, holds, scope, depth + 1)
            case ast.UnaryOp(ast.Not(), operand):
                yield from self._parts(operand, not holds, scope, depth + 1)
            case _ if self._ranks.of(test, scope) != NOTHING and not isinstance(test, ast.Name):
                return  # worked out for each rank, so nothing has to be assumed
            case ast.Compare(left, [kind], [right]):
                plain = _NEGATED.get(type(kind), type(kind))
                yield _Claim(shape(left), (plain, shape(right)), holds == (plain is type(kind)))
            case _:
                yield _Claim(shape(test), None, holds)
                if (meaning := self._ranks.variables.written(test, scope)) and meaning is not test:
                    yield from self._parts(meaning, holds, scope, depth + 1)
