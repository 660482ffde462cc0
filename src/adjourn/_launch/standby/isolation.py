"""Keeps a standby apart from the job's streams, signals and variables until it becomes a rank.

This runs in the standby, which sets up all three classes before the script starts and undoes them
when it is released. `Streams` holds back its input and output, `DeferredHandlers` holds back the
script's signal handlers, and `LateVariables` watches the environment variables that may have other
values after the restart.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from adjourn._control.variables import UNKNOWN
from adjourn._os import files, frames, internals, threads


class Streams:
    """The standby's substitutes for stdin, stdout and stderr, and the real ones to restore.

    The keeper has already replaced stdout and stderr with files that the launcher reads. This class
    replaces stdin, so that the standby cannot consume the job's input.
    """

    def __init__(self, consoles: Sequence[int]) -> None:
        """`consoles` are the descriptors to which the keeper has moved stdout and stderr."""
        self._real = dict(enumerate(consoles, start=1))
        self._substitutes = {number: os.dup(number) for number in self._real}
        self._silent_input: tuple[int, ...] = ()
        for descriptor in consoles:
            os.set_inheritable(descriptor, False)
        if not os.path.samestat(os.fstat(0), os.stat(os.devnull)):
            # Nothing is ever written to the substitute, so a read blocks. An end of file or an
            # error in its place could mislead the script.
            self._silent_input = os.openpty()[::-1] if os.isatty(0) else os.pipe()
            self._real[0], self._substitutes[0] = os.dup(0), self._silent_input[0]
            os.dup2(self._silent_input[0], 0)

    def restore(self, outputs: Sequence[str]) -> None:
        """Puts the real streams back, also in every duplicate of a substitute.

        `outputs` are the rank's log files for stdout and stderr, or empty for the console.
        """
        for number, path in enumerate(outputs, start=1):
            redirect(self._real[number], path)
        ours = {*self._real.values(), *self._substitutes.values(), *self._silent_input}
        # A library may have duplicated a stream as it was imported.
        copies = {number: files.copies_of(each) for number, each in self._substitutes.items()}
        for number, real in self._real.items():
            for descriptor in set(copies[number]) - ours:
                os.dup2(real, descriptor, os.get_inheritable(descriptor))
        for descriptor in ours:
            os.close(descriptor)


def redirect(descriptor: int, path: str) -> None:
    """Makes a descriptor append to `path`, unless that is empty or cannot be opened."""
    if path:
        with contextlib.suppress(OSError):  # with a full disk, the console is better than nothing
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY, 0o666)
            os.dup2(file, descriptor)
            os.close(file)


class DeferredHandlers:
    """Holds back the script's handlers for the signals that stop a job, until `restore`.

    Schedulers signal every process. A handler that saves the model would then write a standby's
    untrained weights over the checkpoint. So such a signal simply kills a standby. This class
    patches `signal.signal` and `signal.getsignal`, so the script still sees its own handlers.
    """

    def __init__(self, numbers: Iterable[int]) -> None:
        self._signal, self._getsignal = signal.signal, signal.getsignal
        self._deferred: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
        for number, handler in self._deferred.items():
            self._set(number, handler)
        signal.signal, signal.getsignal = self._set, self._get  # type: ignore[assignment]

    def _set(self, number: int, handler: Any) -> Any:
        if number not in self._deferred:
            return self._signal(number, handler)
        self._signal(number, signal.SIG_DFL if callable(handler) else handler)
        before, self._deferred[number] = self._deferred[number], handler
        return before

    def _get(self, number: int) -> Any:
        return self._deferred.get(number, self._getsignal(number))

    def restore(self) -> None:
        if signal.signal == self._set:
            signal.signal, signal.getsignal = self._signal, self._getsignal
        while self._deferred:
            number, handler = self._deferred.popitem()
            if callable(handler):
                self._signal(number, handler)


def _is_of_mapping(frame: FrameType) -> bool:
    """True for a frame such as `os.getenv` or `Mapping.get`, which only reads for its caller."""
    if frame.f_code is type(os.environ).__getitem__.__code__:  # another wrapper, around ours
        return True
    return frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc")


def _references(values: list[str]) -> int:
    """Returns the highest reference count among the values."""
    return max(map(sys.getrefcount, values), default=0)


class LateVariables:
    """Watches reads of the environment variables whose values may change before the restart.

    A standby is used only if it has not read one that has changed. On a spare node some have no
    value yet, and the standby pauses where its main thread first reads one of those. The reads are
    seen by patching the class of `os.environ`.
    """

    def __init__(self, names: Iterable[str], pause: Callable[[FrameType], None]) -> None:
        self._first = {name: os.environ.get(name) for name in names}
        self.pause: Callable[[FrameType], None] | None = pause
        self._read: set[str] = set()
        # Many libraries go through all variables as they are imported, tqdm among them. That
        # counts as a read only if they keep the value.
        self._listed: dict[str, object] = {}
        self._given: dict[str, list[str]] = {name: [] for name in self._first}
        self._getitem, self._iter = type(os.environ).__getitem__, type(os.environ).__iter__
        if self._first:
            self._install(
                lambda environ, key: self._get(environ, key), lambda each: self._list(each)
            )

    @staticmethod
    def _install(getitem: object, iterate: object) -> None:
        for name, method in ("__getitem__", getitem), ("__iter__", iterate):
            setattr(type(os.environ), name, method)

    def _list(self, environ: Any) -> Iterator[Any]:
        """Replaces `__iter__`, and remembers the key objects that it yields for watched names.

        `_get` recognises a lookup that is part of an iteration by the identity of its key.
        """
        for key in self._iter(environ):
            if key in self._first:
                self._listed[key] = key
            yield key

    def _get(self, environ: Any, key: Any) -> Any:
        """Replaces `__getitem__`, and records or pauses at a read of a watched variable.

        Reads by adjourn itself do not count, nor do those of a value that the script has set.
        """
        value = self._getitem(environ, key)
        name = os.fsdecode(key)
        if name not in self._first or os.fsdecode(value) != self._first[name]:
            return value
        callers = frames.outwards(internals.frame(2))
        reader = next((each for each in callers if not _is_of_mapping(each)), None)
        owner = frames.owner_of(reader.f_code.co_filename) if reader else frames.USER
        if owner == frames.OURS:
            return value
        if self._listed.get(name) is key and owner != frames.USER:
            self._given[name].append(value)
        elif self._first[name] == UNKNOWN and self.pause and reader and threads.in_main_thread():
            self.pause(reader)
            return self._getitem(environ, key)
        else:
            self._read.add(name)
        return value

    def _changes(self, values: Mapping[str, str]) -> dict[str, str]:
        return {name: values[name] for name, first in self._first.items() if values[name] != first}

    def allow(self, values: Mapping[str, str]) -> bool:
        """True if the script has not seen the old value of any variable that `values` changes."""
        # A value that a library has kept has more references than one that only our list holds.
        unused = _references([os.urandom(4).hex()])
        return not any(
            name in self._read or _references(self._given[name]) > unused
            for name in self._changes(values)
        )

    def stop(self) -> None:
        """Removes the patch from `os.environ`."""
        if self._first:
            self._install(self._getitem, self._iter)

    def set(self, values: Mapping[str, str]) -> None:
        """Sets the variables to their new values, except those that the script has set itself."""
        for name, value in self._changes(values).items():
            if os.environ.get(name) == self._first[name]:
                os.environ[name] = value
