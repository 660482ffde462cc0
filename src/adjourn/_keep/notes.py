"""A note: one rank's small state, with a pickle for each object. Making one, and using one."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from adjourn._keep import pickling, small, trees
from adjourn._keep.entries import BACKWARD, Refused
from adjourn._keep.generators import Generators
from adjourn._keep.part import Part
from adjourn._keep.sources import Note, Sources
from adjourn._model import render
from adjourn._model.cause import AdjournError
from adjourn._os.errors import is_from_signal_handler

# Beside the objects, whose names have no spaces.
SETTINGS, ORDER, INEXACT = "the settings", "the order of gradients", "not exact"

_LARGE_BYTES = 1 << 22
_PEERS_COMPARED = 2


class Recovered(NamedTuple):
    note: Note
    inexact: list[str]


class Notes:
    def __init__(self, objects: dict[str, Any], devices: set[Any], is_fresh: bool) -> None:
        self._generators = Generators(devices)
        self._parts = {name: small.part_of(thing) for name, thing in objects.items()}
        # Last, since loading another object may draw numbers.
        self._parts[small.RANDOM] = Part(self._generators.get, self._generators.set, False)
        self.has_scaler = any(isinstance(each, torch.amp.GradScaler) for each in objects.values())
        self._settings = small.settings(objects, is_fresh)
        self.constants: Note = {SETTINGS: pickling.dumps(self._settings)}

    def make(self, warn: Callable[[str], None], inexact: str = "") -> bytes:
        note = dict(self.constants)
        if inexact:
            note[INEXACT] = pickling.dumps(inexact)
        for name, part in self._parts.items():
            try:
                note[name] = pickling.dumps(part.get())
            except Exception as error:
                if isinstance(error, AdjournError) or is_from_signal_handler(error):
                    raise
                reason = render.shorten(f"{type(error).__name__}: {error}", 200)
                warn(f"{name} is not kept, since its state cannot be pickled ({reason})")
            if len(note.get(name, b"")) > _LARGE_BYTES:
                warn(
                    f"{name} has over {_LARGE_BYTES >> 20} MiB of state, which is copied twice a "
                    "step. Only parameters and optimizers' state are left until a failure."
                )
        return pickling.dumps(note)

    def _load(self, name: str, note: Note) -> Any:
        return pickling.loads(note[name], self._parts[name].get)

    def recover(self, sources: Sources, rank: int, size: int) -> Recovered:
        """This rank's note for that state. Changes none of the script's objects."""
        state = sources.state
        if state.size == size and (own := state.committed(rank)):
            return Recovered(sources.note(own), [])
        committed = [other for other in range(state.size) if state.committed(other)]
        if state.size == size and (BACKWARD, rank) in state.found:
            if peers := [other for other in committed if (BACKWARD, other) in state.found]:
                return self._finish_step(sources, rank, peers[-_PEERS_COMPARED:])
        notes = [sources.note(state.committed(other)) for other in committed[:_PEERS_COMPARED]]
        shared = {name: data for name, data in notes[0].items() if self._is_shared(name, notes)}
        reason = (
            f"the world size was {state.size}" if state.size != size else "a rank's notes were lost"
        )
        return Recovered(shared, [reason])

    def _is_shared(self, name: str, notes: list[Note]) -> bool:
        if name not in self._parts:
            return name in (SETTINGS, ORDER)
        if (is_shared := self._parts[name].is_shared) is not None:
            return is_shared
        with contextlib.suppress(Refused, KeyError):  # so we cannot tell
            return len(notes) > 1 and trees.equal(*(self._load(name, each) for each in notes))
        return False

    def _finish_step(self, sources: Sources, rank: int, peers: list[int]) -> Recovered:
        """The rank has sent its gradients and never committed. Its peers show what came between."""
        found, inexact = sources.state.found, []
        own = sources.note(found[BACKWARD, rank])
        pairs = [
            (sources.note(found[BACKWARD, peer]), sources.note(sources.state.committed(peer)))
            for peer in peers
        ]
        note = pairs[0][1] | own
        for name in self._parts.keys() & note.keys():
            try:
                results = [
                    trees.finish_step(*(self._load(name, each) for each in (own, *pair)))
                    for pair in pairs
                ]
            except (Refused, KeyError):
                results = [(None, False)]
            else:
                note[name] = pickling.dumps(results[0][0])
            if not all(is_sure and trees.equal(each, results[0][0]) for each, is_sure in results):
                inexact.append(
                    f"{name} changed between backward and commit(), where a rank stopped"
                )
        return Recovered(note, inexact)

    def apply(self, note: Note, step: int) -> list[str]:
        """Gives what is not exact."""
        inexact = [pickling.loads(note[INEXACT])] if INEXACT in note else []
        for name, part in self._parts.items():
            if name not in note and name == small.RANDOM:
                self._generators.reseed(step)
                inexact.append(f"{name} have new seeds")
            elif name not in note:
                inexact.append(f"{name} is left as the script has made it")
            else:
                try:
                    state = self._load(name, note)
                except Refused as reason:
                    inexact.append(f"{name} is left as the script has made it, since {reason}")
                else:
                    part.set(state)
        return inexact

    def changed_settings(self, note: Note) -> list[str]:
        kept = pickling.loads(note[SETTINGS]) if SETTINGS in note else {}
        return [
            f"{name} was {kept[name]} and is now {value}"
            for name, value in self._settings.items()
            if kept.get(name, value) != value
        ]
