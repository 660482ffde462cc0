"""Reads the small state of the kept objects into a note, and sets it from one.

That state is all but the parameters and the optimizers' state: buffers, learning rates, schedulers,
scalers, stateful loaders and the random generators. A note has one pickle for each object, so one
that cannot be pickled or set spoils no other. `resume.py` adds the script's variables and loops.
This runs in a rank, several times in each step.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from adjourn._keep import deferred, loaders, serialize, tensors
from adjourn._keep.catalog import Refused
from adjourn._keep.serialize import Note
from adjourn._keep.stateful import Generators, Stateful, groups_of, hyperparameters
from adjourn._model import render
from adjourn._model.cause import AdjournError
from adjourn._os.errors import is_from_signal_handler
from adjourn._torch import sharding

# Keys in a note. Each has a space, and so cannot be the name of an object.
RANDOM, ATTRIBUTES = "the random generators", "the modules' attributes"
SETTINGS, ORDER, INEXACT = "the settings", "the order of gradients", "not exact"

_LARGE_BYTES = 1 << 22
_NUMBERS = int, float, bool
# An evaluation turns the first off, so that the next forward broadcasts no buffers.
_OF_DDP = "require_forward_param_sync", "require_backward_grad_sync"
_MODULES_OWN = frozenset(vars(torch.nn.Module()))


def stateful(thing: Any, with_parameters: bool = False) -> Stateful:
    """Returns the functions that read and set an object's small state.

    With `with_parameters`, a module's parameters are included, as a small follower's are.
    """
    if isinstance(thing, Stateful):
        return thing
    if isinstance(thing, torch.nn.Module):
        with_parameters &= any(True for _ in thing.parameters())  # DeepSpeed's model hides its own
        buffers = _Buffers(tensors.unwrapped(thing), with_parameters)
        return Stateful(buffers.get, buffers.set, is_shared=True)
    if isinstance(thing, torch.optim.Optimizer):
        return groups_of(thing)
    if isinstance(thing, torch.Generator):
        return Stateful(thing.get_state, thing.set_state, is_shared=False)
    if isinstance(thing, DataLoader):
        return loaders.stateful(thing)
    if getattr(type(thing), "state_dict", None) is torch.amp.GradScaler.state_dict:
        return Stateful(lambda: _scaler_state(thing), thing.load_state_dict, is_shared=True)
    return Stateful(
        thing.state_dict, thing.load_state_dict, is_shared=_is_scheduler_or_scaler(thing) or None
    )


def _is_scheduler_or_scaler(thing: Any) -> bool:
    """Whether it is one of torch's schedulers or scalers, whose state serves any rank."""
    inner = thing.scheduler if type(thing).__name__ == "AcceleratedScheduler" else thing
    return isinstance(inner, torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler)


class _Number(NamedTuple):
    """A tensor with one value, which unpickles as a number of that kind."""

    kind: type
    tensor: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return self.kind, (self.tensor,)


def _scaler_state(scaler: Any) -> Any:
    """Returns what pickles as a GradScaler's `state_dict()`, which would wait for its device."""
    if scaler._scale is None or scaler._scale.is_cpu or not scaler.is_enabled():
        return scaler.state_dict()
    unused = object.__new__(torch.amp.GradScaler)
    vars(unused).update(vars(scaler), _scale=None, _growth_tracker=None)
    tracker = _Number(int, scaler._growth_tracker)
    return unused.state_dict() | {
        "scale": _Number(float, scaler._scale),
        "_growth_tracker": tracker,
    }


class _PackedTensors(NamedTuple):
    """The joined bytes of many tensors, which unpickle as a dict of those tensors."""

    data: bytes
    layout: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return serialize.tensors_from, tuple(self)


