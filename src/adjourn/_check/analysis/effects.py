"""Works out what each function does to the process group, itself or through its helpers.

The rules of `adjourn check` are written against `GroupEffects`. A direct call of torch or of a
known library is an `Effect`. A call of a function in sight gets a copy of each of that function's
effects, *lifted* into the caller.
"""

import ast
import enum
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from adjourn._check.analysis import libraries, torch_api
from adjourn._check.analysis.correlation import Correlation
from adjourn._check.analysis.flow import Condition, Flows, Step
from adjourn._check.analysis.names import Names
from adjourn._check.analysis.objects import Objects
from adjourn._check.analysis.ranks import RankConditions
from adjourn._check.analysis.scopes import Assigned, Scope, last_name, words
from adjourn._check.analysis.torch_api import OPENING, Api, Kind
from adjourn._check.analysis.values import EVERYONE, UNKNOWN, varies

MAX_CALL_DEPTH = 32
_MAX_EFFECTS = 64  # per call; helpers that each call the next twice would double it every time
_LIVENESS = re.compile(r"initiali[sz]ed|is_init")
_DISTRIBUTED = re.compile(
    r"(?i)(^|_)dist(ributed)?($|_)|ddp|world_size|multi_?gpu|rank|is_available"
)


class Members(enum.Enum):
    """Which ranks belong to the group that a call uses."""

    WORLD = enum.auto()  # the default group
    ALL = enum.auto()  # another group of every rank
    SEVERAL = enum.auto()  # another group, of two or more
    SUBGROUP = enum.auto()  # another group, which may have just one rank
    UNKNOWN = enum.auto()


@dataclass(frozen=True, eq=False)
class Effect:
    """A known call, such as a collective, as seen from one call in the function `scope`.

    `step` is the call in that function, and `origin` is the known call itself. They are the same
    call unless `step` calls a helper.
    """

    api: Api
    scope: Scope
    step: Step
    group: Members | str  # or the parameter of `scope` that holds it
    origin: tuple[Scope, ast.Call]
    # The other fields describe the way through the helpers, from `step` down to `origin`.
    likely: bool = True  # no option that we cannot see turns it off
    certain: bool = True  # it happens whenever the job is distributed
    checked: bool = False  # it is skipped unless the group is open
    ranks: frozenset[int] = EVERYONE
    inner: "Effect | None" = None  # the same call as the helper sees it

    @property
    def is_direct(self) -> bool:
        """True if the function makes the known call itself, and not through a helper."""
        return self.origin[1] is self.step.call

    @property
    def ends_the_world(self) -> bool:
        """True if this destroys the default process group."""
        return self.api.kind is Kind.DESTROY and self.group is Members.WORLD

    @property
    def subject(self) -> str:
        """The words for this call at the start of a message."""
        if self.is_direct:
            return f"{self.api.name}()"
        scope, call = self.origin
        place = f"{scope.source.path.name}:{scope.source.cell_and_line(call.lineno)[1]}"
        return f"{last_name(self.step.call)}(), which calls {self.api.name}() at {place},"


@dataclass(frozen=True)
class RuleHit:
    """A rule's objection to an effect, before the settings and `noqa` comments are applied."""

    code: str
    effect: Effect
    complaint: str  # continues the effect's subject
    exit: ast.stmt | None = None  # the early exit to blame, in place of the call


def _flags(test: ast.expr) -> Iterator[ast.expr]:
    """Yields the variables that a condition treats as switches."""
    match test:
        case ast.BoolOp(_, values):
            for value in values:
                yield from _flags(value)
        case ast.UnaryOp(ast.Not(), operand):
            yield from _flags(operand)
        case ast.Compare(
            left, [ast.Is() | ast.IsNot() | ast.Eq() | ast.NotEq() | ast.In() | ast.NotIn()]
        ):
            yield from _flags(left)
        case ast.Call(ast.Name("isinstance" | "hasattr" | "getattr"), [subject, *_]):
            yield from _flags(subject)
        case ast.Name() | ast.Attribute():
            yield test


