"""Watches the thread that owns a group, to tell whether it waits for other ranks, and for what.

A rank's watchdog calls `seconds_waited` regularly, which reads only the thread's innermost frame,
its CPU clock and some counters. `status` also dumps the flight recorder, and returns the
`RankStatus` that is compared with the other ranks' to find a deadlock.
"""

import contextlib
import inspect
import os
import re
import socket
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from adjourn._model import timeouts
from adjourn._model.rank_status import RUNNING, WAITING, GroupInfo, Op, RankStatus, Transfer
from adjourn._os import clock, frames, internals, source_code, sync, threads
from adjourn._torch import backends, contract, device_queue, devices, flight_recorder, waits, world
from adjourn._torch.device_queue import Counts, DeviceQueue
from adjourn._torch.flight_recorder import GLOO, Entry, Reading
from adjourn._torch.group_tracker import Creation, GroupTracker

_PEER_ARGUMENTS = {"send": ("dst", "group_dst"), "recv": ("src", "group_src")}
_IDLE_SHARE = 0.1  # of the time on a CPU, up to which a thread counts as waiting


def transfer_in_frame(frame: FrameType | None, counts: Counts) -> Transfer | None:
    """Returns the transfer that a frame of torch's `send` or `recv` makes, or None for another."""
    if frame is None or not waits.is_c10d(frame) or frame.f_code.co_name not in _PEER_ARGUMENTS:
        return None
    call, names = frame.f_code.co_name, frame.f_locals
    group, tensor = names.get("group") or world.default(), names.get("tensor")
    name = world.groups().get(group)
    if name is None or not isinstance(tensor, torch.Tensor):
        return None
    global_name, name_in_group = _PEER_ARGUMENTS[call]
    peer, in_group = names[global_name], names.get(name_in_group)
    if peer is None and in_group is not None:
        peer = list(world.members(group))[in_group]
    gloo = world.by_backend([group]).get(backends.GLOO, []) if tensor.is_cpu else []
    return Transfer(
        call,
        name,
        None if peer is None else int(peer),
        int(names["tag"]),
        counts.get((name, False), 0),
        f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}",
        is_blocking=bool(gloo),
        times_out=any(timeouts.is_short(world.timeout_of(g)) for g in gloo),
    )


def transfer_in_entry(entry: Entry) -> Transfer | None:
    """Returns the send or receive that an NCCL entry records, unless it was part of a batch.

    The entry's name has the two ranks, as numbered within the group.
    """
    found = re.search(r"(send|recv) \d+(?:->|<-)(\d+)", entry["profiling_name"])
    for group, name in world.groups().items():
        if found and name == entry["process_group"][0]:
            peer = list(world.members(group))[int(found[2])]
            return Transfer(found[1], name, peer, number=entry["p2p_seq_id"])
    return None


def _without_diagnosis_on_error() -> contextlib.AbstractContextManager[None]:
    return contract.tolerated(contract.RECORDER)


