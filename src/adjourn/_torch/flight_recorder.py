"""Reads PyTorch's flight recorder, which keeps a ring buffer of recent collectives.

There is one recorder for each kind of backend. It has cheap counters for each group, and entries
that take milliseconds to dump. A rank's watchdog reads both, to tell what the rank waits for.

The recorders outlive a destroyed group, and a later init uses the same group names again. So
callers pass `earlier`, the ids of the groups from earlier inits, whose entries are left out.
"""

import contextlib
import functools
import math
import os
import pickle
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch

from adjourn._model import timeouts
from adjourn._model.rank_status import Op
from adjourn._os import internals, threads
from adjourn._os.frames import Frame, Stack
from adjourn._torch import contract, gpu_context

Entry = dict[str, Any]

GLOO, LEGACY_NCCL = "gloo", "nccl"
HOOKED = "nccl2", "nccl-lazy"  # since torch 2.16, filled by a hook on the group

_BYTES = {"Bool": 1, "Byte": 1, "Char": 1, "Short": 2, "Half": 2, "BFloat16": 2, "Int": 4}
_BYTES |= {"Float": 4, "Long": 8, "Double": 8}
_DEVICE_OPS_KEPT = 8
_RECENT_KEPT = 4
_NAMES = {"all_reduce_barrier": "barrier", "allreduce": "all_reduce", "allgather": "all_gather"}
_SIZE_VARIABLES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"


@dataclass
class Reading:
    """What one recorder holds about the groups of the current init."""

    last: dict[str, Entry] = field(default_factory=dict)  # by group name
    pending: list[Entry] = field(default_factory=list)  # oldest first
    recent: list[Entry] = field(default_factory=list)  # the last few, finished or not
    newest_by_thread: dict[str, Entry] = field(default_factory=dict)
    whole: bool = False  # no entry of the current groups has been overwritten
    is_empty: bool = False  # it has no entries, although no setting has turned it off
    lost_pending: bool = False  # some group has unfinished work that is no longer recorded


def has_hooks() -> bool:
    """Whether hooks on the groups fill the recorders, as they do since torch 2.16.

    An entry then holds its group's timeout, and not that of the call.
    """
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)
    return "backend:" in str(dump.__doc__)  # its signature


@functools.cache
def _dumper(recorder: str) -> Callable[..., bytes] | None:
    """Returns torch's function that dumps that recorder, or None if this build has none."""
    native: Any = torch._C._distributed_c10d
    if recorder == GLOO:
        dump = native._dump_fr_trace
    elif recorder == LEGACY_NCCL:
        dump = getattr(native, "_dump_nccl_trace", None)
    elif has_hooks():
        dump = functools.partial(native._dump_fr_trace, backend=recorder)
    else:
        return None
    if dump and not any(name in os.environ for name in _SIZE_VARIABLES):
        # 2.9 records nothing by default. The size is read once, when a recorder is first touched.
        os.environ[_SIZE_VARIABLES[0]] = "2000"
        try:
            dump(False, False, False)
        finally:
            del os.environ[_SIZE_VARIABLES[0]]
    return dump


def exists(recorder: str) -> bool:
    return _dumper(recorder) is not None


def _dump(recorder: str, entries: bool, stacks: bool = False) -> dict[str, Any]:
    dumper = _dumper(recorder)
    # The pickle is made by torch in this process, and is four times as fast as its JSON.
    return pickle.loads(dumper(entries, stacks, False)) if dumper else {}


def status(recorder: str) -> dict[str, dict[str, int]]:
    """Returns the counters by group id. Unlike entries, they take microseconds and no GPU call."""
    found = _dump(recorder, entries=False).get("pg_status", {})
    return {key: {name: int(n) for name, n in counters.items()} for key, counters in found.items()}


def is_behind(counters: Mapping[str, int]) -> bool:
    """Whether the group seems to have unfinished collectives.

    This is only a hint, since legacy NCCL mixes the numbers of sends with those of collectives.
    """
    return counters["last_enqueued_collective"] != counters["last_completed_collective"]


def knows_starts(counters: Mapping[str, int]) -> bool:
    """Whether the recorder sees kernels start: only legacy NCCL with TORCH_NCCL_ENABLE_TIMING."""
    return counters["last_started_collective"] >= 0


def is_in_collective(counters: Mapping[str, int]) -> bool:
    """Whether the device was in a collective at torch's last check, made every 0.1 s."""
    return counters["last_started_collective"] > counters["last_completed_collective"]


def _without_inductor() -> contextlib.AbstractContextManager[None]:
    """Returns a context that hides `torch._inductor` from this thread.

    A dump with stacks asks for it, and so would import it on our thread.
    """
    reader = threads.own_id()

    def get(original: Callable[[str], Any], name: str) -> Any:
        if threads.own_id() == reader:
            raise AttributeError(name)
        return original(name)

    return contract.wrapped(contract.RECORDER, torch, "__getattr__", get)


def read(recorder: str, earlier: frozenset[str], stacks: bool = False) -> Reading:
    """Dumps and interprets a recorder. With `stacks`, entries tell where they were issued."""
    if recorder == GLOO:
        return interpret(_dump(recorder, True), earlier, on_device=False)
    with gpu_context.beside_capture(), _without_inductor() if stacks else contextlib.nullcontext():
        return interpret(_dump(recorder, True, stacks), earlier, on_device=True)


def history(recorder: str, earlier: frozenset[str]) -> list[Entry]:
    """Returns all entries of the current groups that the recorder still holds."""
    with contextlib.nullcontext() if recorder == GLOO else gpu_context.beside_capture():
        found = _dump(recorder, True).get("entries", [])
    return [entry for entry in found if str(entry["pg_id"]) not in earlier]