class _Buffers:
    """Reads and sets a module's persistent buffers and extra state.

    Buffers of one device and type are joined first, so that a few calls of torch read them all.
    """

    def __init__(self, module: Any, with_parameters: bool) -> None:
        self._places: dict[str, tuple[Any, str]] = {}  # the dict that holds each, and its key there
        self._extras: dict[str, Any] = {}
        for prefix, owner in module.named_modules():
            prefix = tensors.plain_name(f"{prefix}." if prefix else "")
            for name in owner._buffers:
                if name not in owner._non_persistent_buffers_set:
                    self._places[prefix + name] = owner._buffers, name
            for name in owner._parameters if with_parameters else ():
                self._places[prefix + name] = owner._parameters, name
            if type(owner).get_extra_state is not torch.nn.Module.get_extra_state:
                self._extras[f"{prefix}_extra_state"] = owner
        self._live: list[Any] = []
        self._groups: list[tuple[Callable[[Any], Any], list[Any]]] = []
        self._layout, self._length = serialize.dumps([]), 0

    def get(self) -> dict[str, Any]:
        live = [owner[name] for owner, name in self._places.values()]
        is_same = len(live) == len(self._live) and all(map(operator.is_, live, self._live))
        data = self._gather() if is_same else None
        if data is None or len(data) != self._length:  # one was replaced, or resized
            self._lay_out(live)
            data = self._gather()
        extras = {name: owner.get_extra_state() for name, owner in self._extras.items()}
        return {"buffers": _PackedTensors(data, self._layout), "extras": extras}

    def _gather(self) -> bytes:
        with torch.no_grad():
            joined = [join(buffers) for join, buffers in self._groups]
        return b"".join(
            serialize.bytes_of(each) if each.is_cpu else deferred.bytes_or_placeholder(each)
            for each in joined
        )

    def _lay_out(self, live: list[Any]) -> None:
        """Groups the buffers that can be joined, and records where each is in the joined bytes."""
        groups: dict[tuple[Any, Any, int], dict[str, Any]] = {}
        for name, each in zip(self._places, live, strict=True):
            if each is not None:
                key = each.device, each.dtype, min(each.dim(), 2)
                groups.setdefault(key, {})[name] = sharding.local(each)
        joins = torch.stack, torch.cat, lambda some: torch.cat([each.flatten() for each in some])
        self._groups = [(joins[key[2]], list(group.values())) for key, group in groups.items()]
        layout, end = [], 0
        for (device, *_), group in groups.items():
            least = end if device.type == "cpu" else end + deferred.SHORTEST_BYTES
            for name, each in group.items():
                layout.append((name, end, end + each.nbytes, str(each.dtype), tuple(each.shape)))
                end += each.nbytes
            end = max(end, least)
        self._live, self._layout, self._length = live, serialize.dumps(layout), end

    def set(self, state: dict[str, Any]) -> None:
        for key in self._places.keys() & state["buffers"].keys():
            (owner, name), kept = self._places[key], state["buffers"][key]
            live = owner[name]
            if live is not None and sharding.local(live).shape == kept.shape:
                sharding.local(live).detach().copy_(kept)
            else:
                owner[name] = kept if live is None else kept.to(live.device)
        for key in self._extras.keys() & state["extras"].keys():
            self._extras[key].set_extra_state(state["extras"][key])


class _ModuleAttributes:
    """Keeps a module's changed numbers, such as `requires_grad`, `training`, a dropout's rate."""

    def __init__(self, modules: dict[str, Any], wrappers: Sequence[Any]) -> None:
        places = {
            f"DDP {n}.{key}": (vars(w), key) for n, w in enumerate(wrappers) for key in _OF_DDP
        }
        self._parameters: dict[str, Any] = {}
        for name, module in modules.items():
            inner = tensors.unwrapped(module)
            self._parameters |= dict(inner.named_parameters(name))
            for prefix, owner in inner.named_modules(prefix=name):
                places |= {f"{prefix}.{key}": (vars(owner), key) for key in _numbers_of(owner)}
        self._places = places
        self._names = [*places, *self._parameters]
        self._owners = [owner for owner, _ in places.values()]
        self._keys = [key for _, key in places.values()]
        self._last, self._changed = self._values(), dict[str, Any]()

    def _values(self) -> list[Any]:
        flags = map(operator.attrgetter("requires_grad"), self._parameters.values())
        return [*map(dict.get, self._owners, self._keys), *flags]

    def get(self) -> dict[str, Any]:
        """Returns the values that have changed since `keep()`, by name."""
        values = self._values()
        for index in itertools.compress(
            itertools.count(), map(operator.is_not, values, self._last)
        ):
            if type(values[index]) in _NUMBERS:
                self._changed[self._names[index]] = values[index]
        self._last = values
        return self._changed

    def set(self, changed: dict[str, Any]) -> None:
        self._changed |= changed
        for name, value in changed.items():
            if name in self._places:
                operator.setitem(*self._places[name], value)
            elif name in self._parameters:
                self._parameters[name].requires_grad = value


def _numbers_of(module: Any) -> list[str]:
    """Returns the names of the module's numeric attributes that are safe to restore.

    In a module with a cache, a number may say what the cache holds, and the cache is not restored.
    So of a module that may have one, only `training` is kept.
    """
    own = {key: value for key, value in vars(module).items() if key not in _MODULES_OWN}
    home = type(module).__module__
    may_cache = module._non_persistent_buffers_set or any(
        value is None or isinstance(value, torch.Tensor | dict) for value in own.values()
    )
    is_safe = home.startswith("torch.nn.") or not (may_cache or home.startswith("torch."))
    return ["training", *(key for key, v in own.items() if is_safe and type(v) in _NUMBERS)]


