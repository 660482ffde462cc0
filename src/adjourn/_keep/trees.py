"""State as `state_dict` gives it: dicts and lists, with tensors and other values as leaves."""

import copy
from collections.abc import Callable
from typing import Any

from adjourn._keep import pickling


def map_leaves(tree: Any, path: str, function: Callable[[str, Any], Any]) -> Any:
    """`function` gets each leaf, and its path with dots between the keys."""
    if type(tree) is list:
        return [map_leaves(each, f"{path}.{n}", function) for n, each in enumerate(tree)]
    if isinstance(tree, dict):
        return {key: map_leaves(each, f"{path}.{key}", function) for key, each in tree.items()}
    return function(path, tree)


def equal(first: Any, second: Any) -> bool:
    """Two pickles of one dict differ if only one of them shares its strings."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and type(first) is type(second):
        return len(first) == len(second) and all(map(equal, first, second))
    if type(first) in (int, str):
        return type(first) is type(second) and first == second
    return pickling.dumps(first) == pickling.dumps(second)


def finish_step(own: Any, before: Any, after: Any) -> tuple[Any, bool]:
    """A rank's state at a commit that it never reached, and whether that is certain.

    `own` is its state during backward. A peer has gone from `before` to `after` since then.
    """
    if equal(before, after):
        return own, True
    if equal(own, before):
        return after, True
    trees = own, before, after
    if all(isinstance(each, dict) and each.keys() == own.keys() for each in trees):
        keys = list(own)
    elif all(type(each) is list and len(each) == len(own) for each in trees):
        keys = list(range(len(own)))
    else:
        return own, False
    merged, is_certain = copy.copy(own), True
    for key in keys:
        merged[key], is_part_certain = finish_step(own[key], before[key], after[key])
        is_certain &= is_part_certain
    return merged, is_certain
