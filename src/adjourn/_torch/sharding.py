"""This rank's part of a tensor, which is all of it unless FSDP or a DTensor has sharded it."""

from typing import Any


def is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_distributed(tensor) else tensor


def chunk(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Its offsets and sizes, as `torch.distributed.checkpoint` works them out."""
    if not is_distributed(tensor):
        return (0,) * tensor.dim(), tuple(tensor.shape)
    (found,) = tensor.__create_chunk_list__()
    return tuple(found.offsets), tuple(local(tensor).shape)


def like(parameter: Any, part: Any) -> Any:
    """A DTensor that is laid out as the parameter is, of which this rank has `part`."""
    from torch.distributed.tensor import DTensor

    form = {"shape": parameter.shape, "stride": parameter.stride()}
    return DTensor.from_local(part, parameter.device_mesh, parameter.placements, **form)


def _is_fsdp1(module: Any) -> bool:
    return hasattr(module, "_fsdp_wrapped_module") and hasattr(module, "sharding_strategy")


def has_flat_shards(model: Any) -> bool:
    """FSDP1's parameters look like plain ones, though each rank has only its part."""
    handles = (each._handle for each in model.modules() if _is_fsdp1(each))
    return any(each and each.uses_sharded_strategy for each in handles)


def reshard(model: Any) -> None:
    """FSDP keeps some gathered weights after a forward, and its next forward would use them."""
    for module in model.modules():
        if hasattr(module, "set_reshard_after_backward"):  # FSDP2
            module.reshard()
        elif _is_fsdp1(module) and module._is_root is not None and (handle := module._handle):
            from torch.distributed.fsdp._runtime_utils import _reshard

            _reshard(module, handle, free_unsharded_flat_param=handle.uses_sharded_strategy)
