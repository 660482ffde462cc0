"""The store keys through which the ranks of one generation, or the launchers of one attempt, talk.

    outcome     the first cause, or success; set once
    failure     behind wrappers, the first error that has ended a program; set once
    log/N       entries in one order; each reader blocks on the next
    length      no more than the length of the log
    answers/N   snapshots that answer the probe in log/N
    finished    snapshots of the ranks that will issue no more collectives
    stopped     snapshots of the ranks that the outcome has stopped
    cleaning    a count that rises while some rank's own clean-up runs

Values are JSON.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from adjourn._control.store_client import StoreClient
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
from adjourn._os.threads import never, poll

CLEANING_UP = "cleaning"
_EXITED = "exited"  # of all generations: the ranks that the launchers have seen exit with status 0


def _entry(data: bytes) -> Message | None:
    return codec.decode_message(GroupEntry | LauncherEntry, data)


class StoreLog:
    def __init__(
        self, root: StoreClient, name: str, size: int, generation: int = NO_GENERATION
    ) -> None:
        self._root = root
        self.store = root.within(name)
        self.size = size
        self.generation = generation
        self.trusts_exits = True  # the group's members are known to be the job's ranks
        self.cursor = 0  # the first slot that `follow` has not given yet

    @classmethod
    def of_generation(cls, root: StoreClient, generation: int, size: int) -> "StoreLog":
        """On a launcher's store, where generations are simply counted."""
        return cls(root, str(generation), size, generation)

    def with_timeout(self, seconds: float) -> "StoreLog":
        view = copy.copy(self)
        view._root, view.store = self._root.with_timeout(seconds), self.store.with_timeout(seconds)
        return view

    def post(
        self,
        entry: Message,
        start: int | None = None,
        unless: Callable[[Message | None], bool] | None = None,
    ) -> int | None:
        """Append an entry and give its slot, or None if `unless` holds for one after `start`."""
        text = codec.encode_message(entry)
        slot = _number(self.store.get("length")) if start is None else start
        while (found := self.store.set_once(f"log/{slot}", text)) != text.encode():
            if unless and unless(_entry(found)):
                return None
            slot += 1
        self.store.set({"length": str(slot + 1)})
        return slot

    def follow(self) -> Iterator[tuple[int, Message | None]]:
        """Every entry, with its slot. One that cannot be read is None."""
        while True:
            slot = self.cursor
            entry = _entry(self.store.wait_for(f"log/{slot}"))
            self.cursor = slot + 1
            yield slot, entry

    def outcome(self) -> Outcome | None:
        return codec.decode(Outcome, self.store.get("outcome") or b"")

    def decide(self, outcome: Outcome, start: int | None = None) -> Outcome:
        """Propose an outcome, and give the one that came first."""
        stored = self.store.set_once("outcome", codec.encode(outcome))
        first = codec.decode(Outcome, stored) or outcome
        # Losers post too, in case the winner died between the two steps.
        self.post(first, start, unless=lambda other: isinstance(other, Outcome))
        return first

    def first_failure(self, own: Cause | None = None) -> Cause | None:
        """Unlike an outcome it stops no rank, since the program's wrapper may get over it."""
        store = self.store
        found = store.set_once("failure", codec.encode(own)) if own else store.get("failure")
        return codec.decode(Cause, found or b"")

    def wait_while_peers_clean_up(self, is_over: Callable[[], object]) -> None:
        seen = 0
        while (count := self.store.count(CLEANING_UP)) != seen and not poll(is_over, 10.0):
            seen = count

    def add_snapshots(self, name: str, snapshots: Iterable[RankStatus]) -> None:
        self.store.join(name, {snapshot.rank: codec.encode(snapshot) for snapshot in snapshots})

    def snapshots(self, name: str) -> dict[int, RankStatus]:
        return self._decoded(self.store.members(name))

    def _decoded(self, members: dict[int, bytes]) -> dict[int, RankStatus]:
        decoded = (codec.decode(RankStatus, line) for line in members.values())
        return {s.rank: s for s in decoded if s is not None and 0 <= s.rank < self.size}

    def finished(self, with_all_exits: bool = False) -> dict[int, RankStatus]:
        """The ranks that have finished, in order, and those that exited without saying so."""
        found = self.snapshots("finished")
        if self.generation != NO_GENERATION and (self.trusts_exits or with_all_exits):
            for rank, snapshot in self._decoded(self._root.members(_EXITED)).items():
                # Here `known_until` counts generations. If it joined ours, we know nothing.
                known = UNKNOWN if snapshot.known_until > self.generation else 0
                found.setdefault(rank, replace(snapshot, known_from=known, known_until=known))
        return found

    def gather(
        self, slot: int, seconds: float, is_moot: Callable[[], bool] = never
    ) -> dict[int, RankStatus]:
        """The answers to a probe, once all are in, the time is up or they no longer matter."""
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
            answers, gone = self.snapshots(name), self.finished()
            return gone | {rank: answer for rank, answer in answers.items() if rank not in gone}

        if not poll(lambda: complete() or is_moot(), seconds):
            found = read()
        self.store.delete_list(name)
        return found


def _number(data: bytes | None) -> int:
    return int(data) if data and data.isdigit() else 0


def next_generation(root: StoreClient, rank: int) -> int:
    """Counted in the store, because one rank may be several programs that run in turn."""
    opened = root.get(f"opened/{rank}") or b""
    generation = _number(opened)
    root.set_once(f"opened/{rank}", str(generation + 1), replacing=opened.decode())
    return generation


def announce_exit(root: StoreClient, size: int, exited: RankStatus, closed_cleanly: bool) -> None:
    """For the launcher: a rank has exited with status 0, and others may be waiting for it."""
    opened = _number(root.get(f"opened/{exited.rank}"))
    record = replace(exited, state=FINISHED, known_until=opened, is_unseen=not closed_cleanly)
    root.join(_EXITED, {exited.rank: codec.encode(record)})
    # Its peers may be opening the next group, or still be in one that it never closed.
    generations = [opened] if closed_cleanly or opened == 0 else [opened - 1, opened]
    for generation in generations:
        log = StoreLog.of_generation(root, generation, size)
        if log.outcome() is None:
            log.post(RankFinished(exited.rank))
