"""Writes a node's memory to `folder=`, together with the other nodes.

`folder_saves.py` runs this on a thread, while the job trains and when it ends. Each file is written
by the first node to claim it, so the nodes that hold a large copy share its parts between them. The
bytes go from the slot straight to the file.

A node that sees from the files' names that a state may be whole claims one more file. The one that
gets it *publishes* the state: it reads all headers, writes DCP's metadata, and removes older
states. So all other nodes open only their own files.
"""

import contextlib
import errno
import functools
import hashlib
import itertools
import math
import random
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from adjourn._keep import catalog, copies, folder, ownership, serialize, stock_checkpoint
from adjourn._keep.catalog import (
    BACKWARD,
    BASE,
    COPIES,
    FAILURE,
    FOLDER,
    NOTES,
    PINNED,
    SHARD,
    WEIGHTS,
    Candidate,
    Header,
    Located,
    Refused,
    Version,
)
from adjourn._keep.copies import Piece
from adjourn._keep.folder import VALUES, Name
from adjourn._keep.slots import Memory, Slot
from adjourn._keep.teamwork import Progress
from adjourn._model import codec
from adjourn._os import clock, files, sync, threads
from adjourn._torch import checkpoint, contract

_STATES_KEPT = 2
_PART_BYTES = 1 << 27  # a part has up to that much, unless there would be too many
_MOST_PARTS, _FEWEST_PARTS = 512, 4  # of a whole state; and of each shard, if it is large enough
_QUIET_SECONDS = 2.0  # without a change in other nodes' files, after which no more are expected


class _NewFile(NamedTuple):
    path: Path
    write: Callable[[IO[bytes]], object]


class _NotWhole(Exception):
    """The names of a state's files are all there, but their headers do not fit together."""


def _tensors(slot: Slot, pieces: list[Piece]) -> Iterator[tuple[str, Any]]:
    """Yields each piece's name with a tensor that is a view of the slot."""
    for piece in pieces:
        dtype = serialize.dtype_named(piece.dtype)
        with slot.mapped(piece.start, piece.length, is_brief=True) as view:
            flat = torch.frombuffer(view, dtype=dtype) if view else torch.empty(0, dtype=dtype)
            yield piece.name, flat.view(piece.sizes)


