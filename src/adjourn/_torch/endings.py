"""Destroys and aborts a rank's process groups. Any of the rank's threads may call this.

Each group is either destroyed or aborted, whichever begins first. Both free NCCL's communicator,
and neither of torch's NCCL backends is safe if the two overlap.
"""

import contextlib
import functools
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist

from adjourn._os import clock, debug, sync, threads
from adjourn._os.threads import Task
from adjourn._torch import contract, devices, patch, stores, world
from adjourn._torch.world import ProcessGroup

# For each group whose end has begun: an event that is set after its abort, or None for a destroy.
_begun: weakref.WeakKeyDictionary[ProcessGroup, sync.Flag | None]
_begun = weakref.WeakKeyDictionary()


def watching_destroy() -> contextlib.AbstractContextManager[None]:
    """Returns a context that keeps a destroy by the script or a framework apart from our abort.

    A destroy that comes second waits for the abort, and then leaves the backends alone.
    """

    def shutdown(original: Callable[[ProcessGroup], None], group: ProcessGroup) -> None:
        if aborted := _begun.setdefault(group, None):
            aborted.wait()
        else:
            original(group)

    contract.check(contract.BACKENDS, contract.ABORT)
    return contract.wrapped(contract.BACKENDS, dist.ProcessGroup, "shutdown", shutdown)


def abort(victims: Collection[ProcessGroup]) -> list[Task[None]]:
    """Aborts the groups, which stay registered so that `finally` blocks can still destroy them.

    NCCL's abort releases its own kernels, and then waits for the whole device, where another
    group's kernel may be stuck. So the groups on a device are aborted side by side, on threads
    whose tasks are returned.
    """
    batches: dict[Any, list[ProcessGroup]] = defaultdict(list)
    for group in victims:
        done = sync.Flag()
        if _begun.setdefault(group, done) is not done:
            continue
        if natives := world.on_device([group]):
            backend, native = natives[0]
            batches[backend if backend.aborts_together(native) else group].append(group)
        else:
            _abort(group)
            done.set()
    return [
        Task(functools.partial(_abort_on_device, batch), or_inline=True)
        for batch in batches.values()
    ]


def _abort(group: ProcessGroup) -> None:
    try:
        group.abort()
    except Exception:  # the other groups must still be aborted
        debug.log("the abort of a group raised", exc_info=True)


def _abort_on_device(batch: list[ProcessGroup]) -> None:
    backend, first = world.on_device(batch)[0]
    try:
        devices.adopt_thread()
        with backend.aborting() if backend.aborts_together(first) else contextlib.nullcontext():
            for group in batch:
                _abort(group)
    finally:
        for done in filter(None, map(_begun.get, batch)):
            done.set()


def destroy(victims: Collection[ProcessGroup]) -> None:
    """Calls torch's own `destroy_process_group` for these groups. The default group ends all."""
    function = patch.original("destroy_process_group")
    for group in [None] if world.default() in victims else victims:
        function(group)


class _GivenUp(Exception):
    """Ends a destroy that returns late, before it resets the registry of a later init."""


class BackgroundDestroy:
    """A destroy on another thread, which the caller can give up by `close()`.

    NCCL's destroy waits for every CUDA graph that uses the group, and so may never return.
    """

    def __init__(self, victims: Collection[ProcessGroup]) -> None:
        self.last_progress = clock.now()
        self._is_given_up = False
        self._wrappers = contextlib.ExitStack()
        self._victims = victims
        for kind in {type(group) for group in victims}:
            wrapper = contract.wrapped(contract.BACKENDS, kind, "shutdown", self._shut_down)
            self._wrappers.enter_context(wrapper)
        self.task = Task(self._run, or_inline=True)

    def _run(self) -> None:
        victims, self._victims = self._victims, ()
        if world.on_device(victims):
            devices.synchronize()  # shutdown would wait too, but could no longer be aborted
        if not self._is_given_up:
            destroy(victims)

    def _shut_down(self, original: Callable[[ProcessGroup], Any], group: ProcessGroup) -> None:
        original(group)
        self.last_progress = clock.now()
        if self._is_given_up:
            raise _GivenUp

    def close(self) -> None:
        self._is_given_up = True
        self._wrappers.close()


def leave_behind(victims: Collection[ProcessGroup]) -> None:
    """Unregisters groups whose destroy is blocked, and makes sure that they are never freed.

    Their destructors would block too. CUDA graphs are leaked as well, since freeing one could let
    that destroy go on during interpreter shutdown.
    """
    graphs = [each for each in gc.get_objects() if issubclass(type(each), torch.cuda.CUDAGraph)]
    stores.leak([*victims, *graphs])
    forget(victims)


def forget(victims: Collection[ProcessGroup]) -> None:
    """Unregisters groups that were aborted or given up, without any call that could block."""
    c10d, names = world.c10d, world.registry().pg_names
    if not hasattr(c10d, "_abort_process_group"):
        contract.warn(contract.ABORT)
        return destroy(victims)
    if world.default() in victims:
        if release := getattr(c10d, "_release_nvshmem_team_pool_after_abort", None):  # 2.16
            for name in names.values():
                release(name)
        names.clear()  # torch ends what it finds here, and resets the rest
        victims = [None]
    skip = _skipped_on_this_thread()
    with (
        contract.wrapped(contract.BACKENDS, dist.ProcessGroup, "abort", skip),
        contract.wrapped(contract.BACKENDS, dist.ProcessGroup, "_get_backend", skip),
    ):
        for group in victims:
            c10d._abort_process_group(group)


def _skipped_on_this_thread() -> Callable[..., Any]:
    """Returns a wrapper that does nothing on the calling thread, and calls through on others."""
    thread = threads.own_id()
    return lambda original, *args: None if threads.own_id() == thread else original(*args)
