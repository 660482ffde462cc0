"""Describes a whole state in `folder=` so that PyTorch's distributed checkpoint (DCP) reads it.

DCP's metadata points into the state's own files, under the names of `get_state_dict`. Only the
small state is written again. `folder_writer.py` calls this on one node. `keep()` reads none of it.
"""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

import torch

from adjourn._keep import copies, folder, serialize
from adjourn._keep.catalog import BACKWARD, COPIES, Candidate, Header, Located, Refused
from adjourn._keep.copies import CopyTable
from adjourn._keep.optimizer_state import TENSOR, WRAPPER, is_marker
from adjourn._keep.teamwork import Progress
from adjourn._torch import checkpoint, subclasses

Leaves = Iterator[tuple[tuple[str | int, ...], Any]]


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


def describe(
    directory: str, state: Candidate, file: IO[bytes], entry: Header, progress: Progress
) -> bytes:
    """Writes the small state into `file`, which is that of `entry`, and returns DCP's metadata."""
    metadata, is_by_rank = checkpoint.Metadata(), not state.replicas_agree
    values: dict[tuple[str | int, ...], Any] = {("step",): state.label.step}
    for (kind, rank), (found, *_) in sorted(state.found.items()):
        if kind not in COPIES:
            continue
        headers = filter(None, (found.entry.base, found.entry))
        opened = [folder.FileCopy(folder.File(folder.path_for(directory, e))) for e in headers]
        table, holders = copies.joined(opened)
        prefix = (f"rank{rank}",) if is_by_rank else ()
        for path, leaf in _of_copy(table):
            progress()
            if name := _tensor_name(leaf):
                piece, holder = table.pieces[name], holders[name].file_of(name)
                form = serialize.dtype_named(piece.dtype), piece.shape, (piece.offsets, piece.sizes)
                place = checkpoint.StoredRange(holder.path.name, *holder.item(name)[:2])
                metadata.add_chunk(prefix + path, *form, place)
            else:
                values.setdefault(prefix + path, leaf)
    first_committed = next(filter(state.committed, range(state.size)))
    values |= _of_objects(_small_objects(directory, state, first_committed), table)
    items = folder.write_items(file, entry, ((str(k), v) for k, v in values.items()), progress)
    for key, value in values.items():
        place = checkpoint.StoredRange(folder.path_for("", entry).name, *items[str(key)][:2])
        if isinstance(value, torch.Tensor):
            shape = tuple(value.shape)
            metadata.add_chunk(key, value.dtype, shape, ((0,) * len(shape), shape), place)
        else:
            metadata.add_value(key, place)
    return metadata.encode()
