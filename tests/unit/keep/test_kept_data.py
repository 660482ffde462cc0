"""Copies and notes on their way through memory, sockets and files."""

import collections
import contextlib
import io
import os
import pickle
import random
import shutil
import socket
import subprocess
import sys

import numpy
import pytest
import torch
from harness import TESTS, until

import adjourn
from adjourn._keep import folder, folder_writer, mirror, serialize, slots
from adjourn._keep.catalog import COMMIT, SHARD, WEIGHTS, Header, Refused
from adjourn._keep.folder_saves import FolderSaves
from adjourn._keep.slots import Memory
from adjourn._os import threads


@pytest.fixture
def memory():
    with contextlib.closing(Memory()) as made:
        yield made


def test_plain_state_comes_back_as_it_was():
    state = {
        "tensors": [torch.randn(2, 3).t().bfloat16(), torch.empty(0, 2), torch.tensor(True)],
        "numpy": (numpy.arange(4, dtype="uint32").reshape(2, 2), numpy.float32(0.5)),
        "python": [
            collections.Counter("aab"),
            collections.deque([1], 3),
            {1},
            range(3),
            torch.int8,
        ],
    }
    loaded = serialize.loads(serialize.dumps(state))
    assert serialize.equal(loaded, state) and repr(loaded) == repr(state)


@pytest.mark.parametrize("function", [os.mkdir, eval, getattr, shutil.rmtree, torch.load])
def test_a_pickle_cannot_call_what_the_own_state_does_not_hold(function, tmp_path):
    class Call:
        def __reduce__(self):
            return function, (str(tmp_path / "made"),)

    with pytest.raises(Refused, match="add_safe_globals"):
        serialize.loads(pickle.dumps(Call()), own_state=lambda: {"f": os.mkdir})
    assert not os.listdir(tmp_path)


def test_a_step_is_finished_from_a_peers_notes():
    own = {"position": 7, "groups": [{"lr": 1.0}], "seen": 1}
    before = {"position": 3, "groups": [{"lr": 1.0}], "seen": 1}
    after = {"position": 3, "groups": [{"lr": 0.5}], "seen": 2}
    assert serialize.finish_step(own, before, after) == (after | {"position": 7}, True)
    assert serialize.finish_step(own, before, after | {"position": 4}) == (
        after | {"position": 7},
        False,
    )


@pytest.mark.parametrize("advice", [slots._POPULATE_WRITE, -1], ids=["new kernel", "old kernel"])
def test_a_growing_slot_has_all_its_pages_before_a_write_and_keeps_its_data(
    memory, monkeypatch, advice
):
    monkeypatch.setattr(slots, "_POPULATE_WRITE", advice)
    slot = memory.slot("growing")
    slot.write(0, b"kept")
    for length in 100, 40_000_001, 50_000_000, 20_000_000:
        mapped = slot.mapped(length)
        assert os.fstat(slot.descriptor).st_blocks * 512 >= length
        assert len(mapped) >= length and mapped[:4] == b"kept"


@pytest.mark.parametrize("progress", [None, threads.never], ids=["snapshot", "save"])
def test_a_copy_that_is_cut_short_leaves_the_newest_whole_one(memory, progress):
    def write(step, tensors):
        entry = Header(WEIGHTS, 0, 1, 1, step)
        return serialize.write_copy(
            memory.slot_for(entry), entry, serialize.CopyContents(tensors, {}, {}), progress
        )

    tensors = {"a": torch.randn(5, 3).t(), "b": torch.arange(3).half(), "c": torch.empty(0)}
    write(1, {"a": torch.zeros(1)})
    entry = write(2, tensors)
    with pytest.raises(NotImplementedError):
        write(3, {"a": torch.ones(9), "b": torch.empty(3, device="meta")})
    assert memory.entries() == [entry]
    copy = serialize.SlotCopy(entry, memory.find(entry).read_into)
    for name, tensor in tensors.items():
        serialize.load_tensor(name, loaded := torch.full_like(tensor, 9), [copy])
        assert torch.equal(loaded, tensor)


