"""Lists the calls of torch and adjourn that begin, use and end a process group.

This is pure, and part of `adjourn check`. `libraries.py` lists the calls of other libraries.
"""

import ast
import enum
import re
from dataclasses import dataclass


class Kind(enum.Enum):
    """What a known call does to a process group."""

    OPEN = enum.auto()
    MESH = enum.auto()  # opens the default group unless it is open already
    MANAGED = enum.auto()  # adjourn opens and ends it
    DESTROY = enum.auto()
    COLLECTIVE = enum.auto()
    NEW_GROUP = enum.auto()
    LOCAL = enum.auto()  # needs the group, but not every rank


OPENING = (Kind.OPEN, Kind.MESH, Kind.MANAGED)


@dataclass(frozen=True, eq=False)
class Api:
    """One known call. `group_position` is the index of its group argument, if it has one."""

    name: str
    kind: Kind
    group_position: int | None = None
    operation: str = ""  # calls that come down to the same one can answer each other
    needs_group: bool = True  # it raises when no group is open


def _table(kind: Kind, **positions: int | None) -> dict[str, Api]:
    """Returns entries of one kind. Each keyword is a call, with the index of its group argument."""
    return {name: Api(name, kind, position, name) for name, position in positions.items()}


_DISTRIBUTED = {
    **_table(Kind.OPEN, init_process_group=None),
    **_table(Kind.MESH, init_device_mesh=None),
    **_table(Kind.DESTROY, destroy_process_group=0),
    **_table(Kind.NEW_GROUP, new_group=None, new_subgroups=1, new_subgroups_by_enumeration=None),
    **_table(Kind.NEW_GROUP, split_group=0),
    **_table(Kind.COLLECTIVE, barrier=0, monitored_barrier=0, broadcast=2, broadcast_object_list=2),
    **_table(Kind.COLLECTIVE, all_reduce=2, all_reduce_coalesced=2, reduce=3, reduce_scatter=3),
    **_table(Kind.COLLECTIVE, reduce_scatter_tensor=3, reduce_scatter_single=3, all_gather=2),
    **_table(Kind.COLLECTIVE, all_gather_into_tensor=2, all_gather_single=2, all_gather_object=2),
    **_table(Kind.COLLECTIVE, all_gather_coalesced=2, gather=3, gather_object=3, scatter=3),
    **_table(Kind.COLLECTIVE, scatter_object_list=3, all_to_all=2, all_to_all_single=4),
    **_table(Kind.COLLECTIVE, _all_gather_base=2, _reduce_scatter_base=3),
    **_table(Kind.LOCAL, send=2, recv=2, isend=2, irecv=2, send_object_list=2, recv_object_list=2),
    **_table(Kind.LOCAL, batch_isend_irecv=None, get_rank=0, get_world_size=0, get_backend=0),
}
_DIFFERENTIABLE = {
    **_table(Kind.COLLECTIVE, broadcast=2, gather=2, scatter=2, reduce=3, reduce_scatter=3),
    **_table(Kind.COLLECTIVE, all_gather=1, all_to_all=2, all_to_all_single=4, all_reduce=2),
}
_FUNCTIONAL = {
    **_table(Kind.COLLECTIVE, broadcast=2, all_reduce=2, all_reduce_coalesced=2, permute_tensor=2),
    **_table(Kind.COLLECTIVE, all_gather_tensor=2, all_gather_single=2, all_to_all_single=3),
    **_table(Kind.COLLECTIVE, reduce_scatter_tensor=3, reduce_scatter_single=3),
}
_MESH = {"init_device_mesh": _DISTRIBUTED["init_device_mesh"]}
_WRAPPER = _table(Kind.COLLECTIVE, DistributedDataParallel=6)  # its constructor broadcasts
_MODULES = {
    "torch.distributed": _DISTRIBUTED,
    "torch.distributed.distributed_c10d": _DISTRIBUTED,
    "torch.distributed.nn": _DIFFERENTIABLE,
    "torch.distributed.nn.functional": _DIFFERENTIABLE,
    "torch.distributed._functional_collectives": _FUNCTIONAL,
    "torch.distributed.device_mesh": _MESH,
    "torch.distributed.tensor": _MESH,
    "torch.distributed.tensor.device_mesh": _MESH,
    "torch.distributed._tensor": _MESH,
    "torch.distributed._tensor.device_mesh": _MESH,
    "torch.nn.parallel": _WRAPPER,
    "torch.nn.parallel.distributed": _WRAPPER,
    "adjourn": _table(Kind.MANAGED, process_group=None, attempts=None),
}
_CALLS = {f"{path}.{name}": api for path, calls in _MODULES.items() for name, api in calls.items()}
_PREFIXES = {name.rsplit(".", cut)[0] for name in _CALLS for cut in range(name.count(".") + 1)}

# Names that suggest what a call does when its source is out of sight.
MAY_SYNCHRONISE = re.compile(r"barrier|wait_for_everyone|synchroni|broadcast|gather|reduce|scatter")
MAY_OPEN = re.compile(
    r"(?<!is_)init(?!ialized)|set_?up|start_|launch|^(Accelerator|PartialState|Fabric)$"
)


def lookup(dotted: object) -> Api | None:
    """Returns the entry for a full dotted name, or None for anything else."""
    return _CALLS.get(dotted) if isinstance(dotted, str) else None


def is_known(dotted: str) -> bool:
    """True for the dotted name of a known call, or of a module on the way to one."""
    return dotted in _PREFIXES


def is_pretend(opening: ast.Call) -> bool:
    """True if an init names a backend for tests, which has no other process behind it."""
    backend = str(getattr(argument(opening, 0, "backend"), "value", ""))
    return backend.startswith(("fake", "threaded", "mock"))


def argument(call: ast.Call, position: int | None, *keywords: str) -> ast.expr | None:
    """Returns what a call passes for a parameter, by position or by one of the keywords.

    If `*args` or `**kwargs` may hold it, that is returned as an `ast.Starred`. None means that
    nothing is passed.
    """
    for keyword in call.keywords:
        if keyword.arg in keywords:
            return keyword.value
    for index, value in enumerate(call.args if position is not None else ()):
        if index == position or isinstance(value, ast.Starred):
            return value
    unpacked = [keyword.value for keyword in call.keywords if keyword.arg is None]
    return ast.Starred(unpacked[0], ast.Load()) if unpacked else None
