"""Watches the imports of a rank or a standby, so that the launcher can prepare a restart.

It records which source files are run, how long the imports take, and when torch's compiler or a
framework's trainer is loaded. The hook runs in the importing thread, and a background thread does
the timing. A standby only collects the files, and reports them once it is a rank.
"""

import collections
import contextlib
import importlib.machinery
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from adjourn._control import messages, variables
from adjourn._group.launcher_client import LauncherClient
from adjourn._os import frames, internals, source_code, sync, threads
from adjourn._os.errors import suppress_system_errors
from adjourn._os.source_code import Stamp
from adjourn._torch import preload

_SAMPLE_SECONDS = 0.05
_LONGEST_IMPORT_SECONDS = 120.0  # some programs do all their work while they are imported


class Imports:
    """The import hook of one process, and its reports to the launcher."""

    def __init__(self, own_package: str | None) -> None:
        """`own_package` holds the program itself, so it is the user's even if it is installed."""
        self._own_package = own_package
        self._pid = os.getpid()
        self._launcher: LauncherClient | None = None
        self._is_timing = False
        self.libraries: list[Stamp] | None = None  # installed files, collected only in a standby

    def watch(self) -> None:
        """Installs the hook, on `path_stats`, which Python calls before it loads a source module.

        Unlike a finder on `sys.meta_path`, this changes no order of search. Unlike a wrapper around
        `exec_module`, it adds no frame to tracebacks and warnings.

        A signal handler of the script's may raise anywhere in the hook. So we must not catch its
        exception, nor use a lock written in Python, such as an Event's, which could stay held.
        """
        loader_class: Any = importlib.machinery.SourceFileLoader
        original = loader_class.path_stats

        def path_stats(loader: Any, path: str) -> Mapping[str, Any]:
            if os.getpid() == self._pid:
                self._on_load(str(getattr(loader, "name", "")), os.fsdecode(path))
            return original(loader, path)

        loader_class.path_stats = path_stats

    def report_to(self, launcher: LauncherClient) -> None:
        """Starts reporting, with the files that were read so far, if the job may restart at all."""
        if launcher.config.may_restart:
            self._launcher, self.libraries = launcher, None
            for stamp in list(source_code.stamps.values()):
                launcher.send(messages.SourceRead(stamp))
            if variables.TRAINERS.keys() & sys.modules.keys():
                launcher.send(messages.TrainerFound())

    def read(self, path: str) -> bytes:
        """Returns a source file of the user's, and records and reports which version was read."""
        text = source_code.read_and_remember(path)
        if self._launcher:
            self._launcher.send(messages.SourceRead(source_code.stamps[path]))
        return text

    def _on_load(self, name: str, path: str) -> None:
        owner = frames.owner_of(path)
        is_program = name.partition(".")[0] == self._own_package
        with suppress_system_errors():  # if they matter, the loader itself raises them next
            if owner == frames.USER or (is_program and owner not in (frames.TORCH, frames.OURS)):
                self.read(path)
            elif owner == frames.FRAMEWORK and self.libraries is not None:
                self.libraries.append(Stamp.of(path))
            if self._launcher and name == preload.COMPILER:
                self._launcher.send(messages.CompilerImported(preload.CompilerSetting.now()))
            if self._launcher and name in variables.TRAINERS:
                self._launcher.send(messages.TrainerFound())
        if self._launcher and not self._is_timing and threads.in_main_thread():
            self._is_timing = True
            on_error = threads.warn("timing the imports", "standbys may start late or not at all")
            with contextlib.suppress(threads.ThreadStartError):  # the imports only go untimed
                threads.background(self._time, on_error)

    def _time(self) -> None:
        """Samples the main thread for as long as it imports, and reports the seconds by module."""
        assert self._launcher
        seconds: dict[str, float] = collections.defaultdict(float)
        began = last = time.monotonic()
        while last < began + _LONGEST_IMPORT_SECONDS:
            sync.sleep(_SAMPLE_SECONDS)
            if (module := _being_imported()) is None:
                break
            if not seconds:
                self._launcher.send(messages.ImportsBegan())
            now = time.monotonic()
            seconds[module] += now - last
            last = now
        self._is_timing = False
        if seconds:
            self._launcher.send(messages.ImportsEnded(seconds))


def _being_imported() -> str | None:
    """Returns the innermost module that the main thread is importing, or None outside an import."""
    frame = internals.frames_by_thread().get(threads.main_id())
    if not frames.import_depth(frame):
        return None
    bodies = (each for each in frames.outwards(frame) if each.f_code.co_name == "<module>")
    names = (str(each.f_globals.get("__name__")) for each in bodies)
    # Code that is run by `eval`, such as a named tuple's, has a name too, but is not a module.
    return next((name for name in names if name in sys.modules), "__main__")
