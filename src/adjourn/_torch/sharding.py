"""This rank's part of a tensor, which is all of it unless it is a DTensor."""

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
