"""Makes requests to a c10d store that end by a deadline, and that survive a dropped connection.

Torch's client blocks for good on a frozen server or a connection that a firewall has forgotten, and
cannot be interrupted. So each connection has a thread that makes its requests, and the caller waits
for that thread. After an error or a silence the request is sent again on a new connection, so it
must be safe to repeat. A long wait makes a request now and then, which keeps its connection alive.

Silence is no proof of a failure. So under a launcher, a healthy rank's requests have no deadline,
and the launchers leave that judgement to their heartbeat.

Ranks and launchers use this through `store_client.py`, from any thread.
"""

import contextlib
import functools
import os
import queue
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from adjourn._model import timeouts
from adjourn._os import debug, network, sync, threads

T = TypeVar("T")
Store = Any  # torch's; a launcher that has yet to import torch imports this module

_IDENTITY = "adjourn/store-id"
_LONGEST_WAIT = timedelta(days=20)  # the store counts milliseconds in 32 bits
_TRIES = 4  # for errors in quick succession; silence is bounded by the timeout


class StoreError(RuntimeError):
    """A request to the store has failed, and trying again has not helped."""

    pass


class StoreTimeout(StoreError):
    """The store has not answered within the timeout. It may only be paused."""

    def __init__(self) -> None:
        super().__init__("it does not answer")


class StoreGone(StoreError):
    """The store's server has exited or been replaced, or our connections have been closed."""

    def __init__(self) -> None:
        super().__init__("the process that served it has gone")


_calls: set[int] = set()  # the threads that are in a call of torch's client
_has_stalled = False


@contextlib.contextmanager
def _in_torch() -> Iterator[None]:
    _calls.add(threads.own_id())
    try:
        yield
    finally:
        _calls.discard(threads.own_id())


def wait_for_late_calls() -> None:
    """Waits briefly for requests that were given up to come back from torch.

    Call it before interpreter shutdown, during which a thread that leaves torch aborts the process.
    """
    if _has_stalled:
        threads.poll(lambda: not _calls, timeouts.STORE_AFTER_FAILURE_SECONDS)


def has_stalled() -> bool:
    """Whether any request has ever gone unanswered for a while."""
    return _has_stalled


class _Answer(NamedTuple):
    """The result or the error of one request, with the connection that it came from."""

    source: "_Connection"
    value: Any = None
    error: BaseException | None = None


class _Connection:
    """One of torch's store clients, and the thread that makes all calls of it."""

    def __init__(self, connect: Callable[["_Connection"], Store]) -> None:
        self._connect = connect
        self.store: Store = None  # until the first request has connected
        self.is_closed = False
        self._worker = threads.Worker(threads.warn("a store connection", "a request is lost"))

    def submit(self, request: Callable[[Store], Any], answers: sync.Queue[_Answer]) -> None:
        def run() -> None:
            try:
                with _in_torch():
                    if self.store is None:
                        self.store = self._connect(self)
                    value = request(self.store)
                answers.put(_Answer(self, value))
            except Exception as error:
                debug.log("a store request failed: %.300r", error)
                # Without its traceback, whose frames would keep the connection open.
                answers.put(_Answer(self, error=error.with_traceback(None)))

        self._worker.add(run)

    def close(self, seconds: float = 0.0) -> None:
        self.is_closed = True
        self._worker.add(functools.partial(setattr, self, "store", None))
        self._worker.finish(seconds)


