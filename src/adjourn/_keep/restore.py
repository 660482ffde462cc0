"""Finds the newest kept state that all ranks can use, and loads it.

All ranks run this together, inside `keep()`. They gather an `Inventory` of headers, from which
`catalog.py` lists the candidates. `load_newest` tries each in turn: every rank checks it before any
overwrites a tensor, and all ranks take it or none does. `summary` words the restart's line.

A rank can die after sending its last gradient and before its commit, while its peers complete the
step. Its state is then its note from backward, with whatever a peer changed between its own two
notes. Its variables and generators it computes again, from that note on, in the step that runs
again.

A rank with no note at all, as after a change of the world size, takes what the others had in
common.
"""

import base64
import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from adjourn._keep import catalog, folder, serialize
from adjourn._keep.catalog import (
    BACKWARD,
    CHECK,
    COMMIT,
    FAILURE,
    FOLDER,
    PINNED,
    Candidate,
    Header,
    Located,
    Refused,
    RepeatedFailure,
)
from adjourn._keep.context import KeepGroup, RankContext
from adjourn._keep.rank_state import INEXACT, ORDER, RANDOM, SETTINGS, RankState
from adjourn._keep.resume import BACKWARDS, ENTRY, IS_TURN, LOOPS, PLACE, UNFINISHED, VARIABLES
from adjourn._keep.serialize import Note
from adjourn._keep.slots import Memory
from adjourn._keep.sources import Sources
from adjourn._keep.tensors import Changed, ModelTensors
from adjourn._model import codec
from adjourn._model.cause import AdjournError
from adjourn._os.errors import is_from_signal_handler
from adjourn._torch import subclasses

_SHOWN = 4
_PEERS_COMPARED = 2


@dataclass
class Inventory:
    """The headers that all memories and the folder hold, the last exception, and any damage."""

    found: list[Located] = field(default_factory=list)
    failure: RepeatedFailure | None = None
    damage: list[str] = field(default_factory=list)


def source_checksums(paths: Iterable[str]) -> dict[str, int]:
    """Returns the CRC-32 of each readable file, by which a later job sees that one was edited."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):  # it is no file, as `<stdin>` is not
            found[path] = zlib.crc32(Path(path).read_bytes())
    return found


def folder_inventory(
    directory: str, first_run: int, progress: Callable[[], None]
) -> dict[str, Any]:
    """Returns the folder's part of the inventory as a JSON value. Rank 0 calls this.

    The runs before `first_run` belong to another experiment, and are left out.
    """
    entries, damage = folder.entries_in(directory, progress)
    share: dict[str, Any] = {
        "on_disk": _packed([e for e in entries if e.run >= first_run]),
        "damage": damage,
    }
    if (failure := folder.read_failure(directory)) and failure.run >= first_run:
        is_edited = source_checksums(failure.sources) != failure.sources
        share["earlier_failure"] = codec.encode(catalog.failure_for_next_job(failure, is_edited))
    return share


def memory_inventory(memory: Memory) -> dict[str, Any]:
    """Returns a memory's part of the inventory as a JSON value. Its leader calls this."""
    held = memory.entries()
    failures = [memory.read(each).decode() for each in held if each.kind == FAILURE]
    return {"held": _packed(held), "failures": failures}


def _packed(entries: list[Header]) -> str:
    """Returns headers as a text. They are much alike, and shrink to a tenth."""
    return base64.b64encode(zlib.compress(b"".join(each.pack() for each in entries))).decode()


def _unpacked(text: str) -> list[Header]:
    return catalog.unpack(zlib.decompress(base64.b64decode(text))) if text else []


def whole_inventory(shares: list[dict[str, Any]]) -> Inventory:
    """Joins the parts that the ranks have gathered, of which there is one for each rank."""
    whole = Inventory(damage=shares[0].get("damage", []))
    whole.found = [Located(each, FOLDER) for each in _unpacked(shares[0].get("on_disk", ""))]
    for rank, share in enumerate(shares):
        whole.found += [Located(each, rank) for each in _unpacked(share.get("held", ""))]
    texts = [text for share in shares for text in share.get("failures", ())]
    texts.append(shares[0].get("earlier_failure", ""))
    whole.failure = catalog.latest_failure(codec.decode(RepeatedFailure, text) for text in texts)
    return whole


def _in_order(inventory: Inventory, size: int) -> list[Candidate]:
    """Returns the candidates in the order in which a restore tries them."""
    states = catalog.in_order_to_try(catalog.candidates(inventory.found), inventory.failure)
    return catalog.exact_first(states, size)


