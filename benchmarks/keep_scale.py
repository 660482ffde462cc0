"""What `keep()` exchanges and opens with thousands of simulated ranks. scale.py runs this.

A node here is a real memory with the tiny shards and notes of its ranks. The nodes write a real
folder one after another, with the launcher's own code, and a rank then looks for its tensors there.
"""

import contextlib
import math
import sys
import tempfile
from statistics import median_low
from types import SimpleNamespace

from measure import heading, row

from adjourn._keep import catalog, context, copies, folder_writer, restore, serialize
from adjourn._keep.catalog import BACKWARD, COMMIT, LATER, PINNED, SHARD, TURN, Header
from adjourn._keep.placement import Placement
from adjourn._keep.slots import Memory
from adjourn._keep.sources import Sources

RANKS_A_NODE = 8
ROWS = 32000, 11008, 4096, 130  # of the tensors, which are split as FSDP2 splits them
STEPS, RUN = (100, 200), 1_800_000_000_000_000_000

opened = []
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(arguments[0]))


def files_opened(directory, function, *arguments):
    opened.clear()
    result = function(*arguments)
    return sum(str(path).startswith(directory) for path in opened), result


def pieces(rank, size):
    for rows in ROWS:
        start, end = (min(each * math.ceil(rows / size), rows) for each in (rank, rank + 1))
        yield copies.Piece(f"model.{rows}", "torch.uint8", (rows,), (start,), (end - start,), "cpu")


def fill(memory, ranks, size, step, kinds):
    for rank in ranks:
        tail, length = copies.CopyTable(
            copies.laid_out(pieces(rank, size)), {}, {}
        ).tail_and_length()
        for kind in kinds:
            data = tail.rjust(length, b"\0") if kind == SHARD else serialize.pack({})
            memory.put(Header(kind, rank, size, RUN, step, fingerprint=math.pi), data)


def write_state(directory, size, step):
    """Returns how many files each node has opened."""
    counts = []
    for first in range(0, size, RANKS_A_NODE):
        with contextlib.closing(Memory()) as memory:
            fill(memory, range(first, first + RANKS_A_NODE), size, step, (SHARD, PINNED))
            arguments = directory, memory, memory.entries(), bool
            counts.append(files_opened(directory, folder_writer.write_snapshot, *arguments)[0])
    return counts


def shares_of_memories(size):
    """Each node holds its own ranks' notes and shards, the notes of two more, and one's shards."""
    for first in range(0, size, RANKS_A_NODE):
        ranks = [rank % size for rank in range(first - 2 * RANKS_A_NODE, first + RANKS_A_NODE)]
        with contextlib.closing(Memory()) as memory:
            for step in STEPS:
                fill(memory, ranks, size, step + 1000, (BACKWARD, COMMIT, TURN, LATER, PINNED))
                fill(memory, ranks[RANKS_A_NODE:], size, step + 1000, (SHARD,))
            yield restore.memory_inventory(memory)
        yield from [{}] * (RANKS_A_NODE - 1)


def find_own_pieces(directory, state, rank, size):
    ranks = list(range(size))
    placement = Placement(list(map(str, ranks)), ranks, ranks)
    peers = SimpleNamespace(rank=rank, size=size, leader=rank, placement=placement)
    with contextlib.closing(Sources(state, Memory(), peers, directory, bool)) as sources:
        for wanted in pieces(rank, size):
            for copy, piece in copies.sources_of(wanted, sources.nearest(wanted)):
                copy.verify(piece)


def report(sizes):
    writing = "A write: files that a node opens", "that the last node opens"
    reading = "A restart: MB that a rank gathers", "files that rank 0 opens"
    heading("Simulated ranks", *writing, *reading, "A resize by 1/16: files that a rank opens")
    for size in sizes:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
            counts = [write_state(directory, size, step) for step in STEPS][-1]
            by_rank_0, listed = files_opened(
                directory, restore.folder_inventory, directory, 0, bool
            )
            shares = list(shares_of_memories(size))
            shares[0] = shares[0] | listed
            gathered = sum(8 + len(context.encoded([0, ["", ""], each])) for each in shares)
            state = catalog.candidates(restore.whole_inventory([listed]).found)[0]
            assert state.label.step == STEPS[-1] and state.has_all_notes
            smaller = size - size // 16
            resizing = [
                files_opened(directory, find_own_pieces, directory, state, rank, smaller)[0]
                for rank in range(0, smaller, max(smaller // 60, 1))
            ]
        cells = median_low(counts), max(counts), f"{gathered / 1e6:.2f}", by_rank_0
        row(size, *cells, f"{median_low(resizing)}, at most {max(resizing)}")
