"""The calls that begin, use and end a process group."""

import ast
import enum
import re
from dataclasses import dataclass


class Kind(enum.Enum):
    OPEN = enum.auto()
    MESH = enum.auto()  # opens the default group unless it is open already
    MANAGED = enum.auto()  # adjourn opens and ends it
    DESTROY = enum.auto()
    COLLECTIVE = enum.auto()
    NEW_GROUP = enum.auto()
    LOCAL = enum.auto()  # needs the group, but not every rank


OPENING = (Kind.OPEN, Kind.MESH, Kind.MANAGED)


@dataclass(frozen=True)
class Api:
    name: str
    kind: Kind
    group_position: int | None = None


def _table(kind: Kind, **positions: int | None) -> dict[str, Api]:
    return {name: Api(name, kind, position) for name, position in positions.items()}


_DISTRIBUTED = {
    **_table(Kind.OPEN, init_process_group=None),
    **_table(Kind.MESH, init_device_mesh=None),
    **_table(Kind.DESTROY, destroy_process_group=0),
    **_table(Kind.NEW_GROUP, new_group=None, new_subgroups=1, new_subgroups_by_enumeration=None),
    **_table(Kind.COLLECTIVE, barrier=0, monitored_barrier=0, broadcast=2, broadcast_object_list=2),
    **_table(Kind.COLLECTIVE, all_reduce=2, all_reduce_coalesced=2, reduce=3, reduce_scatter=3),
    **_table(Kind.COLLECTIVE, reduce_scatter_tensor=3, reduce_scatter_single=3, all_gather=2),
    **_table(Kind.COLLECTIVE, all_gather_into_tensor=2, all_gather_single=2, all_gather_object=2),
    **_table(Kind.COLLECTIVE, all_gather_coalesced=2, gather=3, gather_object=3, scatter=3),
    **_table(Kind.COLLECTIVE, scatter_object_list=3, all_to_all=2, all_to_all_single=4),
    **_table(Kind.LOCAL, send=2, recv=2, isend=2, irecv=2, send_object_list=2, recv_object_list=2),
    **_table(Kind.LOCAL, batch_isend_irecv=None, get_rank=0, get_world_size=0, get_backend=0),
}
_WRAPPER = Api("DistributedDataParallel", Kind.COLLECTIVE, 6)  # its constructor broadcasts
_CALLS = {
    **{f"torch.distributed.{name}": api for name, api in _DISTRIBUTED.items()},
    **{f"torch.distributed.distributed_c10d.{name}": api for name, api in _DISTRIBUTED.items()},
    **{
        f"torch.distributed.{module}.init_device_mesh": _DISTRIBUTED["init_device_mesh"]
        for module in ("device_mesh", "tensor", "_tensor")
    },
    "torch.nn.parallel.DistributedDataParallel": _WRAPPER,
    "torch.nn.parallel.distributed.DistributedDataParallel": _WRAPPER,
    **{f"adjourn.{name}": Api(name, Kind.MANAGED) for name in ("process_group", "attempts")},
}
_PREFIXES = {name.rsplit(".", cut)[0] for name in _CALLS for cut in range(name.count(".") + 1)}

# Names that suggest what a call does when its source is out of sight.
MAY_SYNCHRONISE = re.compile(r"barrier|wait_for_everyone|synchroni|broadcast|gather|reduce|scatter")
MAY_OPEN = re.compile(
    r"(?<!is_)init(?!ialized)|set_?up|start_|launch|^(Accelerator|PartialState|Fabric)$"
)


def lookup(dotted: object) -> Api | None:
    return _CALLS.get(dotted) if isinstance(dotted, str) else None


def is_known(dotted: str) -> bool:
    """Whether this is one of the calls or a module on the way to one."""
    return dotted in _PREFIXES


def argument(call: ast.Call, position: int | None, *keywords: str) -> ast.expr | None:
    """What a call passes for a parameter: None if nothing, the starred part if that may hold it."""
    for keyword in call.keywords:
        if keyword.arg in keywords:
            return keyword.value
    for index, value in enumerate(call.args if position is not None else ()):
        if index == position or isinstance(value, ast.Starred):
            return value
    unpacked = [keyword.value for keyword in call.keywords if keyword.arg is None]
    return ast.Starred(unpacked[0], ast.Load()) if unpacked else None
