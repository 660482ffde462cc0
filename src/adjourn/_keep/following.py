"""The parts of a note that say where the script is, and what its own variables hold.

A rank follows the script unless an adapter keeps the state. The adapters for Lightning and
transformers find their own way back into their loops.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any

from adjourn._keep import search, serialize
from adjourn._keep.passes import Passes
from adjourn._keep.resume import Loops
from adjourn._keep.script import Script
from adjourn._keep.serialize import Note
from adjourn._keep.stateful import Generators
from adjourn._keep.variables import Variables

# In a note, beside the objects, whose names have no spaces.
VARIABLES, PASSES, LOOPS = "the variables", "the loaders", "the loops"
TIME = "the time"
PLACE = "the place"  # of a commit
ENTRY = "the entry"  # in a commit's note, the note of the place from which its step began
IS_TURN = "is a turn"
BACKWARDS = "the backwards"  # in a note from backward: how many its step has had
UNFINISHED = "is unfinished"  # the rank had sent its gradients, and never reached the commit


class Follower:
    def __init__(
        self,
        script: Script,
        variables: Variables,
        passes: Passes,
        devices: Iterable[Any],
        positions: Callable[[], bytes],
    ) -> None:
        """`positions` gives the state of the kept objects that a loop may draw its items from."""
        self.script, self.variables, self.passes = script, variables, passes
        self._generators = Generators(devices)
        self.loops = Loops(script, passes, self._get_random, self._set_random, positions)
        self._places: dict[tuple[int, ...], bytes] = {}

    def _get_random(self) -> dict[str, bytes]:
        return self._generators.get() | {"own": self.variables.get_generators()}

    def _set_random(self, states: dict[str, bytes]) -> None:
        self._generators.set({name: each for name, each in states.items() if name != "own"})
        if "own" in states:
            self.variables.set_generators(states["own"])

    def note(self) -> tuple[Note, bool]:
        """Also gives whether a restart could go on at a turn that begins here."""
        variables = self.variables.get()
        parts = {
            TIME: time.time(),
            VARIABLES: variables,
            PASSES: self.passes.get(),
            LOOPS: self.loops.get(),
        }
        return {k: serialize.dumps(v) for k, v in parts.items()}, not variables["unmade"]

    def place(self) -> bytes:
        """What the source says of the code around this commit."""
        self.variables.has_committed = True
        calls = self.script.calls()[::-1]
        sites = [each.site for each in calls]
        key = tuple(map(id, sites))
        if key not in self._places:
            innermost = next((each for each in sites if each.loops), None)
            inside = sites[: sites.index(innermost) + 1] if innermost else []
            self._places[key] = serialize.dumps(
                {
                    "statements": [each.text for each in sites],
                    "assigned_below": innermost.assigned_below if innermost else frozenset(),
                    "reads_gradients": any(each.reads_gradients_below for each in inside),
                    "loop_variables": [
                        (search.path_of(call), name)
                        for call in calls
                        for loop in call.site.loops
                        for name in loop.variables
                        if loop.is_for and not loop.is_resumed and name != "_"
                    ],
                }
            )
        return self._places[key]
