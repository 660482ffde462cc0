"""Copies and notes on their way through memory, sockets and files."""

import collections
import contextlib
import errno
import functools
import io
import os
import pickle
import random
import shutil
import socket
import sys

import numpy
import pytest
import torch
from harness import TESTS, until
from kept_copies import assert_holds, write_copy

import adjourn
from adjourn._keep import catalog, copies, folder, folder_writer, mirror, serialize, slots
from adjourn._keep.capture import NotFinite
from adjourn._keep.catalog import COMMIT, SHARD, WEIGHTS, Header, Refused
from adjourn._keep.folder_saves import FolderSaves
from adjourn._keep.slots import Memory
from adjourn._os import threads
from adjourn._os.seal import Seal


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


@pytest.mark.parametrize("advice", [slots._POPULATE, -1], ids=["new kernel", "old kernel"])
def test_a_growing_slot_has_all_its_pages_before_a_write_and_keeps_its_data(
    memory, monkeypatch, advice
):
    monkeypatch.setattr(slots, "_POPULATE", advice)
    slot = memory.slot("growing")
    slot.write(0, b"kept")
    for length in 100, 40_000_001, 50_000_000, 20_000_000:
        slot.allocate(length, threads.never)
        assert not slot.lacks(length)
        with slot.mapped(0, length) as mapped:
            assert len(mapped) == length and mapped[:4] == b"kept"
    slot.free_pages()
    assert slot.lacks(100) and mapped[:4] == bytes(4)


def test_a_copy_that_is_cut_short_or_not_finite_leaves_the_newest_whole_one(memory):
    tensors = {"a": torch.randn(5, 3).t(), "b": torch.arange(3).half(), "c": torch.empty(0)}
    oldest = write_copy(memory, Header(WEIGHTS, 0, 1, 1, 1), {"a": torch.zeros(1)})
    entry = write_copy(memory, oldest._replace(step=2), tensors)
    with pytest.raises(NotFinite, match="b is not finite"):
        write_copy(memory, entry._replace(step=3), tensors | {"b": torch.tensor([torch.inf])})
    assert memory.entries() == [oldest, entry]

    def interrupt():
        if len(memory.entries()) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_copy(memory, entry._replace(step=3), tensors, interrupt)
    assert memory.entries() == [entry]
    assert_holds(copies.SlotCopy(entry, memory.find(entry).read_into), tensors)


@pytest.mark.parametrize("seed", range(30))
def test_a_tensor_is_put_together_from_any_sharding(seed):
    draw, whole = random.Random(seed), torch.randn(7, 5)

    class Shard:
        def __init__(self, rows, columns):
            self.part = whole[slice(*rows), slice(*columns)].contiguous()
            offsets, sizes = (rows[0], columns[0]), tuple(self.part.shape)
            piece = copies.Piece("w", "torch.float32", (7, 5), offsets, sizes, "cpu")
            self.table = copies.CopyTable({"w": piece}, {}, {})

        def reader(self, piece):
            return lambda view: view.__setitem__(slice(None), serialize.bytes_of(self.part))

    row, column = draw.randint(1, 6), draw.randint(1, 4)
    shards = [Shard(r, c) for r in [(0, row), (row, 7)] for c in [(0, column), (column, 5)]]
    loaded = {"w": torch.zeros(7, 5)}
    copies.load_all(loaded, lambda wanted: draw.sample(shards * 2, 8))
    assert torch.equal(loaded["w"], whole)
    with pytest.raises(Refused, match="lacks a part of w"):
        copies.load_all(loaded, lambda wanted: shards[1:] * 2)


@pytest.fixture
def served(memory):
    said = []
    listener, own = socket.create_server(("127.0.0.1", 0)), Seal.random()
    server = mirror.Server(memory, listener, own, lambda text, key: said.append(text))
    yield lambda seal=own: mirror.Client(("127.0.0.1", server.port), seal, threads.never), said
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
        served[0](Seal.random()).read_into(entry, 0, memoryview(bytearray(6)))


def test_a_stranger_at_a_dead_ranks_port_is_sent_nothing():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def echo():
            with listener.accept()[0] as connection:
                while data := connection.recv(64):
                    connection.send(data)

        echoing = threads.Task(echo)
        with pytest.raises(ConnectionError, match="not of this job"):
            mirror.Client(listener.getsockname(), Seal.random(), threads.never)
        echoing.result(60)


