"""What a standby prints. It is kept until the standby becomes a rank, and dropped otherwise."""

import contextlib
import fcntl
import os
import stat
import termios
import threading
import tty
from collections.abc import Sequence

from adjourn._launch.agent import backlog
from adjourn._os import threads
from adjourn._os.threads import Task

_PIPES = stat.S_IFIFO, stat.S_IFSOCK
_LIMIT_BYTES = 16 << 20


class _Stream:
    """Takes the place of a terminal, a pipe or a file, and is of the same kind.

    Libraries ask `isatty()` and `seekable()` as they are imported, and remember the answer.
    """

    def __init__(self, path: str, console: int, log_file: str) -> None:
        self._console, self.log_file = console, log_file
        self._terminal: int | None = None
        self.path, self.held = path, bytearray()
        if not log_file and os.isatty(console):
            self._reader, self._terminal = os.openpty()
            tty.setraw(self._terminal)
            size = fcntl.ioctl(console, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, size)
            self.path = os.ttyname(self._terminal)
        else:
            if not log_file and stat.S_IFMT(os.fstat(console).st_mode) in _PIPES:
                os.mkfifo(path, 0o600)
            self._reader = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.set_blocking(self._reader, False)

    def collect(self) -> None:
        with contextlib.suppress(BlockingIOError):  # that is all for now
            while len(self.held) <= _LIMIT_BYTES and (data := os.read(self._reader, 1 << 16)):
                self.held += data

    def pass_on(self, wait: bool) -> None:
        self.collect()
        data, self.held = self.held, bytearray()
        if data and self.log_file:
            self._write(data)
        elif data:
            backlog.write(lambda: self._write(data)).wait(None if wait else 0)

    def _write(self, data: bytearray) -> None:
        target = self.log_file or self._console
        # A full disk or a reader that has gone is for the rank's own writes to find.
        with (
            contextlib.suppress(OSError),
            open(target, "ab" if self.log_file else "wb", closefd=bool(self.log_file)) as out,
        ):
            out.write(data)

    def close(self) -> None:
        os.close(self._reader)
        if self._terminal is not None:
            os.close(self._terminal)
        else:
            with contextlib.suppress(FileNotFoundError):  # the job's folder was removed
                os.unlink(self.path)


class HeldOutput:
    def __init__(self, prefix: str, outputs: Sequence[str]) -> None:
        """`outputs` are the rank's log files, or empty for the console."""
        self._streams = [_Stream(f"{prefix}.stdout", 1, outputs[0])]
        # With one destination they share a stream, so that their lines stay in order.
        if any(outputs) or not os.path.sameopenfile(1, 2):
            self._streams.append(_Stream(f"{prefix}.stderr", 2, outputs[1]))
        self.paths = self._streams[0].path, self._streams[-1].path
        self._closing = threading.Event()
        self._follower: Task[None] | None = None

    def collect(self) -> None:
        """Call this often: a writer blocks when a pipe or a terminal is full."""
        for stream in self._streams:
            stream.collect()

    @property
    def is_full(self) -> bool:
        return any(len(stream.held) > _LIMIT_BYTES for stream in self._streams)

    def send_to(self, outputs: Sequence[str]) -> None:
        """The rank's log files, which a spare node learns only at its turn."""
        for stream, path in zip(self._streams, outputs, strict=False):
            stream.log_file = path

    def pass_on(self, wait: bool = False) -> None:
        """With `wait`, it returns only once the console has taken the output."""
        for stream in self._streams:
            stream.pass_on(wait)

    def follow(self) -> None:
        """For children that the standby has started. They write here for as long as they live."""

        def copy() -> None:
            while not self._closing.wait(0.05):
                self.pass_on(wait=True)
            self.pass_on(wait=True)

        self._follower = threads.background(
            copy, threads.warn("copying output", "some may be lost")
        )

    def close(self) -> None:
        self._closing.set()
        if self._follower and not self._follower.wait(1.0):
            return backlog.add(self._follower)
        for stream in self._streams:
            stream.close()
