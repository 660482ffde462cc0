"""Which machine has which node rank, after some have gone or have been found unfit."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple


class Plan(NamedTuple):
    excluded: list[int]  # those of the unfit nodes that the job can do without
    swaps: dict[int, int] | None  # a spare for each node rank that is vacant; None if some lack one


def plan(
    shapes: Sequence[Hashable],
    gone: Collection[int],
    unfit: Collection[int],
    spares: Sequence[Hashable],
    min_nodes: int,
) -> Plan:
    """A spare fits a node of the same shape, which is its role and its number of ranks."""
    free, swaps = dict(enumerate(spares)), dict[int, int]()

    def swap(node: int) -> bool:
        spare = next((number for number in free if free[number] == shapes[node]), None)
        if spare is not None:
            swaps[node] = spare
            del free[spare]
        return spare is not None

    vacant = sum(not swap(node) for node in sorted(gone))
    # What most machines have is not their fault, and the kept state would leave with them.
    is_common = 2 * len(unfit) > len(shapes) - len(gone)
    excluded = []
    for node in () if is_common else sorted(unfit):
        if swap(node):
            excluded.append(node)
        elif len(shapes) - vacant > min_nodes:
            excluded.append(node)
            vacant += 1
    return Plan(excluded, None if vacant else swaps)


def order(earlier: Sequence[int | None]) -> list[int]:
    """For each node rank, the index of the node that gets it. A node keeps its `earlier` one."""
    holders: dict[int, int] = {}
    for index, rank in enumerate(earlier):
        if rank is not None and 0 <= rank < len(earlier):
            holders.setdefault(rank, index)
    placed = set(holders.values())
    others = (index for index in range(len(earlier)) if index not in placed)
    return [holders[rank] if rank in holders else next(others) for rank in range(len(earlier))]
