"""Writes and checks copies with no job around them."""

import torch

from adjourn._keep import copies
from adjourn._keep.capture import Capture
from adjourn._os import threads


def write_copy(memory, entry, tensors, progress=threads.never):
    """Returns the header that the copy has in the memory."""
    capture = Capture(copies.CopyContents(tensors, {}, {}))
    table = capture.table_of(capture.table.pieces.values())
    capture.write(memory, entry, table, lambda: memory.find(entry), progress)
    return memory.find(entry).entry()


def assert_holds(copy, tensors):
    loaded = {name: torch.empty_like(each) for name, each in tensors.items()}
    copies.load_all(loaded, lambda wanted: [copy])
    for name, each in tensors.items():
        assert torch.equal(
            *(t.contiguous().view(-1).view(torch.uint8) for t in (loaded[name], each))
        )
