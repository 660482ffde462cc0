"""Finds this rank's part of a tensor for `keep()`: all of it, unless FSDP or DTensor shards it."""

from typing import Any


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


def _is_fsdp1(module: Any) -> bool:
    return hasattr(module, "_fsdp_wrapped_module") and hasattr(module, "sharding_strategy")


def has_flat_shards(model: Any) -> bool:
    """Whether FSDP1 shards the model. Its parameters look plain, but each rank has only a part."""
    handles = (each._handle for each in model.modules() if _is_fsdp1(each))
    return any(each and each.uses_sharded_strategy for each in handles)


def reshard(model: Any) -> None:
    """Makes FSDP drop the gathered weights that it has kept since a forward.

    Its next forward would otherwise use those, and not the shards that a restore has loaded.
    """
    for module in model.modules():
        if hasattr(module, "set_reshard_after_backward"):  # FSDP2
            module.reshard()
        elif _is_fsdp1(module) and module._is_root is not None and (handle := module._handle):
            from torch.distributed.fsdp._runtime_utils import _reshard

            _reshard(module, handle, free_unsharded_flat_param=handle.uses_sharded_strategy)
