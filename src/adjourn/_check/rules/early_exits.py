"""Merges the hits of `adjourn check` that one early exit causes into one finding at that exit.

Otherwise there would be a finding for each call that the exit makes some ranks miss.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from adjourn._check.analysis.effects import GroupEffects, RuleHit
from adjourn._check.analysis.scopes import last_name


def merged(effects: GroupEffects, hits: Iterable[RuleHit]) -> Iterator[RuleHit]:
    """Yields one hit for each early exit, and all hits without an exit as they are."""
    by_exit: dict[ast.stmt, list[RuleHit]] = defaultdict(list)
    for hit in hits:
        if hit.exit:
            by_exit[hit.exit].append(hit)
        else:
            yield hit
    for missed in by_exit.values():
        first = min(missed, key=_importance)
        # `if rank != 0: return` marks the rest as one rank's work, so a lone call is to blame.
        is_stray_call = len(missed) == 1 and len(effects.reaching(first.effect)) == 1
        yield replace(first, exit=None) if is_stray_call else first


def _importance(hit: RuleHit) -> tuple[bool, bool, int]:
    """Returns a sort key that puts first the call in which the other ranks will be waiting."""
    line = hit.effect.step.call.lineno
    return hit.code != "ADJ005", hit.exit is not None and line < hit.exit.lineno, line


def message(hit: RuleHit, statement: ast.stmt) -> str:
    """Returns the text of a finding at the exit `statement`."""
    effect = hit.effect
    if isinstance(statement, ast.Expr):
        leaving = f"{last_name(statement.value)}()"
    else:
        leaving = f"`{type(statement).__name__.lower()}`"
    line = effect.scope.source.cell_and_line(effect.step.call.lineno)[1]
    does = "ends the group" if hit.code == "ADJ002" else "waits for every rank"
    return f"{leaving} makes some ranks skip line {line}, where {effect.subject} {does}."
