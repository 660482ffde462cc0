"""Decides where the output of ranks and standbys goes, and copies it to the launcher's console.

All of it runs in the launcher. There are three parts:

- `write_to_console` and the backlog. A write to a full pipe or a paused terminal blocks, so other
  threads make the writes. A slow reader then delays the launcher's exit, but never a restart or the
  handling of a signal.
- `RankLogs` and `LogLayout`, which implement torchrun's `--log-dir`, `--redirects` and `--tee`.
  Their file system may hang, so other threads touch the files.
- `HeldOutput`, which holds back what a standby prints until it becomes a rank.
"""

import collections
import contextlib
import fcntl
import functools
import math
import os
import select
import shutil
import signal
import socket
import stat
import string
import sys
import tempfile
import termios
import threading
import tty
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from adjourn._launch.config import Job, LogOptions
from adjourn._launch.start import stuck
from adjourn._model.cause import Cause, UsageError
from adjourn._model.timeouts import OUTPUT_SECONDS
from adjourn._os import clock, console, sync, threads
from adjourn._os.threads import Task, poll

_IN_ORDER_SECONDS = 0.5
_STALL_SECONDS = 30.0  # of the console, or of the log files' file system
_MOST_QUEUED = 1000  # writes, while the console takes none. The oldest are then dropped.

_queued: collections.deque[tuple[Callable[[], object], sync.Flag]] = collections.deque()
_dropped = 0
_unfinished: list[Task[None] | sync.Flag] = []
_lock = sync.RLock()
_worker: threads.Worker | None = None
_is_behind = False
_progress_at = 0.0


def take_over_console() -> None:
    """Sends the launcher's own lines through `write_to_console`.

    It starts a thread, so call it after the keeper has been forked.
    """
    global _worker
    _worker = threads.Worker(threads.warn("writing to the console", "a line is not printed"))
    console.hand_over = write_to_console


def write_to_console(function: Callable[[], object]) -> sync.Flag:
    """Queues `function`, which writes to the console. Returns a flag that is set once it has run.

    While the console keeps up, this waits for the write, so that the output of a rank that is
    started next comes after it.
    """
    global _is_behind, _dropped
    done = sync.Flag()
    with _lock:
        if is_full := len(_queued) >= _MOST_QUEUED:
            _queued.popleft()[1].set()
            _dropped += 1
        _queued.append((function, done))
        add_to_backlog(done)
    if not _worker:
        _write_next()
    elif not is_full:  # or the turn of the dropped write serves
        _worker.add(_write_next)
    if not _is_behind and not done.wait(_IN_ORDER_SECONDS):
        _is_behind = not done.is_set()
    return done


def _write_next() -> None:
    global _is_behind, _dropped
    with _lock:
        (function, done), dropped, _dropped = _queued.popleft(), _dropped, 0
    try:
        if dropped:
            console.say_more([f"({dropped} of adjourn's messages are missing: nobody read them)"])
        function()
    finally:
        _is_behind = False
        record_console_progress()
        done.set()


def add_to_backlog(writer: Task[None] | sync.Flag) -> None:
    """Makes the launcher's exit wait until this writer is done."""
    with _lock:
        _unfinished[:] = [*(each for each in _unfinished if not each.wait(0)), writer]


def record_console_progress() -> None:
    """Records that the console has taken some output, so `wait_for_backlog` goes on waiting."""
    global _progress_at
    _progress_at = clock.now()


def catch_signals() -> list[int]:
    """Replaces the handlers of SIGINT and SIGTERM, and returns a list to which they append."""
    signals: list[int] = []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: signals.append(number))
    return signals


def wait_for_backlog(signals: list[int], has_failed: bool) -> None:
    """Waits until all output has been written, or until `signals` has an entry.

    After a failure, it also gives up on a console that has stopped taking output. If an earlier
    signal has asked the launcher to stop, it does so sooner, and after a success too.
    """
    record_console_progress()
    patience = OUTPUT_SECONDS if stuck.stop_signal() else _STALL_SECONDS if has_failed else math.inf

    def is_over() -> bool:
        is_stalled = clock.now() > _progress_at + patience
        return all(each.wait(0) for each in _unfinished) or is_stalled or bool(signals)

    poll(is_over, math.inf)


Environments = dict[int, dict[str, str]]  # each local rank's environment variables

_STREAM_BITS = {"stdout": 1, "stderr": 2}


