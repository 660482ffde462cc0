"""ADJ002 and ADJ005 of `adjourn check`: calls that every rank must make, and that only some do.

ADJ002 is such a destroy, and ADJ005 such a collective or new group. `partners.py` rules out the
calls that the other ranks match in the same function, and this file those matched elsewhere.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator

from adjourn._check.analysis.effects import Effect, GroupEffects, Members, RuleHit
from adjourn._check.analysis.scopes import Scope
from adjourn._check.analysis.torch_api import OPENING, Kind
from adjourn._check.analysis.values import EVERYONE
from adjourn._check.rules.partners import Reach, unanswered

_COMPLAINTS = {
    "ADJ002": "runs on some ranks only, so the others never end the group.",
    "ADJ005": "is reached by some ranks only, so they wait for the others.",
}


def check(effects: GroupEffects, scopes: list[Scope]) -> Iterator[RuleHit]:
    partial: Reach = {}  # the calls that only some ranks make
    alone: Reach = {}  # those of them that the other ranks do not answer
    alone_anyway: Reach = {}  # those that would be unanswered even if no rank left early
    for scope in scopes:
        if own := _partial(effects, scope, with_exits=True):
            partial |= own
            alone |= unanswered(effects, scope, own)
            alone_anyway |= unanswered(effects, scope, _partial(effects, scope, with_exits=False))
    codes = dict(_mistakes(effects, partial, alone))
    for effect, code in codes.items():
        if not any(each in codes for each in _in_helpers(effect)):
            leaving = None if effect in alone_anyway else _first_exit(effects, effect)
            yield RuleHit(code, effect, _COMPLAINTS[code], leaving)


def _partial(effects: GroupEffects, scope: Scope, with_exits: bool) -> Reach:
    """Returns a scope's calls that some but not all ranks make, each with those ranks."""
    return {
        effect: ranks
        for effect in effects.of(scope)
        if effect.api.kind is not Kind.LOCAL
        and frozenset() < (ranks := effects.reaching(effect, with_exits) & effect.ranks) < EVERYONE
    }


def _in_helpers(effect: Effect) -> Iterator[Effect]:
    """Yields the same call as each helper on the way down to it sees it."""
    while effect.inner:
        effect = effect.inner
        yield effect


def _first_exit(effects: GroupEffects, effect: Effect) -> ast.stmt | None:
    return next((each.exit for each in effects.exits_before(effect)), None)


def _mistakes(effects: GroupEffects, partial: Reach, alone: Reach) -> Iterator[tuple[Effect, str]]:
    """Yields each unanswered call in `alone` that nothing else excuses, with its rule's code."""
    opened = {(each.scope.module, partial[each]) for each in partial if each.api.kind in OPENING}
    halves: dict[object, dict[Scope, set[Scope]]] = defaultdict(lambda: defaultdict(set))
    for effect, ranks in alone.items():
        halves[effect.api.operation, ranks][effect.scope.module].add(effect.scope)
    # A caller may supply the other half of what its helper does.
    completed = {effect.origin for effect in partial if effect not in alone}
    completed -= {effect.origin for effect in alone if not effect.is_direct}
    for effect, ranks in alone.items():
        module = effect.scope.module
        if effect.is_direct and effect.origin in completed:
            continue
        # What a helper's own condition causes is reported in the helper.
        if not effect.likely or effects.reaching(effect) == EVERYONE:
            continue
        if any(ranks >= some and _are_linked(effects, module, there) for there, some in opened):
            continue
        if effect.ends_the_world and not effect.step.place.on_error:
            yield effect, "ADJ002"
        # `__enter__` may hold the other ranks at a barrier, and `__exit__` bring rank 0.
        elif _needs_the_others(effect, ranks) and not any(
            functions != {effect.scope} and _are_linked(effects, module, there)
            for there, functions in halves[effect.api.operation, EVERYONE - ranks].items()
        ):
            yield effect, "ADJ005"


def _needs_the_others(effect: Effect, ranks: frozenset[int]) -> bool:
    """True if a call that only `ranks` make surely waits for a rank that is not among them."""
    if effect.api.kind not in (Kind.COLLECTIVE, Kind.NEW_GROUP):
        return False
    is_everyone = effect.group in (Members.WORLD, Members.ALL)
    return is_everyone or (effect.group is Members.SEVERAL and len(ranks) == 1)


def _are_linked(effects: GroupEffects, one: Scope, other: Scope) -> bool:
    """True if two modules are the same, or one imports the other."""
    imports = effects.names.project.imported_by
    return one is other or other.source in imports(one) or one.source in imports(other)
