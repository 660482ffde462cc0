"""Lets a restarted job go on in the run that it had in its trackers, and log each row once.

A tracker picks its run before any state is restored, often above the trainer. So a rank writes
those choices into a small file in the job's folder, beside how far it has logged. Rank 0 copies
that file to `folder=` for the next job. This imports no torch.
"""

import collections
import contextlib
import functools
import json
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from adjourn._control import variables
from adjourn._keep import ownership
from adjourn._keep.script import Script
from adjourn._os import files, threads

_IN_FOLDER = "adjourn-trackers.json"
_FOLDER_SECONDS = 5.0

_uses: collections.Counter[str] = collections.Counter()


def path_for(name: str) -> str:
    """Of a file that this rank's next attempt will find. Empty without `adjourn run`."""
    config, job = variables.own_config(), os.environ.get(variables.JOB_VARIABLE)
    return os.path.join(job, f"{name}.{config.rank}") if config and job else ""


@functools.cache
def _record() -> dict[str, Any]:
    with contextlib.suppress(OSError):  # this is the first attempt
        return dict(json.loads(Path(path_for("trackers")).read_bytes()))
    flags = variables.keep_config()  # whose folder is known before any trainer is
    return _in_folder(flags.folder if flags else "")


def recall(key: str) -> Any:
    return _record().get(key)


def remember(key: str, value: Any) -> None:
    _record()[key] = value
    if path := path_for("trackers"):
        with contextlib.suppress(OSError):  # a restart then begins a new run, as under torchrun
            files.write_atomically(path, json.dumps(_record()))


@functools.cache
def process_name() -> str:
    """Tells apart the programs that a wrapper runs as one rank, one after the other."""
    command, config = shlex.join(ownership.own_command()), variables.own_config()
    attempt = [path_for(""), config and config.attempt]
    last_attempt, count = recall(command) or (None, 0)
    count = count + 1 if config and last_attempt == attempt else 1
    remember(command, [attempt, count])
    return f"{command} ({count})"


def key_of_call(kind: str) -> str:
    """Names this call by the script's statements that lead to it, so each fold has its own."""
    identity = Script().training()
    key = " > ".join([process_name(), kind, *identity.calls, *identity.values])
    _uses[key] += 1
    return f"{key} ({_uses[key]})"


def as_before(kind: str, choose: Callable[[], Any]) -> Any:
    """What `choose` gave at this call in an earlier attempt, or else what it gives now."""
    key = key_of_call(kind)
    if recall(key) is None:
        remember(key, choose())
    return recall(key)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def adopt(folder: str) -> None:
    _record().update(_in_folder(folder) | _record())


def _in_folder(folder: str) -> dict[str, Any]:
    """For a job that resumes an unfinished one, or whose rank 0 has moved to another node."""

    def read() -> Any:
        has_state = ownership.is_resumed(folder)
        return json.loads(Path(folder, _IN_FOLDER).read_bytes()) if has_state else {}

    if folder and _is_first_rank():
        with contextlib.suppress(OSError, ValueError):  # the trackers then begin new runs
            return dict(threads.bounded(read, _FOLDER_SECONDS))
    return {}


def copy_to(folder: str) -> None:
    if folder and _is_first_rank():
        write = functools.partial(
            files.write_atomically, os.path.join(folder, _IN_FOLDER), json.dumps(_record())
        )
        with contextlib.suppress(OSError):  # an outage, which the next write of the state names
            threads.bounded(write, _FOLDER_SECONDS)


class Rows:
    """Leaves out the rows that an earlier attempt has logged.

    A row is known by the step that it follows, and by how many rows have come since that commit.
    """

    def __init__(self, step: int) -> None:
        self._key = key_of_call("rows")
        self._logged = tuple(recall(self._key) or (-1, 0))
        self.step, self._count, self._is_in_note = step, 0, False
        self.is_muted = False  # on the way back into the loop

    def begin_step(self, step: int) -> None:
        self.step, self._count = step, 0

    @contextlib.contextmanager
    def in_note(self) -> Iterator[None]:
        """Only the note of a turn has the count, since a commit sets it to zero."""
        self._is_in_note = True
        try:
            yield
        finally:
            self._is_in_note = False

    def get(self) -> int:
        return self._count if self._is_in_note else 0

    def set(self, count: int) -> None:
        self._count = count

    def once(self, log: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls `log`, which must have flushed its row by the time that it returns."""
        self._count += 1
        if self.is_muted or (self.step, self._count) <= self._logged:
            return None
        result = log(*args, **kwargs)
        if _is_first_rank():
            remember(self._key, [self.step, self._count])
        return result
