"""Represents an expression's value on each rank of a pretend job, for `adjourn check`.

`Values` is a tuple with one item for each of `SIZE` ranks, any of which may be `UNKNOWN`. This pure
module has the arithmetic on them, and the values that common names such as `rank` stand for.
"""

import ast
import functools
import operator
import re
from collections.abc import Callable
from typing import Any

SIZE = 16
EVERYONE = frozenset(range(SIZE))
UNKNOWN: Any = object()
Values = tuple[Any, ...]  # one for each rank

NOTHING: Values = (UNKNOWN,) * SIZE  # nothing is known on any rank
RANKS: Values = tuple(range(SIZE))
_MAIN: Values = tuple(rank == 0 for rank in RANKS)
_BY_NAME = {
    r"(get_)?((local|global|world|node|my|dist|ddp|proc|process|current|cur)_)?rank(_id)?"
    r"|(local_)?process_index": RANKS,
    r"is_(local_|global_|world_)?(main|master|primary|chief|leader)(_(proc|process|rank|node|worker))?"
    r"|(main|master)_process|(is_)?(local_|global_)?rank_?(0|zero)|is_first_rank"
    r"|is_(global|world_process|local_process)_zero": _MAIN,
    r"is_last_(process|rank)": _MAIN[::-1],
    r"(get_)?world_size|num_processes": (SIZE,) * SIZE,
    r"is_initialized|is_available|is_dist_avail_and_initialized"
    r"|(is_|multiprocessing_)?distributed": (True,) * SIZE,
}
_RANK_VARIABLE = re.compile(
    r"(LOCAL_|GROUP_|NODE_|PMI_|OMPI_COMM_WORLD_(LOCAL_)?)?RANK|SLURM_(PROC|LOCAL)ID"
)
OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
    ast.Add: lambda left, right: operator.index(left) + right,
    ast.Sub: operator.sub,
    ast.Mod: lambda left, right: operator.index(left) % right,
    ast.FloorDiv: operator.floordiv,
    ast.BitAnd: operator.and_,
}
BUILTINS: dict[str, Callable[..., Any]] = {
    "int": int,
    "bool": bool,
    "str": str,
    "range": lambda *ends: tuple(range(*ends)[: 4 * SIZE]),
}


def same(value: Any) -> Values:
    """Returns `value` on every rank."""
    return (value,) * SIZE


def varies(values: Values) -> bool:
    """True if the ranks do not all have the same value."""
    return any(value != values[0] for value in values)


def apply(function: Callable[..., Any], *operands: Values) -> Values:
    """Applies a function rank by rank. An unknown operand or an error gives an unknown result."""
    try:
        rows = zip(*operands, strict=True)
        return tuple(UNKNOWN if UNKNOWN in row else function(*row) for row in rows) or NOTHING
    except (TypeError, ValueError, ArithmeticError):
        return NOTHING


def combine(operands: list[Values], decisive: bool, hopeful: bool) -> Values:
    """Evaluates `or` rank by rank if `decisive` is True, and `and` if it is False.

    With `hopeful`, an `and` that depends on the rank ignores its wholly unknown operands.
    """
    if hopeful and not decisive and any(map(varies, operands)):
        operands = [each for each in operands if each != NOTHING]

    def one(row: Values) -> Any:
        known = [value for value in row if value is not UNKNOWN]
        return next(
            (value for value in known if bool(value) == decisive),
            UNKNOWN if len(known) < len(row) else row[-1],
        )

    return tuple(one(row) for row in zip(*operands, strict=True))


@functools.lru_cache(4096)
def by_name(name: str) -> Values:
    """Returns the values that a name such as `local_rank` or `is_main` suggests, or `NOTHING`."""
    name = name.strip("_").lower()
    return next(
        (found for pattern, found in _BY_NAME.items() if re.fullmatch(pattern, name)), NOTHING
    )


def environment(key: ast.expr) -> Values:
    """Returns the values of the environment variable that `key` names, as strings, or `NOTHING`."""
    name = str(getattr(key, "value", ""))
    if _RANK_VARIABLE.fullmatch(name):
        return apply(str, RANKS)
    return same(str(SIZE)) if name == "WORLD_SIZE" else NOTHING