def likely_note(inventory: Inventory, size: int, first_step: int) -> Located | None:
    """Returns a note of the state that a restore will take, unless that state is refused."""
    for state in (each for each in _in_order(inventory, size) if each.label.step >= first_step):
        if not (inventory.failure and catalog.is_under_suspicion(state.label, inventory.failure)):
            return next(each for rank in range(state.size) for each in state.committed(rank))
    return None


def recover_note(
    small: RankState, sources: Sources, rank: int, size: int
) -> tuple[Note, list[str]]:
    """Returns this rank's note for that state, and what is not exact. It sets nothing.

    That is the rank's own note, or else its note from backward once finished, or else the parts of
    other ranks' notes that hold for all.
    """
    state = sources.state
    if state.size == size and (own := state.committed(rank)):
        return sources.note(own), []
    committed = [other for other in range(state.size) if state.committed(other)]
    if state.size == size and (BACKWARD, rank) in state.found:
        if peers := [other for other in committed if (BACKWARD, other) in state.found]:
            return _finish_step(small, sources, rank, peers[-_PEERS_COMPARED:])
    notes = [sources.note(state.committed(other)) for other in committed[:_PEERS_COMPARED]]
    is_resized = state.size != size
    reason = f"the world size was {state.size}" if is_resized else "a rank's notes were lost"
    return _shared_parts(small, notes), [reason]


def _shared_parts(small: RankState, notes: list[Note]) -> Note:
    """Returns the parts of other ranks' notes that any rank can take."""

    def is_shared(name: str) -> bool:
        if name not in small.parts:
            return name in (SETTINGS, ORDER, PLACE, LOOPS, IS_TURN)
        if (is_shared := small.parts[name].is_shared) is not None:
            return is_shared
        with contextlib.suppress(Refused, KeyError):  # so we cannot tell
            return len(notes) > 1 and serialize.equal(*(small.loads(name, each) for each in notes))
        return False

    shared = {name: data for name, data in notes[0].items() if is_shared(name)}
    if all(VARIABLES in each for each in notes):
        first, *others = (serialize.loads(each[VARIABLES])["values"] for each in notes)
        # A rank that is alone with its generator must not pass it on to all.
        alike = {k: v for k, v in first.items() if all(k in o and o[k] == v for o in others)}
        alike = {
            k: v for k, v in alike.items() if others or type(v) is not tuple or v[1] is not None
        }
        shared[VARIABLES] = serialize.dumps({"values": alike, "unkept": {}})
    if all(ENTRY in each for each in notes):
        entries = [serialize.loads(each[ENTRY]) for each in notes]
        shared[ENTRY] = serialize.dumps(_shared_parts(small, entries))
    return shared


def _finish_step(
    small: RankState, sources: Sources, rank: int, peers: list[int]
) -> tuple[Note, list[str]]:
    """Returns the note of a rank that died between backward and its commit, and what is not exact.

    The peers' notes from backward and from the commit show what changed in between.
    """
    found, inexact = sources.state.found, []
    own = sources.note(found[BACKWARD, rank])
    pairs = [
        (sources.note(found[BACKWARD, peer]), sources.note(sources.state.committed(peer)))
        for peer in peers
    ]
    note = {name: data for name, data in pairs[0][1].items() if name != UNFINISHED} | own
    if runs_again := ENTRY in own:
        before, after = (serialize.loads(each[VARIABLES])["values"] for each in pairs[0])
        afters = [serialize.loads(each[VARIABLES])["values"] for _, each in pairs[1:]]
        changes = split_changes(serialize.loads(own[VARIABLES])["values"], before, after, afters)
        backwards = serialize.loads(own[BACKWARDS])
        note[UNFINISHED] = serialize.dumps(
            changes | {"backwards": backwards, "random": own[RANDOM]}
        )
    for name in small.parts.keys() & note.keys():
        try:
            results = [
                serialize.finish_step(*(small.loads(name, each) for each in (own, *pair)))
                if name in pair[0]
                else (small.loads(name, own), False)
                for pair in pairs
            ]
        except (Refused, KeyError):
            results = [(None, False)]
        else:
            note[name] = small.dumps(name, results[0][0])
        if all(is_sure and serialize.equal(each, results[0][0]) for each, is_sure in results):
            continue
        if name == RANDOM and runs_again:
            del note[name]  # the rank draws those numbers again, from its generators in backward
        else:
            inexact.append(f"{name} changed between backward and commit(), where a rank stopped")
    return note, inexact


