"""Writing a node's memory to `folder=`. The last node to finish finds the state whole."""

import contextlib
import os
from collections.abc import Callable, Iterator

from adjourn._keep import choice, copies, stock_view, stored
from adjourn._keep.choice import FOLDER, Candidate, Found
from adjourn._keep.entries import COPIES, NOTES, WEIGHTS, Entry, Refused
from adjourn._keep.memory import Memory

_STATES_KEPT = 2


def _whole(folder: str) -> list[Candidate]:
    return choice.candidates(Found(entry, FOLDER) for entry in stored.entries_in(folder)[0])


def _items(memory: Memory, entry: Entry) -> Iterator[tuple[str, bytes]]:
    slot = memory.find(entry)
    assert slot
    if entry.kind in NOTES:
        yield stored.NOTE, copies.read_bytes(slot.read_into, 0, entry.length)
        return
    copy = copies.SlotCopy(entry, slot.read_into)
    yield stored.TABLE, copy.table.encode()
    for piece in copy.table.pieces.values():
        yield piece.name, stored.saved(copies.read_new(copy, piece))


def write(folder: str, memory: Memory, progress: Callable[[], None]) -> Candidate | None:
    """Gives the newest whole state in the folder, if this call has added to it."""
    os.makedirs(folder, exist_ok=True)
    held = sorted(memory.entries(), key=lambda entry: entry.label, reverse=True)
    written = set()

    def with_progress(entry: Entry) -> Iterator[tuple[str, bytes]]:
        for item in _items(memory, entry):
            yield item
            progress()

    def add(entry: Entry) -> None:
        if not (path := stored.path_for(folder, entry)).exists():
            with contextlib.suppress(FileExistsError):  # another node is writing the same
                stored.write(path, entry, with_progress(entry))
                written.add(entry.label)

    for entry in held:
        if entry.kind in NOTES:
            add(entry)
    for label in dict.fromkeys(entry.label for entry in held if entry.kind in COPIES):
        of_label = [entry for entry in held if entry.kind in COPIES and entry.label == label]
        for entry in of_label:
            add(entry)
        if of_label[0].kind == WEIGHTS or any(each.label >= label for each in _whole(folder)):
            break
    whole = _whole(folder)
    if not (whole and whole[0].label in written):
        return None
    _publish(folder, whole)
    return whole[0]


def _publish(folder: str, whole: list[Candidate]) -> None:
    """If another node has completed a newer state meanwhile, we may have replaced its metadata."""
    newest = None
    while whole[0].label != newest:
        newest = whole[0].label
        stock_view.publish(folder, whole[0])
        whole = _whole(folder) or whole
    kept = [each.label for each in whole[:_STATES_KEPT]]
    for path, label in stored.paths(folder).items():
        if label < kept[0] and label not in kept:
            path.unlink(missing_ok=True)


def write_and_say(
    folder: str,
    memory: Memory,
    say: Callable[[str], None],
    progress: Callable[[], None] = lambda: None,
) -> None:
    try:
        state = write(folder, memory, progress)
    except (OSError, Refused) as error:
        reason = getattr(error, "strerror", None) or error
        return say(f"keep(): cannot write to {folder} ({reason}). What it held is still there.")
    if state:
        say(f"keep(): step {state.label.step} is saved in {folder}")
