"""Writes a node's memory to `folder=`, so that `torch.distributed.checkpoint` can read it too.

The launcher does this when the job ends, or each rank if there is no launcher. The last node to
finish finds the state whole, and writes DCP's metadata, with the names of `get_state_dict`.
"""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from adjourn._keep import catalog, folder, serialize, tensors
from adjourn._keep.catalog import (
    BACKWARD,
    COPIES,
    FOLDER,
    NOTES,
    WEIGHTS,
    Candidate,
    Header,
    Located,
    Refused,
)
from adjourn._keep.serialize import Table
from adjourn._keep.slots import Memory
from adjourn._torch import checkpoint

Leaves = Iterator[tuple[tuple[str | int, ...], Any]]


def _leaves(tree: Any, path: tuple[str | int, ...]) -> Leaves:
    """As DCP flattens it: a list is one value, unless it holds tensors or dicts."""
    if isinstance(tree, dict):
        for key, each in tree.items():
            yield from _leaves(each, (*path, str(key)))
    elif type(tree) is list and any(isinstance(e, dict | torch.Tensor) or _name(e) for e in tree):
        for index, each in enumerate(tree):
            yield from _leaves(each, (*path, index))
    else:
        yield path, tree


def _name(leaf: Any) -> str | None:
    return leaf[1] if type(leaf) is tuple and leaf[:1] == (tensors.TENSOR,) else None


def _loaded(pickles: dict[str, bytes]) -> Iterator[tuple[str, Any]]:
    for name, data in pickles.items():
        with contextlib.suppress(Refused):  # it needs a class of the script's
            yield name, serialize.loads(data, on_cpu=True)


def _of_copy(table: Table) -> Leaves:
    of_optimizers = tuple(f"{name}." for name in table.optimizers)
    names = {name: name for name in table.pieces if not name.startswith(of_optimizers)}
    for name, piece in (names | table.aliases).items():
        yield tuple(name.split(".", 1)), (tensors.TENSOR, piece)
    for name, tree in _loaded(table.optimizers):
        yield from _leaves(tree, (name,))


def _read_note(directory: str, found: list[Located]) -> dict[str, Any]:
    note = serialize.loads(
        folder.File(folder.path_for(directory, found[0].entry)).read(folder.NOTE)
    )
    return dict(_loaded({name: data for name, data in note.items() if name.isidentifier()}))


def _small_objects(directory: str, state: Candidate, first_committed: int) -> dict[str, Any]:
    """Rank 0's, since DDP uses its buffers. If it never committed, a peer's notes end its step."""
    objects = _read_note(directory, state.committed(first_committed))
    in_backward = [state.found.get((BACKWARD, rank), []) for rank in (0, first_committed)]
    if first_committed and all(in_backward):
        own, before = (_read_note(directory, each) for each in in_backward)
        for name in objects.keys() & own.keys() & before.keys():
            finished, is_certain = serialize.finish_step(own[name], before[name], objects[name])
            if is_certain:
                objects[name] = finished
    return objects


def _of_objects(objects: dict[str, Any], table: Table) -> Leaves:
    for name, state in objects.items():
        if name in table.optimizers:
            state = {"param_groups": state}
        elif isinstance(state, dict) and state.keys() == {"buffers", "extras"}:
            state = state["buffers"] | state["extras"]
        yield from _leaves(state, (name,))


def publish(directory: str, state: Candidate) -> None:
    metadata = checkpoint.Metadata()
    values: dict[tuple[str | int, ...], Any] = {("step",): state.label.step}
    for (kind, rank), (found, *_) in sorted(state.found.items()):
        if kind not in COPIES:
            continue
        file = folder.File(folder.path_for(directory, found.entry))
        table = Table.decode(file.read(folder.TABLE))
        prefix = () if state.replicas_agree else (f"rank{rank}",)
        for path, leaf in _of_copy(table):
            if name := _name(leaf):
                piece, place = table.pieces[name], file.items[name][:2]
                form = serialize.dtype_named(piece.dtype), piece.shape, (piece.offsets, piece.sizes)
                metadata.add_chunk(prefix + path, *form, checkpoint.Place(file.path.name, *place))
            else:
                values.setdefault(prefix + path, leaf)
    first_committed = next(filter(state.committed, range(state.size)))
    values |= _of_objects(_small_objects(directory, state, first_committed), table)
    noted = state.committed(first_committed)[0].entry
    _add_values(directory, noted._replace(kind="values"), values, metadata)
    final = Path(directory, checkpoint.FILE)
    with folder.replacing(final, final.with_name(f".{uuid.uuid4().hex}.tmp")) as draft:
        draft.write(metadata.encode())


