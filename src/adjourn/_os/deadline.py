"""Ending this process when closing takes too long."""

import contextlib
import faulthandler
import os
from collections.abc import Callable

from adjourn._model.timeouts import FINAL_CLEANUP_SECONDS
from adjourn._os import clock, console, sync, threads

_TICK_SECONDS = 0.25


class Deadline:
    """Once set, and unless cancelled, calls `clean_up` and exits with the status that it returns.

    An interactive interpreter is never exited: there, only `remaining` has an effect.
    """

    def __init__(self, clean_up: Callable[[], int], tick: Callable[[], None]) -> None:
        """`tick` is called often while the process is due to end, and may `set` a later time."""
        self._clean_up, self._tick = clean_up, tick
        self.is_watched = False  # another process kills this one if it holds the GIL for good
        self._lock, self._changed = sync.RLock(), sync.Flag()
        self._due: float | None = None
        self._cancelled = self._ends_process = self._has_timer = False
        self._wait_is_over = sync.Flag()
        self._threads: list[threads.Task[None]] = []
        if not console.is_interactive():
            # Started now, because the failure may be that no more threads can be started.
            on_error = threads.warn("the deadline", "a stuck rank may not end itself")
            try:
                for function in self._watch, self._limit_clean_up:
                    self._threads.append(threads.background(function, on_error))
            except BaseException:
                self.cancel()
                raise

    def set(self, seconds: float, ends_process: bool = True) -> None:
        """Without `ends_process`, only `remaining` has an effect."""
        with self._lock:
            if self._cancelled:
                return
            self._due = clock.now() + seconds
            self._ends_process = ends_process
            self._changed.set()
            if self._threads and ends_process and not self.is_watched:
                self._has_timer = True
                # A Python thread never runs while the GIL is held. This timer is native, and
                # takes the place of any that the script has set.
                with contextlib.suppress(OSError, RuntimeError):  # no stderr, or no thread for it
                    native_seconds = seconds + FINAL_CLEANUP_SECONDS
                    faulthandler.dump_traceback_later(native_seconds, exit=True, file=2)

    def remaining(self, default: float = 0.0) -> float:
        return default if self._due is None else max(self._due - clock.now(), 0)

    def cancel(self) -> None:
        with self._lock:
            if self._has_timer and not self._cancelled:
                faulthandler.cancel_dump_traceback_later()
            self._cancelled = True
            self._changed.set()
        self._wait_is_over.set()
        for thread in self._threads:
            thread.wait(FINAL_CLEANUP_SECONDS)

    def _watch(self) -> None:
        while True:
            with self._lock:
                if self._cancelled:
                    return
                if self._ends_process:
                    self._tick()
                if self._ends_process and not self.remaining():
                    self._end_process()
                self._changed = changed = sync.Flag()
                seconds = min(self.remaining(), _TICK_SECONDS) if self._ends_process else None
            changed.wait(seconds)

    def _end_process(self) -> None:
        self._wait_is_over.set()
        status = 1
        try:
            status = self._clean_up()
        finally:
            os._exit(status)

    def _limit_clean_up(self) -> None:
        """In a process that can start no thread, nothing else would end a clean-up that blocks."""
        self._wait_is_over.wait()
        if not self._cancelled:
            sync.sleep(FINAL_CLEANUP_SECONDS)
            os._exit(1)
