"""ADJ002 and ADJ005: calls that every rank must make, and that only some do."""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator

from adjourn._check.analysis.effects import Effect, Effects, Members, Report
from adjourn._check.analysis.scopes import Scope, last_name
from adjourn._check.analysis.torch_api import MAY_SYNCHRONISE, OPENING, Kind
from adjourn._check.analysis.values import EVERYONE, UNKNOWN

_Reach = dict[Effect, frozenset[int]]  # the ranks that make each call


def check(effects: Effects, scopes: list[Scope]) -> Iterator[Report]:
    partial = {
        effect: ranks
        for scope in scopes
        for effect in effects.of(scope)
        if effect.api.kind is not Kind.LOCAL
        and frozenset() < (ranks := effects.reaching(effect) & effect.ranks) < EVERYONE
    }
    opened = {effect: ranks for effect, ranks in partial.items() if effect.api.kind in OPENING}
    alone = _without_partner(effects, partial)
    # A caller may supply the other half of what its helper does.
    completed = {effect.origin for effect in partial if effect not in alone}
    completed -= {effect.origin for effect in alone if not effect.is_direct}
    for effect, ranks in alone.items():
        if effect.is_direct and effect.origin in completed:
            continue
        # What a helper's own condition causes is reported in the helper.
        if not effect.likely or effects.reaching(effect) == EVERYONE:
            continue
        if any(ranks >= opened[each] for each in _related(effects, effect, opened)):
            continue
        if effect.ends_the_world:
            yield Report(
                "ADJ002", effect, "runs on some ranks only, so the others never end the group."
            )
        elif _needs_the_others(effect, ranks) and not _is_answered_elsewhere(
            effects, effect, alone
        ):
            yield Report(
                "ADJ005", effect, "is reached by some ranks only, so they wait for the others."
            )


def _needs_the_others(effect: Effect, ranks: frozenset[int]) -> bool:
    if effect.api.kind not in (Kind.COLLECTIVE, Kind.NEW_GROUP):
        return False
    is_everyone = effect.group in (Members.WORLD, Members.ALL)
    return is_everyone or (effect.group is Members.SEVERAL and len(ranks) == 1)


def _related(effects: Effects, effect: Effect, others: _Reach) -> Iterator[Effect]:
    """Those in the same file, or in one that imports it or that it imports."""
    imports, module = effects.names.project.imported_by, effect.scope.module
    for other in others:
        there = other.scope.module
        if there is module or there.source in imports(module) or module.source in imports(there):
            yield other


def _is_answered_elsewhere(effects: Effects, effect: Effect, alone: _Reach) -> bool:
    """As when `__enter__` holds the other ranks at a barrier and `__exit__` brings rank 0."""
    answers = {
        other: ranks
        for other, ranks in alone.items()
        if other.api is effect.api
        and other.scope is not effect.scope
        and ranks == EVERYONE - alone[effect]
    }
    return any(_related(effects, effect, answers))


def _without_partner(effects: Effects, partial: _Reach) -> _Reach:
    """Drop the calls that the other ranks make elsewhere in the same function."""
    alike: dict[object, _Reach] = defaultdict(dict)
    for effect, ranks in partial.items():
        alike[effect.scope, effect.api][effect] = ranks
    return {
        effect: calls[effect]
        for calls in alike.values()
        for effect in _unmatched(effects, calls)
        if not _may_be_matched_unseen(effects, effect, calls[effect])
    }


def _unmatched(effects: Effects, calls: _Reach) -> Iterator[Effect]:
    taking_part = frozenset().union(*calls.values())
    if not _can_be_counted(effects, calls):
        yield from (effect for effect, ranks in calls.items() if ranks == taking_part)
        return
    totals = Counter(rank for ranks in calls.values() for rank in ranks)
    # Ranks that take no part may not exist: `if rank == 0 ... elif rank == 1` suits a job of two.
    shared = 0 if taking_part in calls.values() else min(totals.values())
    made: Counter[int] = Counter()
    for effect, ranks in calls.items():
        made.update(ranks)
        if any(made[rank] > shared for rank in ranks):
            yield effect


def _can_be_counted(effects: Effects, calls: _Reach) -> bool:
    """Whether nothing but the rank decides how often each of them runs."""

    def circumstances(effect: Effect) -> object:
        place = effect.step.place
        values = {guard: effects.ranks.of(guard.test, effect.scope) for guard in place.guards}
        return (
            place.loops,
            place.on_error,
            tuple(each for each in values if UNKNOWN in values[each]),
        )

    is_plain = all(effect.is_direct and effect.api.kind is not Kind.DESTROY for effect in calls)
    return is_plain and len(set(map(circumstances, calls))) == 1


def _may_be_matched_unseen(effects: Effects, effect: Effect, ranks: frozenset[int]) -> bool:
    scope = effect.scope
    if effect.api.kind is Kind.DESTROY:  # a later destroy may take in whoever is left
        later = effects.of(scope)[effects.of(scope).index(effect) + 1 :]
        return any(each.ends_the_world and effects.reaching(each) - ranks for each in later)
    # The other ranks may make the call from a callback, or through an object out of sight.
    return any(
        not effects.ranks.passing(step.place.guards, scope) & ranks
        and _may_make(effects, effect, step.call)
        for step in effects.flows[scope].steps
    )


def _may_make(effects: Effects, effect: Effect, call: ast.Call) -> bool:
    names, scope = effects.names, effect.scope
    passed = [
        names.resolve(each, scope) for each in (*call.args, *(word.value for word in call.keywords))
    ]
    if any(
        inner.api is effect.api
        for each in passed
        if isinstance(each, Scope)
        for inner in effects.of(each)
    ):
        return True
    target = names.resolve(call.func, scope)
    is_unseen = not isinstance(target, Scope) and not str(target).startswith("torch.")
    return is_unseen and bool(MAY_SYNCHRONISE.search(last_name(call)))
