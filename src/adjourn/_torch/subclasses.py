"""Takes apart and rebuilds tensor subclasses that wrap plain tensors, such as torchao's.

`keep()` copies the plain tensors inside them. We use `__tensor_flatten__` and
`__tensor_unflatten__`, which `torch.compile` needs of such classes too.
"""

import sys
from typing import Any

import torch

from adjourn._torch import sharding

PLAIN = torch.Tensor, torch.nn.Parameter
INNER = "#"  # in a name, before the attribute that holds an inner tensor
LOCAL = "#local"  # before that, if the wrapper is a rank's part of a DTensor


def is_wrapper(tensor: Any) -> bool:
    """Whether the tensor wraps others. A DTensor counts only if this rank's part of it does."""
    return type(tensor) not in PLAIN and hasattr(sharding.local(tensor), "__tensor_flatten__")


def inner(wrapper: Any) -> dict[str, Any]:
    """Returns the tensors directly inside a wrapper, by the suffix that each adds to its name."""
    local = sharding.local(wrapper)
    prefix = INNER if local is wrapper else LOCAL + INNER
    return {prefix + name: getattr(local, name) for name in local.__tensor_flatten__()[0]}


def parts(tensors: dict[str, Any]) -> dict[str, Any]:
    """Returns the named tensors, with each wrapper replaced by its innermost tensors."""
    found: dict[str, Any] = {}
    for name, each in tensors.items():
        if is_wrapper(each):
            found |= parts({name + suffix: part for suffix, part in inner(each).items()})
        else:
            found[name] = each
    return found


def describe(wrapper: Any) -> tuple[Any, ...]:
    """Returns all that `build` needs to rebuild the wrapper, apart from the inner tensors."""
    local = sharding.local(wrapper)
    kind, context = type(local), local.__tensor_flatten__()[1]
    return kind.__module__, kind.__name__, context, tuple(local.shape), tuple(local.stride())


def build(description: tuple[Any, ...], tensors: dict[str, Any]) -> Any:
    """Rebuilds a wrapper. Raises LookupError unless this process has already imported its class."""
    module, name, *form = description
    kind = vars(sys.modules[module])[name]
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)):
        raise LookupError(name)
    by_attribute = {key.rpartition(INNER)[2]: each for key, each in tensors.items()}
    return kind.__tensor_unflatten__(by_attribute, *form)  # type: ignore[attr-defined]


def has_bytes(part: Any) -> bool:
    """Whether the tensor's values are in memory of its own, unlike a sparse or meta tensor's."""
    if not isinstance(part, torch.Tensor) or torch.nn.parameter.is_lazy(part):
        return False
    local = sharding.local(part)
    if local.layout != torch.strided or local.is_meta or local.is_quantized or local.is_nested:
        return False
    return type(local) in PLAIN or not local.numel() or bool(local.data_ptr())


def kind_of(tensor: Any) -> str:
    """Returns words for the kind of tensor, for a message."""
    local = sharding.local(tensor)
    if type(local) not in PLAIN:
        return type(local).__name__
    return f"{'meta' if local.is_meta else local.layout} tensor of {local.dtype}"