@pytest.mark.parametrize("seed", range(30))
def test_a_tensor_is_put_together_from_any_sharding(seed):
    draw, whole = random.Random(seed), torch.randn(7, 5)

    class Shard:
        def __init__(self, rows, columns):
            self.part = whole[slice(*rows), slice(*columns)]
            offsets, sizes = (rows[0], columns[0]), tuple(self.part.shape)
            piece = serialize.Piece("w", "torch.float32", (7, 5), offsets, sizes, "cpu")
            self.table = serialize.CopyTable({"w": piece}, {}, {})

        def read(self, piece, into):
            into.copy_(self.part)

    row, column = draw.randint(1, 6), draw.randint(1, 4)
    shards = [Shard(r, c) for r in [(0, row), (row, 7)] for c in [(0, column), (column, 5)]]
    serialize.load_tensor("w", loaded := torch.zeros(7, 5), draw.sample(shards * 2, 8))
    assert torch.equal(loaded, whole)
    with pytest.raises(Refused, match="lacks a part of w"):
        serialize.load_tensor("w", loaded, shards[1:] * 2)


@pytest.fixture
def served(memory):
    said = []
    server = mirror.Server(memory, "127.0.0.1", b"token", lambda text, key: said.append(text))
    yield (
        lambda token=b"token": mirror.Client(("127.0.0.1", server.port), token, threads.never),
        said,
    )
    server.drain()


def test_what_crosses_is_checked_both_ways(memory, served, monkeypatch):
    (connect, said), data = served, os.urandom(9_000_000)
    with contextlib.closing(Memory()) as own, contextlib.closing(connect()) as client:
        entry = own.put(Header(SHARD, 1, 2, 1, 1), data)
        client.put_shard(own.find(entry))
        client.read_into(entry, 5, view := memoryview(bytearray(len(data) - 5)))
        assert view == data[5:]
        receive = socket.socket.recv_into

        def flipping(connection, view):
            count = receive(connection, view)
            view[0] ^= count > 1000
            return count

        monkeypatch.setattr(socket.socket, "recv_into", flipping)
        with pytest.raises(Refused, match="damaged on its way"):
            client.read_into(entry, 0, view)
        later = own.put(entry._replace(step=2), data)
        with pytest.raises(ConnectionError):
            connect().put_shard(own.find(later))
    assert until(lambda: said, "the warning") and memory.entries() == [entry]


def test_a_stranger_gets_nothing(memory, served):
    entry = memory.put(Header(COMMIT, 0, 1, 1, 1), b"secret")
    with pytest.raises(ConnectionError):
        served[0](b"guess").read_into(entry, 0, memoryview(bytearray(6)))


@pytest.fixture
def sample(tmp_path):
    """Step 3 of a linear layer with BatchNorm, in format 1."""
    return shutil.copytree(TESTS / "formats" / "kept-folder-1", tmp_path / "kept")


