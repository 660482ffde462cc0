"""Tells whether tensors have changed, differ between ranks, or have stopped being finite.

This runs in a rank. What it does in every step reads only samples: a *fingerprint* is one number by
which ranks compare their parameters, and a `Signature` shows one rank whether its own have changed.
`non_finite` and `Checksums` read whole tensors, and run when a copy is made.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from adjourn._keep import serialize
from adjourn._torch import sharding, subclasses

_SAMPLES = 64  # of each tensor, for a fingerprint or the check of a step
_LEAVES_SAMPLED = 4
_READ_WHOLE, _SIGNED = 4096, 1024  # a signature has all values up to 4096, and else 1024

_version = operator.attrgetter("_version")


def is_ordinary(tensor: Any) -> bool:
    """Whether its bytes are its values, as they are not in a sparse or a quantised tensor."""
    is_plain = type(tensor) in subclasses.PLAIN and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _sampled(tensor: Any) -> Any:
    """Returns up to `_SAMPLES` evenly spaced values of the tensor."""
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLES + 1]


def sample_of(thing: Any) -> list[Any]:
    """Returns a few values from each of the first leaves of a batch or of another tree.

    It never waits for a device.
    """

    def leaves(tree: Any) -> Iterator[Any]:
        if isinstance(tree, Mapping | list | tuple):
            inside = tree.values() if isinstance(tree, Mapping) else tree
            for each in itertools.islice(inside, _LEAVES_SAMPLED):
                yield from leaves(each)
        elif isinstance(tree, torch.Tensor):
            if is_ordinary(local := sharding.local(tree)):
                yield _sampled(local).clone()
        elif type(tree).__name__ == "ndarray" and tree.dtype.kind in "biufc":
            yield tree.flat[:: tree.size // _SAMPLES + 1]
        elif type(tree) in (int, float, str):
            yield tree[:_SAMPLES] if type(tree) is str else tree

    return list(itertools.islice(leaves(thing), _LEAVES_SAMPLED))


def plain_parts(tensors: Iterable[Any]) -> Iterator[Any]:
    """Yields the plain local tensors, taken out of any DTensors and other subclasses."""
    for each in tensors:
        if type(each) in subclasses.PLAIN:
            yield each
        else:
            parts = filter(subclasses.has_bytes, subclasses.parts({"": each}).values())
            yield from (sharding.local(part).as_subclass(torch.Tensor) for part in parts)


def fingerprint_of(parameters: Iterable[Any]) -> float:
    """Returns the sum of the absolute values of a sample of the parameters that are not sharded."""
    by_device: dict[Any, list[Any]] = {}
    whole = itertools.filterfalse(sharding.is_distributed, parameters)
    for each in filter(is_ordinary, plain_parts(whole)):
        sample = _sampled(each)
        by_device.setdefault(each.device, []).append(sample.abs() if each.is_complex() else sample)
    samples = (torch.cat([each.float() for each in some]) for some in by_device.values())
    return float(sum(each.cpu().double().abs().sum().item() for each in samples))


def versions_of(parameters: Iterable[Any]) -> list[int]:
    """Returns torch's count of each tensor's in-place changes. It misses those through `.data`."""
    return list(map(_version, parameters))


def _spread(tensor: Any, count: int) -> Any:
    """Returns about `_SIGNED` evenly spaced values of a tensor that has `count`."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor.as_strided((_SIGNED,), ((count - 1) // (_SIGNED - 1),))
    return tensor.flatten()[:: count // _SIGNED]


def _joined(tensors: list[Any]) -> Any:
    """Returns the values of the tensors in one new flat tensor."""
    joined = torch._utils._flatten_dense_tensors(tensors)
    return joined.clone() if len(tensors) == 1 else joined  # of one tensor, torch returns a view


class Signature(NamedTuple):
    """Versions and sampled values of some parameters, which show whether those have changed.

    Taking a signature does not wait for a GPU, but comparing two does.
    """

    versions: list[int]  # of the large ones; a small one may have been changed and put back
    samples: list[Any]

    @classmethod
    def of(cls, parameters: list[Any]) -> "Signature":
        """Takes a signature. It holds no views, which would keep an offloaded model on its GPU."""
        groups: dict[tuple[Any, Any, bool], list[Any]] = {}
        with torch.no_grad():
            for each in plain_parts(parameters):
                if each.data_ptr():  # or it is empty, or its storage was freed
                    is_large = (count := each.numel()) > _READ_WHOLE
                    sample = _spread(each, count) if is_large else each
                    groups.setdefault((each.device, each.dtype, is_large), []).append(sample)
            samples = [torch.cat(some) if key[2] else _joined(some) for key, some in groups.items()]
        return cls(versions_of(p for p in parameters if p.numel() > _READ_WHOLE), samples)

    def matches(self, other: "Signature") -> bool:
        return self.versions == other.versions and self.has_values_of(other)

    def has_values_of(self, other: "Signature") -> bool:
        """Whether the sampled values are equal, on whichever device they are.

        Lightning moves a model to the CPU after an exception.
        """
        return serialize.equal(*([each.cpu() for each in one.samples] for one in (self, other)))


def _reduced(tensors: dict[str, Any], reduce: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns the number that `reduce` makes of each tensor.

    All reductions are queued before the first is read, so that a GPU stays busy.
    """
    with torch.no_grad():
        results = {name: reduce(next(plain_parts([each]))) for name, each in tensors.items()}
    return {name: each.item() for name, each in results.items()}


def non_finite(tensors: dict[str, Any], only_nan: bool = False) -> list[str]:
    """Returns the names of the tensors that have NaN or, unless `only_nan` is set, infinity.

    An optimizer's scalar may be infinite, as the lowest loss so far is at first.
    """
    floats = {
        name: each
        for name, each in tensors.items()
        if (each.is_floating_point() or each.is_complex()) and each.element_size() > 1
    }

    def is_spoiled(tensor: Any) -> Any:
        if only_nan or not (tensor.dim() or isinstance(tensor, torch.nn.Parameter)):
            return tensor.isnan().any()
        return tensor.isfinite().all().logical_not()

    # A sum is several times as quick, and needs no memory. But it may also have overflowed.
    sums = _reduced(floats, torch.sum)
    doubtful = {name: floats[name] for name, each in sums.items() if not math.isfinite(abs(each))}
    return [name for name, answer in _reduced(doubtful, is_spoiled).items() if answer]


def checksum(tensor: Any) -> Any:
    """Returns the sum of the tensor's bytes, read as 64-bit words, as a tensor on its device."""
    data = tensor.detach().flatten().view(torch.uint8)
    start = -data.storage_offset() % 8  # a sum of the bytes themselves would copy them eightfold
    end = len(data) - (len(data) - start) % 8
    return data[:start].sum() + data[start:end].view(torch.int64).sum() + data[end:].sum()


class Checksums:
    """Checksums of large untrained parameters, which show changes that samples miss."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        large = self._large(parameters)
        self._sums = _reduced(large, checksum)
        self._samples = {name: Signature.of([each]) for name, each in large.items()}

    @staticmethod
    def _large(parameters: dict[str, Any]) -> dict[str, Any]:
        local = {n: sharding.local(p) for n, p in subclasses.parts(parameters).items()}
        return {n: p for n, p in local.items() if p.numel() > _READ_WHOLE and p.data_ptr()}

    def changed_unseen(self, parameters: dict[str, Any]) -> list[str]:
        """Returns the names of the parameters that have changed while their samples have not.

        No signature can say whether such a change came before the commit or after it.
        """
        large = {n: p for n, p in self._large(parameters).items() if n in self._sums}
        return [
            name
            for name, now in _reduced(large, checksum).items()
            if now != self._sums[name]
            and self._samples[name].has_values_of(Signature.of([large[name]]))
        ]
