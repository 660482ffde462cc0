"""Finds the calls that run in a group which `adjourn.process_group()` opens and will end.

`adjourn check` drops the findings of the process group rules for such calls.
"""

import ast
import functools
from collections.abc import Iterator

from adjourn._check.analysis.effects import GroupEffects
from adjourn._check.analysis.flow import Step
from adjourn._check.analysis.names import Names
from adjourn._check.analysis.scopes import Assigned, Scope
from adjourn._check.analysis.torch_api import Kind


def is_managed(names: Names, node: ast.expr, scope: Scope) -> bool:
    """True for `adjourn.process_group(...)` or `attempts(...)`, or a variable that holds one."""
    if isinstance(node, ast.Call):
        api = names.api(node.func, scope)
        return api is not None and api.kind is Kind.MANAGED
    return any(
        isinstance(each, Assigned)
        and isinstance(each.value, ast.Call)
        and is_managed(names, each.value, each.scope)
        for each in names.bindings(node, scope)
    )


def closes(names: Names, call: ast.Call, scope: Scope) -> bool:
    """True for `group.close()` on a group that `is_managed`."""
    match call.func:
        case ast.Attribute(group, "close"):
            return is_managed(names, group, scope)
    return False


class Coverage:
    """Tells which calls run inside a managed group, be it their function's or its callers'."""

    def __init__(self, effects: GroupEffects) -> None:
        self._effects = effects
        self._inside = functools.cache(lambda scope: set(self._steps_inside(scope)))
        self._is_entered_inside = functools.cache(self._has_only_callers_inside)

    def includes(self, scope: Scope, step: Step) -> bool:
        """True if every known way to a call passes through a managed group."""
        return step in self._inside(scope) or self._is_entered_inside(scope)

    def _has_only_callers_inside(self, function: Scope) -> bool:
        """True if every chain of known callers of a function leads back into a managed group."""
        stack, seen, is_covered = [function], {function}, False
        while stack:
            if not (callers := self._effects.callers.get(stack.pop())):
                return False
            for scope, step in callers:
                if step in self._inside(scope):
                    is_covered = True
                elif scope not in seen:
                    seen.add(scope)
                    stack.append(scope)
        return is_covered

    def _steps_inside(self, scope: Scope) -> Iterator[Step]:
        """Yields a scope's calls in a managed `with` block, or between an opening and its close."""
        if not scope.source.mentions("adjourn"):
            return
        names, steps, is_open = self._effects.names, self._effects.flows[scope].steps, False
        blocks = {node for each in steps for node in each.place.managers}
        for step in steps:
            if is_open or any(is_managed(names, node, scope) for node in step.place.managers):
                yield step
            if step.call not in blocks and is_managed(names, step.call, scope):
                is_open = True
            elif closes(names, step.call, scope):
                is_open = False
