"""Makes digests of a rank's tensors and state: short texts that are equal for equal values.

This runs in each rank of a drill. It reads only the rank's own shards, and calls no collective.
"""

import dataclasses
import math
import random
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from adjourn._keep import samples, serialize
from adjourn._keep.optimizer_state import parameters_of
from adjourn._probe import records
from adjourn._torch import devices

_READ_WHOLE = 1 << 16  # a larger tensor is summed where it lies, and only sampled for its order
_DEEPEST = 8


def tensors_in(tree: Any, depth: int = 0) -> Iterator[Any]:
    """Yields the tensors in nested mappings, lists, tuples and dataclasses, in a fixed order."""
    if isinstance(tree, torch.Tensor):
        yield tree
    elif depth < _DEEPEST:
        if isinstance(tree, Mapping):  # a loaded dictionary may have its keys in another order
            tree = [tree[key] for key in sorted(tree, key=str)]
        elif dataclasses.is_dataclass(tree):
            tree = [getattr(tree, each.name, None) for each in dataclasses.fields(tree)]
        for each in tree if isinstance(tree, list | tuple) else ():
            yield from tensors_in(each, depth + 1)


def _local(tensors: Iterable[Any]) -> Iterator[Any]:
    """Yields this rank's plain tensors, but none that FSDP has left without memory."""
    plain = filter(serialize.is_ordinary, samples.plain_parts(tensors))
    return (each.detach() for each in plain if each.data_ptr())


def of_values(*values: object) -> str:
    return f"{zlib.crc32(repr(values).encode()):08x}"


def of_tensors(tensors: Iterable[Any]) -> str:
    """Returns one digest of all the tensors, or an empty text if there are none."""
    numbers = []
    for each in _local(tensors):
        flat = each.resolve_conj().contiguous().view(-1)
        if len(flat) > _READ_WHOLE:
            numbers.append(samples.checksum(flat).item())
            flat = flat[:: len(flat) // 1024]
        flat = flat.cpu().contiguous()  # it must outlive the view of its bytes
        numbers.append(zlib.crc32(serialize.bytes_of(flat)))
    return of_values(*numbers) if numbers else ""


def norm_of(gradients: Iterable[Any]) -> float:
    """Returns the Euclidean norm of this rank's part of the gradients."""
    floats = (each for each in _local(gradients) if each.is_floating_point())
    return math.hypot(*(each.float().norm().item() for each in floats))


def of_optimizer(optimizer: Any) -> dict[str, str]:
    """Returns the digests of an optimizer's parameters and of its state.

    A count has the same digest whether it is held as a number or, once loaded, as a tensor.
    """
    parameters, numbers = parameters_of(optimizer), []
    tensors: list[Any] = []
    for state in (optimizer.state.get(each, {}) for each in parameters):
        for value in (state[key] for key in sorted(state, key=str)):
            if type(value) in (int, float) or (type(value) is torch.Tensor and not value.dim()):
                numbers.append(float(value))
            else:
                tensors += tensors_in(value)
    digest = of_values(numbers, of_tensors(tensors)) if numbers or tensors else ""
    return {records.WEIGHTS: of_tensors(parameters), records.STATE: digest}


def of_settings(optimizer: Any) -> dict[str, str]:
    """Returns the optimizer's learning rates as text, and a digest of its other settings."""
    groups = optimizer.param_groups
    rates = [f"{float(each['lr']):.9g}" for each in groups if each.get("lr") is not None]
    others = [
        [*map(float, each.get("betas", ())), each.get("momentum"), each.get("weight_decay")]
        for each in groups
    ]
    return {records.RATE: ", ".join(rates), records.SETTINGS: of_values(others)}


def of_buffers(model: Any) -> str:
    """Returns a digest of the buffers that a checkpoint would hold. The others are caches."""
    return of_tensors(
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    )


def of_generators() -> dict[str, str]:
    """Returns a digest of each global random generator: torch's, Python's and NumPy's."""
    states = [torch.get_rng_state()]
    states += [torch.get_device_module(each).get_rng_state(each) for each in devices.used()]
    found = {
        records.TORCH: of_tensors(states),
        records.PYTHON: of_values(hash(random.getstate()[1])),
    }
    if numpy := sys.modules.get("numpy.random"):
        state = numpy.get_state(legacy=False)["state"]
        found[records.NUMPY] = of_values(
            *(e.tobytes() if hasattr(e, "tobytes") else e for e in state.values())
        )
    return found


def of_checkpoint(saved: Any) -> dict[str, str]:
    """Returns a text for each top key of a checkpoint: its number, or a digest of its tensors.

    Texts and the numbers further down are left out, as are the generators' bytes. A sound script
    has other values there after a restart, such as the name of the file that it has resumed from.
    """
    parts = {}
    for key, value in saved.items() if isinstance(saved, Mapping) else [("", saved)]:
        if type(value) in (int, float):
            parts[str(key)] = repr(value)
        elif digest := of_tensors(t for t in tensors_in(value) if t.dtype != torch.uint8):
            parts[str(key)] = digest
    return parts
