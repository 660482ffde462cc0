"""Tells whether tensors have changed, differ between ranks, or have stopped being finite.

This runs in a rank. What it does in every step reads only samples: a *fingerprint* is one number by
which ranks compare their parameters, and a `Signature` shows one rank whether its own have changed.
`non_finite` and `Checksums` read whole tensors, and run when a copy is made.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from adjourn._keep import serialize
from adjourn._keep.serialize import is_ordinary
from adjourn._torch import sharding, subclasses
from adjourn._torch.transfers import Download

Key = TypeVar("Key")

_SAMPLES = 64  # of each tensor, for a fingerprint or the check of a step
_LEAVES_SAMPLED = 4
_BLOCK_WORDS = 64  # which have one weight in a weighted sum
_READ_WHOLE, _SIGNED = 4096, 1024  # a signature has all values up to 4096, and else 1024

_version = operator.attrgetter("_version")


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


class Fingerprint:
    """The sum of the absolute values of a sample of some parameters. Taking it waits for no GPU."""

    def __init__(self, parameters: Iterable[Any]) -> None:
        by_device: dict[Any, list[Any]] = {}
        for each in filter(is_ordinary, plain_parts(parameters)):
            sample = _sampled(each).abs() if each.is_complex() else _sampled(each)
            by_device.setdefault(each.device, []).append(sample.float())
        self._samples = Download([torch.cat(some) for some in by_device.values()])

    def value(self) -> float:
        return float(sum(each.double().abs().sum().item() for each in self._samples.result()))


def unsharded(parameters: Iterable[Any]) -> Iterator[Any]:
    return itertools.filterfalse(sharding.is_distributed, parameters)


def fingerprint_of(parameters: Iterable[Any]) -> float:
    """Returns the fingerprint of the parameters that are not sharded."""
    return Fingerprint(unsharded(parameters)).value()


def version_of(tensor: Any) -> int:
    """Returns torch's count of its in-place changes. It keeps none for an inference tensor."""
    return 0 if tensor.is_inference() else int(tensor._version)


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


def _reduced(tensors: dict[Key, Any], reduce: Callable[[Any], Any]) -> dict[Key, Any]:
    """Returns the number that `reduce` makes of each tensor.

    All reductions are queued before the first is read, so that a GPU stays busy.
    """
    with torch.no_grad():
        results = {name: reduce(next(plain_parts([each]))) for name, each in tensors.items()}
    return {name: each.item() for name, each in results.items()}


def non_finite(tensors: dict[Key, Any], only_nan: bool = False) -> list[Key]:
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


def checksum(tensor: Any, add: Callable[[Any], Any] = torch.sum) -> Any:
    """Returns the sum of the tensor's bytes, read as 64-bit words, as a tensor on its device."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    start = -data.storage_offset() % 8  # a sum of the bytes themselves would copy them eightfold
    end = len(data) - (len(data) - start) % 8
    if end <= start:
        return add(data)
    words = add(data[start:end].view(torch.int64))
    return words if end - start == len(data) else words + add(data[:start]) + add(data[end:])


def _weighted_sum(words: Any) -> Any:
    """Returns a sum that also changes if words swap places, unless both are in one short block."""
    if len(words) > _READ_WHOLE:
        end = len(words) - len(words) % _BLOCK_WORDS
        words = torch.cat([words[:end].view(-1, _BLOCK_WORDS).sum(1), words[end:]])
    return (words * torch.arange(1, 2 * len(words) + 1, 2, device=words.device)).sum()


class _Sums(NamedTuple):
    whole: int
    sampled: int  # of the values that a signature has
    version: int


class Checksums:
    """Checksums of untrained parameters, which show changes that samples miss.

    Taking them does not wait for a GPU, but comparing two does.
    """

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._versions: dict[str, int] = {}
        by_device: dict[Any, dict[str, Any]] = {}
        for name, each in subclasses.parts(parameters).items():
            if (local := next(plain_parts([each]), None)) is not None and local.data_ptr():
                whole = sampled = checksum(local, _weighted_sum)
                if local.numel() > _READ_WHOLE:
                    sampled = checksum(_spread(local.detach(), local.numel()), _weighted_sum)
                by_device.setdefault(local.device, {})[name] = whole, sampled
                self._versions[name] = version_of(each)
        self.names = set(self._versions)
        self._order = [name for some in by_device.values() for name in some]
        pairs = (itertools.chain(*some.values()) for some in by_device.values())
        self._download = Download([torch.stack(list(each)).view(-1, 2) for each in pairs])

    def _paired_with(self, now: "Checksums") -> Iterator[tuple[str, _Sums, _Sums]]:
        before, after = self._sums(), now._sums()
        return ((name, before[name], each) for name, each in after.items() if name in before)

    def _sums(self) -> dict[str, _Sums]:
        rows = (row for each in self._download.result() for row in each.tolist())
        pairs = zip(self._order, rows, strict=True)
        return {name: _Sums(whole, part, self._versions[name]) for name, (whole, part) in pairs}

    def unchanged(self, now: "Checksums") -> set[str]:
        """Returns the names of the parameters that show no sign of a change."""
        return {name for name, before, after in self._paired_with(now) if before == after}

    def changed_unseen(self, now: "Checksums") -> list[str]:
        """Returns the names of the parameters that have changed while their samples have not.

        No signature can say whether such a change came before the commit or after it.
        """
        return [
            name
            for name, before, after in self._paired_with(now)
            if before.whole != after.whole and before.sampled == after.sampled
        ]
