"""Frees the groups of past attempts, and says so once if the program keeps one."""

import gc
import os
import weakref
from typing import Any

from adjourn._os import console


class Leaks:
    def __init__(self) -> None:
        self._held_before: list[weakref.ref[Any]] = []
        self._has_warned = False

    def _is_old(self, held: list[weakref.ref[Any]]) -> bool:
        """The newest group gets one attempt's grace: variables such as `model` still hold it."""
        return any(group is before for group in held for before in self._held_before)

    def check(self) -> None:
        from adjourn._torch import world

        world.clear_caches()
        held = world.free_closed(wait=False)
        for young_generation in 0, 1:
            if held:
                gc.collect(young_generation)
                held = world.free_closed(wait=False)
        if self._is_old(held) and not self._has_warned:
            gc.collect()  # the last resort, since it takes longer than the whole retry
            held = world.free_closed(wait=False)
            self._has_warned = self._is_old(held)
            if self._has_warned and os.environ.get("LOCAL_RANK", "0") == "0":
                console.say(
                    "warning: something still holds the group of an earlier attempt, with its "
                    "threads. Build DDP models, meshes and subgroups inside the `with` block."
                )
        self._held_before = held
