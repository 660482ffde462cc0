"""Takes snapshots at commits, at the same steps on all ranks and without any collective.

Rank 0 chooses each step a little ahead, and puts that *plan* into every node's memory. A rank that
cannot take its part, because it is late or its state is not finite, declares the snapshot *void*.
The others then overwrite that one next, and so spare the last that is whole.

Each rank runs this inside `commit()`. Plans and voids go to the other nodes on a thread. A copy
from a device is made on a thread too, while the next forward and backward run.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from adjourn._keep import catalog
from adjourn._keep.budget import OVERLAPPED, Budget
from adjourn._keep.capture import NotFinite, Overtaken
from adjourn._keep.catalog import COMMIT, PLAN, VOID, Header, Refused
from adjourn._keep.context import KeepGroup, RankContext
from adjourn._keep.forecast import Forecast
from adjourn._keep.host_memory import HostMemory
from adjourn._keep.slots import Memory
from adjourn._keep.teamwork import Progress
from adjourn._keep.tensors import ModelTensors
from adjourn._keep.writer import Captured, Writer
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
    is_apart: bool = False  # each rank keeps its own tensors


def bytes_for_each(peers: KeepGroup, is_on_device: bool) -> int:
    """Returns the most that one rank copies in a snapshot. Ranks on CPUs share the same cores."""
    team = len(peers.placement.team(peers.rank)) if is_on_device else 1
    return max(map(sum, peers.sizes)) // team


class Divergence:
    """Lets rank 0 see, from its replicas' notes, that their parameters differ from its own."""

    def __init__(self, memory: Memory, peers: KeepGroup, from_step: int) -> None:
        def is_here(rank: int) -> bool:
            mirror = peers.mirrors[rank] if peers.mirrors else rank
            return peers.leader in (peers.leaders[rank], peers.leaders[mirror])

        self._of_shards = peers.placement.is_sharded
        others = peers.placement.replicas(0)[1:]
        near = others[:1] if self._of_shards else [rank for rank in others if is_here(rank)]
        self._groups = [memory.group(COMMIT, rank) for rank in near[-_PEERS_COMPARED:]]
        self._from_step = from_step
        self._own: dict[int, float] = {}  # the last two fingerprints, by step

    def _fingerprint(self, entry: Header) -> float:
        return entry.shard_fingerprint if self._of_shards else entry.fingerprint

    def is_seen(self, own: Header) -> bool:
        """Whether another rank's fingerprint differs from ours at the same step."""
        if own.checked_at >= self._from_step and own.checked_at not in self._own:
            self._own = dict([*self._own.items(), (own.checked_at, self._fingerprint(own))][-2:])
        theirs = filter(None, (slot.entry() for group in self._groups for slot in group))
        return any(
            not catalog.fingerprints_agree([self._own[each.checked_at], self._fingerprint(each)])
            for each in theirs
            if each.run == own.run and each.checked_at in self._own
        )


class Commit(NamedTuple):
    """What a snapshot needs of the commit at which it is taken."""

    pack_note: Callable[[], bytes]
    confirm: Callable[[], None]  # waits for any collective in the update, and raises if it failed
    may_overlap: bool  # the next update will be seen, and so can wait for the snapshot


