"""Writes a node's memory to `folder=`, so that PyTorch's distributed checkpoint (DCP) reads it.

`folder_saves.py` runs this on a thread, while the job trains and when it ends. Each node writes the
files of the entries that it holds. The last to finish finds the state whole. It then *publishes*
the state, by writing DCP's metadata with the names of `get_state_dict`, and removes older states.
"""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from adjourn._keep import catalog, folder, ownership, serialize
from adjourn._keep.catalog import (
    BACKWARD,
    COPIES,
    FAILURE,
    FOLDER,
    NOTES,
    WEIGHTS,
    Candidate,
    Header,
    Located,
    Refused,
)
from adjourn._keep.optimizer_state import TENSOR, WRAPPER, is_marker
from adjourn._keep.serialize import CopyTable
from adjourn._keep.slots import Memory
from adjourn._model import codec
from adjourn._torch import checkpoint, contract, subclasses

Leaves = Iterator[tuple[tuple[str | int, ...], Any]]
Progress = Callable[[], None]

_STATES_KEPT = 2


def _leaves(tree: Any, path: tuple[str | int, ...]) -> Leaves:
    """Yields each leaf with its path, as DCP flattens a tree.

    A list is one leaf, unless it holds tensors or dicts. A tensor subclass's marker is left out.
    """
    if isinstance(tree, dict):
        for key, each in tree.items():
            yield from _leaves(each, (*path, str(key)))
    elif type(tree) is list and any(
        isinstance(e, dict | torch.Tensor) or _tensor_name(e) for e in tree
    ):
        for index, each in enumerate(tree):
            yield from _leaves(each, (*path, index))
    elif not is_marker(tree, WRAPPER):
        yield path, tree


def _tensor_name(leaf: Any) -> str | None:
    """Returns the name of the tensor that a marker stands for, or None for any other leaf."""
    return leaf[1] if is_marker(leaf, TENSOR) else None


def _loaded(pickles: dict[str, bytes]) -> Iterator[tuple[str, Any]]:
    """Yields each name with its unpickled state, and skips those that cannot be loaded here."""
    for name, data in pickles.items():
        with contextlib.suppress(Refused):  # it needs a class of the script's
            yield name, serialize.loads(data, on_cpu=True)


def _of_copy(table: CopyTable) -> Leaves:
    """Yields the leaves of a copy's parameters and optimizers, with a marker for each tensor."""
    of_optimizers = tuple(f"{name}." for name in table.optimizers)
    names = {name: name for name in table.pieces if not name.startswith(of_optimizers)}
    for name, piece in (names | table.aliases).items():
        if subclasses.INNER not in name:
            yield tuple(name.split(".", 1)), (TENSOR, piece)
    for name, tree in _loaded(table.optimizers):
        yield from _leaves(tree, (name,))


def _read_note(directory: str, found: list[Located]) -> dict[str, Any]:
    """Returns the objects' states in a note's file, without the parts that `keep()` adds itself."""
    note = serialize.loads(
        folder.File(folder.path_for(directory, found[0].entry)).read(folder.NOTE)
    )
    return dict(_loaded({name: data for name, data in note.items() if name.isidentifier()}))


def _small_objects(directory: str, state: Candidate, first_committed: int) -> dict[str, Any]:
    """Returns the objects' small state as rank 0 has it, since DDP uses that rank's buffers.

    If rank 0 never committed the step, its note from backward is finished from a peer's notes.
    Where that is not certain, the peer's state is taken.
    """
    objects = _read_note(directory, state.committed(first_committed))
    in_backward = [state.found.get((BACKWARD, rank), []) for rank in (0, first_committed)]
    if first_committed and all(in_backward):
        own, before = (_read_note(directory, each) for each in in_backward)
        for name in objects.keys() & own.keys() & before.keys():
            finished, is_certain = serialize.finish_step(own[name], before[name], objects[name])
            if is_certain:
                objects[name] = finished
    return objects


def _of_objects(objects: dict[str, Any], table: CopyTable) -> Leaves:
    """Yields the leaves of the objects' small state, under the keys of their `state_dict`."""
    for name, state in objects.items():
        if name in table.optimizers:
            state = {"param_groups": state}
        elif isinstance(state, dict) and state.keys() == {"buffers", "extras"}:
            state = state["buffers"] | state["extras"]
        yield from _leaves(state, (name,))


def publish(directory: str, state: Candidate, progress: Progress) -> None:
    """Writes DCP's `.metadata` for a whole state. It points into the state's own files."""
    if not contract.check(contract.STOCK_CHECKPOINT):
        return  # `keep()` itself reads no `.metadata`
    metadata = checkpoint.Metadata()
    values: dict[tuple[str | int, ...], Any] = {("step",): state.label.step}
    for (kind, rank), (found, *_) in sorted(state.found.items()):
        if kind not in COPIES:
            continue
        file = folder.File(folder.path_for(directory, found.entry))
        table = CopyTable.decode(file.read(folder.TABLE))
        progress()
        prefix = () if state.replicas_agree else (f"rank{rank}",)
        for path, leaf in _of_copy(table):
            if name := _tensor_name(leaf):
                piece, place = table.pieces[name], file.items[name][:2]
                form = serialize.dtype_named(piece.dtype), piece.shape, (piece.offsets, piece.sizes)
                metadata.add_chunk(
                    prefix + path, *form, checkpoint.StoredRange(file.path.name, *place)
                )
            else:
                values.setdefault(prefix + path, leaf)
    first_committed = next(filter(state.committed, range(state.size)))
    values |= _of_objects(_small_objects(directory, state, first_committed), table)
    noted = state.committed(first_committed)[0].entry
    _add_values(directory, noted._replace(kind="values"), values, metadata, progress)
    final = Path(directory, checkpoint.FILE)
    with folder.replacing(final, final.with_name(f".{uuid.uuid4().hex}.tmp")) as draft:
        draft.write(metadata.encode())


