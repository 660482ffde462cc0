"""Takes snapshots at commits, at the same steps on all ranks and without any collective.

Rank 0 chooses each step a little ahead, and puts that *plan* into every node's memory. A rank that
cannot take its part, because it is late or its state is not finite, declares the snapshot *void*.
The others then overwrite that one next, and so spare the last that is whole.

Each rank runs this inside `commit()`. Plans and voids go to the other nodes on a thread.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

from adjourn._keep import catalog
from adjourn._keep.budget import Budget
from adjourn._keep.catalog import COMMIT, PLAN, VOID, Header, Refused
from adjourn._keep.context import KeepGroup, RankContext
from adjourn._keep.slots import Memory
from adjourn._keep.tensors import ModelTensors, NotFinite
from adjourn._keep.writer import Writer
from adjourn._model import codec
from adjourn._os import debug, threads

# The first write comes early, to show that the folder works and to serve a job that restarts often.
FIRST_FOLDER_SECONDS, FOLDER_SECONDS = 60.0, 600.0
# Some rank may be ahead of rank 0, so a plan leads by a tenth of the steps since the last snapshot.
_LEAD_SHARE = 10
_ANNOUNCE_SECONDS = 2.0
_PEERS_COMPARED = 2


@dataclass(frozen=True)
class SnapshotPlan:
    """Rank 0's decision on the next snapshot: its step, and how it is to be taken."""

    step: int
    is_for_folder: bool = False
    is_sharded: bool = False


class Divergence:
    """Lets rank 0 see, from other ranks' notes, that their parameters differ from its own."""

    def __init__(self, memory: Memory, peers: KeepGroup, from_step: int) -> None:
        def is_here(rank: int) -> bool:
            mirror = peers.mirrors[rank] if peers.mirrors else rank
            return peers.leader in (peers.leaders[rank], peers.leaders[mirror])

        near = [rank for rank in range(1, peers.size) if is_here(rank)]
        self._groups = [memory.group(COMMIT, rank) for rank in near[-_PEERS_COMPARED:]]
        self._from_step = from_step
        self._own: dict[int, float] = {}  # the last two fingerprints, by step

    def is_seen(self, own: Header) -> bool:
        """Whether another rank's fingerprint differs from ours at the same step."""
        if own.checked_at >= self._from_step and own.checked_at not in self._own:
            self._own = dict([*self._own.items(), (own.checked_at, own.fingerprint)][-2:])
        theirs = filter(None, (slot.entry() for group in self._groups for slot in group))
        return any(
            not catalog.fingerprints_agree([self._own[each.checked_at], each.fingerprint])
            for each in theirs
            if each.run == own.run and each.checked_at in self._own
        )


