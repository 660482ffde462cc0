"""Collects a rank's parameters and optimizers' state for a copy, and loads them from one.

This runs in a rank. `ModelTensors` does that work, and the functions above it look through the
wrappers around modules and optimizers.

A *follower* is a module that no optimizer trains, such as an average or a teacher. A small one goes
into each rank's notes instead, so it may differ by rank and change at any time. A large one that
was only found is *dormant* until it first changes, and is left out of copies until then.
"""

import itertools
import re
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from adjourn._keep import copies, deepspeed, frozen, optimizer_state, samples, serialize
from adjourn._keep.capture import NotFinite
from adjourn._keep.catalog import Refused
from adjourn._keep.copies import Copy, CopyContents, CopyTable, CopyWithBase, Nearest, Piece
from adjourn._keep.frozen import Frozen
from adjourn._keep.optimizer_state import parameters_of
from adjourn._keep.placement import Sizes
from adjourn._keep.samples import Checksums, Fingerprint, Signature
from adjourn._keep.serialize import is_ordinary
from adjourn._torch import devices, sharding, subclasses

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")
_NAMES_SHOWN = 3
_NOTED_BYTES = 1 << 20  # the largest follower that goes into notes


def unwrapped(module: Any) -> Any:
    """Returns the module inside any wrappers of DDP and `torch.compile`."""
    while isinstance(module, DistributedDataParallel) or "_orig_mod" in module._modules:
        module = module._modules.get("_orig_mod", module._modules.get("module"))
    return module


def plain_name(name: str) -> str:
    """Returns a name without the parts that `torch.compile` and activation checkpointing insert."""
    return _WRAPPERS.sub("", name)


def inner_optimizer(optimizer: Any) -> Any:
    """Returns the real optimizer inside Accelerate's, Lightning's or ZeRO's wrapper."""
    for name in "optimizer", "_optimizer", "optim":
        if isinstance(inner := vars(optimizer).get(name), torch.optim.Optimizer):
            return inner_optimizer(inner)
    return optimizer


def is_zero(optimizer: Any) -> bool:
    """Whether it is torch's ZeRO optimizer, or our stand-in for DeepSpeed's."""
    return hasattr(optimizer, "consolidate_state_dict") or isinstance(
        optimizer, deepspeed.MasterWeights
    )


def optimizers_in(name: str, optimizer: Any) -> dict[str, Any]:
    """Returns the optimizer by name or, if it holds and steps others, those.

    An optimizer that holds others is included too if it has a state of its own.
    """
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


def is_readable(module: Any) -> bool:
    """Whether a module that the search has found can be kept.

    A lazy module cannot, nor one on the meta device, nor a frozen one that is quantised. Such a
    module is left out unless it is passed to `keep()`.
    """
    every = list(module.parameters())
    if any(torch.nn.parameter.is_lazy(each) or each.is_meta for each in every):
        return False
    return any(p.requires_grad for p in every) or all(is_ordinary(sharding.local(p)) for p in every)


def followers(modules: dict[str, Any], optimizers: Iterable[Any]) -> dict[str, Any]:
    """Returns the modules of which no optimizer has a parameter. Empty without optimizers."""
    optimized = {id(p) for each in optimizers for p in parameters_of(each)}
    return {
        n: m
        for n, m in modules.items()
        if optimized and optimized.isdisjoint(map(id, m.parameters()))
    }


def untrained(module: Any, optimizers: Iterable[Any]) -> list[Any]:
    """Returns the module's parameters that no optimizer has. Empty without optimizers."""
    optimized = {id(p) for each in optimizers for p in parameters_of(each)}
    return [each for each in module.parameters() if optimized and id(each) not in optimized]


def is_small(module: Any) -> bool:
    """Whether the module's parameters are few and plain enough to go into every note."""
    every = list(module.parameters())
    return all(map(is_ordinary, every)) and sum(each.nbytes for each in every) <= _NOTED_BYTES


