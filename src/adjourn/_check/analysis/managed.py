"""Which calls run in a group that `adjourn.process_group()` opened, and that it will end."""

import ast

from adjourn._check.analysis.effects import Effects
from adjourn._check.analysis.flow import Step
from adjourn._check.analysis.names import Names
from adjourn._check.analysis.scopes import Assigned, Scope
from adjourn._check.analysis.torch_api import Kind


def is_managed(names: Names, node: ast.expr, scope: Scope) -> bool:
    """Whether this is `adjourn.process_group(...)`, or a variable that holds its result."""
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
    match call.func:
        case ast.Attribute(group, "close"):
            return is_managed(names, group, scope)
    return False


def covers(effects: Effects, scope: Scope, step: Step) -> bool:
    """Whether every known way to a call passes through such a group."""
    stack, seen, is_covered = [(scope, step)], {(scope, step)}, False
    while stack:
        scope, step = stack.pop()
        if _is_inside(effects, scope, step):
            is_covered = True
        elif callers := effects.callers.get(scope):
            stack += [each for each in callers if each not in seen]
            seen.update(callers)
        else:
            return False
    return is_covered


def _is_inside(effects: Effects, scope: Scope, step: Step) -> bool:
    if "adjourn" not in scope.source.text:
        return False
    if any(is_managed(effects.names, node, scope) for node in step.place.managers):
        return True
    steps, is_open = effects.flows[scope].steps, False
    blocks = {node for each in steps for node in each.place.managers}
    for each in steps[: steps.index(step)]:
        if each.call not in blocks and is_managed(effects.names, each.call, scope):
            is_open = True
        elif closes(effects.names, each.call, scope):
            is_open = False
    return is_open
