"""Finding the newest kept state that all ranks can use, and loading it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from adjourn._keep import choice, copies, stored
from adjourn._keep.choice import FOLDER, Candidate, Failure, Found
from adjourn._keep.entries import COMMIT, FAILURE, Entry, Refused
from adjourn._keep.large import Changed, Large
from adjourn._keep.memory import Memory
from adjourn._keep.notes import Notes, Recovered
from adjourn._keep.peers import Peers
from adjourn._keep.sources import Note, Sources
from adjourn._model import codec
from adjourn._model.cause import AdjournError
from adjourn._os.errors import is_from_signal_handler

_SHOWN = 4


@dataclass
class Inventory:
    """What all nodes and the folder hold."""

    found: list[Found] = field(default_factory=list)
    failure: Failure | None = None
    damage: list[str] = field(default_factory=list)


def own_inventory(memory: Memory, peers: Peers, folder: str) -> dict[str, Any]:
    """This rank's share of it, as JSON."""
    held = memory.entries() if peers.rank == peers.holder else []
    on_disk, damage = stored.entries_in(folder) if folder and peers.rank == 0 else ([], [])
    failures = [
        copies.read_bytes(slot.read_into, 0, entry.length).decode()
        for entry in held
        if entry.kind == FAILURE and (slot := memory.find(entry))
    ]
    return {"held": held, "on_disk": on_disk, "damage": damage, "failures": failures}


def whole_inventory(shares: list[dict[str, Any]]) -> Inventory:
    whole = Inventory(damage=shares[0]["damage"])
    whole.found = [Found(Entry(*each), FOLDER) for each in shares[0]["on_disk"]]
    for rank, share in enumerate(shares):
        whole.found += [Found(Entry(*each), rank) for each in share["held"]]
    failures = (codec.decode(Failure, text) for share in shares for text in share["failures"])
    whole.failure = max(
        filter(None, failures), key=lambda each: (each.run, each.step), default=None
    )
    return whole


class Restored(NamedTuple):
    state: Candidate
    note: Note
    origins: list[str]
    inexact: list[str]
    changed: list[str]


class _Declined(Exception):
    """By some rank, and so by all."""

    def __init__(self, reason: str, is_changed: bool = False) -> None:
        super().__init__(reason)
        self.is_changed = is_changed


@dataclass
class Restore:
    large: Large
    notes: Notes
    peers: Peers
    open_sources: Callable[[Candidate], Sources]
    replay: Callable[[Note], list[str]]
    refusals: list[str] = field(default_factory=list)
    _has_overwritten: bool = False

    def run(self, inventory: Inventory, first_step: int, folder: str) -> Restored | None:
        """A collective. `first_step` is where the script's own checkpoint has left it."""
        self.refusals += inventory.damage[:_SHOWN]
        for state in choice.candidates(inventory.found):
            if state.label.step < first_step:
                continue
            try:
                if choice.is_under_suspicion(state.label, inventory.failure):
                    assert inventory.failure
                    raise _Declined(
                        f"step {inventory.failure.step} has failed again after a restore"
                    )
                with contextlib.closing(self.open_sources(state)) as sources:
                    return self._load(sources)
            except _Declined as reason:
                places = {each.holder for found in state.found.values() for each in found}
                if reason.is_changed and FOLDER in places:
                    raise AdjournError(
                        f"keep(): the state in {folder} does not fit this script: {reason}. "
                        "Undo that change, or give another folder= to start anew."
                    ) from None
                self.refusals.append(f"step {state.label.step} is refused: {reason}")
        if self._has_overwritten:
            raise AdjournError(
                f"keep(): {'; '.join(self.refusals)}. The model was partly overwritten by then, "
                "so this attempt cannot go on. Start it again."
            )
        return None

    def _on_all_ranks(self, work: Callable[[], Any]) -> Any:
        result = problem = None
        try:
            result = work()
        except (Refused, OSError) as error:
            if is_from_signal_handler(error):
                raise
            problem = str(error), isinstance(error, Changed)
        if found := next(filter(None, self.peers.gather(problem)), None):
            raise _Declined(*found)
        return result

    def _check(self, sources: Sources) -> Recovered:
        state, size = sources.state, self.peers.size
        if state.is_replicated and not state.replicas_agree:
            raise Refused(
                "the ranks' parameters had come to differ. If they are meant to, pass every=N"
            )
        is_ranks_own = self.large.has_zero or not state.replicas_agree
        if state.size != size and is_ranks_own:
            raise Changed(
                f"each of {state.size} ranks had a state of its own, and there are {size}"
            )
        self.large.check(next(sources.copies()))
        return self.notes.recover(sources, self.peers.rank, size)

    def _load(self, sources: Sources) -> Restored:
        note, inexact = self._on_all_ranks(lambda: self._check(sources))
        self._has_overwritten = True
        self._on_all_ranks(lambda: self.large.load(next(sources.copies()), sources.copies))()
        inexact += self.replay(note)
        inexact += self.notes.apply(note, sources.state.label.step)
        told = self.peers.gather(
            [sorted(sources.origins), inexact, self.notes.changed_settings(note)]
        )
        merged = (
            [*dict.fromkeys(text for each in lists for text in each)]
            for lists in zip(*told, strict=True)
        )
        return Restored(sources.state, note, *merged)


def summary(
    restored: Restored | None, inventory: Inventory, refusals: list[str], step: int
) -> str | None:
    """The line that says where the state came from. None if no state was ever kept."""
    commits = [entry.label for entry, _ in inventory.found if entry.kind == COMMIT]
    lost = max(commits).step - step if commits else 0
    if not (restored or refusals or lost > 0):
        return None
    origins = (
        " and ".join(sorted(restored.origins, key=len)) if restored else "the script's own state"
    )
    parts = [f"resuming at step {step} from {origins}"]
    if lost > 0:
        parts.append(f"{lost} committed {'step is' if lost == 1 else 'steps are'} repeated")
        if not refusals:
            parts.append("no newer copy is whole")
    elif restored and not refusals:
        parts.append("no step is lost")
    parts += refusals[:_SHOWN]
    if restored and restored.changed:
        parts.append(f"the kept values override changed settings: {_some(restored.changed)}")
    if restored and restored.inexact:
        parts.append(f"not exact: {_some(restored.inexact)}")
    return "; ".join(parts)


def _some(texts: list[str]) -> str:
    more = [f"and {len(texts) - 2 * _SHOWN} more"] if len(texts) > 2 * _SHOWN else []
    return ", ".join(texts[: 2 * _SHOWN] + more)