@dataclass
class LogPaths:
    """The fields of torch elastic's `LogsDest` that we use. An empty path is the console."""

    stdouts: dict[int, str] = field(default_factory=dict)
    stderrs: dict[int, str] = field(default_factory=dict)
    tee_stdouts: dict[int, str] = field(default_factory=dict)
    tee_stderrs: dict[int, str] = field(default_factory=dict)


def _streams(setting: str, local_rank: int) -> int:
    """Returns the bits of the streams that a `--redirects` or `--tee` value selects for a rank.

    A value such as `3` applies to every rank, and one such as `0:1,1:3` to the local ranks that it
    lists.
    """
    if ":" not in setting:
        return int(setting)
    pairs = (pair.split(":") for pair in setting.split(","))
    return {int(rank): int(streams) for rank, streams in pairs}.get(local_rank, 0)


class LogLayout:
    """Torchrun's default layout of log files: `ROOT/RUN/attempt_N/LOCAL_RANK/stdout.log`.

    Unlike torch's class, it needs no import of torch, and can plan an attempt without creating it.
    """

    def __init__(self, options: LogOptions, root: str, run_id: str) -> None:
        self._options, self._discards = options, root == os.devnull
        self._run = os.path.join(os.path.abspath(root), f"{run_id}_{uuid.uuid4().hex[:8]}")

    def _attempt(self, environments: Environments) -> str:
        return os.path.join(self._run, f"attempt_{environments[0]['TORCHELASTIC_RESTART_COUNT']}")

    def plan(self, environments: Environments) -> LogPaths:
        """Returns an attempt's paths, and adds each rank's error file to its environment.

        It creates nothing.
        """
        options, places = self._options, LogPaths()
        for local, variables in environments.items():
            folder = os.path.join(self._attempt(environments), str(local))
            error_file = "" if self._discards else os.path.join(folder, "error.json")
            variables["TORCHELASTIC_ERROR_FILE"] = error_file
            shown = not options.shown_ranks or local in options.shown_ranks
            tee = _streams(options.tee, local)
            for stream, bit in _STREAM_BITS.items():
                path = "" if shown or self._discards else os.devnull
                if bit & (tee | _streams(options.redirects, local)) and not self._discards:
                    path = os.path.join(folder, f"{stream}.log")
                    if bit & tee and shown:
                        getattr(places, f"tee_{stream}s")[local] = path
                getattr(places, f"{stream}s")[local] = path
        return places

    def remove_empty_folders(self) -> None:
        """Removes the folders that earlier attempts had for error files that were never written."""
        for folder, _, _ in os.walk(self._run, topdown=False):
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir(folder)

    def reify(self, environments: Environments) -> LogPaths:
        """Does what `plan` does, and creates the attempt's folders. The name is torch's."""
        places = self.plan(environments)
        if not self._discards:
            os.makedirs(self._run, 0o700, exist_ok=True)
            shutil.rmtree(self._attempt(environments), ignore_errors=True)
            for local in environments:
                os.makedirs(os.path.join(self._attempt(environments), str(local)))
        return places


_LONGEST_LINE = 1 << 16


class Outputs(Protocol):
    """Chooses the stdout and stderr files of the ranks. `RankLogs` describes the methods."""

    def plan(self, environments: Environments) -> dict[int, tuple[str, str]]: ...

    def begin(self, environments: Environments) -> dict[int, tuple[str, str]]: ...

    def end(self, cause: Cause | None) -> None: ...


def _write_all(descriptor: int, data: bytes) -> None:
    """Writes all of `data`, in pieces that a pipe takes atomically and that end with a whole line.

    It waits if the write would block, since whoever shares the console may have made it
    non-blocking.
    """
    while data:
        try:
            piece = data[: data.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF]
            data = data[os.write(descriptor, piece) :]
            record_console_progress()
        except BlockingIOError:
            select.select([], [descriptor], [])


class _TeeFile:
    """Copies one log file to the console as it grows, with a prefix before each line.

    Lines that contain one of `filters` are also appended to the file `kept_in`.
    """

    def __init__(
        self, path: str, descriptor: int, prefix: str, kept_in: str, filters: tuple[str, ...]
    ) -> None:
        self._file = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
        self._descriptor, self._prefix = descriptor, prefix.encode()
        self._kept_in, self._filters = kept_in, [text.encode() for text in filters]
        self._rest = b""
        self._position, self._end = 0, sys.maxsize

    def stop_at_present_end(self) -> None:
        """Makes the copy leave out whatever is appended to the file from here on."""
        self._end = os.fstat(self._file).st_size

    def advance(self, last: bool) -> None:
        """Copies the new whole lines. With `last`, it also copies the rest and closes the file."""
        while data := os.read(self._file, max(min(_LONGEST_LINE, self._end - self._position), 0)):
            self._position += len(data)
            lines = (self._rest + data).splitlines(keepends=True)
            whole = lines[-1].endswith((b"\n", b"\r")) or len(lines[-1]) >= _LONGEST_LINE
            self._rest = b"" if whole else lines.pop()
            self._write(lines)
        if last:
            self._write([self._rest + b"\n"] if self._rest else [])
            os.close(self._file)

    def _write(self, lines: list[bytes]) -> None:
        # A console that has gone, or a full disk, must not stop the other copy or the job.
        with contextlib.suppress(OSError):
            _write_all(self._descriptor, b"".join(self._prefix + line for line in lines))
        if kept := [line for line in lines if any(text in line for text in self._filters)]:
            with contextlib.suppress(OSError), open(self._kept_in, "ab") as file:  # as above
                file.writelines(self._prefix + line for line in kept)


