"""Sees what a standby's code is about to do to files, sockets and processes.

This runs in the standby, on whichever thread makes the call. Python's audit hook announces most
such calls before they are made. This file adds the ones that it leaves out: `os.stat` and its like,
and as much of native code as shows from Python. `effects.py` judges them.
"""

import contextlib
import functools
import glob
import linecache
import os
import pathlib
import re
import sys
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any

from adjourn._os import files, frames, internals

Listener = Callable[[str, tuple[Any, ...], FrameType], None]  # the event, its arguments, the caller
Tracer = Callable[[FrameType, str, Any], Any]

# Our own events, which go straight to the listener. The first two have a path as their argument.
NATIVE_READ, NATIVE_WRITE = "adjourn.native_read", "adjourn.native_write"
NATIVE_OPENED = "adjourn.native_opened"  # native code may have a new file open now

# The functions of `os` that raise no audit event. `os.open` has one, but without `dir_fd`.
_UNAUDITED = "stat", "lstat", "access", "readlink", "open", "mkfifo", "mknod"

# A library's function that hands a path to native code is known only by its name and parameters,
# as are `torch.save(obj, f)`, `load_file(filename)` and `h5py.File(name, mode)`.
_WRITING = re.compile(r"(^|_)(save|write|dump|export)(_|$)")
_READING = re.compile(r"(^|_)(load|read|from)(_|$)")
_PATH_PARAMETER = re.compile(r"f|where|source|(\w+_)?(file|path|filename|filepath)")
_NATIVE_OPENERS = frozenset({"safe_open", "memory_map"})  # of safetensors and pyarrow


class _Announced:
    """Wraps a built-in function, and raises the audit event `adjourn.NAME` before each call.

    A module that imports the function by name keeps the wrapper for good, so it behaves like the
    original: it does not become a method in a class, and `os.stat in os.supports_dir_fd` holds.
    """

    def __init__(self, function: Any) -> None:
        functools.update_wrapper(self, function)
        self._function, self._event = function, f"adjourn.{function.__name__}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sys.audit(self._event, args, kwargs)
        return self._function(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._function,)


@contextlib.contextmanager
def _announcing() -> Iterator[None]:
    """Replaces the built-ins that lack a useful audit event with `_Announced`, for the block."""
    originals = [*(getattr(os, name) for name in _UNAUDITED), *internals.unaudited_functions()]
    stand_ins = {id(function): _Announced(function) for function in originals}
    # In some versions of Python, classes of `pathlib` and `glob` hold references of their own.
    modules = {os, glob, pathlib, *(sys.modules[each.__module__] for each in originals[-2:])}
    classes = [c for m in (glob, pathlib) for c in vars(m).values() if isinstance(c, type)]
    replaced = [
        (owner, name, value, stand_in)
        for owner in (*modules, *classes)
        for name, value in vars(owner).items()
        if (stand_in := stand_ins.get(id(getattr(value, "__func__", value))))
    ]
    for owner, name, _, stand_in in replaced:
        setattr(owner, name, stand_in)
    try:
        yield
    finally:
        for owner, name, value, stand_in in replaced:
            if vars(owner).get(name) is stand_in:
                setattr(owner, name, value)


@contextlib.contextmanager
def listening(events: Collection[str], listener: Listener) -> Iterator[None]:
    """Calls `listener` for each of these audit events during the block, in every thread."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events and (caller := internals.frame().f_back):
            # An event of ours is raised in this file, on behalf of whoever has called into it.
            if event.startswith("adjourn."):
                caller = caller.f_back or caller
            listener(event, arguments, caller)

    with internals.audit_hook(hook), _announcing():
        yield


def _path_parameters(code: CodeType) -> list[str]:
    """Returns the parameters that seem to be paths, if the function seems to use files."""
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    is_file_class = code.co_name == "__init__" and "mode" in parameters
    if not (is_file_class or _WRITING.search(code.co_name) or _READING.search(code.co_name)):
        return []
    return [
        n for n in parameters if _PATH_PARAMETER.fullmatch(n) or (is_file_class and n == "name")
    ]


def may_take_a_path(code: CodeType) -> bool:
    """True if a function outside of Python and adjourn seems, by its names, to use a file."""
    is_ours_or_pythons = frames.owner_of(code.co_filename) in (frames.PYTHON, frames.OURS)
    return not is_ours_or_pythons and bool(_path_parameters(code))


def announce_paths(frame: FrameType, listener: Listener) -> None:
    """Tells `listener` of the paths that a function was given, as native reads or writes.

    `frame` is that of a function that `may_take_a_path`, and that has just been called.
    """
    code = frame.f_code
    values = frame.f_locals
    writes = bool(_WRITING.search(code.co_name))
    if code.co_name == "__init__":
        if type(mode := values.get("mode")) is not str or not re.fullmatch(r"[rwax][b+-]*", mode):
            return
        writes = mode not in ("r", "rb")
    for value in map(values.get, _path_parameters(code)):
        if issubclass(type(value), (str, pathlib.PurePath)):
            listener(NATIVE_WRITE if writes else NATIVE_READ, (str(value),), frame)


def opens_natively(code: CodeType) -> bool:
    """True if the code mentions a native function that opens files, such as `safe_open`."""
    return not _NATIVE_OPENERS.isdisjoint(code.co_names)


def after_native_opens(frame: FrameType, tracer: Tracer | None, listener: Listener) -> Tracer:
    """Returns a trace function that wraps `tracer`, and announces native opens afterwards.

    Such a call has no Python frame to trace. So `NATIVE_OPENED` is sent after each line whose text
    names one of those functions.
    """
    frame.f_trace_lines, has_opened = True, False

    def on_event(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal has_opened
        if has_opened:
            listener(NATIVE_OPENED, (), frame)
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        has_opened = any(name in line for name in _NATIVE_OPENERS)
        if tracer:
            tracer(frame, event, argument)

    return on_event


def open_files() -> set[str]:
    """Returns the paths of the files that this process has open or mapped. Needs Linux's /proc."""
    paths = {path_of(number) for number, _ in files.open_descriptors()}
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps", "rb") as maps:  # macOS
        paths.update(os.fsdecode(line.split(maxsplit=5)[-1].rstrip(b"\n")) for line in maps)
    return {path.removesuffix(" (deleted)") for path in paths if path.startswith("/")}


def path_of(descriptor: int) -> str:
    """Returns what /proc shows as the target of an open descriptor, or "" if it shows nothing."""
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return ""


def held_locks() -> Iterator[tuple[str, bool]]:
    """Yields the path of each file that this process has locked, and whether that is exclusive."""
    for number, _ in files.open_descriptors():
        with contextlib.suppress(OSError), open(f"/proc/self/fdinfo/{number}") as info:  # closed
            locks = [line for line in info if line.startswith("lock:")]
            yield from ((path_of(number), "WRITE" in line) for line in locks)