class WaitDetector:
    """Tells what one thread waits for. Make it on that thread, the owner, and ask it from any.

    If `fresh`, the groups that the recorders already know are from earlier inits.
    """

    def __init__(
        self, rank: int, tracker: GroupTracker, fresh: bool, store_port: int | None
    ) -> None:
        contract.check(
            contract.RECORDER, contract.WAITS, contract.TRANSFERS, contract.LOADER_WORKERS
        )
        self.rank, self._store_port = rank, store_port
        self.owner = threads.own_id()
        self._native_id = threads.id_in_proc()
        self._cpu_clock = threads.cpu_clock()
        self._blank = RankStatus(rank, host=socket.gethostname(), pid=os.getpid())
        self._tracker = tracker
        self._earlier: frozenset[str] = frozenset()
        self.queue, self.has_recorder = DeviceQueue(fresh=False), False
        with _without_diagnosis_on_error():
            known = frozenset(flight_recorder.status(GLOO))
            self._earlier, self.queue = known if fresh else frozenset(), DeviceQueue(fresh)
            self.has_recorder = True
        self._lock = sync.RLock()
        self._sampled = self.since = clock.now()
        self._cpu = 0.0
        self._mark: Any = None
        self.counts: Counts = {}  # as of the last `seconds_waited` from another thread
        self._device_behind = False
        self._kind: str | None = None
        self._destroyed: dict[str, int | None] = {}

    def seconds_waited(self) -> float:
        """Returns for how long the owner seems to have waited. Cheap enough for a healthy rank."""
        with self._lock:
            now = clock.now()
            # Not our own frame, which would hold itself, and with it every caller's variables.
            own_call = self.owner == threads.own_id()
            frame = None if own_call else internals.frames_by_thread().get(self.owner)
            if frame is None:
                self._kind, self._device_behind, self.since = None, False, now
                return 0.0
            counts, cpu = device_queue.counts(world.groups()), self._cpu_clock()
            creation = self.creation()
            kind = waits.UNRECORDED if creation else waits.kind(frame)
            mark = frame.f_code, frame.f_lasti, counts, self._tracker.known_until
            # Without counters, only the CPU clock tells a loop of collectives from a single one.
            allowance = _IDLE_SHARE * (now - self._sampled) if counts or creation else 0
            if mark != self._mark or cpu - self._cpu > allowance:
                self.since = now
            self.counts = counts
            self.queue.sample(counts, now)
            self._device_behind = self.queue.seems_stuck
            self._mark, self._kind, self._cpu, self._sampled = mark, kind, cpu, now
            if self._device_behind:
                return now - self.queue.since
            return now - self.since if kind else 0.0

    def creation(self) -> Creation | None:
        """Returns the group that the owner is making just now, if any."""
        return self._tracker.creating.get(self.owner)

    def seems_blocked(self) -> bool:
        self.seconds_waited()
        return self._kind is not None or self._device_behind

    def locate(self, stack: frames.Stack | None = None) -> RankStatus:
        """Returns a status that has only where the owner is, or where `stack` is."""
        return waits.placed(self._blank, stack or frames.of_thread(self.owner))

    def status(self, exact: bool = False, thorough: bool = False) -> RankStatus:
        """Returns where the owner is, and what it waits for.

        A dump of the recorder holds the GIL for some 30 ms, so a running rank skips it unless
        `exact`. `thorough` adds the checks that read the script's frames, and the stacks of
        collectives on a device.
        """
        with _without_diagnosis_on_error():
            return self._status(exact, thorough)
        return self.locate()

    def _status(self, exact: bool, thorough: bool) -> RankStatus:
        with self._lock:
            waited, since = self.seconds_waited(), self.since
            known_until = self._tracker.known_until
            live = world.groups()
            table, counts = self._tracker.table(live), device_queue.counts(live)
            making = {creation.name for creation in list(self._tracker.creating.values())}
            destroyed = table.keys() - live.values() - making
            waiting = self._kind is not None and (waited > 0 or self._kind != waits.ANY)
            reading = Reading()
            if exact or waiting or destroyed != self._destroyed.keys():
                reading = flight_recorder.read(GLOO, self._earlier)
                # Gloo's own count would take this rank's sends and receives for collectives.
                reading.whole |= reading.is_empty and self._kind == waits.UNRECORDED
                self._destroyed = {
                    name: flight_recorder.issued(reading, name, None) for name in destroyed
                }
            status = replace(
                self.locate(),
                last=self._last(reading),
                recent=tuple(flight_recorder.as_op(each, False) for each in reading.recent),
                groups={
                    n: self._membership(n, known, counts, reading) for n, known in table.items()
                },
                known_from=self._tracker.known_from,
                known_until=known_until,
            )
            if waiting:
                status = self._on_host(status, reading, counts)
            if thorough and self._kind == waits.HANDLE and status.state == WAITING:
                status = self._with_handle_checked(status)
            if thorough and flight_recorder.has_hooks():
                status = self._with_barrier_timeout(status)
            if self._device_behind:
                status = self._on_device(status, thorough)
            status = self._without_false_numbers(status, live, counts)
            self.seconds_waited()
            if self.since != since and not self._device_behind:  # it has moved on
                return replace(status, state=RUNNING, ops=(), transfer=None, is_blocked=False)
            return replace(status, waited=waited if status.state == WAITING else 0.0)

    def _membership(self, name: str, known: GroupInfo, counts: Counts, seen: Reading) -> GroupInfo:
        """Returns the group's record, with the numbers of collectives that this rank has issued."""
        if name in self._destroyed:
            return replace(known, issued=self._destroyed[name], destroyed=True)
        if (name, False) in counts:
            known = replace(known, issued=flight_recorder.issued(seen, name, counts[name, False]))
        return known if self.uses_graphs else replace(known, queued=counts.get((name, True)))

    @property
    def uses_graphs(self) -> bool:
        """Whether a CUDA graph was captured. No counter or recorder sees a replay's collectives."""
        return self._tracker.has_captured

    def _without_false_numbers(
        self, status: RankStatus, live: dict[Any, str], counts: Counts
    ) -> RankStatus:
        """Removes the sequence numbers that cannot be compared between ranks."""
        shared = device_queue.sharing_a_counter(live, counts)
        ops = (
            op.unnumbered() if op.group in shared or (op.on_device and self.uses_graphs) else op
            for op in status.ops
        )
        return replace(status, ops=tuple(ops))

    @staticmethod
    def _last(reading: Reading) -> str:
        entry = max(reading.last.values(), key=lambda entry: entry["record_id"], default=None)
        return f"{flight_recorder.operation(entry)} #{entry['collective_seq_id']}" if entry else ""

    def _on_host(self, status: RankStatus, reading: Reading, counts: Counts) -> RankStatus:
        """Adds what the owner waits for on the host, and whether it is certainly blocked there."""
        sequences = {name: count for (name, gpu), count in counts.items() if not gpu}
        sends = flight_recorder.used_point_to_point(reading, sequences)
        newest = reading.newest_by_thread.get(str(self.owner))
        every = self._kind == waits.ANY or (self._kind == waits.HANDLE and not sends)
        ops = [
            flight_recorder.as_op(entry, every or (self._kind == waits.NEWEST and entry is newest))
            for entry in reading.pending
        ]
        if creation := self.creation():
            ops.append(Op(creation.name, 0, "new_group", times_out=creation.times_out))
        is_connecting = world.on_device(world.groups()) and waits.is_ddp_setup(
            frames.of_thread(self.owner)
        )
        if every and not (ops or is_connecting):
            return status
        others = internals.frames_by_thread()
        transfer = transfer_in_frame(others.get(self.owner), counts)
        moves_data = bool(sends or transfer) and backends.GLOO.may_move_data(self._store_port)
        status = replace(status, transfer=transfer, moves_data=moves_data)
        for ident in self.owner, threads.own_id(), *threads.ours.copy():
            others.pop(ident, None)
        unsure = (
            threads.is_runnable(self._native_id)
            or waits.could_issue(others)
            or (reading.lost_pending and not transfer)
            # With a GPU, backward runs on threads of torch's own.
            or (self._kind == waits.ANY and bool(devices.used()))
        )
        call = status.call or ("wait" if self._kind == waits.HANDLE else "")
        return replace(status, state=WAITING, call=call, ops=tuple(ops), is_blocked=not unsure)

    def _with_barrier_timeout(self, status: RankStatus) -> RankStatus:
        """Marks a barrier that may time out soon. No other collective has its own timeout."""
        frame = internals.frames_by_thread().get(self.owner)
        ops = (
            replace(op, times_out=True)
            if op.name == "barrier" and not op.on_device and waits.may_have_short_timeout(frame)
            else op
            for op in status.ops
        )
        return replace(status, ops=tuple(ops))

    def _with_handle_checked(self, status: RankStatus) -> RankStatus:
        """Corrects the status if the `wait()` that the owner is in may not be a collective's."""
        frame = internals.frames_by_thread().get(self.owner)
        things = list(source_code.waited_on(frame)) if frame else []
        if things and all(map(world.is_work, things)):
            return status
        if things and all(map(inspect.ismodule, things)):  # such as `os`
            return replace(status, state=RUNNING, call="", ops=(), is_blocked=False)
        return replace(status, ops=tuple(replace(op, awaited=False) for op in status.ops))

    def _on_device(self, status: RankStatus, stacks: bool) -> RankStatus:
        """Adds the device's unfinished collectives, and where the oldest was issued."""
        reading = self.queue.read(stacks)
        if not (reading and reading.pending):
            return status
        oldest = reading.pending[0]
        if issued_at := flight_recorder.stack(oldest):
            status = waits.placed(status, issued_at)
        # The host may issue more collectives at any time, so the rank does not count as blocked.
        ops = (*status.ops, *flight_recorder.device_ops(reading))
        call = flight_recorder.operation(oldest) or status.call
        last = self._last(reading)
        status = replace(status, transfer=transfer_in_entry(oldest))
        return replace(status, state=WAITING, call=call, last=last, ops=ops, is_blocked=False)

    def history(self) -> list[flight_recorder.Entry]:
        """Returns every collective that the recorders still hold."""
        return [*self.gloo_history(), *self.queue.history()]

    def gloo_history(self) -> list[flight_recorder.Entry]:
        return flight_recorder.history(GLOO, self._earlier)

    def gloo_status(self) -> list[dict[str, int]]:
        found = flight_recorder.status(GLOO).items()
        return [counters for key, counters in found if key not in self._earlier]

    def pending(self) -> list[Op]:
        """Returns gloo's unfinished collectives."""
        with _without_diagnosis_on_error():
            entries = flight_recorder.read(GLOO, self._earlier).pending
            return [flight_recorder.as_op(entry, awaited=True) for entry in entries]
        return []
