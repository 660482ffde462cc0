"""The parameters and the optimizers' state, which go into a *copy* at a failure or a snapshot.

A *follower* is a module that no optimizer trains, such as an average or a teacher. A small one goes
into each rank's notes instead, so it may differ by rank and change at any time.
"""

import itertools
import operator
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from adjourn._keep import serialize
from adjourn._keep.catalog import Refused
from adjourn._keep.serialize import Contents, Copy, Piece, Table
from adjourn._torch import sharding

TENSOR = "adjourn.tensor"  # with a name, stands for a tensor in an optimizer's pickled state
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")
_SAMPLES = 64  # of each parameter, for the fingerprint
_NAMES_SHOWN = 3
_LEAVES_SAMPLED = 4
_NOTED_BYTES = 1 << 20  # of a follower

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


def optimizers_in(name: str, optimizer: Any) -> dict[str, Any]:
    """The optimizer, or those that it holds and steps. It counts too if it has a state itself."""
    found: dict[str, Any] = {}
    for attribute, held in vars(outer := inner_optimizer(optimizer)).items():
        some = held.values() if isinstance(held, dict) else held if type(held) is list else [held]
        for index, each in enumerate(itertools.takewhile(_is_optimizer, some)):
            found |= optimizers_in(f"{name}_{attribute.strip('_')}{index or ''}", each)
    has_state = type(outer).state_dict is torch.optim.Optimizer.state_dict and hasattr(
        outer, "state"
    )
    return {name: outer} | found if has_state or not found else found


def _is_optimizer(thing: object) -> bool:
    return issubclass(type(thing), torch.optim.Optimizer)