def _add_values(
    directory: str,
    entry: Header,
    values: dict[Any, Any],
    metadata: checkpoint.Metadata,
    progress: Progress,
) -> None:
    """Writes the small state to a file for DCP, and adds it to the metadata.

    The file has a random number in place of a rank, since two nodes may publish the same state.
    """
    entry = entry._replace(rank=uuid.uuid4().int >> 96)
    path = folder.path_for(directory, entry)
    items = folder.write_file(path, entry, ((str(k), v) for k, v in values.items()), progress)
    for key, value in values.items():
        place = checkpoint.StoredRange(path.name, *items[str(key)][:2])
        if isinstance(value, torch.Tensor):
            shape = tuple(value.shape)
            metadata.add_chunk(key, value.dtype, shape, ((0,) * len(shape), shape), place)
        else:
            metadata.add_value(key, place)


def _whole_states(directory: str, progress: Progress) -> list[Candidate]:
    """Returns the states that are whole in the folder, newest first."""
    entries = folder.entries_in(directory, progress)[0]
    return catalog.candidates(Located(entry, FOLDER) for entry in entries)


def _items(memory: Memory, entry: Header) -> Iterator[tuple[str, Any]]:
    """Yields the items of an entry's file. Raises Refused if its slot is overwritten meanwhile."""
    if (slot := memory.find(entry)) is None:
        raise Refused("it is no longer in memory")
    if entry.kind in NOTES:
        yield folder.NOTE, slot.read(entry.length)
    else:
        copy = serialize.SlotCopy(entry, slot.read_into)
        yield folder.TABLE, copy.table.encode()
        for piece in copy.table.pieces.values():
            yield piece.name, serialize.read_new(copy, piece)
    slot.require(entry)


def _add_files(directory: str, memory: Memory, entries: list[Header], progress: Progress) -> None:
    """Writes the entries' files, notes first, so that a state has them all once it is whole."""
    os.makedirs(directory, exist_ok=True)
    for entry in sorted(entries, key=lambda each: each.kind in COPIES):
        try:
            folder.add_file(directory, entry, _items(memory, entry), progress)
        except FileNotFoundError:  # a node that has completed a newer state has removed our draft
            if not any(each.label > entry.label for each in _whole_states(directory, progress)):
                raise
        except Refused:  # a rank that has outlived its launcher may be overwriting its older note
            if entry.kind in COPIES:
                raise


def write_snapshot(
    directory: str, memory: Memory, entries: list[Header], progress: Progress
) -> None:
    """Writes this node's part of a snapshot, and publishes the state if it is then whole."""
    _add_files(directory, memory, entries, progress)
    _publish_if_whole(directory, entries, progress)


def write_newest(directory: str, memory: Memory, progress: Progress) -> Candidate | None:
    """Writes this node's notes, its newest copies and the last exception, as the job's last save.

    Older shards are written too, until some state is whole. Returns the folder's newest whole state
    if this node has a part in it, and otherwise None.
    """
    held = sorted(memory.entries(), key=lambda entry: entry.label, reverse=True)
    written = [e for e in held if e.kind in NOTES or (e.kind in COPIES and e.is_aside)]
    _add_files(directory, memory, written, progress)
    failures = (
        codec.decode(catalog.RepeatedFailure, memory.read(e)) for e in held if e.kind == FAILURE
    )
    if failure := catalog.latest_failure(failures):
        folder.write_failure(directory, failure)
    copies = [entry for entry in held if entry.kind in COPIES and not entry.is_aside]
    for label in dict.fromkeys(entry.label for entry in copies):
        of_label = [entry for entry in copies if entry.label == label]
        _add_files(directory, memory, of_label, progress)
        written += of_label
        is_whole = any(each.label == label for each in _whole_states(directory, progress))
        if of_label[0].kind == WEIGHTS or is_whole:
            break
    return _publish_if_whole(directory, written, progress)


def _publish_if_whole(directory: str, ours: list[Header], progress: Progress) -> Candidate | None:
    """Publishes and returns the newest whole state, if some of `ours` belong to it.

    Another node may complete a newer state meanwhile, whose metadata we may then have replaced. So
    this repeats until the newest stays the same. It then removes older states, but for the second
    newest and the one with the most steps.
    """
    whole, newest = _whole_states(directory, progress), None
    if not (whole and any(each.label == whole[0].label for each in ours)):
        return None
    while whole[0].label != newest:
        newest = whole[0].label
        publish(directory, whole[0], progress)
        whole = _whole_states(directory, progress) or whole
    first_run = ownership.first_run(directory)
    kept = [each.label for each in whole[:_STATES_KEPT]]
    furthest = catalog.furthest(each for each in whole if each.label.run >= first_run)
    for path, label in folder.paths(directory).items():
        if label < kept[0] and label not in (*kept, furthest):
            path.unlink(missing_ok=True)
            progress()
    return whole[0]
