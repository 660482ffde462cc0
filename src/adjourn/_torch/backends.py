"""Puts the differences between gloo, NCCL and the other backends behind one interface.

A rank's guard uses it from several threads, to make groups, to see their failures and to abort
them. A `native` is one of torch's backend objects behind a process group, such as a
`ProcessGroupGloo`.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from adjourn._os import network, sync, threads
from adjourn._os.threads import Task, is_runnable, poll, signal_thread
from adjourn._torch import devices, flight_recorder, stores

TIMEOUT, BROKEN = "timeout", "broken"


class Backend:
    """One kind of backend. The defaults suit one whose `abort()` and `shutdown()` suffice."""

    # Collectives are queued on a device, so the host runs ahead of them, and a wait that an abort
    # has ended returns without raising.
    runs_on_device = False
    # An abort does not end a transfer that is under way, so all ranks must be quiet first.
    aborts_only_when_quiet = False

    def includes(self, native: Any) -> bool:
        """Whether torch's backend object is of this kind."""
        raise NotImplementedError

    def recorder(self, native: Any) -> str | None:
        """Returns the name of the flight recorder that follows its collectives, if any does."""
        return None

    def failure(self, native: Any) -> str | None:
        """Returns TIMEOUT or BROKEN, if torch has seen that and will not raise it in the script."""
        return None

    def is_quiet(self) -> bool:
        """Whether this process moves no data just now."""
        return True

    def may_move_data(self, store_port: int | None) -> bool:
        """Returns False only if it is certain that no data of ours is on its way to a peer."""
        return True

    def wake(self, natives: Sequence[Any]) -> None:
        """Makes the calls that are blocked in these objects raise, where `abort()` would not."""

    def aborts_together(self, native: Any) -> bool:
        """Whether all such objects must be aborted on one thread, inside one `aborting()` block."""
        return False

    def aborting(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context for aborting the objects that `aborts_together` is true of."""
        return contextlib.nullcontext()

    def around_creation(self, backend_argument: str) -> contextlib.AbstractContextManager[None]:
        """Returns the context for making a group. Torch was given that `backend` argument."""
        return contextlib.nullcontext()

    def can_release_creation(self, backend_argument: str) -> bool:
        """Whether `release_creation` works for a group that was asked for with this backend."""
        return False

    def release_creation(self, store: Any, group: str, size: int) -> list[Task[Any]]:
        """Makes a group's blocked constructor return. The caller keeps the tasks until it has."""
        return []

    def retry_settings(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context for a retry loop, in which torch must not end a failed process."""
        return contextlib.nullcontext()


_UNUSED_TAG = 0x7AD10000
_MAX_DUMMIES = 64
_DUMMY_TIMEOUT = timedelta(seconds=5)
_QUIET_NANOSECONDS = 100_000  # of CPU time in a millisecond


class Gloo(Backend):
    """Gloo, whose `abort()` does not wake a blocked collective, so we close its connections."""

    aborts_only_when_quiet = True  # a send that is under way when its connection closes never ends

    def __init__(self) -> None:
        self._started: set[int] = set()  # the threads that appeared while a group was being made

    def includes(self, native: Any) -> bool:
        return isinstance(native, getattr(dist, "ProcessGroupGloo", ()))

    def recorder(self, native: Any) -> str | None:
        return flight_recorder.GLOO

    @contextlib.contextmanager
    def around_creation(self, backend_argument: str) -> Iterator[None]:
        before = _threads()
        yield
        if _may_mean_gloo(backend_argument):
            unrelated = before - self._started
            self._started = _threads() - unrelated

    def is_quiet(self) -> bool:
        """Whether gloo's threads stay idle for a millisecond. Only Linux shows that."""
        own = _threads_named(b"gloo") or self._started  # they have no names in torch 2.9

        def cpu_nanoseconds() -> int:
            return sum(int(_read(each, "schedstat").partition(b" ")[0] or 0) for each in own)

        before = cpu_nanoseconds()
        sync.sleep(0.001)
        was_idle = cpu_nanoseconds() - before < _QUIET_NANOSECONDS
        return was_idle and not any(map(is_runnable, own))

    def may_move_data(self, store_port: int | None) -> bool:
        """Looks at gloo's threads and at the sockets.

        On a slow link the threads are idle, but the peer has yet to acknowledge some data.
        """
        is_tcp = os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP").startswith("TCP")
        if not (is_tcp and os.path.exists("/proc/self/schedstat")):  # gVisor reports no queues
            return True

        def is_still() -> bool:
            return self.is_quiet() and not network.is_sending(store_port) and self.is_quiet()

        return not poll(is_still, 0.05, 0.002)  # an idle event loop wakes up every 10 ms

    def wake(self, natives: Sequence[Any]) -> None:
        """Closes the connections of these objects, so that their blocked calls raise.

        For each connection, gloo waits up to 10 ms for its event loop to run. We send signals to
        the loop's thread meanwhile, which make it run at once.
        """
        closing = Task(lambda: list(map(_close_connections, natives)), or_inline=True)
        loops, pause = _threads_named(b"gloo_tcp_loop"), 0.0005
        while not closing.wait(pause):
            pause = min(pause * 1.02, 0.1)
            if number := threads.spare_signal():
                for loop in loops:
                    signal_thread(loop, number)
        closing.result(0)

    def can_release_creation(self, backend_argument: str) -> bool:
        return _may_mean_gloo(backend_argument)

    def release_creation(self, store: Any, group: str, size: int) -> list[Task[Any]]:
        """Joins the group in place of each missing member, since the constructor waits for all."""
        store = dist.PrefixStore("cpu/", dist.PrefixStore(f"{group}/", stores.another(store)))

        def join_as(rank: int) -> Any:
            create: Any = dist.ProcessGroupGloo
            return create(stores.another(store), rank, size, _DUMMY_TIMEOUT)

        tasks: list[Task[Any]] = []
        for rank in range(size):
            if len(tasks) < _MAX_DUMMIES and not store.check([f"0/{rank}"]):
                if store.add(f"adjourn/dummy/{rank}", 1) == 1:
                    tasks.append(Task(functools.partial(join_as, rank)))
        return tasks


def _may_mean_gloo(backend_argument: str) -> bool:
    return "gloo" in backend_argument or backend_argument == "undefined"


def _read(thread: int, name: str) -> bytes:
    """Returns the start of one of a thread's files in /proc."""
    try:
        with open(f"/proc/self/task/{thread}/{name}", "rb", buffering=0) as file:
            return file.read(1024)
    except OSError:
        return b""  # the thread has ended


def _threads() -> set[int]:
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return set()  # not Linux, or no descriptor is free


def _threads_named(name: bytes) -> set[int]:
    return {thread for thread in _threads() if name in _read(thread, "comm")}


def _close_connections(native: Any) -> None:
    """Lets a receive time out, upon which gloo closes every connection of that context."""
    contexts = len(getattr(native.options, "_devices", ())) or 1
    peers = [rank for rank in range(native.size()) if rank != native.rank()]
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + contexts):
        for peer in peers:
            try:
                buffer = torch.empty(1, device="cpu")
                native.recv([buffer], peer, tag).wait(timedelta(milliseconds=1))
            except RuntimeError as error:
                # A peer that has already gone fails the receive without closing the others.
                if "Timed out" in str(error) or "pair closure" in str(error):
                    break


_ERROR_HANDLING, _OLD_ERROR_HANDLING = (
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "NCCL_ASYNC_ERROR_HANDLING",
)
_DO_NOTHING, _ABORT_AND_EXIT, _ONLY_ABORT, _ONLY_EXIT = "0123"
_DUMP_ON_TIMEOUT = "TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_FR_DUMP_ON_TIMEOUT"
_DUMP_WAIT = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
_RECORDERS = {"ProcessGroupNCCL2": "nccl2", "ProcessGroupNCCLLazy": "nccl-lazy"}


class Nccl(Backend):
    """NCCL, through torch's legacy `ProcessGroupNCCL` or its newer nccl2 and nccl-lazy."""

    runs_on_device = True

    def __init__(self) -> None:
        self._is_in_retry_loop = False

    def includes(self, native: Any) -> bool:
        return "nccl" in type(native).__name__.lower()

    def recorder(self, native: Any) -> str | None:
        name = _RECORDERS.get(type(native).__name__, flight_recorder.LEGACY_NCCL)
        is_followed = flight_recorder.exists(name) and not _waits_are_blocking()
        return name if is_followed else None

    def failure(self, native: Any) -> str | None:
        mode = os.environ.get(_ERROR_HANDLING) or os.environ.get(_OLD_ERROR_HANDLING)
        is_left_to_script = (
            (mode in (_DO_NOTHING, _ONLY_ABORT) and not self._is_in_retry_loop)
            or _waits_are_blocking()
            or getattr(getattr(native, "options", None), "enable_reconfigure", False)
        )
        if is_left_to_script or not hasattr(native, "get_error"):
            return None
        return {"SUCCESS": None, "TIMEOUT": TIMEOUT}.get(native.get_error().name, BROKEN)

    def aborts_together(self, native: Any) -> bool:
        """True for nccl2, which aborts on the calling thread, under a lock shared with its splits.

        The legacy backend aborts on a thread of its own, which our `ncclGroupStart` does not reach.
        """
        return type(native).__name__ in _RECORDERS and _library() is not None

    @contextlib.contextmanager
    def aborting(self) -> Iterator[None]:
        """Opens an NCCL group call, in which NCCL releases all kernels before it waits for any."""
        library = _library()
        assert library
        library.ncclGroupStart()
        try:
            yield
        finally:
            library.ncclGroupEnd()

    def around_creation(self, backend_argument: str) -> contextlib.AbstractContextManager[None]:
        """Sets the variables that torch reads as it makes a group, so that we handle its errors.

        Our watchdog learns of those errors from `failure`.
        """
        values = {}
        if "nccl" in backend_argument.lower() or backend_argument == "undefined":
            # Otherwise a CUDA error that the legacy watchdog sees first becomes a SIGABRT.
            if "TORCH_NCCL_RETHROW_CUDA_ERRORS" not in os.environ:
                values["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"
            # Otherwise a timeout releases the stream, and the script goes on with garbage.
            if _error_handling_came_from_launcher():
                values[_ERROR_HANDLING] = _ONLY_EXIT
        return _environment(values)

    @contextlib.contextmanager
    def retry_settings(self) -> Iterator[None]:
        values: dict[str, str] = {}
        # A dump request makes the heartbeat monitor kill the process, and its key has no prefix.
        if not any(name in os.environ for name in _DUMP_ON_TIMEOUT):
            values |= dict.fromkeys(_DUMP_ON_TIMEOUT, "0")
        is_users = _ERROR_HANDLING in os.environ or _OLD_ERROR_HANDLING in os.environ
        if not is_users or _error_handling_came_from_launcher():
            values[_ERROR_HANDLING] = _DO_NOTHING
            # After an error the legacy watchdog sleeps for a minute, and blocks every collective.
            values[_DUMP_WAIT] = os.environ.get(_DUMP_WAIT, "1")
        self._is_in_retry_loop = True
        try:
            with _environment(values):
                yield
        finally:
            self._is_in_retry_loop = False


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets these environment variables inside the block."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Returns the NCCL library that torch calls, looked up in the linker's order.

    We call it directly since torch's nccl2 backend has no `_group_start`.
    """
    for name in None, "libnccl.so.2", "librccl.so.1":
        with contextlib.suppress(OSError):  # it is not loaded
            if hasattr(library := ctypes.CDLL(name, os.RTLD_NOLOAD), "ncclGroupStart"):
                return library
    return None


def _waits_are_blocking() -> bool:
    """Whether waits block. Torch then runs no watchdog, and raises in the waiting rank."""
    value = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT", "")
    return value.lower() in ("1", "y", "yes", "t", "true")


def _error_handling_came_from_launcher() -> bool:
    """Whether TORCH_NCCL_ASYNC_ERROR_HANDLING is a launcher's default, not the user's choice.

    Both torchrun and `adjourn run` set it to 1 if the user has not set it.
    """
    if os.environ.get(_ERROR_HANDLING) != _ABORT_AND_EXIT or _OLD_ERROR_HANDLING in os.environ:
        return False
    if "ADJOURN_RANK" in os.environ:
        return "ADJOURN_NCCL_DEFAULT" in os.environ
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    import psutil

    try:
        return any(_ERROR_HANDLING not in p.environ() for p in psutil.Process().parents()[:1])
    except psutil.Error:
        return False


class OtherAccelerator(Backend):
    """Any other backend that queues its collectives on a device, such as XCCL."""

    runs_on_device = True

    def includes(self, native: Any) -> bool:
        kind = type(native).__name__.lower()
        name = kind.removeprefix("processgroup")
        return "nccl" not in kind and devices.type_for(name) is not None


GLOO = Gloo()
KNOWN: tuple[Backend, ...] = GLOO, Nccl(), OtherAccelerator()
