"""Decides which parameters go into the *base*, which is copied only once.

Those are the untrained ones that have not changed since `keep()`, as under LoRA. A restored base
stays in use. A parameter that changes leaves the base for good, and a smaller base is then written.

So all bases that descend from one run hold the same values under the same name. A base's label is
that run and a hash of what it holds, on which all replicas agree without communicating.
"""

import hashlib
from collections.abc import Collection

from adjourn._keep.copies import Piece
from adjourn._keep.samples import Checksums

SMALLEST_BYTES = 1 << 20  # a smaller base is not worth a slot and a file


class Frozen:
    """The parameters that have stayed as they were."""

    def __init__(
        self, run: int, checksums: Checksums, names: Collection[str] | None = None
    ) -> None:
        """`run` is the one in which they had those checksums first. `names` limits them."""
        self.run, self._checksums = run, checksums
        self.names = checksums.names if names is None else checksums.names & {*names}

    def base(self, pieces: dict[str, Piece], now: Checksums) -> list[Piece]:
        """Returns the pieces that belong in the base of a copy that is made now."""
        if self.names:
            self.names = self.names & self._checksums.unchanged(now)
        return worthwhile([piece for name, piece in pieces.items() if name in self.names])


def worthwhile(base: list[Piece]) -> list[Piece]:
    """Returns the pieces, or none if they are too small for a base."""
    return base if sum(each.length for each in base) >= SMALLEST_BYTES else []


def key_of(base: list[Piece], filing: object) -> int:
    """Returns the second part of a base's label. `filing` says which ranks share that base."""
    digest = hashlib.sha256(repr((base, filing)).encode()).digest()
    return int.from_bytes(digest[:7], "little") + 1
