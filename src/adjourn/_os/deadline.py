"""The last resort of a rank: leaving the process when an ending takes too long."""

import contextlib
import faulthandler
import os
import threading
import time
from collections.abc import Callable

from adjourn._os import console
from adjourn._os.threads import Task

LAST_WORDS_SECONDS = 1.0


class Deadline:
    """Once set, and unless cancelled, calls `last_words` and exits with the status it returns.

    An interactive interpreter is never exited: there, only `remaining` has an effect.
    """

    def __init__(self, last_words: Callable[[], int]) -> None:
        self._last_words = last_words
        self._changed = threading.Condition()
        self._due: float | None = None
        self._cancelled = False
        self._exits = not console.is_interactive()

    def set(self, seconds: float) -> None:
        with self._changed:
            if self._cancelled:
                return
            first, self._due = self._due is None, time.monotonic() + seconds
            self._changed.notify()
            if not self._exits:
                return
            # A Python thread never runs while the GIL is held. This timer is native.
            with contextlib.suppress(OSError, RuntimeError):
                faulthandler.dump_traceback_later(seconds + LAST_WORDS_SECONDS, exit=True, file=2)
            if first:
                Task(self._watch)

    def remaining(self, default: float = 0.0) -> float:
        return default if self._due is None else max(self._due - time.monotonic(), 0)

    def cancel(self) -> None:
        with self._changed:
            if self._due is not None and self._exits and not self._cancelled:
                faulthandler.cancel_dump_traceback_later()
            self._cancelled = True
            self._changed.notify()

    def _watch(self) -> None:
        with self._changed:
            while not self._cancelled and self.remaining():
                self._changed.wait(self.remaining())
            if self._cancelled:
                return
            status = 1
            try:
                status = self._last_words()
                console.flush()
            finally:
                os._exit(status)