class GroupEffects:
    """The effects of every function, computed on demand, and which ranks get to each of them.

    `reaching`, `checks_liveness` and `holds_in_any_job` are the cached forms of the private methods
    of those names.
    """

    def __init__(self, names: Names) -> None:
        self.names, self.flows = names, Flows()
        self.ranks = RankConditions(names, self.flows)
        self._objects = Objects(names, self.flows, self.ranks.variables)
        self._correlation = Correlation(self.ranks)
        self.callers: dict[Scope, list[tuple[Scope, Step]]] = defaultdict(list)
        self._known: dict[Scope, list[Effect]] = {}
        # These are cached, since they are asked again for every call of a helper.
        self.reaching = functools.cache(self._reaching)
        self.checks_liveness = functools.cache(self._checks_liveness)
        self.holds_in_any_job = functools.cache(self._holds_in_any_job)
        self._is_an_option = functools.cache(self._tests_an_unknown_flag)

    def of(self, scope: Scope, depth: int = 0) -> list[Effect]:
        """Returns a scope's effects in the order in which they run. Recursive calls add none."""
        if scope not in self._known and depth <= MAX_CALL_DEPTH:
            self._known[scope] = []  # ends recursion
            steps = self.flows[scope].steps
            self._known[scope] = [each for step in steps for each in self._at(step, scope, depth)]
        return self._known.get(scope, [])

    def _reaching(self, effect: Effect, with_exits: bool = True) -> frozenset[int]:
        """Returns the ranks that get to `effect.step`, leaving aside conditions inside helpers.

        Without `with_exits`, it is as if no rank left early.
        """
        guards = [each for each in self._guards(effect) if not each.exit]
        guards += self.exits_before(effect) if with_exits else []
        ranks = self.ranks.passing(guards, effect.scope) & self.ranks.entering(effect.scope)
        is_first = any(
            last_name(each) in libraries.RANK_0_FIRST for each in effect.step.place.managers
        )
        # In a block such as `main_process_first()`, rank 0 runs alone while the others wait. Only a
        # barrier works there: it pairs with the block's own, and the counts come out even.
        is_alone = (
            is_first and effect.api.kind is Kind.COLLECTIVE and effect.api.operation != "barrier"
        )
        return ranks & {0} if is_alone else ranks

    def exits_before(self, effect: Effect) -> list[Condition]:
        """Returns the conditions of the early exits by which some ranks miss a call."""
        guards, scope = self._guards(effect), effect.scope
        exits = [
            each for each in guards if each.exit and self.ranks.passing([each], scope) < EVERYONE
        ]
        others = [each for each in guards if each not in exits]
        return [each for each in exits if not self._correlation.may_exclude(each, others, scope)]

    def _guards(self, effect: Effect) -> list[Condition]:
        """Returns the conditions on a call, without tests of `is_initialized()` for an opening.

        The pretend job's group is always open, so `if not is_initialized(): init()` would otherwise
        count as never running.
        """
        opens = effect.api.kind in OPENING
        guards = effect.step.place.guards
        return [each for each in guards if not (opens and self.checks_liveness(each, effect.scope))]

    def _checks_liveness(self, guard: Condition, scope: Scope) -> bool:
        """True if a condition, or a helper that it calls, asks whether the group is initialised."""
        calls = [node for node in ast.walk(guard.test) if isinstance(node, ast.Call)]
        helpers = [helper.node for call in calls if (helper := self.names.callee(call, scope))]
        return any(
            _LIVENESS.search(word) for node in (guard.test, *helpers) for word in words(node)
        )

    def _holds_in_any_job(self, guard: Condition, scope: Scope) -> bool:
        """True if a condition holds on every rank of a distributed job.

        Where its value is unknown, names such as `use_ddp` are taken to ask only that.
        """
        values = self.ranks.of(guard.test, scope)
        if UNKNOWN not in values or varies(values):
            return all(value is not UNKNOWN and bool(value) == guard.holds for value in values)
        test, holds = guard.test, guard.holds
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test, holds = test.operand, not holds
        parts = test.values if isinstance(test, ast.BoolOp) else [test]
        return holds and all(any(map(_DISTRIBUTED.search, words(part))) for part in parts)

    def _at(self, step: Step, scope: Scope, depth: int) -> list[Effect]:
        """Returns the effects of one call: its own if it is known, or else those of its callee."""
        if api := self._objects.api(step.call, scope):
            group = self._group_of(api, step.call, scope)
            api = libraries.inside(api, (*step.place.managers, *scope.decorators))
            return [
                Effect(api, scope, step, group, (scope, step.call), checked=not api.needs_group)
            ]
        callee = self.names.callee(step.call, scope)
        if callee is None:
            return []
        self.callers[callee].append((scope, step))
        inner = self.of(callee, depth + 1)
        if len(inner) > _MAX_EFFECTS:
            inner = inner[: _MAX_EFFECTS // 2] + inner[-_MAX_EFFECTS // 2 :]
        given = self._constants(step.call, scope, callee) if inner else {}
        guards = {guard for each in inner for guard in each.step.place.guards}
        verdicts = {guard: self._verdict(guard, callee, given) for guard in guards}
        return [
            self._lift(each, step, scope, verdicts)
            for each in inner
            if not any(verdicts[guard] is False for guard in self._guards(each))
        ]

    def _verdict(self, guard: Condition, callee: Scope, given: dict[str, object]) -> bool | None:
        """Returns whether these constants pass a helper's condition, or None if unknown."""
        values = self.ranks.of(guard.test, callee, given)
        if UNKNOWN in values or varies(values):
            return self.holds_in_any_job(guard, callee) or None
        return bool(values[0]) == guard.holds

    def _lift(
        self, effect: Effect, step: Step, scope: Scope, verdicts: dict[Condition, bool | None]
    ) -> Effect:
        """Returns a helper's effect as its caller sees it, at the call `step`."""
        callee, place = effect.scope, effect.step.place
        undecided = [guard for guard in place.guards if not verdicts[guard]]
        # A context manager's second half runs later than the call that makes it.
        is_prompt = not (self.flows[callee].is_generator or place.on_error or place.loops)
        is_optional = any(self._is_an_option(guard, callee) for guard in undecided)
        return replace(
            effect,
            api=libraries.inside(effect.api, (*step.place.managers, *scope.decorators)),
            inner=effect,
            scope=scope,
            step=step,
            group=self._lift_group(effect, step.call, scope),
            likely=effect.likely and not place.on_error and not is_optional,
            certain=effect.certain and is_prompt and not undecided,
            checked=effect.checked
            or any(self.checks_liveness(each, callee) for each in place.guards),
            ranks=effect.ranks & self.reaching(effect),
        )

    def _tests_an_unknown_flag(self, guard: Condition, scope: Scope) -> bool:
        """True if a condition tests an unknown switch that is not about distribution."""
        return any(
            not _DISTRIBUTED.search(last_name(flag)) and UNKNOWN in self.ranks.of(flag, scope)
            for flag in _flags(guard.test)
        )

    def _constants(self, call: ast.Call, scope: Scope, callee: Scope) -> dict[str, object]:
        """Returns the constants that a call passes for parameters that are never reassigned."""
        result: dict[str, object] = {}
        for name, bindings in callee.bindings.items():
            if len(bindings) == 1 and callee.is_parameter(name):
                value = self.names.passed(call, scope, callee, name) or callee.defaults.get(name)
                if isinstance(value, ast.Constant):
                    result[name] = value.value
        return result

    def _lift_group(self, effect: Effect, call: ast.Call, scope: Scope) -> Members | str:
        """Returns the group of a helper's effect, with a parameter replaced by its argument."""
        if isinstance(effect.group, Members):
            return effect.group
        if passed := self.names.passed(call, scope, effect.scope, effect.group):
            return self.members(passed, scope)
        default = effect.scope.defaults.get(effect.group)
        return self.members(default, effect.scope.module) if default else Members.UNKNOWN

    def _group_of(self, api: Api, call: ast.Call, scope: Scope) -> Members | str:
        """Returns the group whose ranks must all make a known call."""
        if api.name == "new_group":
            local = torch_api.argument(call, 4, "use_local_synchronization")
            return Members.SUBGROUP if local and getattr(local, "value", True) else Members.WORLD
        keywords = ("group", "process_group", "device_mesh")
        return self.members(torch_api.argument(call, api.group_position, *keywords), scope)

    def members(self, node: ast.expr | None, scope: Scope, hops: int = 0) -> Members | str:
        """Returns who is in the group that `node` names, or the parameter that holds the group."""
        if node is None or (isinstance(node, ast.Constant) and node.value is None):
            return Members.WORLD
        if last_name(node) in ("WORLD", "_get_default_group"):
            return Members.WORLD
        if isinstance(node, ast.Call):
            return self._members_of_new(node, scope)
        bindings = self.names.bindings(node, scope)
        if len(bindings) == 1 and isinstance(node, ast.Name) and scope.is_parameter(node.id):
            return node.id if hops == 0 else Members.UNKNOWN
        if len(bindings) == 1 and isinstance(only := bindings[0], Assigned) and hops < 4:
            if only.value and not isinstance(only.value, ast.Constant):
                return self.members(only.value, only.scope, hops + 1)
        return Members.UNKNOWN

    def _members_of_new(self, call: ast.Call, scope: Scope) -> Members:
        """Returns who is in the group that a call creates, which is known only for `new_group`."""
        api = self.names.api(call.func, scope)
        if api is None or api.name != "new_group":
            return Members.UNKNOWN
        ranks = torch_api.argument(call, 0, "ranks")
        if ranks is None:
            return Members.ALL
        literal = [each for each in getattr(ranks, "elts", ()) if isinstance(each, ast.Constant)]
        return Members.SEVERAL if len(literal) > 1 else Members.SUBGROUP