def resume(path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    with torch.random.fork_rng(devices=[]):
        return adjourn.keep(model=model, optimizer=optimizer, folder=path).step, model, optimizer


def test_format_1_is_resumed_from(sample):
    step, model, optimizer = resume(sample)
    assert (step, model[1].num_batches_tracked.item()) == (3, 3)
    assert model[1].bias.tolist() == [-8.5, -8.5]
    assert optimizer.state[model[1].bias]["momentum_buffer"].tolist() == [7.0, 7.0]


def test_format_2_is_resumed_from_at_its_turn(run):
    """The sample is what this script left when it raised in its fifth step."""
    shutil.copytree(TESTS / "formats" / "kept-folder-2", run.folder / "kept")
    job = run.start(sys.executable, shutil.copy(TESTS / "formats" / "kept_folder_2.py", run.folder))
    job.ends(0).says("resuming at step 4 from", "-6.0 [0, 1, 2, 3, 4, 5]").never_says("not exact")


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_file_is_named_and_nothing_of_it_is_used(sample, damage, capfd):
    (path,) = sample.glob("*weights*")
    data, middle = path.read_bytes(), folder.File(path).items["model.1.bias"].start + 100
    flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
    path.write_bytes({"cut": data[:-100], "flipped": flipped, "empty": b""}[damage])
    step, model, _ = resume(sample)
    assert (step, model[1].bias.tolist()) == (0, [0, 0])
    assert f"{path} is damaged" in capfd.readouterr().err


def test_a_later_format_and_a_strangers_checkpoint_are_left_alone(sample):
    (path,) = sample.glob("*weights*")
    path.write_bytes(path.read_bytes().replace(b'{"format": 1', b'{"format": 3'))
    with pytest.raises(adjourn.AdjournError, match=r"has format 3.*Upgrade adjourn"):
        resume(sample)
    for each in folder.paths(str(sample)):
        each.unlink()
    with pytest.raises(adjourn.AdjournError, match="a folder= of its own"):
        resume(sample)


def test_a_full_disk_leaves_the_folder_as_it_was(sample, memory, monkeypatch):
    entry, said = Header(WEIGHTS, 0, 1, 1 << 62, 9), []
    serialize.write_copy(
        memory.slot_for(entry), entry, serialize.CopyContents({"m.w": torch.ones(2)}, {}, {})
    )
    before = {path: path.read_bytes() for path in sample.iterdir()}

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in FolderSaves(str(sample), memory, said.append).write_last(lambda: 60)
    assert not said
    assert before == {path: path.read_bytes() for path in sample.iterdir()}


def test_a_killed_writers_draft_does_not_keep_another_from_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_ABANDONED_SECONDS", 0.1)
    entry = Header(WEIGHTS, 0, 1, 1, 1)
    path = folder.path_for(str(tmp_path), entry)
    path.with_name(f"{path.name}.tmp").write_bytes(b"half")
    folder.add_file(str(tmp_path), entry, [("m.w", torch.ones(2))], lambda: None)
    assert folder.entries_in(str(tmp_path), lambda: None) == ([entry], [])


def test_a_copy_that_is_overwritten_on_its_way_never_reaches_the_folder(memory, tmp_path):
    entry = Header(WEIGHTS, 0, 1, 1, 1)
    slot, contents = memory.slot_for(entry), serialize.CopyContents({"m.w": torch.ones(2)}, {}, {})
    entry = serialize.write_copy(slot, entry, contents)
    with pytest.raises(Refused, match="overwritten meanwhile"):
        folder_writer.write_snapshot(str(tmp_path), memory, [entry], slot.clear)
    assert not os.listdir(tmp_path)


def test_a_rank_gives_up_on_the_lock_of_one_that_is_stuck(memory, monkeypatch):
    monkeypatch.setattr(slots, "_LOCK_SECONDS", 0.2)
    descriptor = memory.slot(slots.LOCK).descriptor
    source = f"import fcntl; fcntl.lockf({descriptor}, fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], pass_fds=[descriptor], **pipes) as stuck:
        stuck.stdout.readline()
        with pytest.raises(Refused, match="stuck in its save"), memory.lock():
            pass
        stuck.communicate(b"\n", timeout=60)


def test_a_state_of_format_1_that_has_nan_is_refused(sample, capfd):
    (path,) = sample.glob("*weights*")
    file = folder.File(path)
    items = {name: file.read(name) for name in file.items}
    items |= {n: torch.load(io.BytesIO(each)) for n, each in items.items() if n != folder.TABLE}
    items["model.1.bias"][0] = torch.nan
    folder.write_file(path, file.entry, items.items(), lambda: None)
    assert resume(sample)[0] == 0
    assert "step 3 is refused: model.1.bias is not finite" in capfd.readouterr().err
