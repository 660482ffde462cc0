"""Runs threads that the user's program neither sees nor waits for, and signals other threads.

Every thread that adjourn starts is a `Task`, in any of its processes. Such a thread is not listed
by `threading`, and blocks all signals but faults. So a signal goes to one of the program's own
threads, where it can end a sleep.

The file also has `poll`, which most waits are made of, what /proc tells of a thread, and the spare
signal by which `_group/async_raise.py` reaches the main thread.
"""

import contextlib
import ctypes
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Generic, TypeVar

from adjourn._model import render
from adjourn._os import clock, console, debug, internals, sync

T = TypeVar("T")
OnError = Callable[[BaseException], object]

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_LEFT_TO_MAIN = signal.valid_signals() - _FAULTS

own_id = internals.thread_id
# Under gevent, `threading` holds the ids of greenlets.
_main = threading.main_thread().ident or 0
_main = own_id() if threading.get_ident() == _main else _main

ours: set[int] = set()  # the ids of adjourn's own running threads
_reported: set[str] = set()


class ThreadStartError(RuntimeError):
    """No thread can start: threads or memory have run out, or Python 3.12 is in its exit hooks."""


class Task(Generic[T]):
    """Runs `function` at once, on a new thread. Whoever starts it collects the `result`.

    For a thread whose result nobody collects, use `background`. With `or_inline`, the function runs
    on the calling thread if no other can be started.
    """

    def __init__(self, function: Callable[[], T], or_inline: bool = False) -> None:
        self._done = sync.Flag()
        self._result: list[T] = []
        self._error: BaseException | None = None
        try:
            internals.start_unlisted_thread(self._run, [function])
        except RuntimeError as error:
            if _came_from_signal_handler(error):
                raise
            debug.log("cannot start a thread for %s: %s", function, error)
            if not or_inline:
                raise ThreadStartError(error) from None
            self._result.append(function())
            self._done.set()

    def _run(self, function: list[Callable[[], T]]) -> None:
        try:
            ours.add(own_id())
            signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_MAIN)
            # Popped, so that native objects in the closure are freed before anyone is told
            # that we are done: freeing them during interpreter shutdown aborts the process.
            self._result.append(function.pop()())
        except BaseException as error:
            debug.log("a task raised", exc_info=True)
            # Torch's errors are expected, and their frames would keep its connections open.
            self._error = error.with_traceback(None) if isinstance(error, RuntimeError) else error
        ours.discard(own_id())
        self._done.set()

    def wait(self, seconds: float | None) -> bool:
        """Returns whether the function has ended, after waiting up to `seconds`, or for ever."""
        return self._done.wait(None if seconds is None else max(seconds, 0))

    def result(self, seconds: float | None) -> T:
        """Returns what the function returned, or raises what it raised, or else TimeoutError."""
        if not self.wait(seconds):
            raise TimeoutError(f"no answer in {seconds:g} s")
        if self._error is not None:
            raise self._error
        return self._result[0]


def _came_from_signal_handler(error: BaseException) -> bool:
    """Whether `error` was raised somewhere else than in the call that starts a thread.

    The script's signal handlers run between any two of our instructions, and may raise anything.
    """
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace is not None and trace.tb_frame.f_code.co_filename != internals.__file__


def describe(name: str, error: BaseException) -> str:
    return f"internal error in {name} ({type(error).__name__}: {render.first_line(error, 200)})"


def warn(name: str, consequence: str) -> OnError:
    """Returns an `on_error` for work that the job can do without. It warns once for each `name`."""

    def on_error(error: BaseException) -> None:
        if name not in _reported:
            _reported.add(name)
            console.say(
                f"warning: {describe(name, error)}, so {consequence}. "
                f"Please report it, with the log that {debug.VARIABLE}=FILE writes."
            )

    return on_error


def call_reporting(function: Callable[[], object], on_error: OnError) -> None:
    """Calls `function` on this thread, and passes any exception to `on_error`."""
    try:
        function()
    except BaseException as error:
        debug.log("a background thread raised", exc_info=True)
        on_error(error)


def background(
    function: Callable[[], object], on_error: OnError, or_inline: bool = False
) -> Task[None]:
    """Starts a thread whose result nobody collects. `on_error` must `warn`, or fail the job."""
    return Task(functools.partial(call_reporting, function, on_error), or_inline)


class Worker:
    """A thread that runs callbacks one after another, so that whoever adds them never blocks."""

    def __init__(self, on_error: OnError) -> None:
        self._callbacks: internals.SimpleQueue[Callable[[], object] | None] = (
            internals.SimpleQueue()
        )
        self.add = self._callbacks.put
        self._task = Task(functools.partial(self._work, on_error))

    def _work(self, on_error: OnError) -> None:
        while callback := self._callbacks.get():
            call_reporting(callback, on_error)
            del callback  # or all that it refers to would live until the next one

    def finish(self, seconds: float) -> Task[None]:
        """Ends the thread after the callbacks that it has, and waits up to `seconds` for it."""
        self._callbacks.put(None)
        self._task.wait(seconds)
        return self._task


