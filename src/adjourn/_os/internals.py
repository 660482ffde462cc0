"""Holds every use of the standard library's private names, for all of adjourn's processes.

They are in one file so that they can be checked against each new Python.
"""

import _queue
import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import contextlib
import functools
import importlib.util
import inspect
import runpy
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

frame = sys._getframe
frames_by_thread = sys._current_frames
# Gevent replaces the public name. For a wait with a timeout use `sync.Queue`: `sync.py` says why.
SimpleQueue = _queue.SimpleQueue
TemporaryFile = tempfile._TemporaryFileWrapper
# The public ones try to make an enum of each handler, and take ten times as long.
get_handler, set_handler = _signal.getsignal, _signal.signal
run_exit_hooks = atexit._run_exitfuncs


def unpatched(module: ModuleType) -> Any:
    """Returns a new instance of a built-in module, which gevent's monkey patch has not reached."""
    spec: Any = module.__spec__
    copy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy


real_thread = unpatched(_thread)
thread_id: Callable[[], int] = real_thread.get_ident


def has_green_threads() -> bool:
    """Whether gevent or eventlet has replaced the standard library's threads or sleeps."""
    return not all(map(inspect.isbuiltin, (_thread.get_ident, time.sleep)))


def start_unlisted_thread(function: Callable[..., object], *arguments: object) -> None:
    """Starts a thread that is not in `threading.enumerate()`, so the program never waits for it."""
    real_thread.start_new_thread(function, arguments)


def was_started_by_python(thread: threading.Thread) -> bool:
    """Whether `Thread.start` has started this thread, so it is neither native nor the main one."""
    return not isinstance(thread, (vars(threading)["_DummyThread"], vars(threading)["_MainThread"]))


def exception_in_flight(thread: int) -> BaseException | None:
    """Returns the exception that a thread is handling in an `except` or `finally` block, if any."""
    found = sys._current_exceptions().get(thread)
    return found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12


def join_threads() -> None:
    """Waits for the program's threads, as the interpreter does before it runs the exit hooks."""
    vars(threading)["_shutdown"]()


def is_import(candidate: FrameType) -> bool:
    return candidate.f_code.co_name == "_find_and_load"


def runs_module_body(code: CodeType) -> bool:
    """Whether this code is a module's body, or the importlib function that runs a compiled one.

    A compiled module has no frame of its own, so its calls seem to be made by importlib's.
    """
    return code.co_name in ("<module>", "_call_with_frames_removed")


def is_native_file(file: object) -> bool:
    return type(file).__module__ == "_io"


def run_module_as_main(name: str, alter_argv: bool = True) -> None:
    """Runs a module as `python -m` does. The public `run_module` uses a temporary `__main__`."""
    vars(runpy)["_run_module_as_main"](name, alter_argv)


def finalizers() -> list[tuple[Any, Callable[..., object]]]:
    """Returns each pending `weakref.finalize`, with its function."""
    registry = vars(weakref.finalize)["_registry"]
    return [(finalizer, entry.func) for finalizer, entry in list(registry.items())]


@contextlib.contextmanager
def audit_hook(hook: Callable[[str, tuple[Any, ...]], None]) -> Iterator[None]:
    """Installs an audit hook for the length of a block.

    An audit hook cannot be removed, and Python calls it even for every `id()`. So at the end of the
    block it is turned into a native function that does nothing.
    """
    switch: Any = functools.partial(hook)
    sys.addaudithook(switch)
    try:
        yield
    finally:
        switch.__setstate__((dict[str, object]().get, (), None, None))


def unaudited_functions() -> list[Any]:
    """Returns the functions that start programs and open shared memory without an audit event.

    Multiprocessing uses both.
    """
    import _posixshmem  # type: ignore[import-not-found]
    import _posixsubprocess

    return [_posixsubprocess.fork_exec, _posixshmem.shm_open]


def is_being_imported(module: object) -> bool:
    spec = vars(module).get("__spec__") if type(module) is ModuleType else None
    return bool(getattr(spec, "_initializing", False))
