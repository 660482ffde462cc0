"""Decides whose state a `folder=` holds: which job uses it now, and which experiment has filled it.

A lock on `adjourn.lock` shows the first, and the record in `adjourn.json` the second. Rank 0 claims
the folder in `keep()`. Each launcher then holds its lock until the job has ended, and marks it as
finished after a success. This imports no torch.
"""

import contextlib
import dataclasses
import errno
import fcntl
import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from adjourn._model.cause import AdjournError
from adjourn._os import files

RECORD, LOCK = "adjourn.json", "adjourn.lock"

_STATE_FILE = re.compile(r"adjourn-(\d+)-\d+-(weights|shard)-\d+\.distcp")
_LOCAL_RANK = re.compile(r"--local[-_]rank=\d+")  # which `torch.distributed.launch` adds

_locks: dict[str, int] = {}  # one descriptor for each folder, since closing any ends the lock


@dataclass(frozen=True)
class OwnerRecord:
    """The contents of `adjourn.json`, which say which experiment a directory belongs to."""

    command: list[str]  # the script's name and arguments
    training: str  # which of the script's calls of `keep()`
    calls: list[str]
    launchers: list[str]  # of the job that has used it last
    step: int  # of the script's own checkpoint, when that job called `keep()`
    first_run: int = 0  # older states are those of an experiment that has finished
    is_finished: bool = False
    has_gone_on: bool = False  # the script had left this training for its next


def own_command() -> list[str]:
    """Returns the script's name and arguments, without what differs from rank to rank."""
    arguments = (each for each in map(str, sys.argv[1:]) if not _LOCAL_RANK.fullmatch(each))
    return [os.path.basename(sys.argv[0]), *arguments]


def _read(directory: str) -> OwnerRecord | None:
    path = Path(directory, RECORD)
    try:
        return OwnerRecord(**json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        raise AdjournError(
            f"keep(): {path} is damaged, so the state beside it may be another experiment's. "
            "Delete that file to resume from it all the same, or give another folder=."
        ) from None


def write(directory: str, record: OwnerRecord) -> None:
    text = json.dumps(dataclasses.asdict(record), indent=1)
    files.write_atomically(os.path.join(directory, RECORD), text)


def first_run(directory: str) -> int:
    """Returns the first run that belongs to the directory's present experiment."""
    record = _read(directory)
    return record.first_run if record else 0


def _runs(directory: str) -> list[int]:
    """Returns the run of each copy in the directory."""
    return [int(each[1]) for each in map(_STATE_FILE.fullmatch, os.listdir(directory)) if each]


def hold(folder: str) -> None:
    """Takes the folder's lock in shared mode, as each launcher and rank 0 of the job do.

    Rank 0 thereby gives up the exclusive lock that it took in `claim`.
    """
    _lock(folder, fcntl.LOCK_SH)


def release(folder: str) -> None:
    if folder in _locks:
        os.close(_locks.pop(folder))


def _lock(folder: str, kind: int) -> bool:
    """Locks the folder until `release` or exit. Returns False if another process is in the way."""
    path = os.path.join(folder, LOCK)
    if folder in _locks and not (os.path.exists(path) and os.fstat(_locks[folder]).st_nlink):
        release(folder)  # the folder was removed, and made again
    if folder not in _locks:
        _locks[folder] = files.open_private(path, os.O_RDWR | os.O_CREAT)
    try:
        fcntl.lockf(_locks[folder], kind | fcntl.LOCK_NB)
    except OSError as error:  # any other error is that of a file system without locks
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def claim(
    folder: str, wanted: OwnerRecord, has_statements: Callable[[list[str]], bool]
) -> tuple[str, OwnerRecord, str]:
    """Returns the directory for this training, the record to write there, and a notice to print.

    The script's first training gets the folder itself, and each other a directory in it. Raises
    AdjournError if another job uses the folder, or if it holds another experiment's unfinished
    state. `has_statements` says whether the script still has the statements that led to a recorded
    training.
    """
    is_first_call, top = folder not in _locks, _read(folder)
    is_same_job = bool(top and {*top.launchers} & {*wanted.launchers}) or not is_first_call
    if not is_same_job and not _lock(folder, fcntl.LOCK_EX):
        release(folder)
        user = f" ({shlex.join(top.command)})" if top else ""
        raise AdjournError(
            f"keep(): {folder} is in use by another job{user}. Give each job a folder= of its own."
        )
    own = os.path.join(
        folder, f"training-{hashlib.sha256(wanted.training.encode()).hexdigest()[:12]}"
    )
    directory, notice = folder, ""
    if os.path.isdir(own):
        directory = own
    elif top and top.training != wanted.training:
        if is_same_job:
            directory = own
        elif has_state(folder, top):
            _require_same_experiment(folder, top, wanted, has_statements(top.calls))
            directory = own
            notice = f"{folder} holds the state of another call of keep(), which is left alone"
    files.make_private_folder(directory)
    if (record := _read(directory)) is None:
        return directory, wanted, notice
    if record.is_finished or record.training != wanted.training:
        first_run = max(_runs(directory), default=-1) + 1
        if record.is_finished and first_run > record.first_run:
            notice = f"the job that filled {directory} has finished, so this one begins anew"
        return directory, dataclasses.replace(wanted, first_run=first_run), notice
    if has_state(directory, record) and not {*record.launchers} & {*wanted.launchers}:
        _require_same_experiment(directory, record, wanted, is_unedited=True)
        if wanted.step < record.step:
            _refuse(
                directory,
                f"a job that began from the script's checkpoint of step {record.step}, and this "
                f"one has loaded step {wanted.step}",
            )
    has_gone_on = record.has_gone_on and record.command == wanted.command
    return (
        directory,
        dataclasses.replace(wanted, first_run=record.first_run, has_gone_on=has_gone_on),
        notice,
    )


def has_state(directory: str, record: OwnerRecord) -> bool:
    """Whether the directory has a copy of the record's experiment, and that has not finished."""
    return not record.is_finished and any(run >= record.first_run for run in _runs(directory))


def is_resumed(folder: str) -> bool:
    """Whether a job with this process's command would go on from a state in the folder."""
    with contextlib.suppress(AdjournError):  # the record is damaged, which the claim will say
        record = _read(folder)
        return bool(record and record.command == own_command() and has_state(folder, record))
    return False


def _require_same_experiment(
    directory: str, record: OwnerRecord, wanted: OwnerRecord, is_unedited: bool
) -> None:
    if record.command != wanted.command:
        _refuse(
            directory, f"`{shlex.join(record.command)}`, and this is `{shlex.join(wanted.command)}`"
        )
    if not is_unedited:
        _refuse(directory, f"a call of keep() that the script no longer has ({record.calls[-1]})")


def _refuse(directory: str, owner: str) -> None:
    raise AdjournError(
        f"keep(): {directory} holds the unfinished state of {owner}. To resume from it all the "
        f"same, delete {os.path.join(directory, RECORD)}. To begin anew, give another folder=."
    )


def finish(directory: str, launcher: str) -> None:
    """Marks the experiment as finished after a success, so that the next job begins anew."""
    with contextlib.suppress(AdjournError):  # the record is damaged, which the next job will say
        if (record := _read(directory)) and launcher in record.launchers:
            write(directory, dataclasses.replace(record, is_finished=True))