def _call(entry: Entry) -> tuple[int, int, int]:
    """Returns a key that the entries of one coalesced call share."""
    return entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]


def _closes_batch(entry: Entry) -> bool:
    """Whether this is the entry that torch adds at the end of a coalesced call."""
    return entry["profiling_name"].endswith("coalesced") and not entry.get("input_sizes")


def interpret(dump: dict[str, Any], earlier: frozenset[str], on_device: bool) -> Reading:
    """Picks the last and the unfinished collectives of the current groups out of a dump."""
    everything = dump.get("entries", [])
    entries = [entry for entry in everything if str(entry["pg_id"]) not in earlier]
    if not on_device:  # 2.16 records gloo's sends, under the number of the last collective
        entries = [entry for entry in entries if not entry["is_p2p"]]
    else:  # legacy NCCL never retires the parts of a coalesced call, only the entry that closes it
        batches = {_call(entry) for entry in entries if _closes_batch(entry)}
        entries = [e for e in entries if _closes_batch(e) or _call(e) not in batches]
    reading = Reading(recent=entries[-_RECENT_KEPT:])
    for entry in entries:
        reading.last[entry["process_group"][0]] = entry
        reading.newest_by_thread[entry.get("thread_id", "")] = entry
    current = {entry["pg_id"] for entry in reading.last.values()}
    reading.pending = [
        entry
        for entry in entries
        if entry["pg_id"] in current and not entry["retired"] and entry["state"] != "completed"
    ]
    if not on_device and everything:
        reading.whole = everything[0]["record_id"] == 0 or str(everything[0]["pg_id"]) in earlier
    reading.is_empty = not everything and "0" not in map(os.environ.get, _SIZE_VARIABLES)
    seen = earlier | {str(entry["pg_id"]) for entry in entries}
    reading.lost_pending = not on_device and any(
        is_behind(counters)
        for key, counters in dump.get("pg_status", {}).items()
        if key not in seen
    )
    return reading


def issued(reading: Reading, group: str, sequence: int | None) -> int | None:
    """Returns an upper bound on the number of collectives that gloo has issued in the group.

    `sequence` is the backend's own counter, which counts sends and receives too.
    """
    last = reading.last.get(group)
    if last is None:
        return 0 if reading.whole else sequence
    return int(last["collective_seq_id"])


def used_point_to_point(reading: Reading, sequences: Mapping[str, int]) -> bool:
    """Whether gloo may have sent or received, since its counters differ from the recorder's."""
    return any(
        sequence != reading.last.get(group, {}).get("collective_seq_id", 0)
        for group, sequence in sequences.items()
    )


def operation(entry: Entry) -> str:
    """Returns the collective's name, which is the same for variants that may meet each other."""
    name = entry["profiling_name"].rpartition(":")[2].lstrip("_").lower()
    name = re.sub(r"(_base|_oop|_into_tensor|_tensor|_single|_coalesced)+$", "", name)
    return "" if name == "coalesced" else _NAMES.get(name, name)


def as_op(entry: Entry, awaited: bool, on_device: bool = False) -> Op:
    """Converts an entry for the comparison between ranks. `awaited` says that the rank waits."""
    name, shape, payload = operation(entry), "", ""
    sizes, types = entry.get("input_sizes", []), entry.get("input_dtypes", [])
    if len(sizes) == len(types) == 1:
        shape, count = f"{types[0].lower()}{list(sizes[0])}", math.prod(sizes[0])
        if name in ("all_reduce", "reduce"):
            payload = f"{count} {types[0]}"
        elif name in ("broadcast", "all_gather") and types[0] in _BYTES:
            if name == "all_gather" and on_device:  # NCCL lets the inputs differ
                count = sum(map(math.prod, entry.get("output_sizes", [])))
            payload = f"{count * _BYTES[types[0]]} bytes"
    group, number = entry["process_group"][0], entry["collective_seq_id"]
    timeout = timedelta(milliseconds=entry.get("timeout_ms", 0))
    is_short = not on_device and timeouts.is_short(timeout or None)
    return Op(group, number, name, shape, payload, awaited, on_device, is_short, _thread(entry))


def _thread(entry: Entry) -> str:
    """Returns the name of the issuing thread. It is empty for torch's own, such as backward's."""
    for thread in threading.enumerate():
        if str(thread.ident) == entry.get("thread_id") and internals.was_started_by_python(thread):
            return thread.name
    return ""


def device_ops(reading: Reading) -> list[Op]:
    """Returns the oldest unfinished collectives of each group, which is where the device is."""
    by_group: dict[str, dict[int, Op]] = {}
    for entry in reading.pending:
        # Batched sends can move one rank's count and not another's, so such groups prove nothing.
        if entry["is_p2p"] or reading.last[entry["process_group"][0]]["p2p_seq_id"]:
            continue
        op = as_op(entry, awaited=True, on_device=True)
        ops = by_group.setdefault(op.group, {})
        # Several entries with one number are one coalesced call, which ranks may split unevenly.
        is_batch = op.number in ops or _closes_batch(entry)
        ops[op.number] = Op(op.group, op.number, "", on_device=True) if is_batch else op
    return [op for ops in by_group.values() for op in list(ops.values())[:_DEVICE_OPS_KEPT]]


def is_send_or_receive(entry: Entry) -> bool:
    """Whether the entry is a send, a receive, or a batch of them (a collective to torch)."""
    return bool(entry["is_p2p"] or (entry["p2p_seq_id"] and not operation(entry)))


def stack(entry: Entry) -> Stack:
    """Returns where the collective was issued, if the dump was made with stacks."""
    return [Frame(f["filename"], f["line"], f["name"]) for f in reversed(entry.get("frames", []))]