class ModelTensors:
    """All of this rank's tensors that go into a copy, under names that a new process has too."""

    def __init__(
        self, modules: dict[str, Any], optimizers: dict[str, Any], found: Collection[str] = ()
    ) -> None:
        """`found` has the names of the modules and optimizers that `keep()` was not given."""
        self._modules = [weakref.ref(each) for each in modules.values()]
        # Under ZeRO and FSDP1 each rank has its own part, with no offsets to shard it anew by.
        self.has_own_parts = any(map(is_zero, optimizers.values())) or any(
            map(sharding.has_flat_shards, modules.values())
        )
        self.left_out: list[str] = []  # frozen parameters that cannot be copied
        self._optimizers = {name: inner_optimizer(each) for name, each in optimizers.items()}
        self._found = set(found)
        self._held: dict[str, Any] = {}
        self._aliases: dict[str, str] = {}
        self._names: dict[int, str] = {}  # by id
        self._keys: dict[int, str] = {}  # by id, the key of its state in an optimizer's tree
        following = followers(modules, optimizers.values())
        main = modules.keys() - self._found or modules.keys() - following.keys()
        of_module: dict[str, list[str]] = {}
        for prefix, module in modules.items():
            sharding.reshard(module)
            count = len(self._held)
            for name, each in unwrapped(module).named_parameters(remove_duplicate=False):
                self._add(prefix, plain_name(name), each, is_qualified=main != {prefix})
            of_module[prefix] = list(self._held)[count:]
        for prefix, optimizer in optimizers.items():
            for index, each in enumerate(parameters_of(optimizer)):
                if id(each) not in self._names:
                    self._add(prefix, f"params.{index}", each, is_qualified=True)
        placed = {p.device for p in self._held.values() if p.device.type not in ("cpu", "meta")}
        self.devices = placed or set(devices.used())  # an offloaded model computes there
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
        self.has_shards = self.has_own_parts or any(
            map(sharding.is_distributed, self.parameters.values())
        )
        optimized = {id(p) for each in optimizers.values() for p in parameters_of(each)}
        self.optimized = [each for each in every if id(each) in optimized or not optimized]
        self.trained = [each for each in self.optimized if each.requires_grad]
        self._trained_ids = set(map(id, self.trained))
        self._checksums = Checksums({})
        self.frozen, self._run = Frozen(0, self._checksums), 0  # until `begin`
        self._restored_base: tuple[int, Collection[str]] | None = None  # its run and its names
        self._unbounded: tuple[str, ...] = ()
        self.lacks_groups = False

    @property
    def parameters(self) -> dict[str, Any]:
        return self._held | dict(self._unheld) if self.unheld else self._held

    def _add(self, prefix: str, key: str, parameter: Any, is_qualified: bool) -> None:
        """Registers a parameter or a tied one's alias. An unreadable frozen one is left out."""
        name = f"{prefix}.{key}"
        if first := self._names.get(id(parameter)):
            self._aliases[name] = first
            return
        self._names[id(parameter)] = name
        self._keys[id(parameter)] = name if is_qualified else key
        if parameter.requires_grad or not _unreadable({name: parameter}):
            self._held[name] = parameter
        else:
            self.left_out.append(name)

    def _signature_of(self, module: str) -> Signature:
        own = [each for name, each in self._unheld.items() if _module_of(name) == module]
        return Signature.of(own)

    def _awake(self) -> dict[str, Any]:
        """Returns the parameters that a copy needs, which are all but the dormant followers'."""
        for name, signature in list(self._dormant.items()):
            if not signature.matches(self._signature_of(name)):
                del self._dormant[name]
        return {n: p for n, p in self.parameters.items() if _module_of(n) not in self._dormant}

    def versions(self) -> list[int]:
        return samples.versions_of(self.parameters.values())

    def signature(self) -> Signature:
        return Signature.of(list(self.parameters.values()))

    def _untrained(self) -> dict[str, Any]:
        return {n: p for n, p in self._awake().items() if id(p) not in self._trained_ids}

    def take_checksums(self) -> Checksums:
        """Takes and returns the checksums of the untrained parameters, for `require_unchanged`."""
        self._checksums = Checksums(self._untrained())
        return self._checksums

    def require_unchanged(self) -> Checksums:
        """Raises Refused if an untrained parameter has changed in a way that no signature shows.

        Returns the present checksums.
        """
        now = Checksums(self._untrained())
        if changed := self._checksums.changed_unseen(now):
            raise Refused(f"{changed[0]} has changed, perhaps after commit()")
        return now

    def begin(self, run: int) -> None:
        """Takes the untrained parameters as they are now for the frozen ones."""
        self._run, (origin, names) = run, self._restored_base or (run, None)
        self.frozen = Frozen(origin, self.take_checksums(), names)

    def has_nan(self) -> bool:
        trained = subclasses.parts({str(index): each for index, each in enumerate(self.trained)})
        return bool(samples.non_finite(trained, only_nan=True))

    def allow_non_finite(self) -> None:
        """Exempts the tensors that are not finite now, such as a mask, from all later checks."""
        self._unbounded = tuple(samples.non_finite(self.contents().tensors))

    def is_as_loaded(self, signature: Signature) -> bool:
        """Whether the last load was complete, and the parameters still have that signature."""
        return not self.lacks_groups and signature.matches(self.signature())

    def fingerprints(self, with_shards: bool) -> list[Fingerprint]:
        """Returns the fingerprint of what is not sharded, and on request that of all it has."""
        awake = self._awake().values()
        return [Fingerprint(samples.unsharded(awake)), Fingerprint(awake if with_shards else ())]

    def first_replica(self) -> int | None:
        """Returns the first rank with the same shards, if HSDP keeps all of them equal there."""
        modules = (module for each in self._modules if (module := each()) is not None)
        return sharding.first_replica(modules, self.trained)

    def require_known_parameters(self) -> None:
        """Raises Refused if an optimizer has parameters that were made after `keep()`."""
        for optimizer in self._optimizers.values():
            self._keys_of(optimizer)

    def require_restorable(self) -> None:
        """Raises Refused if a restart could not set some tensor or optimizer, and names it."""
        self.contents()
        for name, optimizer in self._optimizers.items():
            optimizer_state.rehearse(name, optimizer)

    def expected_bytes(self) -> Sizes:
        """Returns the sizes of a copy and its base. Before a step, the optimizers' is a guess."""
        # A DTensor's first piece imports DCP, which must not count as the cost of a snapshot.
        pieces = [copies.piece_of(*each) for each in self.contents().tensors.items()]
        names = self.frozen.names if self._run else subclasses.parts(self._untrained())
        base = sum(e.length for e in frozen.worthwhile([e for e in pieces if e.name in names]))
        fresh = (each for each in self._optimizers.values() if not each.state and not self._run)
        moments = sum(
            _moments(each, group) * sharding.local(p).numel() * p.element_size()
            for each in fresh
            for group in each.param_groups
            for p in group["params"]
            if p.requires_grad
        )
        return Sizes(sum(each.length for each in pieces) - base + moments, base)

    def _keys_of(self, optimizer: Any) -> dict[int, str]:
        """Returns the name of each of the optimizer's parameters, by its number in `state_dict`."""
        try:
            return {n: self._keys[id(each)] for n, each in enumerate(parameters_of(optimizer))}
        except KeyError:
            raise Refused("an optimizer was given parameters that were made after keep()") from None

    def contents(self) -> CopyContents:
        """Returns the live tensors and the optimizers' pickles that make up a copy."""
        awake, optimizers = self._awake(), {}
        if problem := _unreadable(awake):
            raise Refused(problem)
        tensors = subclasses.parts(awake)
        for name, optimizer in self._optimizers.items():
            optimizers[name] = optimizer_state.take(
                name, optimizer, self._keys_of(optimizer), tensors
            )
        aliases = {name: first for name, first in self._aliases.items() if first in tensors}
        return CopyContents(
            tensors, aliases, optimizers, tuple(sorted(self._found)), self._unbounded
        )

    def check(self, copy: Copy) -> list[str]:
        """Raises Changed if the copy does not fit these tensors, and sets nothing.

        Returns the names of the found objects that the copy lacks, which stay as the script has
        made them.
        """
        table, changes = copy.table, []
        modules = set(map(_module_of, table.pieces))
        lacked = {
            m for m in map(_module_of, self.parameters) if m in self._found and m not in modules
        }
        lacked |= self._found & self._optimizers.keys() - table.optimizers.keys()
        own = subclasses.parts(self.parameters)
        for name, parameter in own.items():
            if (piece := table.pieces.get(name)) is None:
                if _module_of(name) not in self._found - modules:
                    changes.append(f"{name} is new")
            elif (was := _form(piece)) != (now := _form(copies.piece_of(name, parameter))):
                changes.append(f"{name} was {was} and is {now}")
        gone = table.pieces.keys() - own.keys() - self._in_notes.keys()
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
            text = "; ".join(changes[:_NAMES_SHOWN])
            if len(changes) > _NAMES_SHOWN:
                text += f", and {len(changes) - _NAMES_SHOWN} more"
            raise Changed(text)
        for piece in table.pieces.values() if table.unbounded is None else ():  # format 1
            if samples.non_finite({piece.name: copies.read_new(copy, piece)}, only_nan=True):
                raise NotFinite(f"{piece.name} is not finite")
        return sorted(lacked)

    def _missing_groups(self, name: str, table: CopyTable) -> list[list[Any]] | None:
        """Returns the kept parameter groups that the optimizer lacks, or None if others differ.

        The script had added those groups after `keep()`.
        """
        optimizer = self._optimizers[name]
        keys = iter(self._keys_of(optimizer).values())
        now = [[next(keys) for _ in group["params"]] for group in optimizer.param_groups]
        kept = [group["params"] for group in self._tree(name, table)["param_groups"]]
        added = kept[len(now) :]
        by_key = {self._keys[id(p)]: p for p in (self.parameters | self._in_notes).values()}
        if kept[: len(now)] != now or not all(key in by_key for group in added for key in group):
            return None
        return [[by_key[key] for key in group] for group in added]

    def _tree(self, name: str, table: CopyTable) -> Any:
        return serialize.loads(table.optimizers[name], self.contents)

    def load(self, first: Copy, nearest: Nearest, adds_groups: bool) -> Callable[[], None]:
        """Overwrites the parameters, and returns a function that gives the optimizers their state.

        `first` is the likeliest copy to have this rank's part, and `nearest` yields all copies.
        Without `adds_groups`, an optimizer that lacks a parameter group is left out, since the
        script may yet add that group itself.
        """
        table, names = first.table, []
        self.lacks_groups, self._unbounded = False, table.unbounded or ()
        for reference in self._modules:
            if (model := reference()) is not None:
                sharding.reshard(model)
        for name in (each for each in self._optimizers if each in table.optimizers):
            if (missing := self._missing_groups(name, table)) is None:
                raise Changed(f"{name} has other groups of parameters")
            for group in missing if adds_groups else ():
                self._optimizers[name].add_param_group({"params": group})
            self.lacks_groups |= bool(missing) and not adds_groups
            names += [name] if adds_groups or not missing else []
        # A copy of format 1 has the small followers too.
        parameters = self.parameters | self._in_notes
        targets = {n: p for n, p in subclasses.parts(parameters).items() if n in table.pieces}
        for module in set(map(_module_of, targets)):
            self._dormant.pop(module, None)
        loaded, existing = list(targets.values()), self.contents().tensors
        states = {}
        for name in names:
            optimizer, tree = self._optimizers[name], self._tree(name, table)
            builder = optimizer_state.StateBuilder(table, existing, targets)
            states[name] = builder.state(tree, optimizer, self._keys_of(optimizer))
        copies.load_all(targets, nearest)
        torch.autograd.graph.increment_version(loaded)
        self._restored_base = None
        if isinstance(first, CopyWithBase):
            regions = ((n, p.region) for n, p in first.base.table.pieces.items() if n in targets)
            if all(copies.piece_of(name, targets[name]).region == each for name, each in regions):
                self._restored_base = first.base_run, first.base.table.pieces.keys()
        if self._run:
            self.begin(self._run)

        def finish() -> None:
            groups = [(each, each.param_groups) for each in self._optimizers.values()]
            for name, state in states.items():
                optimizer_state.put(self._optimizers[name], state)
                for optimizer, own in groups:  # one that holds another may have replaced its groups
                    optimizer.param_groups = own

        return finish


class Changed(Refused):
    """The script's objects differ from those that were kept, in their names, shapes or types."""


def _moments(optimizer: Any, group: dict[str, Any]) -> int:
    """Returns how many tensors an optimizer will hold for each parameter. Most do as Adam does."""
    return bool(group["momentum"]) if type(optimizer) is torch.optim.SGD else 2


def _unreadable(parameters: dict[str, Any]) -> str:
    """Returns a message on the first parameter that cannot be copied, or an empty text."""
    for name, each in parameters.items():
        if not all(map(subclasses.has_bytes, subclasses.parts({name: each}).values())):
            return f"{name} is a {subclasses.kind_of(each)}, which keep() cannot restore"
    return ""


def _module_of(name: str) -> str:
    return name.partition(".")[0]


def _form(piece: Piece) -> str:
    return f"{piece.dtype.removeprefix('torch.')} {list(piece.shape)}"