def is_ordinary(tensor: Any) -> bool:
    """Whether its bytes are its values, as they are not in a sparse or a quantised tensor."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def is_readable(module: Any) -> bool:
    """A quantised teacher is not, and is left out unless it is passed to `keep()`."""
    every = list(module.parameters())
    if any(torch.nn.parameter.is_lazy(each) or each.is_meta for each in every):
        return False
    return any(p.requires_grad for p in every) or all(is_ordinary(sharding.local(p)) for p in every)


def followers(modules: dict[str, Any], optimizers: Iterable[Any]) -> dict[str, Any]:
    optimized = {id(p) for each in optimizers for p in parameters_of(each)}
    return {
        n: m
        for n, m in modules.items()
        if optimized and optimized.isdisjoint(map(id, m.parameters()))
    }


def untrained(module: Any, optimizers: Iterable[Any]) -> list[Any]:
    optimized = {id(p) for each in optimizers for p in parameters_of(each)}
    return [each for each in module.parameters() if optimized and id(each) not in optimized]


def is_small(module: Any) -> bool:
    every = list(module.parameters())
    return all(map(is_ordinary, every)) and sum(each.nbytes for each in every) <= _NOTED_BYTES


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


def fingerprint_of(parameters: Iterable[Any]) -> float:
    """Of a sample of those that are not sharded."""
    by_device: dict[Any, list[Any]] = {}
    for each in itertools.filterfalse(sharding.is_distributed, parameters):
        sample = _sampled(each)
        by_device.setdefault(each.device, []).append(sample.abs() if each.is_complex() else sample)
    samples = (torch.cat([each.float() for each in some]) for some in by_device.values())
    return float(sum(each.cpu().double().abs().sum().item() for each in samples))


class Signature(NamedTuple):
    """Changes when some parameters do. Taking one does not wait for a GPU, and comparing does."""

    versions: list[int]  # torch counts each tensor's changes in place, but none through `.data`
    samples: list[Any]

    @classmethod
    def of(cls, counted: Iterable[Any], sampled: Iterable[Any]) -> "Signature":
        return cls(
            list(map(_version, counted)), [_sampled(sharding.local(p)).clone() for p in sampled]
        )

    def matches(self, other: "Signature") -> bool:
        return self.versions == other.versions and serialize.equal(self.samples, other.samples)


def _ends(parameters: list[Any]) -> list[Any]:
    return parameters[:1] + parameters[1:][-1:]


class ModelTensors:
    def __init__(
        self, modules: dict[str, Any], optimizers: dict[str, Any], found: Collection[str] = ()
    ) -> None:
        """`found` has the names of those that `keep()` was not given."""
        self.has_zero = any(map(is_zero, optimizers.values()))
        self._optimizers = {name: inner_optimizer(each) for name, each in optimizers.items()}
        self._found = set(found)
        self._held: dict[str, Any] = {}
        self._aliases: dict[str, str] = {}
        self._names: dict[int, str] = {}  # by id
        self._keys: dict[int, str] = {}  # under which optimizers' state is filed
        following = followers(modules, optimizers.values())
        main = modules.keys() - self._found or modules.keys() - following.keys()
        of_module: dict[str, list[str]] = {}
        for prefix, module in modules.items():
            for each in module.modules():
                if hasattr(each, "set_reshard_after_backward"):  # FSDP2, after a forward
                    each.reshard()
            count = len(self._held)
            for name, each in unwrapped(module).named_parameters(remove_duplicate=False):
                self._add(prefix, plain_name(name), each, is_qualified=main != {prefix})
            of_module[prefix] = list(self._held)[count:]
        for prefix, optimizer in optimizers.items():
            for index, each in enumerate(parameters_of(optimizer)):
                if id(each) not in self._names:
                    self._add(prefix, f"params.{index}", each, is_qualified=True)
        self.devices = {p.device for p in self._held.values() if p.device.type != "cpu"}
        self.noted = {name for name, each in following.items() if is_small(each)}
        self._in_notes = {n: self._held.pop(n) for m in self.noted for n in of_module[m]}
        large = sorted(following.keys() - self.noted)
        # We must not keep alive a large follower that we have only found, nor copy one that
        # never changes, such as a teacher.
        self.unheld = [name for name in large if name in self._found]
        self._unheld = weakref.WeakValueDictionary(
            {n: self._held.pop(n) for name in self.unheld for n in of_module[name]}
        )
        self._dormant = {name: self._signature_of(name) for name in self.unheld}
        every = list(self._held.values())
        self.has_shards = self.has_zero or any(
            map(sharding.is_distributed, self.parameters.values())
        )
        optimized = {id(p) for each in optimizers.values() for p in parameters_of(each)}
        self.optimized = [each for each in every if id(each) in optimized or not optimized]
        self.trained = [each for each in self.optimized if each.requires_grad]
        self._sampled: list[str] = []  # beside the trained
        for name in modules.keys() - self.noted:
            others = map(self._names.get, map(id, untrained(modules[name], optimizers.values())))
            self._sampled += _ends([*others])
        self._lacks_groups = False

    @property
    def parameters(self) -> dict[str, Any]:
        return self._held | dict(self._unheld) if self.unheld else self._held

    def _add(self, prefix: str, key: str, parameter: Any, is_qualified: bool) -> None:
        name = f"{prefix}.{key}"
        if first := self._names.get(id(parameter)):
            self._aliases[name] = first
        else:
            self._held[name], self._names[id(parameter)] = parameter, name
            self._keys[id(parameter)] = name if is_qualified else key

    def _signature_of(self, module: str) -> Signature:
        own = [each for name, each in self._unheld.items() if _module_of(name) == module]
        return Signature.of(own, _ends(own))

    def _awake(self) -> dict[str, Any]:
        """The parameters that a copy needs."""
        for name, signature in list(self._dormant.items()):
            if not signature.matches(self._signature_of(name)):
                del self._dormant[name]
        return {n: p for n, p in self.parameters.items() if _module_of(n) not in self._dormant}

    def versions(self) -> list[int]:
        return list(map(_version, self.parameters.values()))

    def signature(self) -> Signature:
        """It samples a few parameters, since most averages are swapped in through `.data`."""
        every = self.parameters
        sampled = _ends(self.trained) + [every[name] for name in self._sampled if name in every]
        return Signature.of(every.values(), sampled)

    def is_as_loaded(self, signature: Signature) -> bool:
        return not self._lacks_groups and signature.matches(self.signature())

    def fingerprint(self) -> float:
        return fingerprint_of(self._awake().values())

    def require_known_parameters(self) -> None:
        for optimizer in self._optimizers.values():
            self._keys_of(optimizer)

    def expected_bytes(self) -> int:
        """An optimizer that has no state yet is taken to be Adam."""
        total = sum(sharding.local(each).nbytes for each in self.contents().tensors.values())
        fresh = (each for each in self._optimizers.values() if not each.state)
        trained = (p for each in fresh for p in parameters_of(each) if p.requires_grad)
        return int(total + 2 * sum(sharding.local(each).nbytes for each in trained))

    def _keys_of(self, optimizer: Any) -> dict[int, str]:
        """By the numbers that `state_dict` uses."""
        try:
            return {n: self._keys[id(each)] for n, each in enumerate(parameters_of(optimizer))}
        except KeyError:
            raise Refused("an optimizer was given parameters that were made after keep()") from None

    def contents(self) -> Contents:
        tensors, optimizers = self._awake(), {}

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
            optimizers[name] = serialize.dumps(serialize.map_leaves(tree, name, take))
        aliases = {name: first for name, first in self._aliases.items() if first in tensors}
        return Contents(tensors, aliases, optimizers, tuple(sorted(self._found)))

    def check(self, copy: Copy) -> list[str]:
        """Raises Changed if it does not fit. Gives the found objects that the copy lacks."""
        table, changes = copy.table, []
        modules = set(map(_module_of, table.pieces))
        lacked = {
            m for m in map(_module_of, self.parameters) if m in self._found and m not in modules
        }
        lacked |= self._found & self._optimizers.keys() - table.optimizers.keys()
        for name, parameter in self.parameters.items():
            if (piece := table.pieces.get(name)) is None:
                changes += [] if _module_of(name) in self._found - modules else [f"{name} is new"]
            elif (was := _form(piece)) != (now := _form(serialize.piece_of(name, parameter))):
                changes.append(f"{name} was {was} and is {now}")
        gone = table.pieces.keys() - self.parameters.keys() - self._in_notes.keys()
        lacked -= set(table.found)  # those were dormant
        # What was only found may be left from an earlier phase, unless it seems to be renamed.
        unneeded = {*table.optimizers, *(() if lacked - set(self.unheld) else table.found)}
        changes += [f"{name} is gone" for name in sorted(gone) if _module_of(name) not in unneeded]
        for name in sorted(self._optimizers.keys() - (self._found - table.optimizers.keys())):
            if name not in table.optimizers:
                changes.append(f"{name} is new")
            elif not changes and self._missing_groups(name, table) is None:
                changes.append(f"{name} has other groups of parameters")
        if changes:
            more = f", and {len(changes) - _NAMES_SHOWN} more" * (len(changes) > _NAMES_SHOWN)
            raise Changed("; ".join(changes[:_NAMES_SHOWN]) + more)
        return sorted(lacked)

    def _missing_groups(self, name: str, table: Table) -> list[list[Any]] | None:
        """Those that the script had added since `keep()`. None if the groups differ otherwise."""
        optimizer = self._optimizers[name]
        keys = iter(self._keys_of(optimizer).values())
        now = [[next(keys) for _ in group["params"]] for group in optimizer.param_groups]
        kept = [group["params"] for group in self._tree(name, table)["param_groups"]]
        added = kept[len(now) :]
        by_key = {self._keys[id(p)]: p for p in (self.parameters | self._in_notes).values()}
        if kept[: len(now)] != now or not all(key in by_key for group in added for key in group):
            return None
        return [[by_key[key] for key in group] for group in added]

    def _tree(self, name: str, table: Table) -> Any:
        return serialize.loads(table.optimizers[name], self.contents)

    def load(
        self, first: Copy, every: Callable[[], Iterable[Copy]], adds_groups: bool
    ) -> Callable[[], None]:
        """Overwrites the parameters. The optimizers get their state when the result is called.

        Without `adds_groups`, one that lacks a group is left out: the script may yet add it itself.
        """
        table, names = first.table, []
        self._lacks_groups = False
        for name in (each for each in self._optimizers if each in table.optimizers):
            if (missing := self._missing_groups(name, table)) is None:
                raise Changed(f"{name} has other groups of parameters")
            for group in missing if adds_groups else ():
                self._optimizers[name].add_param_group({"params": group})
            self._lacks_groups |= bool(missing) and not adds_groups
            names += [name] if adds_groups or not missing else []
        # A copy of format 1 has the small followers too.
        targets = {n: p for n, p in (self.parameters | self._in_notes).items() if n in table.pieces}
        for module in set(map(_module_of, targets)):
            self._dormant.pop(module, None)
        loaded, existing = list(targets.values()), self.contents().tensors
        states = {name: self._new_state(name, first, existing, targets) for name in names}
        serialize.load_all(targets, first, every)
        torch.autograd.graph.increment_version(loaded)

        def finish() -> None:
            groups = [(each, each.param_groups) for each in self._optimizers.values()]
            for name, state in states.items():
                _set_state(self._optimizers[name], state)
                for optimizer, own in groups:  # one that holds another may have replaced its groups
                    optimizer.param_groups = own

        return finish

    def _new_state(
        self, name: str, first: Copy, existing: dict[str, Any], targets: dict[str, Any]
    ) -> Any:
        """Its tensors are yet to be filled, and are added to `targets`."""
        optimizer = self._optimizers[name]
        tree = self._tree(name, first.table)
        numbers = {key: n for n, key in self._keys_of(optimizer).items()}
        parameters = parameters_of(optimizer)

        def filled(part: Any, parameter: Any) -> Any:
            def fill(path: str, leaf: Any) -> Any:
                if not (type(leaf) is tuple and leaf[:1] == (TENSOR,)):
                    return leaf
                piece, tensor = first.table.pieces[leaf[1]], existing.get(leaf[1])
                # New pages cost more than the copy. Scalars may be shared among parameters.
                fits = (
                    tensor is not None and serialize.piece_of(leaf[1], tensor, piece.start) == piece
                )
                if not (fits and piece.shape):
                    tensor = _new_tensor(piece, parameter)
                targets[leaf[1]] = tensor
                return tensor

            return serialize.map_leaves(part, "", fill)

        state = {
            numbers.get(key, key): filled(
                part, parameters[numbers[key]] if key in numbers else None
            )
            for key, part in tree.pop("state").items()
        }
        return filled(tree, None) | {"state": state}


class Changed(Refused):
    """The script's objects are not those that were kept."""


def _module_of(name: str) -> str:
    return name.partition(".")[0]


def _sampled(tensor: Any) -> Any:
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLES + 1]


def _form(piece: Piece) -> str:
    return f"{piece.dtype.removeprefix('torch.')} {list(piece.shape)}"


def _new_tensor(piece: Piece, parameter: Any) -> Any:
    """An optimizer's tensor is sharded and strided as its parameter is, if it has that shape."""
    dtype = serialize.dtype_named(piece.dtype)
    is_beside = parameter is not None and parameter.device.type == piece.device
    if is_beside and tuple(parameter.shape) == piece.shape:
        tensor = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    elif piece.sizes == piece.shape:
        device = parameter.device if is_beside else piece.device
        tensor = torch.empty(piece.shape, dtype=dtype, device=device)
    else:
        raise Refused(f"{piece.name} is not sharded as its parameter is")
    serialize.use_huge_pages(sharding.local(tensor))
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
