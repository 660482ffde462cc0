"""Plans the fix for ADJ001: a `destroy_process_group()` as the last thing that a script does.

This is the only change that `adjourn check --fix` makes. It is planned only if nothing can use the
group afterwards and every rank gets there. `rewrite.py` applies it.
"""

import ast
import re

from adjourn._check.analysis.effects import Effect, GroupEffects
from adjourn._check.analysis.flow import is_exit_call
from adjourn._check.analysis.scopes import Function, Imported, Scope, last_name
from adjourn._check.analysis.torch_api import Kind
from adjourn._check.findings import Insertion

# These can use the group after the script's last line.
_OUTLIVES = re.compile(
    r"\b(atexit|threading|concurrent|Thread|Timer|weakref|__del__|async_op|isend|irecv)\b"
)
_DESTROY = "destroy_process_group"


def plan(effects: GroupEffects, opening: Effect) -> tuple[Insertion, ...]:
    """Returns the insertions that destroy the group of `opening`, or none if that is not safe."""
    scope, source, call = opening.scope, opening.scope.source, opening.step.call
    if source.cell_lines or not opening.is_direct or _OUTLIVES.search(source.text):
        return ()
    block = _last_block(effects, scope)
    # Only an opening that surely ran: otherwise there may be no group, or somebody else's.
    if not any(getattr(statement, "value", None) is call for statement in block):
        return ()
    in_file = [each for part in scope.module.family() for each in effects.of(part)]
    if len({each.origin for each in in_file if each.api.kind is Kind.OPEN}) > 1:
        return ()
    last = _last_work(block)
    if last is None or last.lineno <= call.lineno or _is_imported(effects, scope):
        return ()
    return _insertions(scope, call, block, last)


def _is_imported(effects: GroupEffects, scope: Scope) -> bool:
    """True if another checked file seems to import this scope's file."""
    stem = re.escape(scope.source.path.stem)
    pattern = re.compile(rf"^\s*(from|import)\b.*\b{stem}\b", re.MULTILINE)
    others = (each for each in effects.names.project.sources if each is not scope.source)
    return any(scope.source.path.stem in each.text and pattern.search(each.text) for each in others)


def _is_main_guard(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
            return not statement.orelse
    return False


def _last_block(effects: GroupEffects, scope: Scope) -> list[ast.stmt]:
    """Returns the scope's main block if the process has nothing left to do after it, or else []."""
    module = scope.module
    top = module.node.body
    is_guarded = _is_main_guard(top[-1])
    entry = getattr(top[-1], "body", top) if is_guarded else top
    names = [node.id for node in ast.walk(module.node) if isinstance(node, ast.Name)]
    if scope is module:
        if is_guarded:
            return entry
        # A function that nothing here calls is meant for an importer, who needs the group.
        is_library = any(child.name not in names for child in module.children)
        uses_it = any(each.api.kind is Kind.COLLECTIVE for each in effects.of(module))
        steps = effects.flows[module].steps
        works = any(step.place.loops or last_name(step.call) == "print" for step in steps)
        return top if (uses_it or works) and not is_library else []
    if (
        scope.parent is not module
        or names.count(scope.name) != 1
        or effects.flows[scope].is_generator
    ):
        return []
    if any(last_name(node) != "record" for node in scope.decorators):
        return []
    final = getattr(entry[-1], "value", None) if isinstance(entry[-1], ast.Expr) else None
    if isinstance(final, ast.Call) and is_exit_call(final) and final.args:
        final = final.args[0]
    is_last = (
        isinstance(final, ast.Call)
        and isinstance(final.func, ast.Name)
        and final.func.id == scope.name
    )
    return scope.node.body if is_last or effects.ranks.variables.is_spawned(scope) else []


def _last_work(block: list[ast.stmt]) -> ast.stmt | None:
    """Returns the statement to put the destroy after, or None if some ranks could leave before it.

    A final `return` or exit stays last, provided that it computes nothing.
    """
    *rest, last = block
    value = getattr(last, "value", None)
    if isinstance(last, ast.Return) or (value and is_exit_call(value)):
        results = value.args if isinstance(value, ast.Call) and is_exit_call(value) else [value]
        if not rest or not all(
            isinstance(each, ast.Constant | ast.Name | None) for each in results
        ):
            return None
        block = rest
    for statement in block:
        if not isinstance(statement, Function | ast.ClassDef):
            if any(
                isinstance(node, ast.Return) or is_exit_call(node) for node in ast.walk(statement)
            ):
                return None
    return block[-1]


def _spelling(scope: Scope, call: ast.Call) -> str | None:
    """Returns how this scope can name the destroy without a new import, or None if it cannot."""
    if last_name(call) == "init_process_group" and isinstance(call.func, ast.Attribute):
        return f"{ast.unparse(call.func.value)}.{_DESTROY}"
    for name in (*scope.bindings, *scope.module.bindings):
        owner = scope.owner(name)
        bindings = set(owner.bindings[name]) if owner else set()
        if bindings == {Imported("torch.distributed")}:
            return f"{name}.{_DESTROY}"
        if bindings == {Imported(f"torch.distributed.{_DESTROY}")}:
            return name
    return None


def _insertions(
    scope: Scope, call: ast.Call, block: list[ast.stmt], last: ast.stmt
) -> tuple[Insertion, ...]:
    """Returns the lines to insert after `last`, with the file's own indent and line ends."""
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", scope.source.saved)
    indent = lines[block[0].lineno - 1][: scope.source.column(block[0]) - 1]
    end = last.end_lineno or last.lineno
    if indent.strip() or (last is not block[-1] and block[-1].lineno == end):
        return ()  # statements share a line
    # Comments that are indented more deeply belong to the block above.
    while end < len(lines) and re.match(rf"{indent}[ \t]+#", lines[end]):
        end += 1
    spelling = _spelling(scope, call)
    if spelling is None and scope.owner(_DESTROY):
        return ()
    new = (
        [f"{spelling}()"]
        if spelling
        else [f"from torch.distributed import {_DESTROY}", f"{_DESTROY}()"]
    )
    ending = lines[call.lineno - 1][len(lines[call.lineno - 1].rstrip("\r\n")) :]
    offset = sum(map(len, lines[: end - 1])) + len(lines[end - 1].rstrip("\r\n"))
    return (Insertion(offset, "".join(f"{ending}{indent}{line}" for line in new)),)
