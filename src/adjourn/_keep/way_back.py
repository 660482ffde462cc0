"""Leads a restarted script to the place where the kept state was taken, and sets the state there.

Python cannot jump into a loop, so the script has to run there, from `keep()` on:

- To the start of a turn, `resume()` leads it straight, and no step runs again.
- To a commit, the way leads through the step before it. That step begins from the *entry*, the
  note of the place where it began in the first run. What it computes is dropped at the commit.

The whole state is loaded in `keep()` too, so that the code on the way sees a sensible one. This
runs in each rank, on the thread that trains. `undo.py` puts back the files that are written on the
way.
"""

import math
import socket
from collections.abc import Callable
from typing import Any

from adjourn._keep import search, serialize
from adjourn._keep.context import KeepGroup
from adjourn._keep.rank_state import RANDOM, RankState
from adjourn._keep.restore import Restored
from adjourn._keep.resume import (
    ENTRY,
    IS_TURN,
    LOOPS,
    PASSES,
    PLACE,
    TIME,
    UNFINISHED,
    VARIABLES,
    ScriptFollower,
)
from adjourn._keep.serialize import Note
from adjourn._keep.tensors import ModelTensors
from adjourn._keep.undo import Undo


def is_needed(note: Note) -> bool:
    """Whether the script must be led to this note's place. Not for an adapter's or format 1's."""
    return IS_TURN in note or ENTRY in note


def _part(note: Note, name: str, default: Any) -> Any:
    """Returns one unpickled part of a note, or `default` if the note lacks it."""
    return serialize.loads(note[name]) if name in note else default


