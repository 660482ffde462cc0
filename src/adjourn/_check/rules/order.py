"""ADJ006 of `adjourn check`: a use of the process group after it has been destroyed."""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator

from adjourn._check.analysis import managed
from adjourn._check.analysis.effects import Effect, GroupEffects, RuleHit
from adjourn._check.analysis.flow import Step
from adjourn._check.analysis.scopes import Scope, last_name, shape
from adjourn._check.analysis.torch_api import MAY_OPEN, OPENING, Kind, argument

_WORLD = ""  # the key of the default group; a subgroup's is the variable that holds it
_MAX_ENDS = 32  # the latest destroys that each use is compared with


def check(effects: GroupEffects, scopes: list[Scope]) -> Iterator[RuleHit]:
    for scope in scopes:
        if any(each.api.kind in (Kind.DESTROY, Kind.MANAGED) for each in effects.of(scope)):
            yield from _Timeline(effects, scope).misuses()


def _rounds(steps: list[Step]) -> Iterator[Step]:
    """Yields the steps, and repeats those of each outermost loop that has no `break` or `return`.

    The repeat shows a use at the top of a loop that follows a destroy at its bottom.
    """
    body: list[Step] = []
    for step in [*steps, None]:
        if body and (step is None or step.place.loops[:1] != body[0].place.loops[:1]):
            nodes = ast.walk(body[0].place.loops[0])
            if not any(isinstance(node, ast.Break | ast.Return) for node in nodes):
                yield from body
            body = []
        if step:
            body += [step] if step.place.loops else []
            yield step


def _subgroup(effect: Effect) -> str | None:
    """Returns the name of the variable that a direct call passes as its group, or None."""
    node = argument(effect.step.call, effect.api.group_position, "group")
    return node.id if effect.is_direct and isinstance(node, ast.Name) else None


class _Timeline:
    """Goes through one function's calls in order, and tracks which groups have been ended."""

    def __init__(self, effects: GroupEffects, scope: Scope) -> None:
        self._effects, self._scope = effects, scope
        self._ended: dict[str, list[Step]] = defaultdict(list)
        self._by_step: dict[Step, list[Effect]] = defaultdict(list)
        for effect in effects.of(scope):
            self._by_step[effect.step].append(effect)
        self._shape = functools.cache(shape)
        # adjourn leaves alone a group that it found open.
        self._adjourn_owns = not scope.source.mentions("init_process_group")

    def misuses(self) -> Iterator[RuleHit]:
        """Yields a hit for each use of a group that has been ended."""
        block: Step | None = None  # the first step of the current managed `with` block
        for step in _rounds(self._effects.flows[self._scope].steps):
            managers = [
                each
                for each in step.place.managers
                if managed.is_managed(self._effects.names, each, self._scope)
            ]
            if block and not managers and self._adjourn_owns:
                self._ended[_WORLD].append(block)
            block = (block or step) if managers else None
            yield from self._take(step)

    def _take(self, step: Step) -> Iterator[RuleHit]:
        """Handles one call, which may open a group, end one, or use one that has been ended."""
        effects = self._by_step.get(step, [])
        if managed.closes(self._effects.names, step.call, self._scope) and self._adjourn_owns:
            self._ended[_WORLD].append(step)
        elif not effects and self._may_open(step.call):
            self._ended.clear()
        for effect in effects:
            if effect.api.kind in OPENING:
                self._ended.clear()
            elif end := self._end_before(effect):
                line = self._scope.source.cell_and_line(end.call.lineno)[1]
                yield RuleHit("ADJ006", effect, f"uses the group after its end at line {line}.")
            elif effect.api.kind is Kind.DESTROY and effect.certain:
                self._record_end(effect)

    def _record_end(self, destroy: Effect) -> None:
        if destroy.ends_the_world:
            self._ended[_WORLD].append(destroy.step)
        # A variable that is set again, as in a loop, holds another group by then.
        elif (name := _subgroup(destroy)) and not destroy.step.place.loops:
            if len(self._scope.bindings.get(name, ())) <= 1:
                self._ended[name].append(destroy.step)

    def _may_open(self, call: ast.Call) -> bool:
        """True if a call without known effects may still open a group, by its name or its class."""
        names = self._effects.names
        target = names.resolve(call.func, self._scope)
        if isinstance(target, Scope) and target.is_class:  # it may be a context manager
            return any(self._effects.of(method) for method in target.children)
        return bool(MAY_OPEN.search(last_name(call)))

    def _end_before(self, use: Effect) -> Step | None:
        """Returns a call that has surely ended the group before this use, or None."""
        guards, subgroup = use.step.place.guards, _subgroup(use)
        if use.api.kind is Kind.DESTROY and use.step.place.may_fail:
            return None
        ends = self._ended[subgroup][-_MAX_ENDS:] if subgroup else []
        if not use.checked and not any(
            self._effects.checks_liveness(each, self._scope) for each in guards
        ):
            ends += self._ended[_WORLD][-_MAX_ENDS:]
        # An end and a use within one call of a helper are judged when that helper is checked.
        ends = [end for end in ends if end is not use.step or use.is_direct]
        return next((end for end in ends if use.likely and self._precedes(end, use.step)), None)

    def _precedes(self, end: Step, use: Step) -> bool:
        """True if every rank that gets to `use` has been through `end`."""
        if end.place.on_error or use.place.on_error:
            return end.place == use.place
        # On a loop's next round, the same condition may come out another way.
        is_next_round = use.call.lineno <= end.call.lineno and bool(end.place.loops)
        guards = () if is_next_round else use.place.guards
        passed = {self._shape(guard.test): guard.holds for guard in guards}
        return all(
            passed[test] == guard.holds
            if (test := self._shape(guard.test)) in passed
            else (bool(guard.exit) and not end.place.loops)
            or self._effects.holds_in_any_job(guard, self._scope)
            for guard in end.place.guards
        )
