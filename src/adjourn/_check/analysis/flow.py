"""Lists the calls of one function in the order in which they run, each with its conditions.

This is pure, and part of `adjourn check`. It looks only at the syntax of that one function. An
early exit, such as `if x: return`, becomes a condition on all the calls that follow it.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from adjourn._check.analysis.scopes import Function, Scope, blocks, last_name

_MAX_EXITS = 32  # per block; a generated table of early returns would take quadratic time


@dataclass(frozen=True)
class Condition:
    """A condition on some code, which runs only if `test` comes out as `holds`."""

    test: ast.expr
    holds: bool
    exit: ast.stmt | None = None  # the early exit that is taken otherwise, if any


@dataclass(frozen=True)
class FlowPlace:
    """Where a call stands in its function: the conditions, loops and blocks around it."""

    guards: tuple[Condition, ...] = ()
    loops: tuple[ast.stmt, ...] = ()
    managers: tuple[ast.expr, ...] = ()  # of the `with` blocks around it
    final: ast.Try | None = None  # whose `finally` it is in
    on_error: bool = False  # in an `except`, or in a branch that ends by failing
    may_fail: bool = False  # it is alone in a `try` with an `except`, or in a `suppress`

    def given(self, test: ast.expr, holds: bool) -> "FlowPlace":
        """Returns this place with one more condition."""
        return replace(self, guards=(*self.guards, Condition(test, holds)))


@dataclass(frozen=True, eq=False)
class Step:
    """One call in a function, with its place. It has nothing to do with a training step."""

    call: ast.Call
    place: FlowPlace


@dataclass(frozen=True)
class EarlyExit:
    """A `return`, `break`, `continue` or clean exit, with the conditions under which it runs."""

    statement: ast.stmt
    guards: tuple[Condition, ...]


@dataclass
class Flow:
    """The calls of one scope in order, and the expressions that it returns."""

    steps: list[Step] = field(default_factory=list)
    returns: list[ast.expr] = field(default_factory=list)
    is_generator: bool = False


def is_exit_call(node: ast.AST) -> bool:
    """True for a call such as `sys.exit()`, `os._exit()`, `quit()` or `SystemExit()`."""
    if not isinstance(node, ast.Call):
        return False
    owner = last_name(node.func.value) if isinstance(node.func, ast.Attribute) else "sys"
    return owner in ("sys", "os") and last_name(node) in ("exit", "_exit", "quit", "SystemExit")


def _leaves(statement: ast.stmt) -> bool:
    """True if a statement leaves its block cleanly. After an error the job is over anyway."""
    value = getattr(statement, "exc", None) or getattr(statement, "value", None)
    if isinstance(statement, ast.Raise) and getattr(value, "id", "") == "SystemExit":
        return True
    if isinstance(statement, ast.Expr | ast.Raise) and value and is_exit_call(value):
        return all(getattr(status, "value", 1) in (0, None) for status in value.args)
    return isinstance(statement, ast.Return | ast.Break | ast.Continue)


def _branch(block: list[ast.stmt], place: FlowPlace) -> FlowPlace:
    """Returns the place of a branch, marked `on_error` if it ends by raising or a failing exit."""
    match block[-1:]:
        case [ast.Raise() as last] if not _leaves(last):
            return replace(place, on_error=True)
        case [ast.Expr(ast.Call(args=[ast.Constant(status)]) as call)] if (
            is_exit_call(call) and status
        ):
            return replace(place, on_error=True)
    return place


def _staying(guards: tuple[Condition, ...], statement: ast.stmt) -> Condition:
    """Returns the condition that holds for the ranks that did not take an exit under `guards`."""
    if len(guards) == 1:
        return Condition(guards[0].test, not guards[0].holds, statement)
    tests = [each.test if each.holds else ast.UnaryOp(ast.Not(), each.test) for each in guards]
    return Condition(ast.BoolOp(ast.And(), tests), False, statement)


def _case_test(subject: ast.expr, pattern: ast.pattern) -> ast.expr:
    """Returns an expression for a `case` pattern, or an unknown name if it is not a simple one."""
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(subject, [ast.Eq()], [value])
        case ast.MatchOr(patterns):
            return ast.BoolOp(ast.Or(), [_case_test(subject, each) for each in patterns])
        case ast.MatchAs(None):
            return ast.Constant(True)
    return ast.Name("<pattern>", ast.Load())


class _Walker:
    """Builds a `Flow`. Its methods for statements record their calls and return their exits."""

    def __init__(self) -> None:
        self.flow = Flow()

    def block(self, block: list[ast.stmt], place: FlowPlace) -> list[EarlyExit]:
        """Records a block's calls, and returns the ways out of it."""
        exits: list[EarlyExit] = []
        here = place
        for statement in block:
            for found in self._statement(statement, here):
                own = found.guards[len(here.guards) :]
                exits.append(EarlyExit(found.statement, place.guards + own))
                if not own and (found.statement is statement or isinstance(statement, ast.With)):
                    return exits
                if own and len(exits) <= _MAX_EXITS:
                    here = replace(here, guards=(*here.guards, _staying(own, found.statement)))
        return exits[:_MAX_EXITS]

    def _statement(self, statement: ast.stmt, place: FlowPlace) -> list[EarlyExit]:
        match statement:
            case ast.If(test, body, orelse):
                self._expression(test, place)
                taken = self.block(body, _branch(body, place.given(test, True)))
                return taken + self.block(orelse, _branch(orelse, place.given(test, False)))
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(statement, place)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                for item in items:
                    self._expression(item.context_expr, place)
                managers = (*place.managers, *(item.context_expr for item in items))
                may_fail = len(body) == 1 and last_name(managers[-1]) == "suppress"
                return self.block(body, replace(place, managers=managers, may_fail=may_fail))
            case ast.Match():
                return self._match(statement, place)
        if hasattr(statement, "finalbody"):  # `try`, with `except` or `except*`
            return self._try(statement, place)  # type: ignore[arg-type]
        if not isinstance(statement, Function | ast.ClassDef):
            self._expression(statement, place)
        if isinstance(statement, ast.Return) and statement.value:
            self.flow.returns.append(statement.value)
        return [EarlyExit(statement, place.guards)] if _leaves(statement) else []

    def _loop(self, loop: ast.For | ast.AsyncFor | ast.While, place: FlowPlace) -> list[EarlyExit]:
        inside = replace(place, loops=(*place.loops, loop))
        if isinstance(loop, ast.While):
            self._expression(loop.test, place)
            inside = inside.given(loop.test, True)
        else:
            self._expression(loop.iter, place)
        start = len(self.flow.steps)
        exits = self.block(loop.body, inside)
        for found in exits:
            if not isinstance(found.statement, ast.Continue):
                self._guard_next_round(start, found, found.guards[len(inside.guards) :])
        outer = [each for each in exits if not isinstance(each.statement, ast.Break | ast.Continue)]
        return outer + self.block(loop.orelse, place)

    def _guard_next_round(self, start: int, found: EarlyExit, own: tuple[Condition, ...]) -> None:
        """Adds an exit's condition to the calls above it in a loop, which begin at index `start`.

        A rank that leaves the loop misses those calls too, in the next iteration.
        """
        staying = _staying(own, found.statement)
        for index, step in enumerate(self.flow.steps[start:], start):
            is_above = step.call.lineno < found.statement.lineno
            if own and is_above and not any(each.test is own[0].test for each in step.place.guards):
                place = replace(step.place, guards=(*step.place.guards, staying))
                self.flow.steps[index] = Step(step.call, place)

    def _match(self, statement: ast.Match, place: FlowPlace) -> list[EarlyExit]:
        self._expression(statement.subject, place)
        exits = []
        for case in statement.cases:
            test = _case_test(statement.subject, case.pattern)
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            exits += self.block(case.body, place.given(test, True))
            place = place.given(test, False)
        return exits

    def _try(self, statement: ast.Try, place: FlowPlace) -> list[EarlyExit]:
        body, *handlers, orelse, final = blocks(statement)
        exits = self.block(body, replace(place, may_fail=len(body) == 1 and bool(handlers)))
        for handler in handlers:
            self.block(handler, replace(place, on_error=True))
        exits += self.block(orelse, place)
        return exits + self.block(final, replace(place, final=statement))

    def _expression(self, root: ast.AST, place: FlowPlace) -> None:
        """Records the calls in an expression or a simple statement, with arguments before calls."""
        # Without recursion, as a sum of a thousand terms is a tree a thousand deep.
        steps, stack = [], [(root, place)]
        while stack:
            node, here = stack.pop()
            if isinstance(node, ast.Name | ast.Constant | ast.Lambda):
                continue
            if isinstance(node, ast.Call):
                steps.append(Step(node, here))
            elif isinstance(node, ast.Yield | ast.YieldFrom):
                self.flow.is_generator = True
            stack += _operands(node, here)
        self.flow.steps += reversed(steps)


def _operands(node: ast.AST, place: FlowPlace) -> Iterator[tuple[ast.AST, FlowPlace]]:
    """Yields a node's children, each with the conditions that `and`, `or` or `if` put on it."""
    if isinstance(node, ast.IfExp):
        yield node.test, place
        yield node.body, place.given(node.test, True)
        yield node.orelse, place.given(node.test, False)
    elif isinstance(node, ast.BoolOp):
        for index, value in enumerate(node.values):
            yield value, place
            if index < _MAX_EXITS:
                place = place.given(value, isinstance(node.op, ast.And))
    else:
        yield from ((child, place) for child in ast.iter_child_nodes(node))


class Flows(dict[Scope, Flow]):
    """The `Flow` of each scope, which is computed when it is first looked up."""

    def __missing__(self, scope: Scope) -> Flow:
        walker = _Walker()
        walker.block(scope.node.body, FlowPlace())
        self[scope] = walker.flow
        return walker.flow