def test_the_server_hangs_up_on_silence_and_outlasts_a_failed_accept(memory, monkeypatch):
    errors, accept = [OSError(errno.EMFILE, "Too many open files")], socket.socket.accept

    def failing_once(listener):
        if errors:
            raise errors.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", failing_once)
    monkeypatch.setattr(mirror, "_CONNECT_SECONDS", 0.1)
    server = mirror.Server(memory, socket.create_server(("127.0.0.1", 0)), Seal.random(), print)
    with socket.create_connection(("127.0.0.1", server.port), 60) as caller:
        assert caller.recv(64) and caller.recv(64) == b"" and not errors
    server.drain()


def test_a_leaving_node_offers_all_that_it_has_of_the_newest_state():
    base = Header(catalog.BASE, 1, 2, 1, 99)
    old, new = (Header(SHARD, 1, 2, 1, step, base_run=1, base_key=99) for step in (5, 7))
    notes = [Header(COMMIT, 1, 2, 1, step) for step in (6, 7)]
    mirrored = [Header(SHARD, 0, 2, 1, 5), Header(COMMIT, 0, 2, 1, 6)]
    held = [new, *notes[::-1], *mirrored, old, base, new._replace(run=2, is_aside=True)]
    assert catalog.to_hand_over(held, [], [1]) == [base, new, *notes]
    inherited = [each._replace(step=7) for each in mirrored]
    assert {*catalog.to_hand_over(held + inherited, [], [1])} == {base, new, *notes, *inherited}
    weights = [Header(catalog.WEIGHTS, 0, 2, 1, step) for step in (6, 7)]
    assert catalog.to_hand_over(weights[1:], weights[:1], [1]) == weights[1:]
    assert catalog.to_hand_over(weights[:1], weights[1:], [1]) == []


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


@pytest.mark.parametrize(
    ("number", "result"),
    [
        pytest.param(2, "-6.0 [0, 1, 2, 3, 4, 5]", marks=pytest.mark.slow),
        (3, "[-6.0, -6.0, 7.0, 7.0]"),
    ],
)
def test_a_later_format_is_resumed_from_at_its_turn(run, number, result):
    """Each sample is what its script left when it raised in its fifth step."""
    shutil.copytree(TESTS / "formats" / f"kept-folder-{number}", run.folder / "kept")
    script = shutil.copy(TESTS / "formats" / f"kept_folder_{number}.py", run.folder)
    job = run.start(sys.executable, script).ends(0)
    job.says("resuming at step 4 from", result).never_says("not exact")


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
    path.write_bytes(path.read_bytes().replace(b'{"format": 1', b'{"format": 9'))
    with pytest.raises(adjourn.AdjournError, match=r"has format 9.*Upgrade adjourn"):
        resume(sample)
    for each in folder.paths(str(sample)):
        each.unlink()
    with pytest.raises(adjourn.AdjournError, match="a folder= of its own"):
        resume(sample)


def test_a_full_disk_leaves_the_folder_as_it_was(sample, memory, monkeypatch):
    entry, said = Header(WEIGHTS, 0, 1, 1 << 62, 9), []
    write_copy(memory, entry, {"m.w": torch.ones(2)})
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
    write = functools.partial(folder.write_items, entry=entry, items=[], progress=threads.never)
    assert not folder.add_file(path, write, threads.never, waits=False)
    assert folder.add_file(path, write, threads.never)
    assert folder.entries_in(str(tmp_path), lambda: None) == ([entry], [])


def test_a_copy_that_is_overwritten_on_its_way_never_reaches_the_folder(memory, tmp_path):
    entry = write_copy(memory, Header(WEIGHTS, 0, 1, 1, 1), {"m.w": torch.ones(2)})
    slot = memory.find(entry)
    with pytest.raises(Refused, match="overwritten meanwhile"):
        folder_writer.write_snapshot(str(tmp_path), memory, [entry], slot.clear)
    assert not os.listdir(tmp_path)


def test_a_state_of_format_1_that_has_nan_is_refused(sample, capfd):
    (path,) = sample.glob("*weights*")
    file = folder.File(path)
    items = {name: file.read(name) for name in file.items}
    items |= {n: torch.load(io.BytesIO(each)) for n, each in items.items() if n != folder.TABLE}
    items["model.1.bias"][0] = torch.nan
    with path.open("wb") as output:
        folder.write_items(output, file.entry, items.items(), threads.never)
    assert resume(sample)[0] == 0
    assert "step 3 is refused: model.1.bias is not finite" in capfd.readouterr().err
