"""Keeps a second copy of one rank's notes and shards on other nodes, and says when there is none.

The rank's training thread calls all of this. It waits only briefly for a connection: one that is
broken is made again in the background, and the newest notes and shard are then sent again.
"""

import functools
import time
from collections.abc import Callable

from adjourn._keep import mirror
from adjourn._keep.catalog import PINNED, Header, Refused
from adjourn._keep.context import KeepGroup
from adjourn._keep.slots import Slot
from adjourn._os import debug, threads
from adjourn._os.errors import is_from_signal_handler, reason_of

_FIRST_TRY_SECONDS, _RETRY_SECONDS = 1.0, 1.0
_QUIET_SECONDS = 2.0  # a peer that has finished or failed is no news, and we soon end too
_PINS_RESENT = 2

Connect = Callable[[], mirror.Client]


class _Link:
    """One kind of traffic to one rank."""

    def __init__(self, connect: Connect, rank: int) -> None:
        self._connect, self.rank = connect, rank
        self.problem, self.broken_at, self._retry_at = "", 0.0, 0.0

    def _note_break(self, error: Exception) -> None:
        if is_from_signal_handler(error):
            raise error
        debug.log("no second copy with rank %s: %s", self.rank, error)
        self.broken_at = self.broken_at if self.problem else time.monotonic()
        self.problem = reason_of(error)
        self._retry_at = time.monotonic() + _RETRY_SECONDS


class _NoteLink(_Link):
    def __init__(self, connect: Connect, rank: int) -> None:
        super().__init__(connect, rank)
        self._client: mirror.Client | None = None
        self._connecting: threads.Task[mirror.Client] | None = None
        self._newest: dict[str, list[tuple[Header, bytes]]] = {}  # by kind

    def put(self, entry: Header, data: bytes) -> None:
        earlier = self._newest.get(entry.kind, []) if entry.kind == PINNED else []
        self._newest[entry.kind] = [*earlier, (entry, data)][-_PINS_RESENT:]
        if self._client:
            try:
                return self._client.put_note(entry, data)
            except (OSError, Refused) as error:
                self._client = None
                if is_from_signal_handler(error):
                    raise
        self.mend()

    def mend(self) -> None:
        if self._client or time.monotonic() < self._retry_at:
            return
        self._connecting = self._connecting or threads.Task(self._connect, or_inline=True)
        if not self._connecting.wait(0 if self.problem else _FIRST_TRY_SECONDS):
            return self._note_break(TimeoutError("it does not answer"))
        connecting, self._connecting = self._connecting, None
        try:
            client = connecting.result(0)
            for note in (each for some in self._newest.values() for each in some):
                client.put_note(*note)
        except (OSError, Refused) as error:
            return self._note_break(error)
        self._client, self.problem = client, ""

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = self._connecting = None


class _ShardLink(_Link):
    """Each shard gets a connection of its own, so that none is idle between snapshots."""

    def __init__(self, connect: Connect, rank: int) -> None:
        super().__init__(connect, rank)
        self._unsent: Slot | None = None
        self._sending: threads.Task[None] | None = None

    def put(self, slot: Slot) -> None:
        self._unsent, self._sending, self._retry_at = slot, None, 0.0
        self.mend()

    def _send(self, slot: Slot) -> None:
        with self._connect() as client:
            client.put_shard(slot)

    def mend(self, waits: bool = False) -> None:
        """It never waits for a link that is known to be broken."""
        if self._unsent and not self._sending and time.monotonic() >= self._retry_at:
            self._sending = threads.Task(functools.partial(self._send, self._unsent), True)
        if self._sending and self._sending.wait(None if waits and not self.problem else 0):
            sending, self._sending = self._sending, None
            try:
                sending.result(0)
                self._unsent, self.problem = None, ""
            except (OSError, Refused) as error:
                self._note_break(error)


class SecondCopy:
    def __init__(
        self, peers: KeepGroup, is_moot: Callable[[], bool], on_change: Callable[[str], None]
    ) -> None:
        """`on_change` gets why there is no second copy, and an empty text once there is again."""
        assert peers.mirrors
        self._is_moot, self._on_change, self._is_missing = is_moot, on_change, False
        first = peers.mirrors[peers.rank]
        # Notes go to two other nodes, since a second may be lost before the first is replaced.
        ranks = [r for r in (first, peers.mirrors[first]) if peers.leaders[r] != peers.leader]
        self._notes = [_NoteLink(functools.partial(peers.connect, r, is_moot), r) for r in ranks]
        self._shards = _ShardLink(functools.partial(peers.connect, first, is_moot), first)
        self.put_shard = self._shards.put
        for link in self._notes:
            link.mend()

    def put_note(self, entry: Header, data: bytes) -> None:
        for link in self._notes:
            link.put(entry, data)

    def wait_for_shard(self) -> None:
        self._shards.mend(waits=True)

    def look(self) -> None:
        """Call this at each commit."""
        self._shards.mend()
        broken: list[_Link] = [self._shards] if self._shards.problem else []
        if all(link.problem for link in self._notes):
            broken += self._notes
        lasting = [each for each in broken if time.monotonic() > each.broken_at + _QUIET_SECONDS]
        if lasting and not (self._is_missing or self._is_moot()):
            self._is_missing = True
            self._on_change(f"rank {lasting[0].rank} does not take it ({lasting[0].problem})")
        elif self._is_missing and not broken:
            self._is_missing = False
            self._on_change("")

    def close(self) -> None:
        for link in self._notes:
            link.close()
