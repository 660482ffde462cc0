"""Saves and restores a thread's grad mode and autocast state, around each attempt of a retry loop.

An exception from a signal, ours included, can come inside the `__enter__` or `__exit__` of
`no_grad` or `autocast`. The mode then stays on. Autocast would also go on using the weights that it
has cached, and training would silently make no progress.
"""

import torch

from adjourn._torch import contract


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


class Modes:
    """The calling thread's modes, as they were when this object was made."""

    def __init__(self) -> None:
        # Each attempt begins here, and `world.py` needs these names only after one has failed.
        contract.check(contract.MESH_CACHES, contract.ACCELERATE_STATE)
        accelerator = torch.accelerator.current_accelerator()
        kinds = ["cpu", accelerator.type] if accelerator else ["cpu"]
        self._has_grad, self._depth = torch.is_grad_enabled(), _autocast_depth()
        self._autocast = {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in filter(torch.amp.is_autocast_available, kinds)
        }

    def restore(self) -> None:
        torch.set_grad_enabled(self._has_grad)
        for kind, (is_enabled, dtype) in self._autocast.items():
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        for _ in range(_autocast_depth() - self._depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