def split_changes(
    own: dict[Any, Any], before: dict[Any, Any], after: dict[Any, Any], others: list[dict[Any, Any]]
) -> dict[str, Any]:
    """Returns the variables that a peer has changed after backward, as `shared` and `doubtful`.

    The peer has gone from `before` to `after`. `own` has the values of the rank that stopped, and
    `others` those of further peers at their commit. The rank that stopped computes its own
    variables anew, such as a sum of its losses. But it cannot compute what came from the gradients,
    such as their norm. Those are `shared`, as far as we can tell. The `doubtful` ones are not set,
    and are named if they come out differently.
    """
    shared: dict[Any, Any] = {}
    doubtful = {}
    for key, value in after.items():
        if before.get(key) == value or own.get(key) != before.get(key):
            continue
        if others or before.get(key):
            if all(each.get(key) == value for each in others):
                shared[key] = value
        elif key not in before and key[0].endswith(":"):  # an attribute was at its first value
            doubtful[key] = value
    return {"shared": shared, "doubtful": doubtful}


@dataclass
class Restored:
    """A state whose tensors have been loaded. The rest is in `note`, and is yet to be set."""

    sources: Sources
    tensors: ModelTensors
    note: Note
    inexact: list[str]
    check: bytes | None  # this rank's samples of the step that was in flight

    @property
    def state(self) -> Candidate:
        return self.sources.state

    def load_again(self) -> None:
        """Loads the tensors once more, since the way back may have changed them."""
        try:
            self.tensors.load(self.sources.first(), self.sources.nearest, adds_groups=True)()
        except (Refused, OSError) as error:
            if is_from_signal_handler(error):
                raise
            raise AdjournError(
                f"keep() cannot load step {self.state.label.step}: {error}"
            ) from None

    def close(self) -> None:
        self.sources.close()


class _Declined(Exception):
    """Some rank cannot use a state, and so all ranks pass it over."""

    def __init__(self, reason: str, is_changed: bool = False) -> None:
        super().__init__(reason)
        self.is_changed = is_changed


def load_newest(
    inventory: Inventory,
    tensors: ModelTensors,
    small: RankState,
    peers: KeepGroup,
    memory: Memory,
    job: RankContext,
    *,
    first_step: int,
    directory: str,
    is_followed: bool,
) -> tuple[Restored | None, list[str]]:
    """Loads the newest state that all ranks can use, and returns it with the reasons for refusals.

    This is a collective. `first_step` is where the script's own checkpoint has left it, so older
    states are passed over. `is_followed` is false if an adapter finds the way back into the loop.
    """
    refusals, failure, has_overwritten = inventory.damage[:_SHOWN], inventory.failure, False
    states = _in_order(inventory, peers.size)
    if any(each.label.step < first_step for each in states):
        if any(peers.gather(tensors.has_nan())):
            refusals.append(f"the script's own state, of step {first_step}, has NaN")
            first_step = 0
    if failure and job.is_last_try and first_step:
        failure = catalog.failure_for_last_try(failure)
    for state in (each for each in states if each.label.step >= first_step):
        try:
            if failure and catalog.is_under_suspicion(state.label, failure):
                raise _Declined(f"step {failure.step} has failed again after a restore")
            with contextlib.ExitStack() as on_error:
                sources = Sources(state, memory, peers, directory, job.has_failed)
                on_error.callback(sources.close)
                note, inexact = _on_all_ranks(peers, _check, sources, tensors, small, peers)
                has_overwritten = True
                is_last_load = is_followed and LOOPS not in note
                load = functools.partial(tensors.load, adds_groups=is_last_load)
                _on_all_ranks(peers, load, sources.first(), sources.nearest)()
                samples = _samples_of_step(sources, inventory, peers)
                on_error.pop_all()
            return Restored(sources, tensors, note, inexact, samples), refusals
        except _Declined as reason:
            places = {each.leader for found in state.found.values() for each in found}
            if reason.is_changed and FOLDER in places:
                raise AdjournError(
                    f"keep(): the state in {directory} does not fit this script: {reason}. "
                    "Undo that change, or give another folder= to start anew."
                ) from None
            refusal = f"step {state.label.step} is refused: {reason}"
            if refusal not in refusals:
                refusals.append(refusal)
    if has_overwritten:
        raise AdjournError(
            f"keep(): {'; '.join(refusals)}. The model was partly overwritten by then, "
            "so this attempt cannot go on. Start it again."
        )
    return None, refusals


