"""Works with torch's registry of process groups, in a rank.

The first part opens the default group, and finds groups and their backends. The second frees the
backends of closed groups at a safe moment, since gloo's destructor joins threads and can block. The
last clears what torch and Accelerate remember of an earlier init, for a retry in this process.
"""

import contextlib
import importlib
import inspect
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator
from datetime import timedelta
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.distributed import distributed_c10d

from adjourn._os.threads import Task, poll
from adjourn._torch import backends, contract, patch, stores
from adjourn._torch.backends import Backend

c10d: Any = distributed_c10d
ProcessGroup = Any

_FREE_SECONDS = 1.0

# Default arguments in these modules are bound to the world that exists when they are imported.
_PINNING_MODULES = (
    "torch.distributed.nn.functional",
    "torch.distributed.optim.zero_redundancy_optimizer",
    "torch.distributed.fsdp.sharded_grad_scaler",
)
_MESH_CACHES = (
    "torch.distributed.tensor._redistribute",
    "torch.distributed.tensor._collective_utils",
    "torch.distributed.tensor._sharding_prop",
)

# The backends of closed groups that something else still refers to. If DDP's Reducer dropped
# the last reference, it would hold the GIL while gloo joins a thread that needs it.
_closed: list[tuple[weakref.ref[ProcessGroup], list[Any]]] = []
_freeing: list[Task[None]] = []
_overdue: list[Task[None]] = []
_has_woken = False


