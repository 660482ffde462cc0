"""Secrets, a job's terms, the format of elastic's state, and the ports on which we listen."""

import base64
import contextlib
import os
import pickle
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from harness import free_port, until

from adjourn._control import secret
from adjourn._control.secret import Secret
from adjourn._launch.nodes import liveness, silent_callers, terms
from adjourn._launch.nodes.assignment import Node, listen
from adjourn._launch.nodes.liveness import NodeState
from adjourn._launch.nodes.responder import Responder
from adjourn._launch.nodes.terms import Terms, Traits
from adjourn._model.cause import UsageError
from adjourn._os import clock
from adjourn._os.seal import Seal
from adjourn._torch.rendezvous_state import StateFormat


def test_sealed_text_opens_only_with_its_key_at_its_place_and_unchanged():
    rng, seal = random.Random(0), Seal.random()
    for length in range(60):
        text = "".join(rng.choices("a \n\0é\udcff", k=length))
        sealed = seal.close(text, "here")
        assert seal.open(sealed, "here") == text.encode(errors="surrogatepass")
        assert seal.open(sealed, "there") is seal.derive("other").open(sealed, "here") is None
        changed = bytearray(base64.b64decode(sealed))
        changed[rng.randrange(len(changed))] ^= 1 << rng.randrange(8)
        for junk in base64.b64encode(changed), rng.randbytes(length), "é" * length:
            assert seal.open(junk, "here") is None


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("ADJOURN_SECRET")
    return tmp_path


def test_launchers_that_start_together_make_one_secret_which_may_be_pasted(home, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: secret.find.__wrapped__(), range(4)))
    (file,) = (home / ".config" / "adjourn").iterdir()
    monkeypatch.setenv("ADJOURN_SECRET", file.read_text().replace("\n", "\r\n"))
    given = secret.find.__wrapped__()
    assert {each.seal.key for each in found} == {given.seal.key}
    assert given.is_required and not found[0].is_required


def test_a_home_that_hangs_gives_no_secret(home, monkeypatch):
    monkeypatch.setattr(secret, "_FILE_SECONDS", 0.1)
    os.makedirs(home / ".config" / "adjourn")
    os.mkfifo(file := home / ".config" / "adjourn" / "secret", 0o600)
    assert not secret.find.__wrapped__().is_found
    file.write_text("")  # lets the reader's thread end


def test_a_later_launcher_must_match_exactly_what_the_first_nodes_have_in_common():
    rng, own, other = random.Random(0), Secret(Seal.random(), True), Secret(Seal.random(), True)
    for _ in range(300):
        *first, late = (Traits(*rng.choices("aaab", k=5)) for _ in range(rng.randint(2, 4)))
        found = Terms("job", rng.random() < 0.5).with_traits(terms.in_common(first), own)
        shared = [n for n in vars(late) if len({getattr(each, n) for each in first}) == 1]
        fits = all(getattr(late, name) == getattr(first[0], name) for name in shared)
        assert (not found.mismatch(late, own)) == fits
        assert (not found.mismatch(late, other)) == (fits and not found.has_secret)
        assert found.has_secret or found.mismatch(late, replace(own, is_required=True))


def test_versions_that_differ_among_the_first_nodes_are_named():
    nodes = [Node(host, 1, "default", 0) for host in ("one", "two")]
    said = terms.remarks(nodes, [Traits("0.1"), Traits("0.2\x1b")], has_secret=True)
    assert said == [
        r"warning: the nodes differ in their version of adjourn: 0.1 on one, 0.2\x1b on two"
    ]


def state_format():
    from torch.distributed import HashStore
    from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, dynamic_rendezvous

    backend = c10d_rendezvous_backend.C10dRendezvousBackend(store := HashStore(), "job")
    make = dynamic_rendezvous.DynamicRendezvousHandler.from_backend
    handler = make("job", store, backend, 1, 2, local_addr="127.0.0.1")
    return StateFormat(dynamic_rendezvous, handler), handler._this_node


def test_elastics_state_is_dated_by_the_readers_clock_and_never_unpickled(monkeypatch, tmp_path):
    (writer, node), (reader, _) = state_format(), state_format()
    state = writer.loads(b"")
    state.participants[node], state.last_heartbeats[node], state.deadline = 0, None, "soon"
    written, real = writer.dumps(state), time.time

    def age(data):
        return time.time() - reader.loads(data).last_heartbeats[node].timestamp()

    monkeypatch.setattr(time, "time", lambda: real() + 86400)
    monkeypatch.setattr(clock, "now", lambda: 100)
    assert age(written) < 5 and reader.loads(written).deadline.timestamp() > time.time()
    monkeypatch.setattr(clock, "now", lambda: 200)
    assert age(reader.dumps(reader.loads(written))) > 95  # passing it on is no heartbeat

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    assert reader.loads(pickle.dumps(Trap())).participants == {node: 0} and reader.is_foreign
    assert age(writer.dumps(state)) < 5 and not reader.is_foreign and not os.listdir(tmp_path)


def test_a_range_of_ports_is_used_up_and_then_named():
    ports = (first := free_port() + 5000), first + 2
    with contextlib.ExitStack() as stack, pytest.raises(UsageError, match="wider range"):
        for _ in range(4):
            port = stack.enter_context(listen("127.0.0.1", 0, ports=ports)).getsockname()[1]
            assert ports[0] <= port <= ports[1]


def test_another_launcher_at_a_dead_ones_port_is_not_taken_for_it():
    listener = socket.create_server(("127.0.0.1", 0))
    with contextlib.closing(Responder(listener)) as responder:
        where = listener.getsockname()
        until(lambda: liveness.ask((*where, responder.name)) is NodeState.RUNNING, "its answer")
        assert liveness.ask((*where, "an earlier one")) is NodeState.GONE


def test_only_a_caller_that_has_never_spoken_is_hung_up_on(monkeypatch):
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        callers = [socket.create_connection(listener.getsockname()) for _ in range(2)]
        accepted = [listener.accept()[0] for _ in callers]
        own = [(each.fileno(), os.fstat(each.fileno())) for each in (listener, *callers, *accepted)]
        monkeypatch.setattr(silent_callers.files, "open_descriptors", lambda: own)
        for each in *callers, *accepted:
            stack.enter_context(each).settimeout(60)
        callers[1].send(b"hello")
        assert accepted[1].recv(5)
        silent_callers.hang_up(60)
        accepted[0].send(b"young")
        silent_callers.hang_up(-1)
        accepted[1].send(b"open")
        assert (callers[0].recv(5), callers[0].recv(5), callers[1].recv(5)) == (
            b"young",
            b"",
            b"open",
        )
