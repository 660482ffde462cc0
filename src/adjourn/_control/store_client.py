"""The one client for all of adjourn's own traffic with a store: keys, lists, a barrier and a vote.

Every operation is safe to repeat, since a request is sent again when its connection has dropped.
Each raises `StoreError` when the store has gone, or has not answered within the timeout.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from adjourn._control.connections import Connections, Store, StoreTimeout
from adjourn._os.threads import never, poll

T = TypeVar("T")

_MAX_LIST_BYTES = 1 << 27
_YES, _NO = "yes", "no"


class Vote(NamedTuple):
    passed: bool
    missing: frozenset[int] = frozenset()  # only for the member that gave up waiting first


@dataclass(frozen=True)
class StoreClient:
    """A view of some keys. The views that are made from it share its connections."""

    connections: Connections
    timeout: float  # for each request
    prefix: str = "adjourn"

    @classmethod
    def over(cls, store: Store, timeout: float) -> "StoreClient":
        return cls(Connections(store), timeout)

    def within(self, name: str) -> "StoreClient":
        return replace(self, prefix=self._key(name))

    def with_timeout(self, seconds: float) -> "StoreClient":
        return replace(self, timeout=seconds)

    def close(self, seconds: float = 0.0) -> None:
        self.connections.close(seconds)

    def _key(self, name: str) -> str:
        return f"{self.prefix}/{name}"

    def _request(self, request: Callable[[Store], T]) -> T:
        return self.connections.request(request, self.timeout)

    def live_store(self) -> Store:
        """Torch's own client, on a connection that has just answered."""

        def answering(store: Store) -> Store:
            store.check([self.prefix])
            return store

        return self._request(answering)

    def get(self, name: str) -> bytes | None:
        key = self._key(name)
        return self._request(lambda store: store.get(key) if store.check([key]) else None)

    def has_foreign(self, key: str) -> bool:
        """For a key outside our prefix."""
        return self._request(lambda store: store.check([key]))

    def wait_for(self, name: str) -> bytes:
        """Has no deadline, but raises if the store has gone."""

        def look() -> bytes | None:
            try:
                return self.get(name)
            except StoreTimeout:
                return None

        return self.connections.wait_for(self._key(name), look)

    def set(self, values: Mapping[str, str]) -> None:
        def set_and_confirm(store: Store) -> None:
            for name, value in values.items():
                store.set(self._key(name), value)
            # The server does not answer a `set`, so it is lost on a dropped connection unnoticed.
            store.check([self.prefix])

        self._request(set_and_confirm)

    def set_once(self, name: str, value: str, replacing: str = "") -> bytes:
        """Set a key if it is unset, or if it holds `replacing`. Gives what it holds now."""
        return self._request(lambda store: store.compare_set(self._key(name), replacing, value))

    def claim(self, name: str) -> bool:
        """True for the first caller alone."""
        token = os.urandom(8).hex()
        return self.set_once(name, token) == token.encode()

    def delete_list(self, name: str) -> None:
        keys = self._key(name), self._key(f"{name}/count")
        self._request(lambda store: [store.delete_key(key) for key in keys])

    def take_number(self, name: str) -> int:
        """One that nobody else gets. Numbers may be skipped."""
        return self._request(lambda store: store.add(self._key(f"{name}/count"), 1))

    def join(self, name: str, values: Mapping[int, str]) -> int:
        """Add members to a list, each with one line of text. Gives the new `count`."""
        key = self._key(name)
        lines = "".join(f"{member} {value}\n" for member, value in values.items())

        def append(store: Store) -> int:
            store.append(key, lines)
            return store.add(f"{key}/count", len(values))

        return self._request(append)

    def count(self, name: str) -> int:
        """Cheap, but too high if a request was repeated. `members` is exact."""
        return self._request(lambda store: store.add(self._key(f"{name}/count"), 0))

    def members(self, name: str) -> dict[int, bytes]:
        """In the order in which they joined."""
        lines = (self.get(name) or b"")[:_MAX_LIST_BYTES].splitlines()
        parts = (line.partition(b" ") for line in lines)
        return {int(member): value for member, _, value in parts if _is_number(member)}

    def numbers(self, name: str) -> list[int]:
        return [int(value) for value in self.members(name).values() if _is_number(value)]

    def is_complete(self, name: str, size: int) -> bool:
        return self.count(name) >= size and len(self.members(name)) >= size

    def join_as_last(self, name: str, member: int, size: int, value: str = "") -> bool:
        """Join a list, and say whether that has completed it."""
        return self.join(name, {member: value}) >= size and len(self.members(name)) >= size

    def barrier(self, name: str, member: int, size: int, seconds: float) -> bool:
        """Join, and wait for `size` members. It goes by `count`, so it may open early."""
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
        is_moot: Callable[[], bool] = never,
        wait_longer: Callable[[Callable[[], bool]], None] | None = None,
    ) -> Vote:
        """Passes if all say yes in time. The first no, or the first to give up, decides for all.

        `extra_seconds` is asked once, when `seconds` are over. `wait_longer` comes after those.
        """
        key = f"{name}/result"

        def is_decided() -> bool:
            return self.get(key) is not None or is_moot()

        if not is_yes or self.join_as_last(name, member, size):
            return Vote(self.set_once(key, _YES if is_yes else _NO) == _YES.encode())
        if result := self._get_soon(key):
            return Vote(result == _YES.encode())
        if not (poll(is_decided, seconds) or poll(is_decided, extra_seconds())) and wait_longer:
            wait_longer(is_decided)
        gave_up = f"{_NO} {member}"
        result = self.set_once(key, gave_up)
        if result == gave_up.encode() and not is_moot():
            return Vote(False, frozenset(range(size)).difference(self.members(name)))
        return Vote(result == _YES.encode())

    def _get_soon(self, name: str) -> bytes | None:
        """Poll briefly on the connection's own thread. On busy cores, each switch costs time."""
        key = self._key(name)

        def get(store: Store) -> bytes | None:
            return store.get(key) if poll(lambda: store.check([key]), 0.05, 0.001) else None

        return self._request(get)


def _is_number(text: bytes) -> bool:
    return text.isdigit() and len(text) < 19
