"""The client for adjourn's own traffic with a c10d store, and the log that it keeps there.

Ranks and launchers use both, from any thread. `StoreClient` has single keys, counters, votes, and
*lists*, to which each member appends one line. Every operation is safe to repeat, since a request
is sent again when its connection has dropped. Each raises `StoreError` when the store has gone, or
has not answered within the timeout.

Anyone who can reach a store can list, read and write its keys. So a client seals the name of each
key, each value and each line of a list, and takes whatever it cannot open for empty. Only counters
stay open, since the server adds to them.

`StoreLog` is what the ranks of one group share, or the launchers of one attempt. It has these keys,
whose records are JSON:

    outcome     the first cause, or success; set once
    failure     behind wrappers, the first error that has ended a program; set once
    log/N       the entry in slot N; all readers see one order, and each blocks on the next slot
    length      where to look for a free slot; no more than the length of the log
    answers/N   statuses that answer the probe in log/N
    finished    statuses of the ranks that will issue no more collectives
    stopped     statuses of the ranks that the outcome has stopped
    cleaning    a count that rises while some rank's own clean-up runs
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from adjourn._control.connections import Connections, Store, StoreTimeout
from adjourn._model import codec
from adjourn._model.cause import Cause
from adjourn._model.codec import Message
from adjourn._model.log_entries import (
    NO_GENERATION,
    GroupEntry,
    LauncherEntry,
    Outcome,
    RankFinished,
)
from adjourn._model.rank_status import FINISHED, UNKNOWN, RankStatus
from adjourn._os.seal import PUBLIC, Seal
from adjourn._os.threads import never, poll

T = TypeVar("T")

_MAX_LIST_BYTES = 1 << 27
_YES, _NO = "yes", "no"

CLEANING_UP = "cleaning"
_EXITED = "exited"  # of all generations: the ranks that the launchers have seen exit with status 0


class Vote(NamedTuple):
    """The result of a vote, with the members that never came to it."""

    passed: bool
    missing: frozenset[int] = frozenset()  # only for the member that gave up waiting first


@dataclass(frozen=True)
class StoreClient:
    """A view of the store's keys under one prefix. Views made from it share its connections."""

    connections: Connections
    timeout: float  # for each request
    seal: Seal = PUBLIC
    prefix: str = "adjourn"

    @classmethod
    def over(cls, store: Store, timeout: float, seal: Seal = PUBLIC) -> "StoreClient":
        """Returns a client that takes over torch's `store`, which nobody else may then use."""
        return cls(Connections(store), timeout, seal)

    def within(self, name: str) -> "StoreClient":
        return replace(self, prefix=f"{self.prefix}/{name}")

    def with_seal(self, seal: Seal) -> "StoreClient":
        """Returns a view of the keys that only the holders of that seal see."""
        return replace(self, seal=seal)

    def with_timeout(self, seconds: float) -> "StoreClient":
        return replace(self, timeout=seconds)

    def close(self, seconds: float = 0.0) -> None:
        self.connections.close(seconds)

    def _key(self, name: str) -> str:
        return "adjourn/" + self.seal.tag(f"{self.prefix}/{name}").hex()

    def _close(self, name: str, value: str) -> str:
        return self.seal.close(value, f"{self.prefix}/{name}")

    def _open(self, name: str, sealed: bytes) -> bytes:
        return self.seal.open(sealed, f"{self.prefix}/{name}") or b""

    def _request(self, request: Callable[[Store], T]) -> T:
        return self.connections.request(request, self.timeout)

    def live_store(self) -> Store:
        """Returns torch's own client, on a connection that has just answered."""

        def answering(store: Store) -> Store:
            store.check([self.prefix])
            return store

        return self._request(answering)

    def get(self, name: str) -> bytes | None:
        """Returns the key's value, or None if unset. Unlike torch's `get`, it does not wait."""
        return (sealed := self._get_sealed(name)) and self._open(name, sealed)

    def _get_sealed(self, name: str) -> bytes | None:
        key = self._key(name)
        return self._request(lambda store: store.get(key) if store.check([key]) else None)

    def has_unprefixed(self, key: str) -> bool:
        """Whether a key outside our prefix is set, such as one of torch's own."""
        return self._request(lambda store: store.check([key]))

    def wait_for(self, name: str) -> bytes:
        """Returns the key's value once it is set. It waits for ever, unless the store goes."""

        def look() -> bytes | None:
            try:
                return self._get_sealed(name)
            except StoreTimeout:
                return None

        return self._open(name, self.connections.wait_for(self._key(name), look))

    def set(self, values: Mapping[str, str]) -> None:
        sealed = {self._key(name): self._close(name, value) for name, value in values.items()}

        def set_and_confirm(store: Store) -> None:
            for key, value in sealed.items():
                store.set(key, value)
            # The server does not answer a `set`, so it is lost on a dropped connection unnoticed.
            store.check([self.prefix])

        self._request(set_and_confirm)

    def set_once(self, name: str, value: str, replacing: str = "") -> bytes:
        """Sets a key if it is unset, or if it holds `replacing`. Returns what it then holds."""
        change = (
            self._key(name),
            replacing and self._close(name, replacing),
            self._close(name, value),
        )
        return self._open(name, self._request(lambda store: store.compare_set(*change)))

    def claim(self, name: str) -> bool:
        """Returns True to the first caller with this name, and False to all others."""
        if self.connections.port is None:  # etcd has no compare-and-set, but gets no request twice
            return self.take_number(name) == 1
        token = os.urandom(8).hex()
        return self.set_once(name, token) == token.encode()

    def is_claimed(self, name: str) -> bool:
        return bool(self.count(name) if self.connections.port is None else self.get(name))

    def delete_list(self, name: str) -> None:
        keys = self._key(name), self._key(f"{name}/count")
        self._request(lambda store: [store.delete_key(key) for key in keys])

    def take_number(self, name: str) -> int:
        """Returns a number that no other caller gets. A repeated request skips one."""
        return self._request(lambda store: store.add(self._key(f"{name}/count"), 1))

    def join(self, name: str, values: Mapping[int, str]) -> int:
        """Adds members to a list, each with one line of text. Returns the new `count`."""
        key, counter = self._key(name), self._key(f"{name}/count")
        sealed = (self._close(name, f"{member} {value}") for member, value in values.items())
        lines = "".join(f"\n{line}" for line in sealed)

        def append(store: Store) -> int:
            store.append(key, lines)
            return store.add(counter, len(values))

        return self._request(append)

    def count(self, name: str) -> int:
        """Returns a list's length cheaply, but too high after a repeated request. See `members`."""
        return self._request(lambda store: store.add(self._key(f"{name}/count"), 0))

    def members(self, name: str) -> dict[int, bytes]:
        """Returns exactly who is in a list, with each one's line, in the order of joining."""
        lines = (self._get_sealed(name) or b"")[:_MAX_LIST_BYTES].split()
        parts = (self._open(name, line).partition(b" ") for line in lines)
        return {int(member): value for member, _, value in parts if _is_number(member)}

    def numbers(self, name: str) -> list[int]:
        """Returns the members' lines as whole numbers, and leaves out any that is not one."""
        return [int(value) for value in self.members(name).values() if _is_number(value)]

    def is_complete(self, name: str, size: int) -> bool:
        return self.count(name) >= size and len(self.members(name)) >= size

    def join_as_last(self, name: str, member: int, size: int, value: str = "") -> bool:
        """Joins a list, and returns whether it then has all `size` members."""
        return self.join(name, {member: value}) >= size and len(self.members(name)) >= size

    def barrier(self, name: str, member: int, size: int, seconds: float) -> bool:
        """Joins a list, and returns whether it gets `size` members within `seconds`.

        It goes by `count`, so it may open early.
        """
        return self.join(name, {member: ""}) >= size or self.wait_for_count(name, size, seconds)

    def wait_for_count(self, name: str, size: int, seconds: float) -> bool:
        pause = 0.001 + size / 20_000  # the store's load stays the same for any number of members
        return poll(lambda: self.count(name) >= size, seconds, pause)

    def vote(
        self,
        name: str,
        member: int,
        size: int,
        is_yes: bool,
        seconds: float,
        extra_seconds: Callable[[], float],
        is_cancelled: Callable[[], bool] = never,
        wait_longer: Callable[[Callable[[], bool]], None] | None = None,
    ) -> Vote:
        """Casts this member's vote, and returns the result, which is the same for all members.

        It passes if all say yes in time. The first no, or the first member to give up waiting,
        fails it. `extra_seconds` is asked once, when `seconds` are over, and `wait_longer` is
        called after those.
        """
        key = f"{name}/result"

        def is_decided() -> bool:
            return self.get(key) is not None or is_cancelled()

        if not is_yes or self.join_as_last(name, member, size):
            return Vote(self.set_once(key, _YES if is_yes else _NO) == _YES.encode())
        if result := self._get_soon(key):
            return Vote(result == _YES.encode())
        if not (poll(is_decided, seconds) or poll(is_decided, extra_seconds())) and wait_longer:
            wait_longer(is_decided)
        gave_up = f"{_NO} {member}"
        result = self.set_once(key, gave_up)
        if result == gave_up.encode() and not is_cancelled():
            return Vote(False, frozenset(range(size)).difference(self.members(name)))
        return Vote(result == _YES.encode())

    def _get_soon(self, name: str) -> bytes | None:
        """Returns the key's value if it is set within a moment, or else None.

        It polls on the connection's own thread, since on busy cores each switch of threads costs
        time.
        """
        key = self._key(name)

        def get(store: Store) -> bytes | None:
            return store.get(key) if poll(lambda: store.check([key]), 0.05, 0.001) else None

        return (sealed := self._request(get)) and self._open(name, sealed)


