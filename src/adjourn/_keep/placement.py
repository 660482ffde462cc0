"""Says which ranks have equal tensors, and so which memories hold which copies.

Ranks with equal tensors are *replicas*, and their copy is filed under the first of them, its
*owner*. Each memory holds it once for all its replicas. It is sent to a mirror only if all of them
would be lost together. These are pure functions of what the ranks have gathered in `keep()`.
"""

from collections import defaultdict
from typing import NamedTuple

from adjourn._keep import catalog
from adjourn._keep.catalog import SHARD, WEIGHTS


class Sizes(NamedTuple):
    """The bytes of a copy and of its base."""

    copy: int
    base: int


class Placement:
    """Where the ranks are, and whose copy each has."""

    def __init__(self, hosts: list[str], leaders: list[int], owners: list[int] | None) -> None:
        """`owners` has the owner of each rank's shard, and is None if the state is replicated."""
        self._hosts, self._leaders, self.is_sharded = hosts, leaders, owners is not None
        self.owners = owners or [0] * len(hosts)
        self.mirrors = catalog.mirrors(hosts, leaders)
        self._replicas, self._places = defaultdict(list), defaultdict(set)
        for rank, place in enumerate(catalog.places(hosts, leaders)):
            self._replicas[self.owners[rank]].append(rank)
            self._places[self.owners[rank]].add(place)
        self.kind = SHARD if self.is_sharded else WEIGHTS
        self.is_apart = self.is_sharded and len(self._replicas) == len(hosts)  # no replicas
        # The number of shards, if they have replicas.
        self.shared_shards = len(self._replicas) if self.is_sharded and not self.is_apart else 0

    def apart(self) -> "Placement":
        """Returns the placement in which each rank keeps its own tensors."""
        return Placement(self._hosts, self._leaders, list(range(len(self._hosts))))

    def replicas(self, rank: int) -> list[int]:
        """Returns the ranks with the same tensors, of which `rank` is one."""
        return self._replicas[self.owners[rank]]

    def team(self, rank: int) -> list[int]:
        """Returns the replicas that share the rank's memory, and so write its copy together."""
        return [r for r in self.replicas(rank) if self._leaders[r] == self._leaders[rank]]

    def is_first_on_host(self, rank: int) -> bool:
        return rank == next(r for r in self.replicas(rank) if self._hosts[r] == self._hosts[rank])

    def sends_shard(self, rank: int) -> bool:
        """Whether the rank sends its copies to its mirror, since no replica is elsewhere."""
        is_alone = self.owners[rank] == rank and len(self._places[rank]) == 1
        return self.is_sharded and self.mirrors is not None and is_alone

    def held(self) -> dict[int, set[int]]:
        """Returns the owners of the copies that each memory holds, by its leader."""
        held = defaultdict(set)
        for rank, leader in enumerate(self._leaders):
            held[leader].add(self.owners[rank])
            if self.mirrors and self.sends_shard(rank):
                held[self._leaders[self.mirrors[rank]]].add(rank)
        return held

    def state_bytes(self, sizes: list[Sizes]) -> Sizes:
        """Returns the sizes of the whole state, with each shard once. `sizes` is by rank."""
        distinct = [sizes[owner] for owner in self._replicas]
        return Sizes(sum(each.copy for each in distinct), sum(each.base for each in distinct))

    def host_bytes(self, sizes: list[Sizes], slots: int) -> dict[str, int]:
        """Returns the memory that each host needs for `slots` of each copy. `sizes` is by rank."""
        needed: dict[str, int] = defaultdict(int)
        for leader, owners in self.held().items():
            needed[self._hosts[leader]] += sum(
                slots * sizes[r].copy + sizes[r].base for r in owners
            )
        return needed


def shared_owners(firsts: list[int | None], fingerprints: list[float]) -> list[int]:
    """Returns the owner of each rank's shard, from the first replica that each rank has named.

    Each rank is its own, unless all have named one and all replicas have equal fingerprints.
    """
    named = [each for each in firsts if each is not None and firsts[each] == each]
    are_equal = len(named) == len(firsts) and all(
        catalog.fingerprints_agree([fingerprints[first], own])
        for first, own in zip(named, fingerprints, strict=True)
    )
    return named if are_equal else list(range(len(firsts)))