def _run_tee(copies: list[_TeeFile], over: threading.Event, earlier: Task[None] | None) -> None:
    """Copies the files until `over` is set. It first waits for the `earlier` attempt's copy."""
    if earlier:
        earlier.wait(None)
    last = False
    while not last:
        last = over.wait(0.05)
        for copy in copies:
            copy.advance(last)


def _plug_in(options: LogOptions) -> Any:
    """Returns an instance of the class that `--logs-specs` names, from its entry point."""
    from importlib import metadata

    from torch.distributed.elastic.multiprocessing import Std

    found = metadata.entry_points(group="torchrun.logs_specs", name=options.specs or "")
    if not found:
        raise UsageError(
            f"--logs-specs: no installed package provides {options.specs!r}. Install it, or leave "
            "the flag out."
        )
    return next(iter(found)).load()(
        log_dir=options.folder,
        redirects=Std.from_str(options.redirects),
        tee=Std.from_str(options.tee),
        local_ranks_filter=set(options.shown_ranks) if options.shown_ranks else None,
    )


def _on_log_files(function: Callable[[], object]) -> Task[None]:
    """Starts `function` on another thread, since the log files' file system may hang."""
    on_error = threads.warn("writing a log file", "it is incomplete")
    return threads.background(function, on_error, or_inline=True)


def _by_rank(places: LogPaths) -> dict[int, tuple[str, str]]:
    return {local: (path, places.stderrs[local]) for local, path in places.stdouts.items()}


class RankLogs:
    """The log files of this node's ranks in one attempt after another, and their `--tee`."""

    def __init__(self, job: Job, job_folder: str) -> None:
        self._job, options = job, job.logs
        wanted = options.specs or (options.redirects, options.tee) != ("0", "0")
        self._is_temporary = not (wanted or options.folder)
        if options.has_plug_in:
            self._layout = _plug_in(options)
            root = self._layout.root_log_dir
        else:
            root = options.folder or (
                tempfile.mkdtemp(prefix="torchelastic_") if wanted else f"{job_folder}/logs"
            )
            self._layout = LogLayout(options, root, job.rendezvous.run_id)
        if wanted and not options.folder:
            console.say(f"logs are in {root}")
        self._stderrs: dict[int, str] = {}
        self._over = threading.Event()
        self._running: list[_TeeFile] = []
        self._task: Task[None] | None = None

    def plan(self, environments: Environments) -> dict[int, tuple[str, str]]:
        """Returns what `begin` is going to return for a later attempt, for its standbys."""
        return _by_rank(self._layout.plan(environments))

    def begin(self, environments: Environments) -> dict[int, tuple[str, str]]:
        """Creates an attempt's log folders, and starts `--tee`.

        Returns the stdout and stderr paths of each local rank. An empty path stands for the
        console.
        """
        if self._is_temporary:
            self._layout.remove_empty_folders()

        def make_files() -> tuple[LogPaths, list[_TeeFile]]:
            places = self._layout.reify(environments)
            return places, self._tee_files(places, environments)

        making = Task(make_files, or_inline=True)
        try:
            if not making.wait(1.0):
                poll(lambda: making.wait(0) or stuck.stop_signal(), _STALL_SECONDS)
            places, copies = making.result(0)
        except OSError as error:
            reason, self._stderrs = error.strerror or "no answer", {}
            console.say(f"warning: cannot make log files ({reason}), so ranks write here")
            return dict.fromkeys(environments, ("", ""))
        self._stderrs = {
            int(environments[local]["RANK"]): path for local, path in places.stderrs.items()
        }
        self._over, self._running = threading.Event(), copies.copy()
        if copies:
            on_error = threads.warn("--tee", "the ranks' output is only in their log files")
            follow = functools.partial(_run_tee, copies, self._over, self._task)
            self._task = threads.background(follow, on_error)
            add_to_backlog(self._task)
        return _by_rank(places)

    def _tee_files(self, places: LogPaths, environments: Environments) -> list[_TeeFile]:
        options, copies = self._job.logs, []
        template = options.prefix or "[${role_name}${local_rank}]:"
        for descriptor, stream, filters in (
            (1, "stdout", options.stdout_filters),
            (2, "stderr", options.stderr_filters),
        ):
            for local, path in getattr(places, f"tee_{stream}s").items():
                names = {
                    "role_name": self._job.role,
                    "hostname": socket.gethostname(),
                    "local_rank": local,
                    "rank": environments[local]["RANK"],
                }
                prefix = string.Template(template).safe_substitute(names)
                kept_in = os.path.join(
                    os.path.dirname(os.path.dirname(path)), f"filtered_{stream}.log"
                )
                copies.append(_TeeFile(path, descriptor, prefix, kept_in, filters))
        return copies

    def end(self, cause: Cause | None) -> None:
        """Finishes `--tee`, and appends the traceback to the failed rank's stderr file."""
        copies, self._running, over = self._running, [], self._over
        path = cause and cause.kind == "exception" and self._stderrs.get(cause.ranks[0])

        def finish() -> None:
            for copy in copies:
                with contextlib.suppress(OSError):  # then the copy's own read fails too
                    copy.stop_at_present_end()
            over.set()
            if cause and path:
                # Whoever reads this file expects the traceback. The console has it in any case.
                with contextlib.suppress(OSError), open(path, "a", errors="backslashreplace") as to:
                    to.write(cause.detail + "\n")

        _on_log_files(finish).wait(OUTPUT_SECONDS)
        if self._task:
            self._task.wait(1.0)  # so that our next lines follow the ranks', if the reader keeps up