def _is_number(text: bytes) -> bool:
    return text.isdigit() and len(text) < 19


def _decode_entry(data: bytes) -> Message | None:
    return codec.decode_message(GroupEntry | LauncherEntry, data)


class StoreLog:
    """The ordered entries, outcome and statuses of one group, or of an attempt's launchers."""

    def __init__(
        self, root: StoreClient, name: str, size: int, generation: int = NO_GENERATION
    ) -> None:
        self._root = root
        self.store = root.within(name)
        self.size = size
        self.generation = generation
        self.trusts_exits = True  # the group's members are known to be the job's ranks
        self.cursor = 0  # the first slot that `follow` has not yielded yet

    @classmethod
    def of_generation(cls, root: StoreClient, generation: int, size: int) -> "StoreLog":
        """Returns the log of a group on a launcher's store, where groups are simply counted."""
        return cls(root, str(generation), size, generation)

    def with_timeout(self, seconds: float) -> "StoreLog":
        """Returns a view with another timeout. Its `cursor` is a copy, which ours does not move."""
        view = copy.copy(self)
        view._root, view.store = self._root.with_timeout(seconds), self.store.with_timeout(seconds)
        return view

    def post(
        self,
        entry: Message,
        start: int | None = None,
        unless: Callable[[Message | None], bool] | None = None,
    ) -> int | None:
        """Appends an entry, and returns its slot.

        The search for a free slot begins at `start`. If `unless` holds for an entry on the way,
        nothing is appended and the result is None. An equal entry on the way is taken for this one,
        which makes the request safe to repeat.
        """
        text = codec.encode_message(entry)
        slot = _number_or_zero(self.store.get("length")) if start is None else start
        while (found := self.store.set_once(f"log/{slot}", text)) != text.encode():
            if unless and unless(_decode_entry(found)):
                return None
            slot += 1
        self.store.set({"length": str(slot + 1)})
        return slot

    def follow(self) -> Iterator[tuple[int, Message | None]]:
        """Yields every entry with its slot, and blocks for the next. An unreadable one is None."""
        while True:
            slot = self.cursor
            entry = _decode_entry(self.store.wait_for(f"log/{slot}"))
            self.cursor = slot + 1
            yield slot, entry

    def outcome(self) -> Outcome | None:
        return codec.decode(Outcome, self.store.get("outcome") or b"")

    def decide(self, outcome: Outcome, start: int | None = None) -> Outcome:
        """Proposes an outcome, and returns the one that came first."""
        stored = self.store.set_once("outcome", codec.encode(outcome))
        first = codec.decode(Outcome, stored) or outcome
        # Losers post too, in case the winner died between the two steps.
        self.post(first, start, unless=lambda other: isinstance(other, Outcome))
        return first

    def first_failure(self, own: Cause | None = None) -> Cause | None:
        """Returns the first failure of a wrapped program, after proposing `own` if that is given.

        Unlike an outcome it stops no rank, since the program's wrapper may get over it.
        """
        store = self.store
        found = store.set_once("failure", codec.encode(own)) if own else store.get("failure")
        return codec.decode(Cause, found or b"")

    def wait_while_peers_clean_up(self, is_over: Callable[[], object]) -> None:
        """Waits until `is_over`, for as long as some rank keeps saying that its clean-up runs."""
        seen = 0
        while (count := self.store.count(CLEANING_UP)) != seen and not poll(is_over, 10.0):
            seen = count

    def add_statuses(self, name: str, statuses: Iterable[RankStatus]) -> None:
        self.store.join(name, {status.rank: codec.encode(status) for status in statuses})

    def statuses(self, name: str) -> dict[int, RankStatus]:
        return self._decoded(self.store.members(name))

    def _decoded(self, members: dict[int, bytes]) -> dict[int, RankStatus]:
        decoded = (codec.decode(RankStatus, line) for line in members.values())
        return {s.rank: s for s in decoded if s is not None and 0 <= s.rank < self.size}

    def finished(self, with_all_exits: bool = False) -> dict[int, RankStatus]:
        """Returns the ranks that have finished, in order, and those that exited without saying so.

        Exits are left out if the group's members may not be the job's ranks, unless
        `with_all_exits`.
        """
        found = self.statuses("finished")
        if self.generation != NO_GENERATION and (self.trusts_exits or with_all_exits):
            for rank, status in self._decoded(self._root.members(_EXITED)).items():
                # In these records, `known_until` is how many groups the rank had opened. If ours
                # was one, we do not know what it did there. Otherwise it has done nothing in it.
                known = UNKNOWN if status.known_until > self.generation else 0
                found.setdefault(rank, replace(status, known_from=known, known_until=known))
        return found

    def gather(
        self, slot: int, seconds: float, is_cancelled: Callable[[], bool] = never
    ) -> dict[int, RankStatus]:
        """Returns the answers to the probe in `slot`, once all are in or the wait has ended.

        A rank that has finished is represented by its last status. The answers are then deleted.
        """
        name = f"answers/{slot}"
        found: dict[int, RankStatus] = {}
        total = -1

        def complete() -> bool:
            nonlocal found, total
            before, total = total, self.store.count(name) + self.store.count("finished")
            if total >= self.size and total != before:
                found = read()
            return len(found) == self.size

        def read() -> dict[int, RankStatus]:
            answers, gone = self.statuses(name), self.finished()
            return gone | {rank: answer for rank, answer in answers.items() if rank not in gone}

        if not poll(lambda: complete() or is_cancelled(), seconds):
            found = read()
        self.store.delete_list(name)
        return found


