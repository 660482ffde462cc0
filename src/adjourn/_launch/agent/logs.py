"""The ranks' output: its files, and copying `--tee` to the console."""

import contextlib
import functools
import os
import select
import socket
import string
import sys
import tempfile
import threading
from typing import Any, Protocol

from adjourn._launch.agent import backlog
from adjourn._launch.agent.log_layout import Environments, Layout, Places
from adjourn._launch.config import Job, LogOptions
from adjourn._model.cause import Cause, UsageError
from adjourn._os import console, threads
from adjourn._os.threads import Task

_LONGEST_LINE = 1 << 16


class Outputs(Protocol):
    def plan(self, environments: Environments) -> dict[int, tuple[str, str]]: ...

    def begin(self, environments: Environments) -> dict[int, tuple[str, str]]: ...

    def end(self, cause: Cause | None) -> None: ...


def _write_all(descriptor: int, data: bytes) -> None:
    """Whoever shares the console may have made it non-blocking."""
    while data:
        try:
            piece = data[: data.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF]
            data = data[os.write(descriptor, piece) :]
            backlog.note_progress()
        except BlockingIOError:
            select.select([], [descriptor], [])


class _Copy:
    """Follows one file as it grows."""

    def __init__(
        self, path: str, descriptor: int, prefix: str, kept_in: str, filters: tuple[str, ...]
    ) -> None:
        self._file = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
        self._descriptor, self._prefix = descriptor, prefix.encode()
        self._kept_in, self._filters = kept_in, [text.encode() for text in filters]
        self._rest = b""
        self._position, self._end = 0, sys.maxsize

    def stop_at_present_end(self) -> None:
        self._end = os.fstat(self._file).st_size

    def advance(self, last: bool) -> None:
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


def _follow(copies: list[_Copy], over: threading.Event, earlier: Task[None] | None) -> None:
    if earlier:
        earlier.wait(None)
    last = False
    while not last:
        last = over.wait(0.05)
        for copy in copies:
            copy.advance(last)


def _plug_in(options: LogOptions) -> Any:
    """What `--logs-specs` names, if that is not torchrun's own layout."""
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


def _by_rank(places: Places) -> dict[int, tuple[str, str]]:
    return {local: (path, places.stderrs[local]) for local, path in places.stdouts.items()}


class Logs:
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
            self._layout = Layout(options, root, job.rendezvous.run_id)
        if wanted and not options.folder:
            console.say(f"logs are in {root}")
        self._stderrs: dict[int, str] = {}
        self._over = threading.Event()
        self._running: list[_Copy] = []
        self._task: Task[None] | None = None

    def plan(self, environments: Environments) -> dict[int, tuple[str, str]]:
        """What `begin` is going to give for a later attempt."""
        return _by_rank(self._layout.plan(environments))

    def begin(self, environments: Environments) -> dict[int, tuple[str, str]]:
        """The stdout and stderr files of each local rank; empty for the console."""
        if self._is_temporary:
            self._layout.remove_empty_folders()
        try:
            places = self._layout.reify(environments)
            copies = self._copies(places, environments)
        except OSError as error:
            console.say(f"warning: cannot make log files ({error.strerror}), so ranks write here")
            return dict.fromkeys(environments, ("", ""))
        self._stderrs = {
            int(environments[local]["RANK"]): path for local, path in places.stderrs.items()
        }
        self._over, self._running = threading.Event(), copies.copy()
        if copies:
            on_error = threads.warn("--tee", "the ranks' output is only in their log files")
            follow = functools.partial(_follow, copies, self._over, self._task)
            self._task = threads.background(follow, on_error)
            backlog.add(self._task)
        return _by_rank(places)

    def _copies(self, places: Places, environments: Environments) -> list[_Copy]:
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
                copies.append(_Copy(path, descriptor, prefix, kept_in, filters))
        return copies

    def end(self, cause: Cause | None) -> None:
        while self._running:
            self._running.pop().stop_at_present_end()
        self._over.set()
        if self._task:
            self._task.wait(1.0)  # so that our next lines follow the ranks', if the reader keeps up
        if cause and cause.kind == "exception" and (path := self._stderrs.get(cause.ranks[0])):
            # Whoever reads this file expects the traceback. The console has it in any case.
            with contextlib.suppress(OSError), open(path, "a", errors="backslashreplace") as file:
                file.write(cause.detail + "\n")
