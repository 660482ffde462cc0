"""Keeping a standby from the job's input, output and signals, and giving them back at its turn."""

import contextlib
import os
import signal
from collections.abc import Iterable, Sequence
from typing import Any

from adjourn._os import files


class Streams:
    """The keeper has already put files that the launcher reads in place of stdout and stderr."""

    def __init__(self, consoles: Sequence[int]) -> None:
        """`consoles` are the descriptors that it moved aside."""
        self._real = dict(enumerate(consoles, start=1))
        self._substitutes = {number: os.dup(number) for number in self._real}
        self._silent_input: tuple[int, ...] = ()
        for descriptor in consoles:
            os.set_inheritable(descriptor, False)
        if not os.path.samestat(os.fstat(0), os.stat(os.devnull)):
            # A read from this blocks. The end of a file, or an error, could mislead the script.
            self._silent_input = os.openpty()[::-1] if os.isatty(0) else os.pipe()
            self._real[0], self._substitutes[0] = os.dup(0), self._silent_input[0]
            os.dup2(self._silent_input[0], 0)

    def restore(self, outputs: Sequence[str]) -> None:
        """`outputs` are the rank's log files, or empty for the console."""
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
    if path:
        with contextlib.suppress(OSError):  # with a full disk, the console is better than nothing
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY, 0o666)
            os.dup2(file, descriptor)
            os.close(file)


class Handlers:
    """Puts off the script's handlers for signals that stop a job.

    Schedulers signal every process. A handler that saves the model would then write a standby's
    untrained weights over the checkpoint. So such a signal simply kills a standby.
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