_PIPES = stat.S_IFIFO, stat.S_IFSOCK
_MOST_HELD_BYTES = 16 << 20


class _HeldStream:
    """Collects one stream of a standby, in a stand-in of the same kind as its real destination.

    That is a terminal, a pipe or a file. The kind matters because libraries ask `isatty()` and
    `seekable()` as they are imported, and remember the answer.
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
        """Reads what the standby has written into `held`, without blocking."""
        with contextlib.suppress(BlockingIOError):  # that is all for now
            while len(self.held) <= _MOST_HELD_BYTES and (data := os.read(self._reader, 1 << 16)):
                self.held += data

    def pass_on(self, wait: bool) -> None:
        """Writes what is held to the log file or, if there is none, to the console."""
        self.collect()
        data, self.held = self.held, bytearray()
        if data and self.log_file:
            _on_log_files(lambda: self._write(data)).wait(None if wait else _IN_ORDER_SECONDS)
        elif data:
            write_to_console(lambda: self._write(data)).wait(None if wait else 0)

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
    """Holds back a standby's stdout and stderr until it becomes a rank. It writes to `paths`."""

    def __init__(self, prefix: str, outputs: Sequence[str]) -> None:
        """`outputs` are the rank's log files. An empty path stands for the console."""
        self._streams = [_HeldStream(f"{prefix}.stdout", 1, outputs[0])]
        # With one destination they share a stream, so that their lines stay in order.
        if any(outputs) or not os.path.sameopenfile(1, 2):
            self._streams.append(_HeldStream(f"{prefix}.stderr", 2, outputs[1]))
        self.paths = self._streams[0].path, self._streams[-1].path
        self._closing = threading.Event()
        self._follower: Task[None] | None = None

    def collect(self) -> None:
        """Reads what has been written. Call it often, since a full pipe blocks the standby."""
        for stream in self._streams:
            stream.collect()

    @property
    def is_full(self) -> bool:
        return any(len(stream.held) > _MOST_HELD_BYTES for stream in self._streams)

    def send_to(self, outputs: Sequence[str]) -> None:
        """Sets the rank's log files, which a spare node learns only when it gets its place."""
        for stream, path in zip(self._streams, outputs, strict=False):
            stream.log_file = path

    def pass_on(self, wait: bool = False) -> None:
        """Writes out what is held. With `wait`, it returns only once the console has taken it."""
        for stream in self._streams:
            stream.pass_on(wait)

    def follow(self) -> None:
        """Keeps passing output on, on a thread, until `close`.

        The standby's children need this, since they write to the stand-ins for as long as they
        live.
        """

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
            return add_to_backlog(self._follower)
        for stream in self._streams:
            stream.close()