def _on_all_ranks(peers: KeepGroup, work: Callable[..., Any], *args: Any) -> Any:
    """Returns the result of `work`, or raises _Declined on all ranks if it is refused on any."""
    result = problem = None
    try:
        result = work(*args)
    except (Refused, OSError) as error:
        if is_from_signal_handler(error):
            raise
        problem = str(error), isinstance(error, Changed)
    if found := next(filter(None, peers.gather(problem)), None):
        raise _Declined(*found)
    return result


def _check(
    sources: Sources, tensors: ModelTensors, small: RankState, peers: KeepGroup
) -> tuple[Note, list[str]]:
    """Returns this rank's note and what is not exact, or raises Refused. It sets nothing."""
    state, size = sources.state, peers.size
    are_equal = state.replicas_agree if state.is_replicated else state.shards_agree
    if state.has_replicas and not are_equal:
        raise Refused("the ranks' parameters had come to differ")
    first = sources.first()
    is_ranks_own = tensors.has_own_parts or not state.replicas_agree
    is_ranks_own |= any(subclasses.LOCAL in name for name in first.table.pieces)
    if state.size != size and is_ranks_own:
        raise Changed(f"each of {state.size} ranks had a state of its own, and there are {size}")
    lacked = tensors.check(first)
    sources.verify(subclasses.parts(tensors.parameters))
    note, inexact = recover_note(small, sources, peers.rank, size)
    inexact += [serialize.loads(note[INEXACT])] if INEXACT in note else []
    return note, inexact + [f"{name} is left as the script has made it" for name in lacked]


def _samples_of_step(sources: Sources, inventory: Inventory, peers: KeepGroup) -> bytes | None:
    """Returns this rank's samples of the step that was in flight, to compare its next run with."""
    if inventory.failure and inventory.failure.barred_from is not None:
        return None  # the first run began from a state under suspicion, so it should differ
    wanted, run = (CHECK, peers.rank, peers.size), sources.state.label.run
    found = [e for e in inventory.found if e.entry[:3] == wanted and e.entry.run >= run]
    if found:
        with contextlib.suppress(Refused, OSError):  # the step then goes unchecked
            return sources.note([max(found, key=lambda each: each.entry.label)])[CHECK]
    return None


class RestoreOutcome(NamedTuple):
    """What all ranks together have to say of a restore."""

    origins: list[str]
    inexact: list[str]
    changed: list[str]  # the settings that the script has changed


def repeated_steps(inventory: Inventory, step: int) -> int:
    """Returns how many committed steps a restart at that step runs again."""
    last = _last_commit(inventory)
    return 0 if last is None else max(last - step, 0)


def _last_commit(inventory: Inventory) -> int | None:
    """Returns the last step that was committed, or None if that is not known.

    It is not known if the last job has left only a snapshot, as when its machines lost power.
    """
    newest = max((e.label for e, _ in inventory.found if e.kind in (COMMIT, PINNED)), default=None)
    known_to_be_last = {e.label for e, at in inventory.found if e.kind == COMMIT or at != FOLDER}
    return newest.step if newest and newest in known_to_be_last else None


def summary(
    outcome: RestoreOutcome | None, inventory: Inventory, refusals: list[str], step: int
) -> list[str]:
    """Returns the parts of the line that says where the state came from, if there is one."""
    lost = repeated_steps(inventory, step)
    if not (outcome or refusals or lost):
        return []
    origins = (
        " and ".join(sorted(outcome.origins, key=len)) if outcome else "the script's own state"
    )
    parts = [f"resuming at step {step} from {origins}"]
    if lost:
        parts.append(f"{lost} committed {'step is' if lost == 1 else 'steps are'} repeated")
        if not refusals:
            parts.append("no newer copy is whole")
    elif outcome and _last_commit(inventory) is None:
        parts.append("the last job made no last save, so its steps after this one are repeated")
    elif outcome and not refusals:
        parts.append("no step is lost")
    parts += refusals[:_SHOWN]
    if outcome and outcome.changed:
        parts.append(f"the kept values override changed settings: {short_list(outcome.changed)}")
    if outcome and outcome.inexact:
        parts.append(f"not exact: {short_list(outcome.inexact)}")
    return parts


def short_list(texts: list[str]) -> str:
    """Joins the first few texts with commas, and counts the rest."""
    more = [f"and {len(texts) - 2 * _SHOWN} more"] if len(texts) > 2 * _SHOWN else []
    return ", ".join(texts[: 2 * _SHOWN] + more)