class Connections:
    """A process's connections to one store: one for requests, and one for each wait for a key."""

    def __init__(self, store: Store) -> None:
        """Takes `store` over. Nobody else may use that connection afterwards."""
        from adjourn._torch import stores

        self._original = store
        self._address = stores.address(store)
        self._clone = stores.another
        self._mark = ""  # a key that only this store has
        self._lock = sync.RLock()
        self._main = _Connection(functools.partial(self._connect, is_first=True))
        self._idle: list[_Connection] = []

    @property
    def port(self) -> int | None:
        return self._address[1] if self._address else None

    def request(self, request: Callable[[Store], T], timeout: float) -> T:
        """Calls `request` with torch's client on the connection's thread, and returns its result.

        It may be called several times. Raises `StoreTimeout` after `timeout` seconds of silence.
        """
        global _has_stalled
        pause = timeouts.before_reconnecting(timeout)
        answers: sync.Queue[_Answer] = sync.Queue()
        asked, waited, errors = None, 0.0, 0
        while waited < timeout:
            with self._lock:
                if self._original is None:
                    raise StoreGone
                if asked is not self._main:
                    asked = self._main
                    asked.submit(request, answers)
            try:
                answer = answers.get(timeout=min(pause, timeout - waited))
            except queue.Empty:
                # Counted in steps, so that time for which this process was paused counts as one.
                waited, errors, _has_stalled = waited + pause, 0, True
                # If it is only slow, its answer is still taken when it comes.
                if self._address and asked.store is not None:
                    self._replace(asked)
                continue
            if answer.error is None:
                return answer.value
            errors += 1
            self._raise_unless_dropped(answer.error, errors)
            self._replace(answer.source)
        raise StoreTimeout

    def wait_for(self, key: str, look: Callable[[], bytes | None]) -> bytes:
        """Blocks until the key is set, and returns its value.

        A wait sends nothing, and one that times out makes torch print warnings. So `look` asks for
        the key now and then. That keeps the main connection alive, and gets the key if the waiting
        connection was dropped silently.
        """

        def wait(store: Store) -> bytes:
            store.wait([key], _LONGEST_WAIT)
            return store.get(key)

        while True:
            with self._lock:
                connection = self._idle.pop() if self._idle else self._open()
            answers: sync.Queue[_Answer] = sync.Queue()
            connection.submit(wait, answers)
            try:
                answer = self._first_answer(answers, look)
            except StoreError:
                connection.close()
                raise
            with self._lock:
                if answer.source is connection and not answer.error and self._original is not None:
                    self._idle.append(connection)
                else:
                    connection.close()
            if answer.error is None:
                return answer.value
            if type(answer.error).__name__ != "DistStoreError":  # the longest wait is over
                self._raise_unless_dropped(answer.error, errors=1)

    def _first_answer(
        self, answers: sync.Queue[_Answer], look: Callable[[], bytes | None]
    ) -> _Answer:
        while True:
            try:
                return answers.get(timeout=timeouts.KEEP_ALIVE_SECONDS)
            except queue.Empty:
                if (value := look()) is not None and answers.empty():
                    return _Answer(self._main, value)

    def close(self, seconds: float) -> None:
        """Closes the connections, and waits up to `seconds` for the thread of each.

        A thread that is still freeing its store during interpreter shutdown aborts the process.
        """
        with self._lock:
            connections, self._idle = [self._main, *self._idle], []
            self._original = None
        for connection in connections:
            connection.close(seconds)

    def _raise_unless_dropped(self, error: BaseException, errors: int) -> None:
        """Raises unless a new connection may get over `error`, the last of `errors` in a row."""
        if isinstance(error, StoreError) or not isinstance(error, RuntimeError):
            raise error
        if not self._address or errors >= _TRIES:
            raise StoreError(str(error).partition("\n")[0]) from None

    def _open(self) -> _Connection:
        if self._original is None:
            raise StoreGone
        try:
            return _Connection(self._connect)
        except threads.ThreadStartError as error:
            raise StoreError(f"cannot connect to it again ({error})") from None

    def _replace(self, connection: _Connection) -> None:
        with self._lock:
            if connection is self._main:  # or another thread has done it
                debug.log("connecting to the store at %s again", self._address)
                self._main = self._open()
                connection.close()

    def _connect(self, connection: _Connection, is_first: bool = False) -> Store:
        """Returns torch's client for a connection. It runs on that connection's own thread."""
        original = self._original
        if original is None:
            raise StoreGone
        if not self._address:
            return original if is_first else self._clone(original)
        store = original if is_first else self._connect_again(connection, original, *self._address)
        # The next attempt's store has the same port, and must not get this attempt's requests.
        # The mark's name identifies the store, since a stranger could overwrite any value.
        if self._mark and not store.check([self._mark]):
            raise StoreGone
        if not self._mark:
            identity = store.compare_set(_IDENTITY, "", os.urandom(8).hex())
            store.compare_set(mark := f"{_IDENTITY}/{identity[:16].hex()}", "", "1")
            self._mark = mark
        return store

    def _connect_again(
        self, connection: _Connection, original: Store, host: str, port: int
    ) -> Store:
        """Returns a new client, or raises `StoreGone` if the server has gone.

        Torch would try for minutes in that case, so we test the port before and during its attempt.
        """
        self._wait_until_reachable(connection, host, port)
        cloning = threads.Task(_in_torch()(lambda: self._clone(original)), or_inline=True)
        pause = 0.25
        while not cloning.wait(pause):
            self._wait_until_reachable(connection, host, port)
            pause = min(2 * pause, timeouts.KEEP_ALIVE_SECONDS)
        return cloning.result(0)

    def _wait_until_reachable(self, connection: _Connection, host: str, port: int) -> None:
        """Waits until the port accepts. A refusal raises `StoreGone`, but an outage may end."""
        while self._original is not None:
            if connection.is_closed:
                raise RuntimeError("this connection has been replaced")
            try:
                return network.knock(host, port)
            except ConnectionRefusedError:
                break
            except OSError:
                sync.sleep(0.2)
        raise StoreGone