class WayBack:
    """One rank's way from `keep()` to the kept place. `Steps` holds it until the arrival."""

    def __init__(
        self,
        restored: Restored,
        follower: ScriptFollower,
        small: RankState,
        tensors: ModelTensors,
        peers: KeepGroup,
        undo: Undo,
    ) -> None:
        self._restored, self._follower, self._small = restored, follower, small
        self._tensors, self._peers, self._undo = tensors, peers, undo
        self.note = note = restored.note
        self.ends_at_turn = IS_TURN in note
        self._entry: Note = note if self.ends_at_turn else serialize.loads(note[ENTRY])
        self._place = _part(note, PLACE, {})
        self._unfinished = _part(note, UNFINISHED, None)
        self._is_before_turn = IS_TURN in self._entry
        self._commits = self._backwards = 0
        self._inexact: list[str] = []
        self._on_arrival: Callable[[list[str]], None] = lambda inexact: None

    @property
    def noted_at(self) -> float:
        """The time at which the kept note was made, or infinity if it does not say."""
        return float(_part(self.note, TIME, math.inf))

    @property
    def step(self) -> int:
        """The value of `state.step` on the way: one below the kept step, if a step runs again."""
        return self._restored.state.label.step - (not self.ends_at_turn)

    def begin(self) -> list[str]:
        """Sets the entry's state, and tells the loops and loaders where to go. `keep()` calls this.

        Returns what is not exact.
        """
        follower, state = self._follower, self._restored.state
        heading = self._entry if self._is_before_turn else self.note
        follower.passes.expect(_part(heading, PASSES, {}))
        on_turn = self._on_turn if self._is_before_turn else None
        scale = state.size / self._peers.size
        follower.loops.expect(_part(heading, LOOPS, None), self._steer, on_turn, scale)
        self._steer()
        buffers = {name: self.note[name] for name in self._small.modules if name in self.note}
        inexact = self._small.apply(buffers | self._entry, state.label.step)
        self._small.head_for(self.note)
        self._loaded = self._tensors.signature()
        return inexact

    def watch(self, on_arrival: Callable[[list[str]], None]) -> None:
        """Begins to protect the files that the loop writes. Call it as `keep()` returns.

        `on_arrival` is called at the kept place, with what is not exact.
        """
        self._on_arrival, script = on_arrival, self._follower.script
        statements = [*self._place.get("statements", ()), ".resume("]
        self._undo.watch(lambda: script.is_in_loop_around(statements))

    def _steer(self) -> None:
        """Sets the script's variables so that its loops go the way that they went."""
        values = _part(self._entry, VARIABLES, {}).get("values", {})
        if not self._is_before_turn:
            # The entry is older than the rest of its turn, where `step += 1` often stands.
            kept, below = _part(self.note, VARIABLES, {}), self._place["assigned_below"]
            values |= {key: each for key, each in kept.get("values", {}).items() if key[1] in below}
        self._follower.variables.set(values)

    def _on_turn(self, problem: str) -> None:
        """Arrives if the kept place is this turn, or else sets the repeated step's entry."""
        self._is_before_turn = False
        self._inexact += [problem] if problem else []
        if self.ends_at_turn:
            return self._arrive()
        self._set_script(self._entry, [])
        self._small.set_again(self._entry)

    def on_last_gradient(self) -> None:
        """Sets the variables and generators from the note from backward, if the rank died there.

        The rank then computes the rest of the step itself, up to the commit that it never reached.
        """
        self._backwards += not self._is_before_turn
        if self._unfinished and self._backwards == self._unfinished["backwards"]:
            self._inexact += self._set_script(self.note, self._place["loop_variables"])
            self._small.set_again({RANDOM: self._unfinished["random"]})

    def on_commit(self) -> None:
        """Arrives, unless this commit belongs to an earlier loop than the kept one."""
        self._commits += 1
        if self._is_before_turn:  # so these are steps of an earlier loop, without `resume()`
            if self._commits <= self._restored.state.label.step:
                return
            self._inexact.append("the script did not come back to the loop that it was in")
        if self._place.get("reads_gradients"):
            self._inexact.append("the gradients below commit() are those of the repeated step")
        self._arrive()

    def _set_script(self, note: Note, loop_variables: list[Any]) -> list[str]:
        """Sets the variables from a note, and moves the loaders on. Returns what is not exact.

        `loop_variables` belong to `for` loops without `resume()`. One that has come back with
        another value is named and left alone, unless its `enumerate` can be moved on.
        """
        follower = self._follower
        kept, now = _part(note, VARIABLES, {"values": {}, "unkept": {}}), follower.variables.get()
        values = kept["values"]
        differing = [
            key
            for key in loop_variables
            if type(values.get(key, ())) is not tuple and now["values"].get(key) != values[key]
        ]
        indices = {values[key] for key in differing}
        inexact = follower.passes.catch_up(
            _part(note, PASSES, {}), indices, follower.variables.unstarted_over
        )
        if not follower.loops.end_way_back():
            inexact.append("the script is in other loops than it was")
        differing = [key for key in differing if values[key] in indices]
        inexact += [
            f"the loop's {key[1]} was {values[key]!r} and is {now['values'].get(key)!r} "
            "(state.resume() goes on in any loop)"
            for key in differing
        ]
        missing = follower.variables.set(values, skipped=differing)
        inexact += [f"{name} could not be set" for name in missing]
        for key, sample in kept["unkept"].items():
            if not sample or not serialize.equal(sample, now["unkept"].get(key)):
                inexact.append(f"{search.label(*key)} was not kept")
        return inexact

    def _finish_variables(self) -> list[str]:
        """Sets the variables that all ranks changed alike after backward, from a peer's note.

        This is for a rank that never reached the commit. Returns what is not exact.
        """
        assert self._unfinished
        variables = self._follower.variables
        variables.set(self._unfinished["shared"])
        now = variables.get()["values"]
        return [
            f"{search.label(*key)} changed between backward and commit(), where a rank stopped"
            for key, peers in self._unfinished["doubtful"].items()
            if not serialize.equal(now.get(key), peers)
        ]

    def _arrive(self) -> None:
        """Puts the files back and sets the whole state, at the kept place. This is a collective."""
        peers, undo, host = self._peers, self._undo, socket.gethostname()
        told = peers.gather([host, undo.stop()])
        undo.put_back([path for where, made in told if where == host for path in made])
        if not (self.ends_at_turn and self._tensors.is_as_loaded(self._loaded)):
            self._restored.load_again()
        self._restored.close()
        if self._unfinished and self._backwards >= self._unfinished["backwards"]:
            self._inexact += self._finish_variables()
        else:
            self._inexact += self._set_script(self.note, self._place.get("loop_variables", []))
        self._inexact += self._small.set_again(self.note) + undo.inexact
        # Nobody writes a note or a file before all have read theirs.
        everywhere = peers.gather(self._inexact)
        self._on_arrival([*dict.fromkeys(text for each in everywhere for text in each)])

    def give_up(self, has_failed: bool) -> None:
        """Ends the way back before its place. The files are put back only after a failure."""
        self._restored.close()
        if has_failed:
            self._undo.put_back(self._undo.stop())
        else:
            self._undo.let_stand()