class _Ended(Exception):
    """Stops a snapshot that is under way when the state ends."""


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
        self._waited = 0.0  # seconds for which the steps have waited, and that are not yet charged
        sizes = [sum(each) for each in peers.sizes]
        self._to_slowest = max(sizes) / max(sizes[0], 1)  # only rank 0's time is known
        self._bytes = bytes_for_each(peers, bool(tensors.devices))
        self._budget = Budget(self._bytes, now := time.monotonic())
        self._folder_at = now + FIRST_FOLDER_SECONDS
        self.forecast: Forecast | None = None
        self._host_memory = HostMemory(memory, peers, writer, job)
        self._copying: threads.Task[float] | None = None  # a snapshot that overlaps the step
        self._taken_at: float | None = None  # the time of the last snapshot
        self._network_free_at = 0.0
        self._progress: Progress = threads.never
        self._is_new, self._is_closed, self._may_overlap = True, False, True

    def watch_for_divergence(self, from_step: int) -> None:
        """Has rank 0 compare fingerprints from that step on. If they differ, all keep shards."""
        if self._peers.rank == 0 and self._peers.size > 1:
            self._divergence = Divergence(self._memory, self._peers, from_step)

    def on_commit(self, header: Header, commit: Commit | None) -> None:
        """Makes or reads the next plan, and takes a snapshot if one is due at this step.

        `commit` is None if this rank has no state to keep at this step.
        """
        self.settle()
        if self._taken_at is None and self._host_memory.has_pages():
            self._budget.expect_pages(self._bytes * (OVERLAPPED if self._tensors.devices else 1))
        if self.forecast:
            self.forecast.on_commit(self._writer.is_writing_folder)
        if self._plan is None:
            self._plan = self._make_plan(header) if header.rank == 0 else self._read_plan(header)
        plan, step, every = self._plan, header.step, self._every
        if plan and plan.is_apart:
            self._writer.keep_apart()
        if plan and plan.step <= step:
            self._plan = None
        if plan and plan.step < step and not every:
            self._declare_void(header._replace(step=plan.step))
        is_planned = plan is not None and plan.step == step
        if is_planned or (every and step % every == 0):
            self._take(header, commit, is_planned and plan is not None and plan.is_for_folder)
        elif (plan and plan.step == step + 1) or (every and (step + 1) % every == 0):
            # The next commit overwrites the snapshot before the last, so the last must be mirrored.
            began = time.monotonic()
            self._writer.wait_for_mirror()
            self._waited += time.monotonic() - began
        if commit and self._is_new:
            self._is_new = False
            self._host_memory.prepare(self._tensors.expected_bytes())
            if self.forecast:
                on_error = threads.warn("keep()'s trial write", "a slow folder may go unnoticed")
                threads.background(self.forecast.try_folder, on_error, or_inline=True)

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
        has_diverged = bool(
            self._divergence and self._divergence.is_seen(self._writer.stamped(header))
        )
        is_for_folder = bool(self._write_folder) and now >= self._folder_at
        if not (has_diverged or (is_for_folder if self._every else self._is_affordable(now))):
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
        plan = SnapshotPlan(step, is_for_folder, has_diverged or self._writer.placement.is_apart)
        self._announce(header._replace(kind=PLAN, step=step), codec.encode(plan).encode())
        return plan

    def _is_affordable(self, now: float) -> bool:
        """Whether the budget allows a snapshot, and the network has rested as long as it has sent.

        No step then waits for a second copy, unless some node's link is much slower than ours.
        """
        second_copy = self._writer.second_copy
        if second_copy and second_copy.is_sending_shard:
            self._network_free_at = now + (now - (self._taken_at or now))
            return False
        return self._budget.allows(now) and now > self._network_free_at

    def _take(self, header: Header, commit: Commit | None, is_for_folder: bool) -> None:
        """Takes this rank's part of a snapshot or declares it void. On a device it only begins."""
        writer, began = self._writer, time.monotonic()
        self._last, self._taken_at = header.step, began
        if commit is None:
            self._declare_void(header)
            return self._charge(time.monotonic() - began)
        commit.confirm()
        writer.wait_for_mirror()
        if header.size > 1 and not writer.placement.is_apart:
            writer.take_fingerprints(header.step)
        header = header._replace(
            is_held=is_for_folder and not writer.is_writing_folder(header.label)
        )
        # With `every=1`, a peer's next commit overwrites the snapshot before this one.
        must_be_whole = self._every == 1 and writer.placement.is_sharded
        captured = writer.capture(commit.may_overlap and self._may_overlap and not must_be_whole)

        def finish() -> float:
            started = time.monotonic()
            if not self._copy(header, commit, captured):
                self._declare_void(header)
            elif is_for_folder and self._write_folder:
                writer.queue.add(self._write_folder)
            if self.forecast:
                self.forecast.on_snapshot(time.monotonic() - started, header.is_held)
            return time.monotonic() - started

        if captured and captured.capture.overlaps:
            self._copying = threads.Task(captured.capture.reading()(finish), or_inline=True)
            self._waited += (time.monotonic() - began) * self._to_slowest
        else:
            finish()
            if must_be_whole:
                writer.wait_for_mirror()
            self._charge(time.monotonic() - began)
        if is_for_folder and not self._tensors.devices:
            self._budget.charge_write(max(each.copy for each in self._peers.sizes))

    def _charge(self, seconds: float) -> None:
        """Books a snapshot that is over, and prepares for the next."""
        self._budget.charge(seconds * self._to_slowest + self._waited, time.monotonic())
        self._waited = 0.0
        self._host_memory.prepare(self._writer.last_bytes)

    @property
    def is_copying(self) -> bool:
        return self._copying is not None

    def settle(self, progress: Progress = threads.never) -> None:
        """Waits until a snapshot that overlaps the step is over. Call it before an update."""
        if task := self._copying:
            began, self._progress = time.monotonic(), progress
            task.wait(None)
            self._copying, self._progress = None, threads.never
            self._waited += time.monotonic() - began
            self._charge(OVERLAPPED * task.result(0))

    def _show_progress(self) -> None:
        if self._is_closed:
            raise _Ended
        self._progress()

    def _copy(self, header: Header, commit: Commit, captured: Captured | None) -> bool:
        """Writes the copy and its pinned note. Warns and returns False if the copy is refused."""
        try:
            self._writer.snapshot(header, captured, self._show_progress)
        except Overtaken as reason:
            debug.log("snapshots no longer overlap the steps, since %s", reason)
            self._may_overlap = False
            return False
        except NotFinite as reason:
            self._job.warn(f"{reason}. A restart would go back to the last finite state.")
            return False
        except (Refused, OSError) as reason:
            if getattr(reason, "errno", 0) is None:  # from the script's signal handler
                raise
            debug.log("no snapshot of step %s: %s", header.step, reason)
            self._job.warn(f"a snapshot is left out, since {reason}", key="no snapshot")
            return False
        self._writer.pin(header, commit.pack_note)
        return True

    def close(self, seconds: float) -> None:
        """Stops the threads, and waits up to `seconds` for each to leave torch and the slots."""
        self._is_closed = True
        self._host_memory.close(seconds)
        if self._copying:
            self._copying.wait(seconds)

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