def settings(objects: dict[str, Any], step: int) -> dict[str, str]:
    """Returns the script's settings that a restore would override, as texts by name.

    A restart compares them with the kept ones, to name an edit. Some show only at step 0, since a
    checkpoint that the script has loaded overwrites them.
    """
    found: dict[str, Any] = {}
    is_fresh = step == 0
    for name, thing in objects.items():
        if isinstance(thing, torch.optim.Optimizer):
            if not is_fresh:  # the script may have set a new rate after loading its checkpoint
                found[f"{name}'s rate at step {step}"] = thing.param_groups[0].get("lr")
            found |= {f"{name}'s {key}": value for key, value in thing.defaults.items()}
            for index, group in enumerate(hyperparameters(thing) if is_fresh else ()):
                own = {**group, "lr": group.get("initial_lr", group.get("lr"))}
                own.pop("initial_lr", None)
                if len(thing.param_groups) > 1:
                    found |= {f"{name}'s {key} in group {index}": v for key, v in own.items()}
        elif isinstance(thing, torch.optim.lr_scheduler.LRScheduler) and is_fresh:
            public = {k: v for k, v in vars(thing).items() if k[0] != "_" and k != "base_lrs"}
            found |= {f"{name}'s {key}": value for key, value in public.items()}
        elif isinstance(thing, DataLoader):
            found[f"{name}'s batch_size"] = thing.batch_size
        elif isinstance(thing, torch.nn.Module):
            buffers = tensors.unwrapped(thing).named_buffers()
            found[f"the size of {name}'s buffers"] = sum(each.numel() for _, each in buffers)
    return {key: repr(v) for key, v in found.items() if isinstance(v, int | float | str | tuple)}


