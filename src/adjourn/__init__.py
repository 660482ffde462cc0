"""Process groups that begin and end together, on every rank.

This file lists the public API. Importing it does not import torch.
"""

from adjourn._group.api import Group, process_group
from adjourn._group.retry import attempts
from adjourn._keep.api import State, keep
from adjourn._launch.spawn.api import spawn
from adjourn._launch.standby.api import standby
from adjourn._model.cause import AdjournError, Cause, PeerFailed

__all__ = [
    "AdjournError",
    "Cause",
    "Group",
    "PeerFailed",
    "State",
    "attempts",
    "keep",
    "process_group",
    "spawn",
    "standby",
]
