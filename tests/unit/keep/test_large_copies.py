"""Slices, parts and bases: who writes what, and what is read."""

import contextlib
import math
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kept_copies import assert_holds, write_copy

from adjourn._keep import catalog, copies, folder, folder_writer, forecast, serialize, teamwork
from adjourn._keep.catalog import (
    BASE,
    COMMIT,
    FOLDER,
    PINNED,
    SHARD,
    WEIGHTS,
    Header,
    Located,
    Obstructed,
    Refused,
)
from adjourn._keep.placement import Placement, Sizes, shared_owners
from adjourn._keep.slots import Memory
from adjourn._keep.sources import search_order
from adjourn._os import threads


@pytest.fixture
def new_memory():
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Memory()))


# A second rank, which begins the work and stays inside its second slice until it reads a line.
PEER = """
import sys
from adjourn._keep import slots, teamwork
from adjourn._keep.catalog import WEIGHTS, Header
memory = slots.Memory()
memory._open = lambda name: int(dict(each.split("=") for each in sys.argv[1:])[name])
teamwork.thread_count = lambda _: 1
def fill(index, slot, progress):
    index == 1 and (print(flush=True), input())
    slot.write(index, b"p")
work = teamwork.Work(Header(WEIGHTS, 0, 2, 1, 1, 5), "key", 4, fill, b"!")
teamwork.fill(memory, work, bool, bool)
"""


