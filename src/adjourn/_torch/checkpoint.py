"""The `.metadata` file of `torch.distributed.checkpoint`, for data that is on disk already."""

import pickle
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as types

FILE = ".metadata"


class StoredRange(NamedTuple):
    """Of what `torch.save` has written."""

    file: str
    start: int
    length: int


class Metadata:
    def __init__(self) -> None:
        self._items: dict[str, Any] = {}
        self._places: dict[Any, Any] = {}
        self._paths: dict[str, tuple[str | int, ...]] = {}

    def add_value(self, path: tuple[str | int, ...], place: StoredRange) -> None:
        name = self._name(path)
        self._items[name] = types.BytesStorageMetadata()
        self._places[types.MetadataIndex(name)] = filesystem._StorageInfo(*place)

    def add_chunk(
        self,
        path: tuple[str | int, ...],
        dtype: Any,
        shape: tuple[int, ...],
        chunk: tuple[tuple[int, ...], tuple[int, ...]],
        place: StoredRange,
    ) -> None:
        """`chunk` is its offsets and sizes. Of equal chunks, the first is taken."""
        name, (offsets, sizes) = self._name(path), map(torch.Size, chunk)
        new = types.TensorStorageMetadata(types.TensorProperties(dtype), torch.Size(shape), [])
        item, index = self._items.setdefault(name, new), types.MetadataIndex(name, offsets)
        if index not in self._places and (sizes.numel() or not item.size.numel()):
            item.chunks.append(types.ChunkStorageMetadata(offsets, sizes))
            self._places[index] = filesystem._StorageInfo(*place)

    def _name(self, path: tuple[str | int, ...]) -> str:
        name = ".".join(map(str, path))
        self._paths[name] = path
        return name

    def encode(self) -> bytes:
        return pickle.dumps(types.Metadata(self._items, self._paths, self._places))