def _add_values(
    directory: str, entry: Header, values: dict[Any, Any], metadata: checkpoint.Metadata
) -> None:
    """In a file of its own for each writer, since two nodes may publish the same state."""
    entry = entry._replace(rank=uuid.uuid4().int >> 96)
    path = folder.path_for(directory, entry)
    items = folder.write_file(
        path, entry, ((str(key), folder.saved(v)) for key, v in values.items())
    )
    for key, value in values.items():
        place = checkpoint.Place(path.name, *items[str(key)][:2])
        if isinstance(value, torch.Tensor):
            shape = tuple(value.shape)
            metadata.add_chunk(key, value.dtype, shape, ((0,) * len(shape), shape), place)
        else:
            metadata.add_value(key, place)


_STATES_KEPT = 2


def _whole(directory: str) -> list[Candidate]:
    return catalog.candidates(Located(entry, FOLDER) for entry in folder.entries_in(directory)[0])


def _items(memory: Memory, entry: Header) -> Iterator[tuple[str, bytes]]:
    slot = memory.find(entry)
    assert slot
    if entry.kind in NOTES:
        yield folder.NOTE, serialize.read_bytes(slot.read_into, 0, entry.length)
        return
    copy = serialize.SlotCopy(entry, slot.read_into)
    yield folder.TABLE, copy.table.encode()
    for piece in copy.table.pieces.values():
        yield piece.name, folder.saved(serialize.read_new(copy, piece))


def write(directory: str, memory: Memory, progress: Callable[[], None]) -> Candidate | None:
    """Gives the newest whole state in the folder, if this call has added to it."""
    os.makedirs(directory, exist_ok=True)
    held = sorted(memory.entries(), key=lambda entry: entry.label, reverse=True)
    written = set()

    def with_progress(entry: Header) -> Iterator[tuple[str, bytes]]:
        for item in _items(memory, entry):
            yield item
            progress()

    def add(entry: Header) -> None:
        if not (path := folder.path_for(directory, entry)).exists():
            with contextlib.suppress(FileExistsError):  # another node is writing the same
                folder.write_file(path, entry, with_progress(entry))
                written.add(entry.label)

    for entry in held:
        if entry.kind in NOTES:
            add(entry)
    for label in dict.fromkeys(entry.label for entry in held if entry.kind in COPIES):
        of_label = [entry for entry in held if entry.kind in COPIES and entry.label == label]
        for entry in of_label:
            add(entry)
        if of_label[0].kind == WEIGHTS or any(each.label >= label for each in _whole(directory)):
            break
    whole = _whole(directory)
    if not (whole and whole[0].label in written):
        return None
    _publish(directory, whole)
    return whole[0]


def _publish(directory: str, whole: list[Candidate]) -> None:
    """If another node has completed a newer state meanwhile, we may have replaced its metadata."""
    newest = None
    while whole[0].label != newest:
        newest = whole[0].label
        publish(directory, whole[0])
        whole = _whole(directory) or whole
    kept = [each.label for each in whole[:_STATES_KEPT]]
    for path, label in folder.paths(directory).items():
        if label < kept[0] and label not in kept:
            path.unlink(missing_ok=True)


def write_and_say(
    directory: str,
    memory: Memory,
    say: Callable[[str], None],
    progress: Callable[[], None] = lambda: None,
) -> None:
    try:
        state = write(directory, memory, progress)
    except (OSError, Refused) as error:
        reason = getattr(error, "strerror", None) or error
        return say(f"keep(): cannot write to {directory} ({reason}). What it held is still there.")
    if state:
        say(f"keep(): step {state.label.step} is saved in {directory}")