def init_arguments(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Returns the arguments of a call of `init_process_group` by name, without the defaults."""
    signature = inspect.signature(patch.original("init_process_group"))
    return dict(signature.bind(*args, **kwargs).arguments)


def init(arguments: dict[str, Any]) -> None:
    """Calls torch's own `init_process_group`, and undoes what would spoil a later call."""
    hook = sys.excepthook
    try:
        patch.original("init_process_group")(**arguments)
    finally:
        sys.excepthook = hook  # torch wraps it once more at every init, and never unwraps it
        if default() is None:
            registry().group_count = 0  # or the next init would use other keys than its peers


def registry() -> Any:
    """Returns torch's `_world`, or, after a warning, a substitute with only the default group."""
    found = getattr(c10d, "_world", None)
    if all(hasattr(found, name) for name in ("pg_names", "pg_group_ranks", "group_count")):
        return found
    contract.warn(contract.REGISTRY)
    names = {group: group.group_name for group in filter(None, [default()])}
    return SimpleNamespace(pg_names=names, pg_group_ranks={}, group_count=0)


def count() -> int:
    """Returns the number that the next group will get as its name."""
    return int(registry().group_count)


def default() -> ProcessGroup | None:
    return c10d.GroupMember.WORLD


def default_store() -> Any:
    return c10d._get_default_store()


def default_timeout(backend: str | None) -> timedelta:
    return timedelta(minutes=10 if str(backend).lower() == "nccl" else 30)


def groups() -> dict[ProcessGroup, str]:
    """Returns every live group with its name, in the order in which torch closes them."""
    return dict(sorted(registry().pg_names.copy().items(), key=lambda item: item[1], reverse=True))


def timeout_of(native: Any) -> timedelta:
    """Returns the timeout of one of torch's backend objects, or the default if it shows none."""
    found = getattr(getattr(native, "options", None), "_timeout", None)
    return default_timeout(None) if found is None else found


def shortest_timeout() -> float:
    """Returns the shortest timeout in seconds, of all live groups whose backend shows one."""
    natives = (each for some in by_backend(groups()).values() for each in some)
    found = (getattr(getattr(each, "options", None), "_timeout", None) for each in natives)
    return min(filter(None, found), default=default_timeout(None)).total_seconds()


def members(group: ProcessGroup) -> Collection[int]:
    """Returns the group's global ranks, in the order of their ranks within it."""
    return list(registry().pg_group_ranks.get(group, ()))


def is_work(thing: object) -> bool:
    """Whether this is a collective's handle, or one of the functions that return one."""
    is_collective = inspect.isfunction(thing) and thing.__module__ == c10d.__name__
    return is_collective or issubclass(type(thing), c10d.Work)


def natives(group: ProcessGroup) -> list[Any]:
    """Returns torch's backend objects behind a group, such as its `ProcessGroupGloo`."""
    found = []
    with contextlib.suppress(RuntimeError, AttributeError):  # a group written in Python has none
        for device in group._device_types:
            native = group._get_backend(device)
            native = getattr(native, "wrapped_pg", native)
            if native not in found:
                found.append(native)
    return found


def by_backend(some_groups: Iterable[ProcessGroup]) -> dict[Backend, list[Any]]:
    """Returns the backend objects of these groups by kind. Unknown kinds are left out."""
    every = [native for group in some_groups for native in natives(group)]
    found = {backend: list(filter(backend.includes, every)) for backend in backends.KNOWN}
    return {backend: own for backend, own in found.items() if own}


def backends_in_use() -> list[Backend]:
    return list(by_backend(groups()))


def on_device(some_groups: Iterable[ProcessGroup]) -> list[tuple[Backend, Any]]:
    """Returns the backend objects of these groups that queue their collectives on a device."""
    found = by_backend(some_groups).items()
    return [(backend, each) for backend, own in found if backend.runs_on_device for each in own]


def is_only_gloo(group: ProcessGroup) -> bool:
    own = natives(group)
    return bool(own) and all(map(backends.GLOO.includes, own))


def wake(victims: Iterable[ProcessGroup]) -> None:
    """Makes the calls that are blocked in these groups raise, where an abort would not."""
    global _has_woken
    _has_woken = True
    for backend, own in by_backend(victims).items():
        backend.wake(own)


def wake_closed() -> None:
    """Closes the connections of destroyed groups that the program still refers to."""
    wake(filter(None, [group() for group, _ in _closed]))


def keep_backends(victims: Iterable[ProcessGroup]) -> None:
    """Holds the backends of groups that are being closed, so that only `free_closed` frees them."""
    _closed.extend((weakref.ref(group), natives(group)) for group in victims)


def free_closed(wait: bool = True) -> list[weakref.ref[ProcessGroup]]:
    """Frees the backends of the closed groups that nothing refers to, and returns the other groups.

    Gloo's destructor mostly sleeps, so a caller in a hurry leaves the `wait` to a later call.
    """
    if any(group() is not None for group, _ in _closed):
        _unpin()
    unheld = [kept for group, kept in _closed if group() is None]
    _closed[:] = [(group, kept) for group, kept in _closed if group() is not None]
    for kept in filter(None, unheld):
        if _has_woken:
            # On another thread, since the destructor waits for a send that a wake has stranded.
            _freeing.append(Task(kept.clear, or_inline=True))
        else:
            kept.clear()
    while wait and _freeing:
        if not (task := _freeing.pop()).wait(_FREE_SECONDS):
            _overdue.append(task)
    return [group for group, _ in _closed]


def never_free() -> None:
    """Leaks the remaining backends at exit, and waits briefly for those that are being freed.

    A destructor could otherwise wait for a send that will never end, or call a device.
    """
    stores.leak(_closed)
    # A destructor that is only slow would abort the process if it returned during shutdown.
    poll(lambda: all(task.wait(0) for task in _freeing + _overdue), 3 * _FREE_SECONDS)


def _unpin() -> None:
    """Removes closed groups from the default arguments of torch's functions."""
    closed = {id(group()) for group, _ in _closed}
    for module in filter(None, map(sys.modules.get, _PINNING_MODULES)):
        for function in _members(module):
            if inspect.isfunction(function) and function.__defaults__:
                defaults = function.__defaults__
                function.__defaults__ = tuple(None if id(d) in closed else d for d in defaults)


def clear_caches() -> None:
    """Clears DTensor's caches, which hold the device meshes of an earlier init."""
    if api := sys.modules.get("torch.distributed.tensor._api"):
        with contract.tolerated(contract.MESH_CACHES):
            propagator = api.DTensor._op_dispatcher.sharding_propagator
            propagator.propagate_op_sharding.cache.cache_clear()
        if clear := getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", None):
            clear()
    for module in filter(None, map(sys.modules.get, _MESH_CACHES)):
        getattr(module, "_planner_cache", {}).clear()
        for function in _cached_functions(module):
            function.cache_clear()


def _cached_functions(module: ModuleType) -> list[Any]:
    functions = (getattr(member, "__func__", member) for member in _members(module))
    return [function for function in functions if getattr(function, "cache_clear", None)]


def _members(module: ModuleType) -> Iterator[Any]:
    """Yields what a module holds, with the attributes of its classes in place of the classes."""
    for thing in list(vars(module).values()):
        yield from vars(thing).values() if isinstance(thing, type) else [thing]


def wait_for_inductor() -> None:
    """Waits for an import of `torch._inductor` that another thread has begun.

    After a timeout, legacy NCCL imports it on a thread of its own, to print a stack. The next init
    would wait for that import, and use up the timeout of the new group.
    """
    if "torch._inductor" in sys.modules:
        with contextlib.suppress(ImportError):  # the script has not asked for it
            importlib.import_module("torch._inductor")


def reset_frameworks() -> None:
    """Resets the singletons in which Accelerate holds the process group, for a new attempt."""
    if state := sys.modules.get("accelerate.state"):
        with contract.tolerated(contract.ACCELERATE_STATE):
            for singleton in state.PartialState, state.AcceleratorState, state.GradientState:
                singleton._reset_state()