class Snapshots:
    """Plans and takes this rank's snapshots, and asks for some to be written to the folder."""

    def __init__(
        self,
        memory: Memory,
        peers: KeepGroup,
        writer: Writer,
        tensors: ModelTensors,
        job: RankContext,
        step: int,
        every: int | None,
        write_folder: Callable[[], None] | None,
    ) -> None:
        self._memory, self._peers, self._writer = memory, peers, writer
        self._tensors, self._job = tensors, job
        self._every, self._write_folder = every, write_folder
        self._divergence: Divergence | None = None
        self._plan: SnapshotPlan | None = None
        self._planned = self._last = step  # the steps of the newest plan and snapshot
        self._waited = 0.0  # seconds spent waiting for the mirror since the last snapshot
        sizes = [each["bytes"] for each in peers.facts]
        self._to_slowest = max(sizes) / max(sizes[0], 1)  # only rank 0's time is known
        self._bytes = max(sizes)
        self._budget = Budget(self._bytes, now := time.monotonic())
        self._folder_at = now + FIRST_FOLDER_SECONDS

    def watch_for_divergence(self, from_step: int) -> None:
        """Has rank 0 compare fingerprints from that step on. If they differ, all keep shards."""
        if self._peers.rank == 0 and self._peers.size > 1:
            self._divergence = Divergence(self._memory, self._peers, from_step)

    def before_note(self) -> None:
        """Waits until the mirror has the last shard, if the script has passed `every=`.

        A lost node must then never cost more than that many steps.
        """
        if self._every:
            self._writer.wait_for_mirror()

    def on_commit(self, header: Header, note: bytes) -> None:
        """Makes or reads the next plan, and takes a snapshot if one is due at this step.

        `note` is empty if this rank has no state to keep at this step.
        """
        if self._plan is None:
            self._plan = self._make_plan(header) if header.rank == 0 else self._read_plan(header)
        plan, step = self._plan, header.step
        if plan and plan.is_sharded:
            self._writer.is_sharded = True
        if plan and plan.step <= step:
            self._plan = None
        if plan and plan.step < step and not self._every:
            self._declare_void(header._replace(step=plan.step))
        is_planned = plan is not None and plan.step == step
        if is_planned or (self._every and step % self._every == 0):
            self._take(header, note, is_planned and plan is not None and plan.is_for_folder)
        elif plan and plan.step == step + 1:
            # The next commit overwrites the snapshot before the last, so the last must be mirrored.
            began = time.monotonic()
            self._writer.wait_for_mirror()
            self._waited += time.monotonic() - began

    def _read_plan(self, header: Header) -> SnapshotPlan | None:
        """Returns a plan that rank 0 has announced since the last one, if there is one."""
        for entry in self._memory.held(PLAN, 0):
            if entry.run == header.run and entry.step > self._planned:
                self._planned = entry.step
                return codec.decode(SnapshotPlan, self._memory.read(entry))
        return None

    def _make_plan(self, header: Header) -> SnapshotPlan | None:
        """Plans and announces the next snapshot, if it is time for one. Only rank 0 calls this."""
        now, peers = time.monotonic(), self._peers
        has_diverged = bool(self._divergence and self._divergence.is_seen(header))
        is_for_folder = bool(self._write_folder) and now >= self._folder_at
        if not (is_for_folder if self._every else has_diverged or self._budget.allows(now)):
            return None
        # A partial snapshot would never be whole in the folder, and so never be removed.
        last = header.label._replace(step=self._last)
        is_for_folder &= all(each.label != last for each in self._memory.held(VOID, 0))
        step = header.step
        if peers.size > 1:
            step += (2 if peers.mirrors else 1) + (step - self._last) // _LEAD_SHARE
        step += -step % (self._every or 1)
        if is_for_folder:
            self._folder_at = now + FOLDER_SECONDS
        if has_diverged:
            self._divergence = None
        plan = SnapshotPlan(step, is_for_folder, has_diverged or self._writer.is_sharded)
        self._announce(header._replace(kind=PLAN, step=step), codec.encode(plan).encode())
        return plan

    def _take(self, header: Header, note: bytes, is_for_folder: bool) -> None:
        """Takes this rank's part of a snapshot or declares it void, and charges the budget."""
        writer, began = self._writer, time.monotonic()
        self._last = header.step
        if not (note and self._copy(header, note, is_for_folder)):
            self._declare_void(header)
        elif is_for_folder and self._write_folder:
            self._write_folder()
        if self._every == 1:  # a peer's next commit overwrites the snapshot before this one
            writer.wait_for_mirror()
        now = time.monotonic()
        self._budget.charge((now - began) * self._to_slowest + self._waited, now)
        self._waited = 0.0
        if is_for_folder and not self._tensors.devices:
            self._budget.charge_write(self._bytes)

    def _copy(self, header: Header, note: bytes, is_for_folder: bool) -> bool:
        """Writes the copy and its pinned note. Warns and returns False if the copy is refused."""
        writer = self._writer
        writer.wait_for_mirror()
        if header.size > 1 and header.checked_at != header.step and not writer.is_sharded:
            header = header._replace(
                checked_at=header.step, fingerprint=self._tensors.fingerprint()
            )
        header = header._replace(is_held=is_for_folder and not writer.is_writing_folder())
        try:
            writer.snapshot(header)
        except NotFinite as reason:
            self._job.warn(f"{reason}. A restart would go back to the last finite state.")
            return False
        except (Refused, OSError) as reason:
            if getattr(reason, "errno", 0) is None:  # from the script's signal handler
                raise
            debug.log("no snapshot of step %s: %s", header.step, reason)
            self._job.warn(f"a snapshot is left out, since {reason}", key="no snapshot")
            return False
        writer.pin(header, note)
        return True

    def _declare_void(self, header: Header) -> None:
        entry = header._replace(kind=VOID, rank=0)
        if not self._memory.find(entry) and (sending := self._announce(entry, b"")):
            sending.wait(_ANNOUNCE_SECONDS)

    def _announce(self, entry: Header, data: bytes) -> threads.Task[None] | None:
        """Puts a record into this memory at once, and into the others in the background."""
        entry = self._memory.put(entry, data)
        if self._peers.mirrors is None:
            return None
        send = functools.partial(self._send, entry, data)
        return threads.background(send, threads.warn("keep()", "a snapshot may be missing"), True)

    def _send(self, entry: Header, data: bytes) -> None:
        """Sends a record to all other memories. A plan that has missed one is declared void."""
        has_missed_one = False
        for leader in sorted(set(self._peers.leaders) - {self._peers.leader}):
            try:
                with self._peers.connect(leader, self._job.has_failed) as client:
                    client.put_record(entry, data)
            except (OSError, Refused) as error:
                debug.log("rank %s has not got %s: %s", leader, entry, error)
                has_missed_one = True
        if has_missed_one and entry.kind == PLAN and not self._job.is_stopping():
            self._declare_void(entry)
