"""The store client against a real store in this process, through a proxy that drops connections."""

import base64
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from harness import SECONDS, until

from adjourn._control import store_client
from adjourn._control.connections import StoreGone, StoreTimeout
from adjourn._control.store_client import StoreClient, StoreLog, Vote
from adjourn._model import timeouts
from adjourn._model.log_entries import Notice, Outcome
from adjourn._os import network, threads
from adjourn._os.seal import Seal
from adjourn._torch import stores


class Proxy:
    def __init__(self):
        self.new_server()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.sockets, self.forgotten = [], set()
        self.answers_until_drop = None
        self.is_frozen = False
        threading.Thread(target=self._accept, daemon=True).start()

    def new_server(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.server, self.target = stores.serve(listener), listener.getsockname()

    def client(self, timeout=SECONDS):
        # Torch tries to connect for this long, and the fixture waits until it has given up.
        store = stores.connect(*self.listener.getsockname(), timedelta(seconds=10))
        client = StoreClient.over(store, timeout)
        client.get("anything")
        return client

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                pair = self.listener.accept()[0], socket.create_connection(self.target)
                self.sockets += pair
                for arguments in (*pair, False), (*pair[::-1], True):
                    threading.Thread(target=self._copy, args=arguments, daemon=True).start()

    def _copy(self, source, sink, is_answer):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if is_answer and self.answers_until_drop is not None:
                    self.answers_until_drop -= 1
                    if self.answers_until_drop < 0:  # the server has acted, but nobody hears of it
                        self.answers_until_drop = None
                        return self.reset()
                if source not in self.forgotten and not self.is_frozen:
                    sink.sendall(data)

    def reset(self):
        for each in self.sockets.copy():
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def forget(self):
        """As a firewall does: nothing gets through any more, and neither end is told."""
        self.forgotten.update(self.sockets)

    def close(self):
        with contextlib.suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.reset()


@pytest.fixture
def proxy(monkeypatch):
    monkeypatch.setattr(timeouts, "KEEP_ALIVE_SECONDS", 0.2)
    monkeypatch.setattr(timeouts, "before_reconnecting", lambda timeout: min(timeout, 0.5))
    before = threads.ours.copy()
    with contextlib.closing(Proxy()) as made:
        yield made
    until(lambda: threads.ours <= before, "the threads of the connections to end")


def conversation(store):
    """Each operation once, with what it must give. Yields between them."""
    log = StoreLog(store, "log", 2)
    steps = [
        (lambda: store.set({"a": "1"}), None),
        (lambda: store.get("a"), b"1"),
        (lambda: store.is_claimed("b"), False),
        (lambda: store.claim("b"), True),
        (lambda: store.is_claimed("b"), True),
        (lambda: store.claim("b"), False),
        (lambda: store.join_as_last("c", 0, 2, "7"), False),
        (lambda: store.is_complete("c", 2), False),
        (lambda: store.join_as_last("c", 1, 2, "8"), True),
        (lambda: store.numbers("c"), [7, 8]),
        (lambda: store.vote("d", 0, 2, True, 0, lambda: 0), Vote(False, frozenset([1]))),
        (lambda: store_client.next_generation(store, 3), 0),
        (lambda: store_client.next_generation(store, 3), 1),
        (lambda: log.post(Notice("hello")), 0),
        (lambda: log.decide(Outcome(sender=1)), Outcome(sender=1)),
        (lambda: next(log.follow()), (0, Notice("hello"))),
        (lambda: next(log.follow()), (1, Outcome(sender=1))),
    ]
    for operation, expected in steps:
        assert operation() == expected
        yield


@pytest.mark.parametrize("how", ["reset", "forget"])
@pytest.mark.slow
def test_a_connection_that_is_dropped_while_idle(proxy, how):
    with contextlib.closing(proxy.client()) as store:
        for _ in conversation(store):
            getattr(proxy, how)()


def test_a_request_that_is_repeated_counts_once(proxy):
    with contextlib.closing(proxy.client()) as store:
        for answers in range(35):
            proxy.answers_until_drop = answers
            list(conversation(store.within(str(answers))))
            assert proxy.answers_until_drop is None


@pytest.mark.parametrize("how", ["reset", "forget"])
def test_a_wait_survives_the_loss_of_its_connection(proxy, how):
    with contextlib.closing(proxy.client()) as store, ThreadPoolExecutor() as pool:
        before = len(proxy.sockets)
        waiting = pool.submit(store.wait_for, "key")
        until(lambda: len(proxy.sockets) >= before + 4, "the second connection")
        getattr(proxy, how)()
        proxy.server.set(store._key("key"), store._close("key", "value"))
        assert waiting.result(SECONDS) == b"value"


def test_without_the_seal_a_store_shows_nothing_and_takes_nothing(proxy):
    with contextlib.closing(proxy.client().with_seal(Seal.random())) as store:
        store.set({"cause": "record 17", "other": "text"})
        store.join("list", {0: "record 17"})
        stranger = store.with_seal(Seal.random())
        stranger.set({"cause": "forged"})
        assert stranger.members("list") == {} and store.get("cause") == b"record 17"
        sealed = proxy.server.get(store._key("cause"))
        assert b"record" not in base64.b64decode(sealed)
        proxy.server.set(store._key("other"), sealed)
        proxy.server.append(store._key("list"), b"\n1 forged\n" + sealed)
        proxy.server.set("adjourn/store-id", "junk")
        proxy.reset()
        store.join("list", {2: ""})
        assert store.get("other") == b"" and store.members("list") == {0: b"record 17", 2: b""}


def test_a_frozen_store_ends_a_request(proxy):
    with contextlib.closing(proxy.client()) as store:
        proxy.is_frozen = True
        with pytest.raises(StoreTimeout):
            store.with_timeout(0.3).get("key")


@pytest.mark.parametrize("fate", ["closed", "replaced by the next attempt's"])
def test_a_store_that_has_gone(proxy, fate):
    with contextlib.closing(proxy.client()) as store:
        if fate == "closed":
            proxy.close()
        else:
            proxy.new_server()
            proxy.reset()
        for operation in lambda: store.set({"key": "late"}), lambda: store.wait_for("key"):
            with pytest.raises(StoreGone):
                operation()
        assert not proxy.server.check([store._key("key")])


def test_a_store_that_goes_while_we_connect_again(proxy, monkeypatch):
    """A killed process loses its connections a moment before its listening socket."""
    knock = network.knock
    monkeypatch.setattr(network, "knock", lambda *address: (knock(*address), proxy.close()))
    with contextlib.closing(proxy.client(timeout=8)) as store:
        proxy.reset()
        with pytest.raises(StoreGone):
            store.get("key")


def test_a_vote_passes_only_if_all_say_yes(proxy):
    with contextlib.closing(proxy.client()) as store, ThreadPoolExecutor(3) as pool:
        for name, answers in ("all", [True] * 3), ("one", [True, False, True]):
            arguments = [
                (name, n, 3, is_yes, SECONDS, lambda: 0) for n, is_yes in enumerate(answers)
            ]
            votes = [pool.submit(store.vote, *each) for each in arguments]
            assert [vote.result(SECONDS) for vote in votes] == [Vote(all(answers))] * 3