def _number_or_zero(data: bytes | None) -> int:
    return int(data) if data and data.isdigit() else 0


def next_generation(root: StoreClient, rank: int) -> int:
    """Returns how many groups this rank has opened before, and counts one more.

    The count is in the store, because one rank may be several programs that run in turn.
    """
    opened = root.get(f"opened/{rank}") or b""
    generation = _number_or_zero(opened)
    root.set_once(f"opened/{rank}", str(generation + 1), replacing=opened.decode())
    return generation


def announce_exit(root: StoreClient, size: int, exited: RankStatus, closed_cleanly: bool) -> None:
    """Records, for the launcher, that a rank has exited with status 0, and tells its peers.

    They may be waiting for it, in a collective or in the init of the next group.
    """
    opened = _number_or_zero(root.get(f"opened/{exited.rank}"))
    record = replace(exited, state=FINISHED, known_until=opened, is_unseen=not closed_cleanly)
    root.join(_EXITED, {exited.rank: codec.encode(record)})
    # Its peers may be opening the next group, or still be in one that it never closed.
    generations = [opened] if closed_cleanly or opened == 0 else [opened - 1, opened]
    for generation in generations:
        log = StoreLog.of_generation(root, generation, size)
        if log.outcome() is None:
            log.post(RankFinished(exited.rank))