def _files_of(
    directory: str, memory: Memory, entry: Header, progress: Progress
) -> tuple[list[_NewFile], _NewFile]:
    """Returns an entry's parts and its own file. Each raises Refused if the slot is overwritten."""
    if (slot := memory.find(entry)) is None:
        raise Refused("it is no longer in memory")
    path = folder.path_for(directory, entry)

    def write(
        first: dict[str, bytes], pieces: list[Piece], parts: dict[str, list[str]], file: IO[bytes]
    ) -> None:
        items = itertools.chain(first.items(), _tensors(slot, pieces))
        folder.write_items(file, entry, items, progress, parts)
        slot.require(entry)

    if entry.kind in NOTES:
        note = {folder.NOTE: slot.read(entry.length)}
        return [], _NewFile(path, functools.partial(write, note, [], {}))
    table = copies.SlotCopy(entry, slot.read_into).table
    pieces, first = list(table.pieces.values()), {folder.TABLE: table.encode()}
    shards = 1 if entry.kind in (WEIGHTS, BASE) else entry.shards or entry.size
    most = max(_PART_BYTES, math.ceil(entry.length / max(_MOST_PARTS // shards, _FEWEST_PARTS)))
    if len(runs := copies.in_runs(pieces, lambda piece: piece.length, most)) < 2:
        return [], _NewFile(path, functools.partial(write, first, pieces, {}))
    # Nodes whose copies may differ must not mix their parts.
    key = hashlib.sha256(repr((entry.since, entry.is_suspect, runs)).encode()).hexdigest()[:12]
    paths = {folder.part_path(path, key, index): run for index, run in enumerate(runs)}
    names = {each.name: [piece.name for piece in run] for each, run in paths.items()}
    parts = [_NewFile(each, functools.partial(write, {}, run, {})) for each, run in paths.items()]
    return parts, _NewFile(path, functools.partial(write, first, [], names))


def _add_together(new: list[_NewFile], progress: Progress, written: list[Path]) -> None:
    """Writes the files that no other node does, and then waits for the rest."""

    def add(waits: bool, file: _NewFile) -> None:
        if folder.add_file(*file, progress, waits):
            written.append(file.path)

    order = random.Random().sample(new, len(new))  # so that the nodes seldom reach for the same
    threads.for_each(order, functools.partial(add, False), folder.THREADS)
    threads.for_each(order, functools.partial(add, True), folder.THREADS)


def _add_notes(directory: str, memory: Memory, notes: list[Header], progress: Progress) -> None:
    def add(entry: Header) -> None:
        # A rank that has outlived its launcher may be overwriting its older note.
        with contextlib.suppress(Refused), _unless_overtaken(directory, entry.label):
            folder.add_file(*_files_of(directory, memory, entry, progress)[1], progress)

    files.make_private_folder(directory)
    threads.for_each(notes, add, folder.THREADS)


def _add_copies(directory: str, memory: Memory, entries: list[Header], progress: Progress) -> None:
    """Writes the copies of one state, after the bases that the folder lacks."""
    needed = {each.base.identity for each in entries if each.base}
    bases = [each for each in memory.entries() if each.identity in needed] if needed else []
    for some in bases, entries:
        lacking = [each for each in some if not folder.path_for(directory, each).exists()]
        new = [_files_of(directory, memory, each, progress) for each in lacking]
        written: list[Path] = []
        try:
            with _unless_overtaken(directory, entries[0].label):
                _add_together([part for parts, _ in new for part in parts], progress, written)
                _add_together([main for _, main in new], progress, [])
        except OSError:  # the disk may be full, and the script needs it too
            useless = (part.path for parts, main in new if not main.path.exists() for part in parts)
            for path in {*useless} & {*written}:
                path.unlink(missing_ok=True)
            raise


@contextlib.contextmanager
def _unless_overtaken(directory: str, label: Version) -> Iterator[None]:
    """Ignores that a node which has published a newer state has removed this one's files."""
    try:
        yield
    except OSError as error:
        names = folder.paths(directory).values() if error.errno == errno.ENOENT else ()
        if not any(each.kind == VALUES and each.label > label for each in names):
            raise


def write_snapshot(
    directory: str, memory: Memory, entries: list[Header], progress: Progress
) -> None:
    """Writes this node's share of the snapshots, and has each published once it is whole."""
    for label in sorted({each.label for each in entries}):
        own = [each for each in entries if each.label == label]
        _add_notes(directory, memory, [each for each in own if each.kind in NOTES], progress)
        if held := [each for each in own if each.kind in COPIES]:
            _add_copies(directory, memory, held, progress)
        _publish(directory, own[0], progress)


def write_newest(directory: str, memory: Memory, progress: Progress) -> Version | None:
    """Writes this node's notes, its newest copies and the last exception, as the job's last save.

    Older shards are written too, until some state is whole. Returns the label of the newest
    whole state that this node has a part in, or None.
    """
    held = sorted(memory.entries(), key=lambda entry: entry.label, reverse=True)
    notes = [each for each in held if each.kind in NOTES]
    _add_notes(directory, memory, notes, progress)
    failures = (
        codec.decode(catalog.RepeatedFailure, memory.read(e)) for e in held if e.kind == FAILURE
    )
    if failure := catalog.latest_failure(failures):
        folder.write_failure(directory, failure)
    in_memory = [each for each in held if each.kind in COPIES]
    if aside := [each for each in in_memory if each.is_aside]:
        _add_copies(directory, memory, aside, progress)
    saved = None
    for label in sorted({each.label for each in (*notes, *in_memory)}, reverse=True):
        if own := [each for each in in_memory if each.label == label]:
            _add_copies(directory, memory, own, progress)
        entry = (own or [each for each in notes if each.label == label])[0]
        _wait_for_copies(directory, entry, progress)
        if _publish(directory, entry, progress):
            saved = saved or label
            if not entry.is_aside:
                break
    return saved


def _names_of(directory: str, label: Version) -> dict[Path, Name]:
    return {path: name for path, name in folder.paths(directory).items() if name.label == label}


def _has_copies(names: Iterable[Name], entry: Header) -> bool:
    """Whether the names are those of all the copies of that entry's state."""
    kinds = [name.kind for name in names if name.is_main]
    return WEIGHTS in kinds or kinds.count(SHARD) >= (entry.shards or entry.size)


def _wait_for_copies(directory: str, entry: Header, progress: Progress) -> None:
    """Waits while other nodes write that state's copies, so that no older one is written in vain.

    If the entry is only a note, it waits for no node that has yet to begin.
    """
    seen, due = None, clock.now() + _QUIET_SECONDS
    while not _has_copies((names := _names_of(directory, entry.label)).values(), entry):
        begun = [path for path, name in names.items() if name.kind in COPIES]
        draft = next((path for path in begun if path.suffix == ".tmp"), None)
        with contextlib.suppress(FileNotFoundError):  # it was renamed, as the next listing shows
            if (now := (begun, draft and draft.stat().st_size)) != seen:
                seen, due = now, clock.now() + _QUIET_SECONDS
        if not begun or clock.now() > due:
            return
        progress()
        sync.sleep(0.1)


def _values_entry(directory: str, entry: Header) -> Header | None:
    """Returns the header of the file that publishes the entry's state, if that may be whole.

    Its rank is the lowest that has a note, so the state is published again if a lower one's comes.
    """
    names = [each for each in _names_of(directory, entry.label).values() if each.is_main]
    noted = {each.rank for each in names if each.kind in NOTES and each.kind != BACKWARD}
    is_snapshot = all(each.kind == PINNED for each in names if each.kind in NOTES)
    if not (noted and _has_copies(names, entry)) or (is_snapshot and len(noted) < entry.size):
        return None
    return Header(VALUES, min(noted), entry.size, *entry.label)


def _publish(directory: str, entry: Header, progress: Progress) -> bool:
    """Publishes the entry's state unless another node does, and returns whether it is whole."""
    if (values := _values_entry(directory, entry)) is None:
        return False
    metadata, whole, entries = b"", list[Candidate](), list[Header]()

    def write(file: IO[bytes]) -> None:
        nonlocal metadata, whole, entries
        alive = folder.keeping_claim(file, progress)
        entries = folder.entries_in(directory, alive)[0]
        whole = catalog.candidates(Located(each, FOLDER) for each in entries)
        if (state := next((each for each in whole if each.label == entry.label), None)) is None:
            raise _NotWhole
        if contract.check(contract.STOCK_CHECKPOINT):  # `keep()` itself reads no `.metadata`
            metadata = stock_checkpoint.describe(directory, state, file, values, alive)

    try:
        with _unless_overtaken(directory, entry.label):
            if folder.add_file(folder.path_for(directory, values), write, progress):
                _replace_metadata(directory, values, metadata)
                _remove_older(directory, whole, entries, progress)
    except _NotWhole:
        return False
    return True


def _replace_metadata(directory: str, values: Header, metadata: bytes) -> None:
    """Points DCP to a state, unless a newer one has been published meanwhile."""
    final = Path(directory, checkpoint.FILE)
    published = (e for e in folder.paths(directory).values() if e.kind == VALUES and e.is_main)
    if metadata and all((e.label, -e.rank) <= (values.label, -values.rank) for e in published):
        with folder.replacing(final, final.with_name(f".{uuid.uuid4().hex}.tmp")) as draft:
            draft.write(metadata)


def _remove_older(
    directory: str, whole: list[Candidate], entries: list[Header], progress: Progress
) -> None:
    """Removes the older states, and the bases that only they have needed.

    It spares the second newest, the newest with all ranks' notes, and the one with the most steps.
    """
    first_run = ownership.first_run(directory)
    kept: set[Version | None] = {each.label for each in whole[:_STATES_KEPT]}
    kept.add(next((each.label for each in whole if each.serves_all_ranks), None))
    kept.add(catalog.furthest(each for each in whole if each.label.run >= first_run))
    newest = whole[0].label
    needed = {e.base.identity for e in entries if e.base and (e.label in kept or e.label > newest)}
    used = {each.base.identity for each in entries if each.base}
    origins = {e.base_run for e in entries if e.label == newest}
    for path, name in sorted(folder.paths(directory).items(), key=lambda e: not e[1].is_main):
        if name.kind == BASE:  # that of a later state is written before anything refers to it
            is_past = name.label.run <= newest.run and name.label.run not in origins
            is_old = (is_past or name.identity in used) and name.identity not in needed
        else:
            is_old = name.label < newest and name.label not in kept
        if is_old:
            path.unlink(missing_ok=True)
            progress()
