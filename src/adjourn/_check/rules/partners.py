"""Tells whether the other ranks make a matching call elsewhere in the same function.

`rank_conditions.py` asks this for `adjourn check`. A call that only some ranks make is correct if
the others *answer* it, as with a `broadcast` in both branches of `if rank == 0`.
"""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator

from adjourn._check.analysis import libraries
from adjourn._check.analysis.effects import Effect, GroupEffects
from adjourn._check.analysis.scopes import Scope, last_name, shape
from adjourn._check.analysis.torch_api import MAY_SYNCHRONISE, Kind
from adjourn._check.analysis.values import EVERYONE, UNKNOWN

Reach = dict[Effect, frozenset[int]]  # the ranks that make each call
_ANY_OPERATION = "*"


def unanswered(effects: GroupEffects, scope: Scope, partial: Reach) -> Reach:
    """Returns those of a function's calls in `partial` that the other ranks never match.

    `partial` has the calls that only some ranks make.
    """
    if not partial:
        return {}
    alike: dict[str, Reach] = defaultdict(dict)
    for effect, ranks in partial.items():
        alike[effect.api.operation][effect] = ranks
    unseen = _unseen_calls(effects, scope)
    harmless = {
        *_destroys_before_another(effects, scope, partial),
        *_answered_in_the_other_branch(effects, scope, partial),
        *_inferences_between_steps(effects, scope),
        *_cached_metrics(effects, scope),
    }
    return {
        effect: calls[effect]
        for operation, calls in alike.items()
        for effect in _unmatched(effects, calls)
        if effect not in harmless
        and (
            effect.api.kind is Kind.DESTROY
            or all(ranks & calls[effect] for ranks in unseen[operation] | unseen[_ANY_OPERATION])
        )
    }


def _unmatched(effects: GroupEffects, calls: Reach) -> Iterator[Effect]:
    """Yields the calls of one operation that are left over when the ranks' calls are paired up.

    If the calls cannot be counted, it yields only those that no other rank could answer.
    """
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


def _can_be_counted(effects: GroupEffects, calls: Reach) -> bool:
    """True if nothing but the rank decides how often each of these calls runs."""

    def circumstances(effect: Effect) -> object:
        place, scope = effect.step.place, effect.scope
        unknown = (each for each in place.guards if UNKNOWN in effects.ranks.of(each.test, scope))
        return place.loops, place.on_error, tuple(unknown)

    is_plain = all(effect.is_direct and effect.api.kind is not Kind.DESTROY for effect in calls)
    return is_plain and len(set(map(circumstances, calls))) == 1


def _unseen_calls(effects: GroupEffects, scope: Scope) -> dict[str, set[frozenset[int]]]:
    """Returns, by operation, the ranks that may make it in a callback or through unknown code."""
    found = defaultdict(set)
    known = {each.step for each in effects.of(scope) if each.is_direct}
    for step in effects.flows[scope].steps:
        ranks = effects.ranks.passing(step.place.guards, scope)
        if step not in known and frozenset() < ranks < EVERYONE:
            for operation in _may_make(effects, step.call, scope):
                found[operation].add(ranks)
    return found


def _may_make(effects: GroupEffects, call: ast.Call, scope: Scope) -> Iterator[str]:
    """Yields the operations that a call may make through a callback, or going by its name."""
    for node in (*call.args, *(each.value for each in call.keywords)):
        if isinstance(callback := effects.names.resolve(node, scope), Scope):
            yield from (each.api.operation for each in effects.of(callback))
    target = effects.names.resolve(call.func, scope)
    is_unseen = not isinstance(target, Scope) and not str(target).startswith("torch.")
    if is_unseen and MAY_SYNCHRONISE.search(last_name(call)):
        yield _ANY_OPERATION


def _destroys_before_another(
    effects: GroupEffects, scope: Scope, partial: Reach
) -> Iterator[Effect]:
    """Yields the destroys whose missing ranks may reach a later destroy of the default group."""
    later: frozenset[int] = frozenset()
    for effect in reversed(effects.of(scope)):
        if effect.api.kind is Kind.DESTROY and later - partial.get(effect, EVERYONE):
            yield effect
        if effect.ends_the_world:
            later |= effects.reaching(effect)


def _answered_in_the_other_branch(
    effects: GroupEffects, scope: Scope, partial: Reach
) -> Iterator[Effect]:
    """Yields the calls for which the opposite branch of their condition has the same operation.

    With `if rank == 0 and stale:`, any rank may be in the `else`, and make the same call there.
    """
    branches = {
        (guard.test, guard.holds, effect.api.operation)
        for effect in effects.of(scope)
        if effect not in partial
        for guard in effect.step.place.guards
    }
    for effect, ranks in partial.items():
        if any(
            (guard.test, not guard.holds, effect.api.operation) in branches
            and effects.ranks.passing([guard], scope) == ranks
            for guard in effect.step.place.guards
        ):
            yield effect


def _inferences_between_steps(effects: GroupEffects, scope: Scope) -> Iterator[Effect]:
    """Yields DDP forwards without gradients, unless the others surely go on to another collective.

    Such a forward broadcasts the buffers once and turns off the broadcast of the rank's next
    forward. So the other ranks answer it, if the next thing that they do is a training step.
    """
    shared_loops = {
        step.place.loops[0]
        for step in effects.flows[scope].steps
        if step.place.loops and effects.ranks.passing(step.place.guards, scope) == EVERYONE
    }
    following: Effect | None = None
    for effect in reversed(effects.of(scope)):
        if effect.api is libraries.INFERENCE:
            loops = effect.step.place.loops[:1]
            if (
                following is None
                or following.api.operation == effect.api.operation
                or (shared_loops.intersection(loops) and following.step.place.loops[:1] != loops)
            ):
                yield effect
        if effect.api.kind is not Kind.LOCAL and effects.reaching(effect) == EVERYONE:
            following = effect


def _cached_metrics(effects: GroupEffects, scope: Scope) -> Iterator[Effect]:
    """Yields each `compute()` that follows one by all ranks, and so returns a cached result."""
    computed = set()
    for effect in effects.of(scope):
        if effect.api is libraries.COMPUTE:
            metric = shape(effect.origin[1].func)
            if metric in computed:
                yield effect
            if effects.reaching(effect) == EVERYONE:
                computed.add(metric)
