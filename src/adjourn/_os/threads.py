"""Threads that the user's program neither sees nor waits for, and waits that end."""

import _thread
import contextlib
import ctypes
import functools
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_LEFT_TO_MAIN = signal.valid_signals() - _FAULTS

ours: set[int] = set()


class Task(Generic[T]):
    """Runs `function` at once, on a thread that `threading.enumerate()` does not list."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._done = threading.Event()
        self._outcome: list[T] = []
        self._error: BaseException | None = None
        _thread.start_new_thread(self._run, ([function],))

    def _run(self, function: list[Callable[[], T]]) -> None:
        ours.add(_thread.get_ident())
        signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_MAIN)
        try:
            # Popped, so that native objects in the closure are freed before anyone is told
            # that we are done: freeing them during interpreter shutdown aborts the process.
            self._outcome.append(function.pop()())
        except BaseException as error:
            # The store's errors are expected, and their frames would keep its connection open.
            self._error = error.with_traceback(None) if isinstance(error, RuntimeError) else error
        ours.discard(_thread.get_ident())
        self._done.set()

    def wait(self, seconds: float | None) -> bool:
        return self._done.wait(None if seconds is None else max(seconds, 0))

    def result(self, seconds: float | None) -> T:
        if not self.wait(seconds):
            raise TimeoutError(f"no answer in {seconds:g} s")
        if self._error is not None:
            raise self._error
        return self._outcome[0]


class Worker:
    """Does errands one after another, so that whoever hands them over never blocks."""

    def __init__(self) -> None:
        self._errands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.add = self._errands.put
        self._task = Task(self._work)

    def _work(self) -> None:
        while errand := self._errands.get():
            with contextlib.suppress(RuntimeError, OSError):  # the store has gone
                errand()

    def finish(self, seconds: float) -> None:
        self._errands.put(None)
        with contextlib.suppress(TimeoutError):
            self._task.result(seconds)


def bounded(function: Callable[[], T], seconds: float) -> T:
    """Call something that may never return, such as a request to a frozen store."""
    try:
        task = Task(function)
    except RuntimeError:
        return function()  # Python 3.12 starts no threads from an exit hook
    return task.result(seconds)


def poll(ready: Callable[[], object], seconds: float, longest_pause: float = 0.05) -> bool:
    """Ask ever less often until `ready` says yes or the time is up."""
    deadline = time.monotonic() + seconds
    pause = 0.0005
    while not ready():
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            return False
        time.sleep(min(pause, remaining))
        pause = min(pause * 1.5, longest_pause)
    return True


def is_runnable(native_id: int) -> bool:
    """Whether a thread is computing or waiting for a core. Known on Linux alone."""
    try:
        with open(f"/proc/self/task/{native_id}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] != b"S"
    except (OSError, IndexError):
        return False


def signal_thread(native_id: int, number: int) -> None:
    """Signal a thread of this process that Python did not start, if the C library can."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).tgkill(os.getpid(), native_id, number)


def cpu_clock() -> Callable[[], float]:
    """The calling thread's CPU time, for other threads to read. On macOS, the process's."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time
    return functools.partial(time.clock_gettime, time.pthread_getcpuclockid(_thread.get_ident()))
