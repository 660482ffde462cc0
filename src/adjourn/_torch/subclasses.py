"""Tensor subclasses that wrap plain tensors, as torchao's quantised ones do.

They are taken apart and put together by `__tensor_flatten__` and `__tensor_unflatten__`, which
`torch.compile` needs of them too.
"""

import sys
from typing import Any

import torch

from adjourn._torch import sharding

PLAIN = torch.Tensor, torch.nn.Parameter
INNER = "#"  # in a name, before the attribute that holds an inner tensor
LOCAL = "#local"  # before that, if the wrapper is a rank's part of a DTensor


def is_wrapper(tensor: Any) -> bool:
    """A DTensor counts if this rank's part of it does."""
    return type(tensor) not in PLAIN and hasattr(sharding.local(tensor), "__tensor_flatten__")


def inner(wrapper: Any) -> dict[str, Any]:
    """The tensors just inside it, by what their names add to its own."""
    local = sharding.local(wrapper)
    prefix = INNER if local is wrapper else LOCAL + INNER
    return {prefix + name: getattr(local, name) for name in local.__tensor_flatten__()[0]}


def parts(tensors: dict[str, Any]) -> dict[str, Any]:
    """The same, with the innermost tensors of each wrapper in its place."""
    found: dict[str, Any] = {}
    for name, each in tensors.items():
        if is_wrapper(each):
            found |= parts({name + suffix: part for suffix, part in inner(each).items()})
        else:
            found[name] = each
    return found


def describe(wrapper: Any) -> tuple[Any, ...]:
    """All that `build` needs beside the inner tensors."""
    local = sharding.local(wrapper)
    kind, context = type(local), local.__tensor_flatten__()[1]
    return kind.__module__, kind.__name__, context, tuple(local.shape), tuple(local.stride())


def build(description: tuple[Any, ...], tensors: dict[str, Any]) -> Any:
    """Raises LookupError unless this process has imported such a class by itself."""
    module, name, *form = description
    kind = vars(sys.modules[module])[name]
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)):
        raise LookupError(name)
    by_attribute = {key.rpartition(INNER)[2]: each for key, each in tensors.items()}
    return kind.__tensor_unflatten__(by_attribute, *form)  # type: ignore[attr-defined]


def has_bytes(part: Any) -> bool:
    """Whether its values are in memory of its own, as those of a sparse or meta tensor are not."""
    if not isinstance(part, torch.Tensor) or torch.nn.parameter.is_lazy(part):
        return False
    local = sharding.local(part)
    if local.layout != torch.strided or local.is_meta or local.is_quantized or local.is_nested:
        return False
    return type(local) in PLAIN or not local.numel() or bool(local.data_ptr())


def kind_of(tensor: Any) -> str:
    """For a message."""
    local = sharding.local(tensor)
    if type(local) not in PLAIN:
        return type(local).__name__
    return f"{'meta' if local.is_meta else local.layout} tensor of {local.dtype}"