def bounded(function: Callable[[], T], seconds: float) -> T:
    """Calls something that may never return. Raises TimeoutError after `seconds`.

    The call then goes on, on its own thread.
    """
    return Task(function, or_inline=True).result(seconds)


def for_each(items: Iterable[T], function: Callable[[T], object], count: int) -> None:
    """Calls `function` for the items in order, on up to `count` threads, of which this is one.

    After an error no more are begun. It is raised once the calls that were under way have ended.
    """
    work = list(items)[::-1]

    def take_until_done() -> None:
        try:
            while True:
                try:
                    item = work.pop()
                except IndexError:  # all are taken
                    return
                function(item)
        finally:
            work.clear()

    helpers = [Task(take_until_done, or_inline=True) for _ in range(min(count, len(work)) - 1)]
    try:
        take_until_done()
    finally:
        for helper in helpers:
            helper.wait(None)
    for helper in helpers:
        helper.result(0)


def is_running(task: Task[T] | None) -> bool:
    return task is not None and not task.wait(0)


def never() -> bool:
    return False


def poll(ready: Callable[[], object], seconds: float, longest_pause: float = 0.05) -> bool:
    """Calls `ready` ever less often until it is true. Returns False if `seconds` pass first."""
    deadline = clock.now() + seconds
    pause = 0.0005
    while not ready():
        remaining = deadline - clock.now()
        if remaining <= 0:
            return False
        sync.sleep(min(pause, remaining))
        pause = min(pause * 1.5, longest_pause)
    return True


def main_id() -> int:
    return _main


def in_main_thread() -> bool:
    return own_id() == _main


def _record_main_thread() -> None:
    global _main
    _main = own_id()


os.register_at_fork(after_in_child=_record_main_thread)


def id_in_proc() -> int:
    """Returns the calling thread's id in /proc, which may belong to another pid namespace."""
    try:
        return int(os.path.basename(os.readlink("/proc/thread-self")))
    except OSError:
        return threading.get_native_id()


def is_runnable(thread: int) -> bool:
    """Whether the thread with this `id_in_proc` is in no ordinary sleep. Known on Linux alone."""
    try:
        with open(f"/proc/self/task/{thread}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] != b"S"
    except (OSError, IndexError):
        return False


def seconds_without_core(thread: int) -> float:
    """Returns for how long in all a thread has waited for a core. It is known on Linux alone."""
    try:
        with open(f"/proc/self/task/{thread}/schedstat", "rb", buffering=0) as file:
            return int(file.read(256).split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0


def signal_thread(native_id: int, number: int, pid: int | None = None) -> bool:
    """Signals a thread by its native id, and returns whether the signal was sent.

    Unlike `pthread_kill`, it reaches a thread that Python did not start, or another process's.
    """
    tgkill = getattr(ctypes.CDLL(None), "tgkill", None)
    return tgkill is not None and tgkill(pid or os.getpid(), native_id, number) == 0


def raise_in(thread: int, kind: type[BaseException]) -> None:
    """Raises `kind` in another thread as its native call returns, before the result is used.

    It does not end that call.
    """
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))


def cpu_clock() -> Callable[[], float]:
    """Returns a function by which any thread can read the calling thread's CPU time.

    On macOS it reads the whole process's.
    """
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time
    return functools.partial(time.clock_gettime, time.pthread_getcpuclockid(own_id()))


_SPARE_SIGNALS = signal.SIGURG, signal.SIGWINCH  # by default, a process ignores both

_spare_handler: object = None


def spare_signal() -> int | None:
    """Returns the signal that runs our handler, or None if there is none or the program took it."""
    return next(
        (n for n in _SPARE_SIGNALS if _spare_handler and signal.getsignal(n) is _spare_handler),
        None,
    )


@contextlib.contextmanager
def handling_spare_signal(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Installs `handler`, for a block, on a harmless signal that the program does not handle.

    It does nothing off the main thread, if no such signal is free, or if the handler has one
    already.
    """
    global _spare_handler
    _spare_handler = handler
    before = {number: signal.getsignal(number) for number in _SPARE_SIGNALS}
    free = [number for number, old in before.items() if isinstance(old, signal.Handlers)]
    if spare_signal() or not free or not in_main_thread():
        yield
        return
    signal.signal(free[0], handler)
    try:
        yield
    finally:
        if in_main_thread() and signal.getsignal(free[0]) is handler:
            signal.signal(free[0], before[free[0]])