@pytest.mark.parametrize(
    ("fate", "expected"), [("goes on", b"ppoo!"), ("dies", b"pooo!"), ("is stuck", None)]
)
def test_ranks_share_the_slices_and_take_over_those_of_the_dead(
    new_memory, monkeypatch, fate, expected
):
    memory, entry = new_memory(), Header(WEIGHTS, 0, 2, 1, 1, 5)
    memory.slot_for(entry), teamwork.board(memory, 0)
    opened = {name: slot.descriptor for name, slot in memory._slots.items()}
    command = [sys.executable, "-c", PEER, *(f"{name}={each}" for name, each in opened.items())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    monkeypatch.setattr(teamwork, "thread_count", lambda _: 1)
    monkeypatch.setattr(teamwork, "_STUCK_SECONDS", 60 if expected else 0.2)
    with subprocess.Popen(command, pass_fds=opened.values(), **pipes) as peer:

        def fill(index, slot, progress):
            slot.write(index, b"o")
            if index == 3 and expected:
                peer.kill() if fate == "dies" else peer.stdin.write(b"\n")

        try:
            peer.stdout.readline()
            with contextlib.nullcontext() if expected else pytest.raises(Obstructed, match="stuck"):
                teamwork.fill(memory, teamwork.Work(entry, "key", 4, fill, b"!"), bool, bool)
            assert (memory.read(entry) if memory.entries() else None) == expected
        finally:
            peer.kill()


def some_tensors():
    types = torch.float32, torch.bfloat16, torch.bool, torch.float8_e4m3fn, torch.complex64
    tensors = {f"m.{n}": torch.rand(300, 50).to(types[n % 5]) for n in range(20)}
    return tensors | {"m.empty": torch.empty(0, 3), "m.step": torch.tensor(3.0)}


def node_with(new_memory, step, tensors, ranks, size, kind=COMMIT, **fields):
    memory = new_memory()
    write_copy(memory, Header(WEIGHTS, 0, size, 1, step, **fields), tensors)
    for rank in ranks:
        memory.put(Header(kind, rank, size, 1, step), serialize.pack({}))
    return memory


def steps_in(directory):
    entries, damage = folder.entries_in(str(directory), bool)
    assert not damage
    return [each.label.step for each in catalog.candidates(Located(e, FOLDER) for e in entries)]


def test_a_tensor_that_is_larger_than_a_slice_is_copied_whole(new_memory):
    tensors = {"m.a": torch.rand(3), "m.w": torch.rand(teamwork.SLICE_BYTES // 2 + 5)[1:]}
    entry = write_copy(memory := new_memory(), Header(WEIGHTS, 0, 1, 1, 1), tensors)
    assert_holds(copies.SlotCopy(entry, memory.find(entry).read_into), tensors)


def test_nodes_write_each_part_once_and_a_damaged_one_is_named(new_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_writer, "_PART_BYTES", 100_000)
    renamed, replace, tensors = [], os.replace, some_tensors()
    monkeypatch.setattr(os, "replace", lambda old, new: (replace(old, new), renamed.append(new)))
    nodes = [node_with(new_memory, 7, tensors, [rank], 3) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        saved = pool.map(lambda each: folder_writer.write_newest(str(tmp_path), each, bool), nodes)
        assert set(saved) == {(1, 7)}
    parts = sorted(each for each in renamed if ".part-" in each.name)
    assert len(parts) > 5 and parts == sorted(tmp_path.glob("*.part-*"))
    (path,) = tmp_path.glob("*weights*.distcp")
    assert_holds(folder.FileCopy(folder.File(path)), tensors)
    for part in parts:
        whole, at = part.read_bytes(), sum(max(folder.File(part).items.values())[:2]) - 1
        part.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(Refused, match=f"{part} is damaged"):
            assert_holds(folder.FileCopy(folder.File(path)), tensors)
        part.write_bytes(whole)
    parts[0].unlink()
    assert folder.entries_in(str(tmp_path), bool)[1] == [f"{parts[0]} is missing"]


@pytest.mark.parametrize("pieces", range(0, 150, 10))
def test_the_periodic_state_outlasts_a_last_save_that_ends_anywhere(
    new_memory, tmp_path, monkeypatch, pieces
):
    monkeypatch.setattr(folder_writer, "_PART_BYTES", 100_000)
    tensors, directory, left = some_tensors(), str(tmp_path), iter(range(pieces))
    periodic = node_with(new_memory, 1, tensors, [0, 1], 2, PINNED)
    folder_writer.write_snapshot(directory, periodic, periodic.entries(), bool)
    for step in 2, 3:  # these lack the notes of rank 1, whose node has gone
        folder_writer.write_newest(directory, node_with(new_memory, step, tensors, [0], 2), bool)

    def fill_disk():
        if next(left, None) is None:
            raise OSError(28, "No space left on device")

    with contextlib.suppress(OSError):
        folder_writer.write_newest(directory, node_with(new_memory, 4, tensors, [0], 2), fill_disk)
    assert steps_in(tmp_path)[-1] == 1
    assert 4 in steps_in(tmp_path) or not [*tmp_path.glob("*-4-weights-*")]
    path = folder.path_for(directory, Header(WEIGHTS, 0, 2, 1, 1))
    assert_holds(folder.FileCopy(folder.File(path)), tensors)


def test_a_base_is_written_once_and_removed_with_the_last_state_that_needs_it(new_memory, tmp_path):
    inodes = {}
    for step, key in enumerate([5, 5, 5, 6, 6], 1):
        memory = node_with(
            new_memory, step, {"m.a": torch.ones(2)}, [0], 1, base_run=1, base_key=key
        )
        write_copy(memory, Header(BASE, 0, 1, 1, key), {"m.b": torch.ones(3)})
        folder_writer.write_newest(str(tmp_path), memory, bool)
        bases = {int(each.name.split("-")[2]): each.stat() for each in tmp_path.glob("*-base-*")}
        assert bases.keys() == {key, 5 if step < 5 else key}
        assert inodes.setdefault(key, bases[key].st_mtime_ns) == bases[key].st_mtime_ns
    assert steps_in(tmp_path) == [5, 4]
    next(tmp_path.glob("*-base-*")).unlink()
    assert steps_in(tmp_path) == []


@pytest.mark.parametrize("steps", [(35, 36), (36, 35)])
def test_replicas_that_save_two_steps_spare_the_last_snapshot(new_memory, steps):
    memory, snapshot = new_memory(), Header(SHARD, 0, 4, 1, 33, shards=2)
    for step in 29, 33, *steps:
        entry = snapshot._replace(step=step)
        memory.slot_for(entry, snapshot.label).put(entry, b"")
    assert sorted(each.step for each in memory.entries()) == [33, 35, 36]


def test_a_state_needs_each_shard_of_one_kind_of_sharing():
    def steps(*shards):
        entries = [Header(SHARD, rank, 4, 1, 9, shards=count) for rank, count in shards]
        entries.append(Header(COMMIT, 3, 4, 1, 9))
        return [each.shard_ranks for each in catalog.candidates(Located(e, 0) for e in entries)]

    assert steps((0, 2), (1, 2)) == [[0, 1]]
    assert steps((0, 2), (1, 0), (2, 0), (3, 0)) == []
    assert steps((0, 2), (1, 2), (0, 0), (1, 0), (2, 0), (3, 0)) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("seed", range(40))
def test_a_resize_looks_at_few_shards_beside_those_that_overlap(seed):
    draw = random.Random(seed)
    old, new, rows = draw.randint(1, 300), draw.randint(2, 300), draw.choice([7, 130, 4096, 32001])

    def piece(rank, size):
        start, end = (min(each * math.ceil(rows / size), rows) for each in (rank, rank + 1))
        return copies.Piece("w", "torch.uint8", (rows,), (start,), (end - start,), "cpu")

    class Shard:
        def __init__(self, index):
            looked_at.add(index)
            self.table = copies.CopyTable({"w": piece(index, old)}, {}, {})

    for rank in range(new):
        looked_at, wanted = set(), piece(rank, new)
        order = search_order(wanted, rank * old // new, old)
        found = list(copies.sources_of(wanted, map(Shard, order)))
        assert len(looked_at) <= 4 * len(found)


@pytest.mark.parametrize("seed", range(40))
def test_each_shard_is_on_two_nodes_and_in_no_memory_twice(seed):
    draw = random.Random(seed)
    nodes, each = draw.randint(2, 6), draw.choice([1, 2, 4])
    size = nodes * each
    shards = draw.choice([count for count in range(1, size + 1) if size % count == 0])
    owners = shared_owners([rank % shards for rank in range(size)], [1.0] * size)
    leaders = [rank - rank % each for rank in range(size)]
    placement = Placement(list(map(str, leaders)), leaders, owners)
    for owner in range(shards):
        holders = [leader for leader, held in placement.held().items() if owner in held]
        assert len(holders) == max(len({leaders[rank] for rank in placement.replicas(owner)}), 2)
    needed = placement.host_bytes([Sizes(10, 1)] * size, 2)
    assert sum(needed.values()) == 21 * sum(map(len, placement.held().values()))


def test_replicas_whose_shards_differ_share_nothing():
    assert shared_owners([0, 1, 0, 1], [1.0, 2.0, 1.0, 2.0]) == [0, 1, 0, 1]
    assert shared_owners([0, 1, 0, 1], [1.0, 2.0, 1.0, 2.1]) == [0, 1, 2, 3]
    assert shared_owners([0, 1, 0, None], [1.0] * 4) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("variable", "has_launcher", "origin"),
    [
        ("SLURM_JOB_ID", True, "Slurm"),
        ("KUBERNETES_SERVICE_HOST", True, "Kubernetes"),
        ("TORCHELASTIC_RUN_ID", False, "torchrun"),
        ("TORCHELASTIC_RUN_ID", True, None),
    ],
)
def test_the_grace_time_is_the_users_or_the_schedulers(monkeypatch, variable, has_launcher, origin):
    monkeypatch.setattr(os, "environ", {variable: "1"})
    grace = forecast.known_grace(has_launcher, None)
    assert grace is None if origin is None else grace.seconds == 30 and origin in grace.origin
    assert forecast.known_grace(True, 90).seconds == 90


def test_a_periodic_write_that_outlasts_the_grace_time_is_warned_of(monkeypatch):
    said, now = [], [0.0]
    monkeypatch.setattr(forecast.time, "monotonic", lambda: now[0])
    watch = forecast.Forecast(
        "kept", 10**9, forecast.known_grace(True, 30), lambda *a: said.append(a)
    )
    for seconds, is_writing in (20, True), (99, False), (20, True), (28, True):
        assert not said
        watch.on_snapshot(3, is_written=True)
        now[0] += seconds - 20 * (seconds == 28)
        watch.on_commit(lambda is_writing=is_writing: is_writing)
    assert "at least 31.0 s, which is more than the 30 s" in said[0][0]


def test_after_an_error_no_more_work_is_begun():
    done = []
    with pytest.raises(ZeroDivisionError):
        threads.for_each([2, 1, 0, 5], lambda each: done.append(2 // each), 1)
    assert done == [1, 2]
