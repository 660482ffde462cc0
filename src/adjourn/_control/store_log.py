"""The store keys through which the ranks of one generation, or the launchers of one attempt, talk.

    verdict            the first cause, or success; set once
    log/N              events in one order; each listener blocks on the next
    length             no more than the length of the log
    answers/N          snapshots that answer the probe in log/N
    departed, stopped  snapshots of ranks that have left, and of those that the verdict stopped

A list is a key that is appended to, with a counter beside it. Values are JSON.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import timedelta

from torch.distributed import DistStoreError, HashStore, PrefixStore, Store

from adjourn._model import codec, event
from adjourn._model.event import Event
from adjourn._model.snapshot import FINISHED, UNKNOWN, Snapshot
from adjourn._os.threads import poll
from adjourn._torch import stores

_LONGEST_WAIT = timedelta(days=20)  # the store counts milliseconds in 32 bits
_MAX_LIST_BYTES = 1 << 27
_EXITED = "adjourn/exited"


def _event(data: bytes) -> Event:
    return codec.decode(Event, data) or Event("unreadable")


class Board:
    def __init__(self, store: Store, name: str, size: int, generation: int = -1) -> None:
        self._root = store
        self._prefix = f"adjourn/{name}"
        self.store = PrefixStore(self._prefix, store)
        self.spare_connections: list[Store] = []
        self.size = size
        self.generation = generation

    @classmethod
    def of_generation(cls, store: Store, generation: int, size: int) -> "Board":
        """On a launcher's store, where generations are simply counted."""
        return cls(store, str(generation), size, generation)

    def close(self) -> None:
        """Drop the connection now, and not whenever the collector finds whoever holds us."""
        self.store = self._root = HashStore()
        self.spare_connections = []

    def settle(self, key: str, value: str) -> bytes:
        """Set a key unless it is set already, and give what it holds."""
        return self.store.compare_set(key, "", value)

    def peek(self, key: str) -> bytes | None:
        return self.store.get(key) if self.store.check([key]) else None

    def count(self, key: str) -> int:
        return self.store.add(f"{key}/count", 0)

    def enlist(self, key: str, lines: Iterable[str]) -> int:
        """Add to a list, and give its new length."""
        lines = list(lines)
        self.store.append(key, "".join(f"{line}\n" for line in lines))
        return self.store.add(f"{key}/count", len(lines))

    def listed(self, key: str) -> list[bytes]:
        return (self.peek(key) or b"")[:_MAX_LIST_BYTES].splitlines()

    def numbers(self, key: str) -> list[int]:
        return [int(line) for line in self.listed(key) if line.isdigit() and len(line) < 19]

    def snapshots(self, key: str) -> dict[int, Snapshot]:
        decoded = (codec.decode(Snapshot, line) for line in self.listed(key))
        return {s.rank: s for s in decoded if s is not None and 0 <= s.rank < self.size}

    def post(
        self,
        entry: Event,
        start: int | None = None,
        unless: Callable[[Event], object] | None = None,
    ) -> int | None:
        """Append to the log and give the slot, or None if `unless` likes an entry after `start`."""
        text = codec.encode(entry)
        slot = self.store.add("length", 0) if start is None else start
        while (found := self.settle(f"log/{slot}", text)) != text.encode():
            if unless and unless(_event(found)):
                return None
            slot += 1
        self.store.set("length", str(slot + 1))
        return slot

    def follow(self) -> Iterator[tuple[int, Event]]:
        """Every event from the first, over a connection of its own. Raises if the store dies."""
        spares, slot = self.spare_connections, 0
        store = spares.pop() if spares else stores.another(self._root)
        while True:
            key = f"{self._prefix}/log/{slot}"
            try:
                store.wait([key], _LONGEST_WAIT)
                found = store.get(key)
            except DistStoreError:
                continue
            except RuntimeError:
                # Firewalls drop idle connections. That is no reason to end a job.
                if not stores.is_reachable(store):
                    raise
                store = stores.another(self._root)
                continue
            try:
                yield slot, _event(found)
            except GeneratorExit:
                spares.append(store)
                raise
            slot += 1

    def verdict(self) -> Event | None:
        found = self.peek("verdict")
        return _event(found) if found else None

    def decide(self, verdict: Event, start: int | None = None) -> Event:
        """Propose a verdict, and give the one that came first."""
        first = codec.decode(Event, self.settle("verdict", codec.encode(verdict))) or verdict
        # Losers post too, in case the winner died between the two steps.
        self.post(first, start, unless=lambda other: other.type == event.VERDICT)
        return first

    def departed(self) -> dict[int, Snapshot]:
        """Those who have left, in order, with the processes that exited without a word."""
        found = self.snapshots("departed")
        if self.generation >= 0 and self._root.check([_EXITED]):
            for line in self._root.get(_EXITED)[:_MAX_LIST_BYTES].splitlines():
                snapshot = codec.decode(Snapshot, line)
                if snapshot and 0 <= snapshot.rank < self.size:
                    # Here `known_until` counts generations. If it joined ours, we know nothing.
                    known = UNKNOWN if snapshot.known_until > self.generation else 0
                    snapshot = replace(snapshot, known_from=known, known_until=known)
                    found.setdefault(snapshot.rank, snapshot)
        return found

    def gather(
        self, slot: int, seconds: float, is_moot: Callable[[], bool] = bool
    ) -> dict[int, Snapshot]:
        """The answers to a probe, once all are in, the time is up or they no longer matter."""
        key = f"answers/{slot}"
        found: dict[int, Snapshot] = {}
        total = -1

        def complete() -> bool:
            nonlocal found, total
            before, total = total, self.count(key) + self.count("departed")
            if total >= self.size and total != before:
                found = read()
            return len(found) == self.size

        def read() -> dict[int, Snapshot]:
            answers, gone = self.snapshots(key), self.departed()
            return gone | {rank: answer for rank, answer in answers.items() if rank not in gone}

        if not poll(lambda: complete() or is_moot(), seconds):
            found = read()
        for spent in key, f"{key}/count":
            self.store.delete_key(spent)
        return found


def next_generation(store: Store, rank: int) -> int:
    """Counted in the store, because one rank may be several programs that run in turn."""
    return store.add(f"adjourn/opened/{rank}", 1) - 1


def announce_exit(store: Store, size: int, rank: int, host: str, pid: int, orderly: bool) -> None:
    """For the launcher: a rank has exited with status 0, and others may be waiting for it."""
    opened = store.add(f"adjourn/opened/{rank}", 0)
    record = Snapshot(rank, FINISHED, host, pid, known_until=opened)
    store.append(_EXITED, codec.encode(record) + "\n")
    for generation in range(opened if orderly else max(opened - 1, 0), opened + 1):
        board = Board.of_generation(store, generation, size)
        if board.verdict() is None:
            board.post(Event(event.NUDGE, number=rank))
