"""Keeping what an abort has spoiled from the program.

An abort ends the unfinished collectives without an error, and the stream goes on to compute with
their unreduced tensors. While the fence is up, a read from the device raises instead.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from adjourn._group import exceptions
from adjourn._model.cause import Cause, PeerFailed
from adjourn._os import console, threads
from adjourn._torch import host_reads

_current: "Fence | None" = None
_passing: set[int] = set()  # threads


def _error_class(cause: Cause) -> type[BaseException]:
    """A class, since only that can be raised in another thread."""

    base: Any = PeerFailed if exceptions.program_knows_us() else exceptions.Stopped

    class DeviceDataSpoiled(base):  # type: ignore[misc]
        __module__, __qualname__ = "adjourn", base.__name__

        def __init__(self, *_: object) -> None:
            super().__init__(cause)

        def __str__(self) -> str:
            return f"the GPU's data cannot be read, since collectives were aborted: {cause}"

    return DeviceDataSpoiled


class Fence:
    def __init__(self, cause: Cause, is_ending: Callable[[], bool]) -> None:
        global _current
        lift()
        self.error, self._is_ending = _error_class(cause), is_ending
        self._older_threads: list[threading.Thread] | None = None  # known once the group has closed
        self._wrappers = host_reads.checked(self._check)
        self._thread_hook = threading.excepthook
        threading.excepthook = self._on_thread_error
        _current = self

    def group_has_closed(self) -> None:
        """A program that handles the failure and goes on gets its GPU back."""
        me = threading.current_thread()
        self._older_threads = [thread for thread in threading.enumerate() if thread is not me]

    def _check(self) -> None:
        if threads.own_id() in _passing:
            return
        if self._older_threads is None or self._is_ending():
            raise self.error()
        older = [thread.ident for thread in self._older_threads if thread.is_alive()]
        uncaught = None if console.is_interactive() else getattr(sys, "last_value", None)
        in_flight = exceptions.chain(sys.exc_info()[1] or uncaught)
        if threads.own_id() in older or any(map(exceptions.reported_cause, in_flight)):
            raise self.error()
        if not older and threads.in_main_thread():
            self.close()

    def _on_thread_error(self, arguments: Any) -> None:
        if arguments.exc_type is self.error and self._thread_hook is threading.__excepthook__:
            name = arguments.thread.name if arguments.thread else "a thread"
            console.say(f"{name} was stopped as it read from the GPU, whose data is now spoiled")
        else:
            self._thread_hook(arguments)

    def close(self) -> None:
        self._wrappers.close()
        if threading.excepthook == self._on_thread_error:
            threading.excepthook = self._thread_hook


def raise_if_up() -> None:
    """After a wait for the device: an abort may have ended it."""
    if _current:
        raise _current.error()


@contextlib.contextmanager
def passing() -> Iterator[None]:
    """For this thread's reads of data that is known to be sound."""
    _passing.add(threads.own_id())
    try:
        yield
    finally:
        _passing.discard(threads.own_id())


def lift() -> None:
    """For a new group, which begins from a state that the program knows to be good."""
    global _current
    if _current:
        _current.close()
    _current = None
