"""Making a state in a folder readable by `torch.distributed.checkpoint`.

The names are those of `get_state_dict`. `keep()` itself reads none of what is written here.
"""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from adjourn._keep import large, pickling, stored, trees
from adjourn._keep.choice import Candidate, Found
from adjourn._keep.copies import Table
from adjourn._keep.entries import BACKWARD, COPIES, Entry, Refused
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
    return leaf[1] if type(leaf) is tuple and leaf[:1] == (large.TENSOR,) else None


def _loaded(pickles: dict[str, bytes]) -> Iterator[tuple[str, Any]]:
    for name, data in pickles.items():
        with contextlib.suppress(Refused):  # it needs a class of the script's
            yield name, pickling.loads(data, on_cpu=True)


def _of_copy(table: Table) -> Leaves:
    of_optimizers = tuple(f"{name}." for name in table.optimizers)
    names = {name: name for name in table.pieces if not name.startswith(of_optimizers)}
    for name, piece in (names | table.aliases).items():
        yield tuple(name.split(".", 1)), (large.TENSOR, piece)
    for name, tree in _loaded(table.optimizers):
        yield from _leaves(tree, (name,))


def _read_note(folder: str, found: list[Found]) -> dict[str, Any]:
    note = pickling.loads(stored.File(stored.path_for(folder, found[0].entry)).read(stored.NOTE))
    return dict(_loaded({name: data for name, data in note.items() if name.isidentifier()}))


def _small_objects(folder: str, state: Candidate, first_committed: int) -> dict[str, Any]:
    """Rank 0's, since DDP uses its buffers. If it never committed, a peer's notes end its step."""
    objects = _read_note(folder, state.committed(first_committed))
    in_backward = [state.found.get((BACKWARD, rank), []) for rank in (0, first_committed)]
    if first_committed and all(in_backward):
        own, before = (_read_note(folder, each) for each in in_backward)
        for name in objects.keys() & own.keys() & before.keys():
            finished, is_certain = trees.finish_step(own[name], before[name], objects[name])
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


def publish(folder: str, state: Candidate) -> None:
    metadata = checkpoint.Metadata()
    values: dict[tuple[str | int, ...], Any] = {("step",): state.label.step}
    for (kind, rank), (found, *_) in sorted(state.found.items()):
        if kind not in COPIES:
            continue
        file = stored.File(stored.path_for(folder, found.entry))
        table = Table.decode(file.read(stored.TABLE))
        prefix = () if state.replicas_agree else (f"rank{rank}",)
        for path, leaf in _of_copy(table):
            if name := _name(leaf):
                piece, place = table.pieces[name], file.items[name][:2]
                form = pickling.dtype_named(piece.dtype), piece.shape, (piece.offsets, piece.sizes)
                metadata.add_chunk(prefix + path, *form, checkpoint.Place(file.path.name, *place))
            else:
                values.setdefault(prefix + path, leaf)
    first_committed = next(filter(state.committed, range(state.size)))
    values |= _of_objects(_small_objects(folder, state, first_committed), table)
    noted = state.committed(first_committed)[0].entry
    _add_values(folder, noted._replace(kind="values"), values, metadata)
    final = Path(folder, checkpoint.FILE)
    with stored.replacing(final, final.with_name(f".{uuid.uuid4().hex}.tmp")) as draft:
        draft.write(metadata.encode())


def _add_values(
    folder: str, entry: Entry, values: dict[Any, Any], metadata: checkpoint.Metadata
) -> None:
    """In a file of its own for each writer, since two nodes may publish the same state."""
    entry = entry._replace(rank=uuid.uuid4().int >> 96)
    path = stored.path_for(folder, entry)
    items = stored.write(path, entry, ((str(key), stored.saved(v)) for key, v in values.items()))
    for key, value in values.items():
        place = checkpoint.Place(path.name, *items[str(key)][:2])
        if isinstance(value, torch.Tensor):
            shape = tuple(value.shape)
            metadata.add_chunk(key, value.dtype, shape, ((0,) * len(shape), shape), place)
        else:
            metadata.add_value(key, place)
