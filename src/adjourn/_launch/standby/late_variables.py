"""Variables that may change until a standby's turn, as MASTER_ADDR does when node 0 is replaced.

A standby is used only if it has not read one that has changed. On a spare node some have no value
yet, and the standby pauses where one of those is first read.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from adjourn._control.variables import UNKNOWN
from adjourn._os import frames, internals, threads


def _is_of_mapping(frame: FrameType) -> bool:
    """Such as `os.getenv` and `Mapping.get`, which read for their caller."""
    if frame.f_code is type(os.environ).__getitem__.__code__:  # another wrapper, around ours
        return True
    return frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc")


def _references(values: list[str]) -> int:
    return max(map(sys.getrefcount, values), default=0)


class LateVariables:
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
        for key in self._iter(environ):
            if key in self._first:
                self._listed[key] = key
            yield key

    def _get(self, environ: Any, key: Any) -> Any:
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
        """Whether the script cannot tell that it has not had these from the start."""
        # A value that a library has kept has more references than one that only our list holds.
        unused = _references([os.urandom(4).hex()])
        return not any(
            name in self._read or _references(self._given[name]) > unused
            for name in self._changes(values)
        )

    def stop(self) -> None:
        if self._first:
            self._install(self._getitem, self._iter)

    def set(self, values: Mapping[str, str]) -> None:
        """Except for those that the script has set itself."""
        for name, value in self._changes(values).items():
            if os.environ.get(name) == self._first[name]:
                os.environ[name] = value
