"""What is known of one piece of kept state without reading it."""

import struct
from typing import NamedTuple

# Copies hold the parameters and the optimizers' state.
WEIGHTS = "weights"  # equal on all ranks, so it is filed under rank 0
SHARD = "shard"  # one rank's
# Notes hold all the rest of one rank's state.
BACKWARD = "backward"  # made before the step's last gradient left the rank
COMMIT = "commit"
PINNED = "pinned"  # the note of a commit that has a copy, which later commits do not overwrite
FAILURE = "failure"

COPIES, NOTES = (WEIGHTS, SHARD), (BACKWARD, COMMIT, PINNED)

_HEADER = struct.Struct("<8s6qd?7x")
HEADER_BYTES = _HEADER.size


class Label(NamedTuple):
    """Names one state of the job. A later run is newer, even at an earlier step."""

    run: int  # one call of `keep()`, on all ranks
    step: int


class Entry(NamedTuple):
    kind: str
    rank: int
    size: int  # of the world
    run: int
    step: int
    length: int = 0
    checked_at: int = -1  # the step at which the rank took its fingerprint
    fingerprint: float = 0.0  # of the parameters that should be equal on all ranks
    is_suspect: bool = False  # it was saved by the rank that had failed

    @property
    def label(self) -> Label:
        return Label(self.run, self.step)

    def pack(self) -> bytes:
        return _HEADER.pack(self.kind.encode(), *self[1:])


def unpack(data: bytes) -> list[Entry]:
    """Headers of zeros, and of unknown kinds, are left out."""
    whole = data[: len(data) - len(data) % HEADER_BYTES]
    found = (
        Entry(kind.rstrip(b"\0").decode("latin-1"), *rest)
        for kind, *rest in _HEADER.iter_unpack(whole)
    )
    return [entry for entry in found if entry.kind in (*COPIES, *NOTES, FAILURE)]


class Refused(Exception):
    """A copy or a note cannot be used. The text says why."""
