"""The large part of the script's objects: parameters, and the state of optimizers."""

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from adjourn._keep import copies, pickling, trees
from adjourn._keep.copies import Contents, Copy, Piece
from adjourn._keep.entries import Refused
from adjourn._torch import sharding

TENSOR = "adjourn.tensor"  # with a name, stands for a tensor in an optimizer's pickled state
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")
_SAMPLES = 64  # of each parameter, for the fingerprint
_NAMES_SHOWN = 3

_version = operator.attrgetter("_version")


def unwrapped(module: Any) -> Any:
    while isinstance(module, DistributedDataParallel) or "_orig_mod" in module._modules:
        module = module._modules.get("_orig_mod", module._modules.get("module"))
    return module


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def inner_optimizer(optimizer: Any) -> Any:
    """Accelerate's and Lightning's wrappers, and ZeRO, hold the one that has the state."""
    for name in "optimizer", "_optimizer", "optim":
        if isinstance(inner := vars(optimizer).get(name), torch.optim.Optimizer):
            return inner_optimizer(inner)
    return optimizer


def is_zero(optimizer: Any) -> bool:
    return hasattr(optimizer, "consolidate_state_dict")


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


class Large:
    def __init__(self, modules: dict[str, Any], optimizers: dict[str, Any]) -> None:
        self.has_zero = any(map(is_zero, optimizers.values()))
        self._optimizers = {name: inner_optimizer(each) for name, each in optimizers.items()}
        self.parameters: dict[str, Any] = {}
        self._aliases: dict[str, str] = {}
        self._names: dict[int, str] = {}  # by id
        self._keys: dict[int, str] = {}  # under which optimizers' state is filed
        for prefix, module in modules.items():
            for each in module.modules():
                if hasattr(each, "set_reshard_after_backward"):  # FSDP2, after a forward
                    each.reshard()
            for name, each in unwrapped(module).named_parameters(remove_duplicate=False):
                self._add(prefix, plain_name(name), each, is_qualified=len(modules) > 1)
        for prefix, optimizer in optimizers.items():
            for index, each in enumerate(parameters_of(optimizer)):
                if id(each) not in self._names:
                    self._add(prefix, f"params.{index}", each, is_qualified=True)
        every = list(self.parameters.values())
        self._plain = [each for each in every if not sharding.is_distributed(each)]
        self.has_shards = self.has_zero or len(self._plain) < len(every)
        self.devices = {each.device for each in every if each.device.type != "cpu"}
        optimized = {id(p) for each in optimizers.values() for p in parameters_of(each)}
        self.trained = [
            p for p in every if p.requires_grad and (id(p) in optimized or not optimized)
        ]

    def _add(self, prefix: str, key: str, parameter: Any, is_qualified: bool) -> None:
        name = f"{prefix}.{key}"
        if first := self._names.get(id(parameter)):
            self._aliases[name] = first
        else:
            self.parameters[name], self._names[id(parameter)] = parameter, name
            self._keys[id(parameter)] = name if is_qualified else key

    def versions(self) -> list[int]:
        """Torch counts each tensor's changes in place."""
        return list(map(_version, self.parameters.values()))

    def sample(self) -> list[Any]:
        """Of the first and last trained parameter, since torch counts no change through `.data`.

        That is how most moving averages are swapped into a model for an evaluation.
        """
        ends = map(sharding.local, self.trained[:1] + self.trained[-1:])
        return [_sampled(each).clone() for each in ends]

    def fingerprint(self) -> float:
        """Of a sample of the parameters that are not sharded."""
        by_device: dict[Any, list[Any]] = {}
        for each in self._plain:
            sample = _sampled(each)
            by_device.setdefault(each.device, []).append(
                sample.abs() if each.is_complex() else sample
            )
        samples = (torch.cat([each.float() for each in some]) for some in by_device.values())
        return float(sum(each.cpu().double().abs().sum().item() for each in samples))

    def expected_bytes(self) -> int:
        """An optimizer that has no state yet is taken to be Adam."""
        total = sum(sharding.local(each).nbytes for each in self.contents().tensors.values())
        fresh = (each for each in self._optimizers.values() if not each.state)
        trained = (p for each in fresh for p in parameters_of(each) if p.requires_grad)
        return int(total + 2 * sum(sharding.local(each).nbytes for each in trained))

    def _keys_of(self, optimizer: Any) -> dict[int, str]:
        """By the numbers that `state_dict` uses. A parameter added after `keep()` is not kept."""
        try:
            return {n: self._keys[id(each)] for n, each in enumerate(parameters_of(optimizer))}
        except KeyError:
            raise Refused("an optimizer was given more parameters after keep()") from None

    def contents(self) -> Contents:
        tensors, optimizers = dict(self.parameters), {}

        def take(path: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            tensors[path] = leaf
            return TENSOR, path

        for name, optimizer in self._optimizers.items():
            tree, keys = dict(optimizer.state_dict()), self._keys_of(optimizer)
            tree["state"] = {keys.get(n, n): each for n, each in tree["state"].items()}
            groups = tree["param_groups"]  # the rest of them is in the notes
            tree["param_groups"] = [{"params": [keys[n] for n in g["params"]]} for g in groups]
            optimizers[name] = pickling.dumps(trees.map_leaves(tree, name, take))
        return Contents(tensors, self._aliases, optimizers)

    def check(self, copy: Copy) -> None:
        """Raises Refused, with the names of what has changed."""
        table, changes = copy.table, []
        for name, parameter in self.parameters.items():
            if (piece := table.pieces.get(name)) is None:
                changes.append(f"{name} is new")
            elif (was := _form(piece)) != (now := _form(copies.piece_of(name, parameter))):
                changes.append(f"{name} was {was} and is {now}")
        of_optimizers = tuple(f"{name}." for name in table.optimizers)
        gone = table.pieces.keys() - self.parameters.keys()
        changes += [
            f"{name} is gone" for name in sorted(gone) if not name.startswith(of_optimizers)
        ]
        for name, optimizer in self._optimizers.items():
            if name not in table.optimizers:
                changes.append(f"{name} is new")
            elif not changes:
                keys = iter(self._keys_of(optimizer).values())
                now_in = [[next(keys) for _ in group["params"]] for group in optimizer.param_groups]
                groups = pickling.loads(table.optimizers[name], self.contents)["param_groups"]
                if [group["params"] for group in groups] != now_in:
                    changes.append(f"{name} has other groups of parameters")
        if changes:
            more = f", and {len(changes) - _NAMES_SHOWN} more" * (len(changes) > _NAMES_SHOWN)
            raise Changed("; ".join(changes[:_NAMES_SHOWN]) + more)

    def load(self, first: Copy, every: Callable[[], Iterable[Copy]]) -> Callable[[], None]:
        """Overwrites the parameters. The optimizers get their state when the result is called."""
        targets, existing = dict(self.parameters), self.contents().tensors
        states = {
            name: self._new_state(name, first, existing, targets) for name in self._optimizers
        }
        copies.load_all(targets, first, every)
        torch.autograd.graph.increment_version(list(self.parameters.values()))

        def finish() -> None:
            for name, optimizer in self._optimizers.items():
                _set_state(optimizer, states[name])

        return finish

    def _new_state(
        self, name: str, first: Copy, existing: dict[str, Any], targets: dict[str, Any]
    ) -> Any:
        """Its tensors are yet to be filled, and are added to `targets`."""
        optimizer = self._optimizers[name]
        tree = pickling.loads(first.table.optimizers[name], self.contents)
        numbers = {key: n for n, key in self._keys_of(optimizer).items()}
        parameters = parameters_of(optimizer)

        def filled(part: Any, parameter: Any) -> Any:
            def fill(path: str, leaf: Any) -> Any:
                if not (type(leaf) is tuple and leaf[:1] == (TENSOR,)):
                    return leaf
                piece, tensor = first.table.pieces[leaf[1]], existing.get(leaf[1])
                # New pages cost more than the copy. Scalars may be shared among parameters.
                fits = tensor is not None and copies.piece_of(leaf[1], tensor, piece.start) == piece
                if not (fits and piece.shape):
                    tensor = _new_tensor(piece, parameter)
                targets[leaf[1]] = tensor
                return tensor

            return trees.map_leaves(part, "", fill)

        state = {
            numbers.get(key, key): filled(
                part, parameters[numbers[key]] if key in numbers else None
            )
            for key, part in tree.pop("state").items()
        }
        return filled(tree, None) | {"state": state}


class Changed(Refused):
    """The script's objects are not those that were kept."""


def _sampled(tensor: Any) -> Any:
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLES + 1]


def _form(piece: Piece) -> str:
    return f"{piece.dtype.removeprefix('torch.')} {list(piece.shape)}"


def _new_tensor(piece: Piece, parameter: Any) -> Any:
    """An optimizer's tensor is sharded and strided as its parameter is, if it has that shape."""
    dtype = pickling.dtype_named(piece.dtype)
    is_beside = parameter is not None and parameter.device.type == piece.device
    if is_beside and tuple(parameter.shape) == piece.shape:
        tensor = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    elif piece.sizes == piece.shape:
        device = parameter.device if is_beside else piece.device
        tensor = torch.empty(piece.shape, dtype=dtype, device=device)
    else:
        raise Refused(f"{piece.name} is not sharded as its parameter is")
    copies.use_huge_pages(sharding.local(tensor))
    return tensor


def _set_state(optimizer: Any, tree: dict[str, Any]) -> None:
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
                optimizer.state[parameter][key] = kept if kept.dtype != loaded.dtype else loaded