class RankState:
    """The small state of all kept objects in this rank, and of its global random generators."""

    def __init__(
        self,
        objects: dict[str, Any],
        devices: set[Any],
        chosen: dict[str, str],
        found: Collection[str] = (),
        noted: Collection[str] = (),
        wrappers: Sequence[Any] = (),
    ) -> None:
        """`found` has the names that `keep()` was not given, and `noted` the small followers.

        `chosen` has the script's settings, and `wrappers` the DDP models.
        """
        self._objects, self._found, self._generators = objects, found, Generators(devices)
        self._names = {id(each): name for name, each in objects.items()}
        self.parts = {name: stateful(each, name in noted) for name, each in objects.items()}
        self.modules = {n: each for n, each in objects.items() if isinstance(each, torch.nn.Module)}
        attributes = _ModuleAttributes(self.modules, wrappers)
        self.parts[ATTRIBUTES] = Stateful(attributes.get, attributes.set, True)
        # Last, since loading another object may draw numbers.
        self.parts[RANDOM] = Stateful(self._generators.get, self._generators.set, False)
        self.has_scaler = any(isinstance(each, torch.amp.GradScaler) for each in objects.values())
        self._settings = chosen
        self.constants: Note = {SETTINGS: serialize.dumps(chosen)}
        self._too_large: set[str] = set()
        usual = Stateful, torch.nn.Module, torch.optim.Optimizer, torch.Generator, DataLoader
        self._custom = [
            n
            for n, e in objects.items()
            if not (isinstance(e, usual) or _is_scheduler_or_scaler(e))
        ]

    def dumps(self, name: str, state: Any) -> bytes:
        """Pickles one object's state. Raises TooLarge for a large one that was only found."""
        is_bounded = name in self._found and name not in self.modules
        limit = _LARGE_BYTES if is_bounded else None
        return serialize.dumps(state, self._names, limit, read_device=deferred.bytes_or_placeholder)

    def loads(self, name: str, note: Note) -> Any:
        """Unpickles one object's state from a note. Its present state's classes are allowed."""

        def own_state() -> bytes:
            return serialize.dumps(self.parts[name].get(), self._names)

        return serialize.loads(note[name], own_state, objects=self._objects)

    def make(self, warn: Callable[[str], None], inexact: str = "") -> Note:
        """Returns a note of all objects. One that cannot be pickled is left out, with a warning."""
        note = dict(self.constants)
        if inexact:
            note[INEXACT] = serialize.dumps(inexact)
        for name, part in self.parts.items():
            try:
                if name in self._too_large:
                    raise serialize.TooLarge
                note[name] = self.dumps(name, part.get())
            except serialize.TooLarge:
                self._too_large.add(name)
                warn(
                    f"{name} is not kept, since it has over {_LARGE_BYTES >> 20} MiB of state. "
                    "Pass it to keep() to have that copied in every step."
                )
            except Exception as error:
                warn(f"{name} is not kept, since its state cannot be pickled ({_reason(error)})")
            if len(note.get(name, b"")) > _LARGE_BYTES:
                warn(
                    f"{name} has over {_LARGE_BYTES >> 20} MiB of state, which is copied twice a "
                    "step. Only parameters and optimizers' state are left until a failure."
                )
        return note

    def generators_at_last_note(self) -> dict[str, bytes]:
        return self._generators.last

    def rates(self) -> list[Any]:
        optimizers = (
            each for each in self._objects.values() if isinstance(each, torch.optim.Optimizer)
        )
        return [group.get("lr") for each in optimizers for group in each.param_groups]

    def positions(self) -> bytes:
        """Returns the pickled state of the objects that may be streams of data.

        If it changes as a loop fetches an item, that loop draws on an object whose position is
        kept.
        """
        states = []
        for name in (each for each in self._custom if each not in self._too_large):
            try:
                states.append(self.dumps(name, self.parts[name].get()))
            except Exception as error:
                _reason(error)  # the next note names it
        return b"".join(states)

    def rehearse(self, note: Note, classes: dict[Any, Any], warn: Callable[[str], None]) -> None:
        """Loads a note on trial, and warns of each object that a restart could not restore.

        `classes` are those that a new process would know.
        """
        random = self._generators.get()
        for name in (each for each in self.parts if each in note and each not in self.modules):
            try:
                state = serialize.loads(note[name], objects=self._objects, classes=classes)
                if name in self._custom and (clone := self._clone(name)) is not None:
                    clone.load_state_dict(state)
            except Exception as error:
                warn(f"{name} could not be restored after a fault, since {_reason(error)}")
        self._generators.set(random)

    def _clone(self, name: str) -> Any:
        """Returns a clone of an object that is made of plain data, and None for any other.

        Loading a state into a clone of any other could change the script's own objects.
        """

        def require_plain(part: Any) -> None:
            is_data = isinstance(part, torch.Tensor) or type(part).__module__ == "numpy"
            if not (is_data or serialize.is_allowed(part) or serialize.is_allowed(type(part))):
                raise Refused

        thing = self._objects[name]
        try:
            attributes = serialize.dumps(vars(thing), limit=_LARGE_BYTES, check=require_plain)
            clone = None if hasattr(thing, "__del__") else object.__new__(type(thing))
        except (Refused, serialize.TooLarge, TypeError):
            return None
        if clone is not None:
            vars(clone).update(serialize.loads(attributes))
        return clone

    def apply(self, note: Note, step: int) -> list[str]:
        """Sets all objects from a note, inside `keep()`. Returns what is not exact."""
        inexact = []
        for name in self.parts:
            if name not in note and name == RANDOM:
                self._generators.reseed(step)
                inexact.append(f"{name} have new seeds")
            elif name in note:
                inexact += self._set(name, note)
            elif name in self._objects:
                inexact.append(f"{name} is left as the script has made it")
        return inexact

    def head_for(self, note: Note) -> None:
        """Tells the loaders at which state the way back will end."""
        for name, each in self._objects.items():
            if isinstance(each, DataLoader) and name in note:
                loaders.head_for(each, self.loads(name, note))

    def set_again(self, note: Note) -> list[str]:
        """Sets the objects from a note, at a place on the way back. Returns what is not exact.

        An object of the script's own that has come to the right state by itself is left alone.
        Some, such as loaders, put off what they load until their next pass, which would then begin
        in the middle.
        """
        inexact = []
        for name in (each for each in self.parts if each in note):
            if isinstance(loader := self._objects.get(name), DataLoader):
                loaders.move_to(loader, self.loads(name, note))
            elif name not in self._custom or not self._has_state(name, note):
                inexact += self._set(name, note)
        return inexact

    def _has_state(self, name: str, note: Note) -> bool:
        with contextlib.suppress(Refused):  # `_set` will say so
            return serialize.equal(self.loads(name, note), self.parts[name].get())
        return False

    def _set(self, name: str, note: Note) -> list[str]:
        try:
            self.parts[name].set(self.loads(name, note))
        except Exception as error:
            return [f"{name} is left as the script has made it, since {_reason(error)}"]
        return []

    def changed_settings(self, note: Note) -> list[str]:
        """Returns a text for each setting that the script has changed since the note was made."""
        kept = serialize.loads(note[SETTINGS]) if SETTINGS in note else {}
        return [
            f"{name} was {kept[name]} and is now {value}"
            for name, value in self._settings.items()
            if kept.get(name, value) != value
        ]


def _reason(error: Exception) -> str:
    """Returns a short text for an error from the script's own methods.

    It raises the error again if that is the job's failure, or comes from a signal handler.
    """
    if isinstance(error, AdjournError) or is_from_signal_handler(error):
        raise error
    text = str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
    return render.shorten(text, 200)
