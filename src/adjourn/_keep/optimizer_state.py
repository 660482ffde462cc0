"""Takes an optimizer's state apart for a copy, and puts it together again.

The state becomes a pickled tree, in which a *marker* stands for each tensor, and the tensors go
into the copy beside the parameters. Parameters are known by their names there, and not by their
numbers. `tensors.py` calls this, in a rank.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from adjourn._keep import copies, serialize
from adjourn._keep.catalog import Refused
from adjourn._keep.copies import CopyTable, Piece
from adjourn._torch import sharding, subclasses

TENSOR = "adjourn.tensor"  # a marker is a tuple of this and the tensor's name
WRAPPER = "adjourn.wrapper"  # or of this, a subclass's description and its inner markers


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def before_update(args: Any, kwargs: Any, begin: Callable[[], None]) -> Any:
    """Has `begin` called once the gradients are there. A pre-hook of `step()` returns this.

    That is at once, or after the step's closure, in which Lightning runs backward.
    """
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return begin()

    def then_begin() -> Any:
        loss = closure()
        begin()
        return loss

    if "closure" in kwargs:
        return args, kwargs | {"closure": then_begin}
    return (args[0], then_begin, *args[2:]), kwargs


def is_marker(leaf: Any, kind: str) -> bool:
    return type(leaf) is tuple and bool(leaf) and type(leaf[0]) is str and leaf[0] == kind


def take(name: str, optimizer: Any, keys: dict[int, str], tensors: dict[str, Any]) -> bytes:
    """Returns the optimizer's pickled tree, and adds its tensors to `tensors`.

    `keys` has the name of each parameter, by its number in `state_dict`.
    """

    def mark(path: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if subclasses.is_wrapper(leaf):
            inner = {key: mark(path + key, each) for key, each in subclasses.inner(leaf).items()}
            return WRAPPER, subclasses.describe(leaf), inner
        if type(sharding.local(leaf)) not in subclasses.PLAIN or not subclasses.has_bytes(leaf):
            raise Refused(f"{path} is a {subclasses.kind_of(leaf)}, which keep() cannot restore")
        tensors[path] = leaf
        return TENSOR, path

    try:
        tree = dict(optimizer.state_dict())
        tree["state"] = {keys.get(n, n): each for n, each in tree["state"].items()}
        groups = tree["param_groups"]  # the rest of them is in the notes
        tree["param_groups"] = [{"params": [keys[n] for n in g["params"]]} for g in groups]
        return serialize.dumps(serialize.map_leaves(tree, name, mark))
    except (LookupError, TypeError, AttributeError, NotImplementedError, pickle.PicklingError):
        kind = type(optimizer).__name__
        raise Refused(f"{name} is a {kind}, whose state_dict() keep() cannot restore") from None


def rehearse(name: str, optimizer: Any) -> None:
    """Raises Refused if a new process could not build one of the tensor subclasses in the state."""

    def build(path: str, leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor) and subclasses.is_wrapper(leaf):
            description = serialize.dumps(subclasses.describe(leaf))
            _wrapper(serialize.loads(description, classes={}), subclasses.inner(leaf))

    serialize.map_leaves(optimizer.state_dict()["state"], name, build)


def _wrapper(description: tuple[Any, ...], inner: dict[str, Any]) -> Any:
    try:
        return subclasses.build(description, inner)
    except (LookupError, TypeError, AttributeError):
        raise Refused(f"an optimizer holds a {description[1]}, which keep() cannot build") from None


@dataclass
class StateBuilder:
    """Builds an optimizer's state from a tree, with tensors that the copy has yet to fill.

    It adds those tensors to `targets`.
    """

    table: CopyTable
    existing: dict[str, Any]  # the tensors that the optimizers have now
    targets: dict[str, Any]

    def state(self, tree: Any, optimizer: Any, keys: dict[int, str]) -> Any:
        """Returns the state for `put`, with the parameters' numbers in place of their names."""
        numbers, parameters = {key: n for n, key in keys.items()}, parameters_of(optimizer)
        state = {
            numbers.get(key, key): self._tree(
                part, parameters[numbers[key]] if key in numbers else None
            )
            for key, part in tree.pop("state").items()
        }
        return self._tree(tree, None) | {"state": state}

    def _tree(self, tree: Any, parameter: Any) -> Any:
        return serialize.map_leaves(tree, "", lambda path, leaf: self._leaf(leaf, parameter))

    def _leaf(self, leaf: Any, parameter: Any) -> Any:
        if is_marker(leaf, WRAPPER):
            wrapper = _wrapper(leaf[1], self._tree(leaf[2], parameter))
            is_local = any(key.startswith(subclasses.LOCAL) for key in leaf[2])
            return sharding.like(parameter, wrapper) if is_local else wrapper
        if not is_marker(leaf, TENSOR):
            return leaf
        piece, tensor = self.table.pieces[leaf[1]], self.existing.get(leaf[1])
        # Reuse the present tensor, since new pages cost more than the copy. But not a scalar,
        # which several parameters may share.
        fits = tensor is not None and copies.piece_of(leaf[1], tensor, piece.start) == piece
        if not (fits and piece.shape):
            tensor = _new_tensor(piece, parameter)
        self.targets[leaf[1]] = tensor
        return tensor


def _new_tensor(piece: Piece, parameter: Any) -> Any:
    """Returns an empty tensor for a piece, laid out like its parameter if it has that shape."""
    dtype = serialize.dtype_named(piece.dtype)
    is_beside = parameter is not None and parameter.device.type == piece.device
    is_alike = is_beside and tuple(parameter.shape) == piece.shape
    is_alike &= subclasses.INNER not in piece.name
    if is_alike and not subclasses.is_wrapper(parameter):
        tensor = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    elif is_alike and sharding.is_distributed(parameter):
        part = torch.empty(sharding.local(parameter).shape, dtype=dtype, device=parameter.device)
        tensor = sharding.like(parameter, part)
    elif piece.sizes == piece.shape:
        device = parameter.device if is_beside else piece.device
        tensor = torch.empty(piece.shape, dtype=dtype, device=device)
    else:
        raise Refused(f"{piece.name} is not sharded as its parameter is")
    copies.use_huge_pages(sharding.local(tensor))
    return tensor


def put(optimizer: Any, tree: dict[str, Any]) -> None:
    """Loads a built state into the optimizer, and leaves its groups as they are."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(tree | {"param_groups": optimizer.state_dict()["param_groups"]})
    for group, new in zip(groups, optimizer.param_groups, strict=True):
        group.update(new)
    optimizer.param_groups = groups  # a wrapper or a scheduler may refer to them
    # Torch has cast each tensor to its parameter's type, which loses bits under mixed precision.
    for number, parameter in enumerate(parameters_of(optimizer)):
        for key, kept in tree["state"].get(number, {}).items():
            loaded = optimizer.state[parameter].get(key)
            if all(isinstance(each, torch.Tensor) for each in (kept, loaded)):
                is_cast = kept.dtype != loaded.dtype or subclasses.is_wrapper(kept)
                optimizer.state[parameter][key] = kept if is_cast else loaded
