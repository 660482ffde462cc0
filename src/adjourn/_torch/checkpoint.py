"""Builds the `.metadata` file with which `torch.distributed.checkpoint` reads `keep()`'s folder.

The data is on disk already, so the file only says where each item is. The process that writes the
folder runs this: the launcher, or a rank if there is none.
"""

import pickle
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint import metadata as types

FILE = ".metadata"


class StoredRange(NamedTuple):
    """The bytes of a file that hold one item, in the format of `torch.save`."""

    file: str
    start: int
    length: int


class Metadata:
    """Collects the items of one checkpoint. A `path` is an item's keys in the nested state dict."""

    def __init__(self) -> None:
        self._items: dict[str, Any] = {}
        self._places: dict[Any, Any] = {}
        self._paths: dict[str, tuple[str | int, ...]] = {}

    def add_value(self, path: tuple[str | int, ...], place: StoredRange) -> None:
        """Adds an item that is not a tensor."""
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
        """Adds a part of a tensor. `chunk` is its offsets and sizes, and a repeat is ignored."""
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
