"""Finds this rank's part of a tensor for `keep()`: all of it, unless FSDP or DTensor shards it."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist


def is_distributed(tensor: Any) -> bool:
    """Whether the tensor is a DTensor, found out without importing that class."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Any:
    """Returns this rank's part of a DTensor, or a plain tensor itself."""
    return tensor._local_tensor if is_distributed(tensor) else tensor


def chunk(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the offsets and sizes of this rank's part, as `torch.distributed.checkpoint` does."""
    if not is_distributed(tensor):
        return (0,) * tensor.dim(), tuple(tensor.shape)
    (found,) = tensor.__create_chunk_list__()
    return tuple(found.offsets), tuple(local(tensor).shape)


def like(parameter: Any, part: Any) -> Any:
    """Returns a DTensor that is laid out as the parameter is, of which this rank has `part`."""
    from torch.distributed.tensor import DTensor

    form = {"shape": parameter.shape, "stride": parameter.stride()}
    return DTensor.from_local(part, parameter.device_mesh, parameter.placements, **form)


def _is_fsdp2(module: Any) -> bool:
    return hasattr(module, "set_reshard_after_backward")


def _is_fsdp1(module: Any) -> bool:
    return hasattr(module, "_fsdp_wrapped_module") and hasattr(module, "sharding_strategy")


def has_flat_shards(model: Any) -> bool:
    """Whether FSDP1 shards the model. Its parameters look plain, but each rank has only a part."""
    handles = (each._handle for each in model.modules() if _is_fsdp1(each))
    return any(each and each.uses_sharded_strategy for each in handles)


def first_replica(models: Iterable[Any], parameters: list[Any]) -> int | None:
    """Returns the first of the ranks that have this rank's shards under HSDP, or else None.

    FSDP must average all these parameters' gradients over one and the same group of replicas.
    """
    modules = [each for model in models for each in model.modules()]
    groups: set[tuple[int, ...] | None] = set()
    if units := [each for each in modules if _is_fsdp1(each)]:
        for unit in units:
            is_hybrid = "HYBRID" in unit.sharding_strategy.name
            ranks = dist.get_process_group_ranks(unit._inter_node_pg) if is_hybrid else ()
            groups.add(tuple(ranks) or None)
    elif any(map(_is_fsdp2, modules)):
        is_replicated = (is_distributed(p) and p.placements[0].is_replicate() for p in parameters)
        meshes = {id(p.device_mesh): p.device_mesh for p in parameters if is_distributed(p)}
        groups = (
            {_along_first_dimension(e) for e in meshes.values()} if all(is_replicated) else set()
        )
    return min(group) if len(groups) == 1 and (group := groups.pop()) else None


def _along_first_dimension(mesh: Any) -> tuple[int, ...] | None:
    """Returns the ranks that differ from this one only in the first of several dimensions."""
    if mesh.ndim < 2 or (place := mesh.get_coordinate()) is None:
        return None
    return tuple(mesh.mesh[(slice(None), *place[1:])].tolist())


def reshard(model: Any) -> None:
    """Makes FSDP drop the gathered weights that it has kept since a forward.

    Its next forward would otherwise use those, and not the shards that a restore has loaded.
    """
    for module in model.modules():
        if _is_fsdp2(module):
            module.reshard()
        elif _is_fsdp1(module) and module._is_root is not None and (handle := module._handle):
            from torch.distributed.fsdp._runtime_utils import _reshard

            _reshard(module, handle, free_unsharded_flat_param=handle.uses_sharded_strategy)
