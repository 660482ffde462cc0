"""Tells whether tensors have changed, differ between ranks, or have stopped being finite.

What a rank does in every step reads only samples. What reads whole tensors runs when it makes a
copy of them.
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
_READ_WHOLE, _SIGNED = 4096, 1024  # a signature has all of a small tensor, and so many of a large

_version = operator.attrgetter("_version")


def is_ordinary(tensor: Any) -> bool:
    """Whether its bytes are its values, as they are not in a sparse or a quantised tensor."""
    is_plain = type(tensor) in subclasses.PLAIN and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _sampled(tensor: Any) -> Any:
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLES + 1]


def sample_of(thing: Any) -> list[Any]:
    """A few values from each of the first tensors in a batch or in another tree. It never waits."""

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
    """This rank's plain tensors that hold their values."""
    for each in tensors:
        if type(each) in subclasses.PLAIN:
            yield each
        else:
            parts = filter(subclasses.has_bytes, subclasses.parts({"": each}).values())
            yield from (sharding.local(part).as_subclass(torch.Tensor) for part in parts)


def fingerprint_of(parameters: Iterable[Any]) -> float:
    """Of a sample of those that are not sharded."""
    by_device: dict[Any, list[Any]] = {}
    whole = itertools.filterfalse(sharding.is_distributed, parameters)
    for each in filter(is_ordinary, plain_parts(whole)):
        sample = _sampled(each)
        by_device.setdefault(each.device, []).append(sample.abs() if each.is_complex() else sample)
    samples = (torch.cat([each.float() for each in some]) for some in by_device.values())
    return float(sum(each.cpu().double().abs().sum().item() for each in samples))


def versions_of(parameters: Iterable[Any]) -> list[int]:
    """Torch counts each tensor's changes in place, but none through `.data`."""
    return list(map(_version, parameters))


def _spread(tensor: Any, count: int) -> Any:
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor.as_strided((_SIGNED,), ((count - 1) // (_SIGNED - 1),))
    return tensor.flatten()[:: count // _SIGNED]


def _joined(tensors: list[Any]) -> Any:
    joined = torch._utils._flatten_dense_tensors(tensors)
    return joined.clone() if len(tensors) == 1 else joined  # it gives a view of a single one


class Signature(NamedTuple):
    """Changes when some parameters do. Taking one does not wait for a GPU, and comparing does."""

    versions: list[int]  # of the large ones; a small one may have been changed and put back
    samples: list[Any]

    @classmethod
    def of(cls, parameters: list[Any]) -> "Signature":
        """It holds no view of them, which would keep an offloaded model on its GPU."""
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
        """On whichever device, since Lightning moves a model to the CPU after an exception."""
        return serialize.equal(*([each.cpu() for each in one.samples] for one in (self, other)))


def _reduced(tensors: dict[str, Any], reduce: Callable[[Any], Any]) -> dict[str, Any]:
    """A number for each. All are queued before the first is read, so that a GPU stays busy."""
    with torch.no_grad():
        results = {name: reduce(next(plain_parts([each]))) for name, each in tensors.items()}
    return {name: each.item() for name, each in results.items()}


def non_finite(tensors: dict[str, Any], only_nan: bool = False) -> list[str]:
    """An optimizer's scalar may be infinite, as the lowest loss so far is at first."""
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
    data = tensor.detach().flatten().view(torch.uint8)
    start = -data.storage_offset() % 8  # a sum of the bytes themselves would copy them eightfold
    end = len(data) - (len(data) - start) % 8
    return data[:start].sum() + data[start:end].view(torch.int64).sum() + data[end:].sum()


class Checksums:
    """Of the large parameters that no optimizer trains. It sees what falls between the samples."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        large = self._large(parameters)
        self._sums = _reduced(large, checksum)
        self._samples = {name: Signature.of([each]) for name, each in large.items()}

    @staticmethod
    def _large(parameters: dict[str, Any]) -> dict[str, Any]:
        local = {n: sharding.local(p) for n, p in subclasses.parts(parameters).items()}
        return {n: p for n, p in local.items() if p.numel() > _READ_WHOLE and p.data_ptr()}

    def changed_unseen(self, parameters: dict[str, Any]) -> list[str]:
        """Those that have changed in a few values only, so that no signature can say when."""
        large = {n: p for n, p in self._large(parameters).items() if n in self._sums}
        return [
            name
            for name, now in _reduced(large, checksum).items()
            if now != self._sums[name]
            and self._samples[name].has_values_of(Signature.of([large[name]]))
        ]
