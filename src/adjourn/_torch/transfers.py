"""The send or receive that a rank waits for. Gloo records neither, so we read torch's frame."""

import re
from types import FrameType

import torch

from adjourn._model import timeouts
from adjourn._model.rank_status import Transfer
from adjourn._torch import backends, waits, world
from adjourn._torch.device_queue import Counts
from adjourn._torch.flight_recorder import Entry

_PEER_ARGUMENTS = {"send": "dst", "recv": "src"}


def in_frame(frame: FrameType | None, counts: Counts) -> Transfer | None:
    if frame is None or not waits.is_c10d(frame) or frame.f_code.co_name not in _PEER_ARGUMENTS:
        return None
    call, names = frame.f_code.co_name, frame.f_locals
    group, tensor = names.get("group") or world.default(), names.get("tensor")
    name = world.groups().get(group)
    if name is None or not isinstance(tensor, torch.Tensor):
        return None
    peer, in_group = names[_PEER_ARGUMENTS[call]], names.get(f"group_{_PEER_ARGUMENTS[call]}")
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
        times_out=any(timeouts.is_short(g.options._timeout) for g in gloo),
    )


def in_entry(entry: Entry) -> Transfer | None:
    """NCCL's, if it was not part of a batch. Its name has the ranks within the group."""
    found = re.search(r"(send|recv) \d+(?:->|<-)(\d+)", entry["profiling_name"])
    for group, name in world.groups().items():
        if found and name == entry["process_group"][0]:
            peer = list(world.members(group))[int(found[2])]
            return Transfer(found[1], name, peer, number=entry["p2p_seq_id"])
    return None
