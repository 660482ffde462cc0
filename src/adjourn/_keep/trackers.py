"""Lets a restarted job go on in the run that it had in its trackers, and log each row once.

A tracker picks its run before any state is restored, often above the trainer. So a rank writes
those choices into its *record*, a small file in the job's folder, beside how far it has logged.
Rank 0 copies that file to `folder=` for the next job.

Weights & Biases buffers rows in a process that ends with a killed rank. So the rank also appends
them to a *journal*, from which its next attempt logs those that the run lacks.

A script may ask one of Lightning's loggers for its folder long before `fit()`, so we wrap the
loggers' classes as they are imported. This runs in a rank, and imports neither torch nor Lightning.
"""

import collections
import contextlib
import csv
import functools
import json
import os
import shlex
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from adjourn._control import variables
from adjourn._keep import ownership
from adjourn._keep.script import Script
from adjourn._model.cause import AdjournError
from adjourn._os import console, files, threads
from adjourn._os.errors import is_from_signal_handler
from adjourn._torch import contract, patch

_IN_FOLDER = "adjourn-trackers.json"
_FOLDER_SECONDS = 5.0

_uses: collections.Counter[str] = collections.Counter()


def path_for(name: str) -> str:
    """Returns a path that this rank's next attempt can read too, or "" without a launcher."""
    config, job = variables.own_config(), os.environ.get(variables.JOB_VARIABLE)
    return os.path.join(job, f"{name}.{config.rank}") if config and job else ""


@functools.cache
def _record() -> dict[str, Any]:
    """Returns this rank's record, read once from the job's folder or else from `folder=`."""
    with contextlib.suppress(OSError):  # this is the first attempt
        return dict(json.loads(Path(path_for("trackers")).read_bytes()))
    flags = variables.keep_config()  # whose folder is known before any trainer is
    return _in_folder(flags.folder if flags else "")


def recall(key: str) -> Any:
    """Returns what this or an earlier attempt has remembered under the key, or None."""
    return _record().get(key)


def remember(key: str, value: Any) -> None:
    """Stores a JSON value in the record, for this rank's later attempts."""
    _record()[key] = value
    if path := path_for("trackers"):
        with contextlib.suppress(OSError):  # a restart then begins a new run, as under torchrun
            files.write_atomically(path, json.dumps(_record()))


@functools.cache
def process_name() -> str:
    """Returns a name that tells apart the programs which a wrapper runs as one rank, one by one."""
    command, config = shlex.join(ownership.own_command()), variables.own_config()
    attempt = [path_for(""), config and config.attempt]
    last_attempt, count = recall(command) or (None, 0)
    count = count + 1 if config and last_attempt == attempt else 1
    remember(command, [attempt, count])
    return f"{command} ({count})"


def key_of_call(kind: str) -> str:
    """Returns a key for this call, from the script's statements and loops that lead to it.

    So each fold has its own, and a later attempt gets the same key at the same call.
    """
    identity = Script().training()
    key = " > ".join([process_name(), kind, *identity.calls, *identity.values])
    _uses[key] += 1
    return f"{key} ({_uses[key]})"


def as_before(kind: str, choose: Callable[[], Any]) -> Any:
    """Returns what `choose` returned at this call in an earlier attempt, or else calls it now."""
    key = key_of_call(kind)
    if recall(key) is None:
        remember(key, choose())
    return recall(key)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def adopt(folder: str) -> None:
    """Adds the record in `folder=` to this rank's own, whose entries win."""
    _record().update(_in_folder(folder) | _record())


def _in_folder(folder: str) -> dict[str, Any]:
    """Returns the record in `folder=` on rank 0, if the job resumes from there, and otherwise {}.

    It is needed by a job that resumes an unfinished one, or whose rank 0 has moved to another node.
    """

    def read() -> Any:
        has_state = ownership.is_resumed(folder)
        return json.loads(Path(folder, _IN_FOLDER).read_bytes()) if has_state else {}

    if folder and _is_first_rank():
        with contextlib.suppress(OSError, ValueError):  # the trackers then begin new runs
            return dict(threads.bounded(read, _FOLDER_SECONDS))
    return {}


def copy_to(folder: str) -> None:
    """Copies rank 0's record to `folder=`."""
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
        """Makes `get` return the count, for the note of a turn. A commit's note always has zero."""
        self._is_in_note = True
        try:
            yield
        finally:
            self._is_in_note = False

    def get(self) -> int:
        """Returns the number of rows since the commit for a turn's note, and 0 for any other."""
        return self._count if self._is_in_note else 0

    def set(self, count: int) -> None:
        self._count = count

    def once(self, log: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls `log`, unless an earlier attempt has logged this row.

        `log` must have flushed its row by the time that it returns.
        """
        self._count += 1
        if self.is_muted or (self.step, self._count) <= self._logged:
            return None
        result = log(*args, **kwargs)
        if _is_first_rank():
            remember(self._key, [self.step, self._count])
        return result


# Weights & Biases.

_JOURNAL_BYTES = 1 << 20  # of each of the journal's two files
# An offline run is a log in LevelDB's format, after a header as long as that of a record.
_BLOCK_BYTES, _RECORD_HEADER = 1 << 15, struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4

_next_steps: dict[tuple[int, str], int] = {}  # by the process and the run that it has begun


@functools.cache
def follow_wandb() -> None:
    """Wraps `wandb.init` and `Run.log`, once wandb is imported."""
    patch.after_import("wandb", _wrap_wandb)


def _wrap_wandb(wandb: Any) -> None:
    run = getattr(sys.modules.get("wandb.sdk.wandb_run"), "Run", None)
    if hasattr(run, "log") and hasattr(wandb, "init"):
        patch.wrap(wandb, "init", _wandb_init)
        patch.wrap(run, "log", _wandb_log)
    elif hasattr(wandb, "sdk"):  # a folder of runs is imported under that name too
        contract.warn(contract.WANDB, ["wandb.init or wandb.sdk.wandb_run.Run.log"])


def _wandb_init(init: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Wraps `wandb.init` to resume this call's earlier run, unless the script names another."""
    contract.check(contract.WANDB)
    key = key_of_call("wandb")
    before = recall(key) or {"id": None, "files": []}
    chosen = options.get("id") or os.environ.get("WANDB_RUN_ID") or before["id"]
    is_scripts_choice = args[3:] or options.get("resume_from") or options.get("fork_from")
    if is_same := chosen and chosen == before["id"] and not is_scripts_choice:
        options |= {"id": chosen, "resume": "allow"}
    run = init(*args, **options)
    try:
        _follow_run(run, key, before["files"] if is_same else [])
    except Exception as error:  # from a version of theirs that we do not know
        if isinstance(error, AdjournError) or is_from_signal_handler(error):
            raise
        console.say(f"warning: {threads.describe('following a W&B run', error)}")
    return run


def _follow_run(run: Any, key: str, earlier: list[str]) -> None:
    """Remembers a run and begins its journal. `earlier` has its files from earlier attempts."""
    if run.disabled:
        return
    remember(key, {"id": run.id, "files": [*earlier, run.settings.sync_file]})
    if run.settings.mode != "shared":  # in that mode, rows have no steps
        first = run.step
        if _journal(run):
            _next_steps[os.getpid(), run.id] = first
        if earlier:
            _log_lost_rows(run, first, earlier)


def _wandb_log(
    log: Callable[..., Any], run: Any, data: Any, step: Any = None, commit: Any = None, **more: Any
) -> Any:
    """Wraps `Run.log`, and appends the row's numbers and texts to the journal."""
    result = log(run, data, step=step, commit=commit, **more)
    # We count the steps ourselves, since `run.step` waits for that other process.
    if (own := _next_steps.get(key := (os.getpid(), run.id))) is None:
        return result
    if (at := own if step is None else int(step)) >= own:  # an earlier step is dropped
        _next_steps[key] = at + bool(commit or (step is None and commit is None))
        plain = {name: each for name, each in data.items() if isinstance(each, int | float | str)}
        path = _journal(run)
        with contextlib.suppress(OSError):  # a kill may then lose this row, as under torchrun
            if os.path.exists(path) and os.path.getsize(path) > _JOURNAL_BYTES:
                os.replace(path, f"{path}.old")
            files.append_line(path, json.dumps([at, plain]))
    return result


def _journal(run: Any) -> str:
    return path_for(f"wandb-{run.id}")


def _log_lost_rows(run: Any, own: int, earlier: list[str]) -> None:
    """Logs the journal's rows that the run lacks, and moves the run on to its next step.

    `own` is the next step as the run has it. A server tells that to a resumed run, but an offline
    run would begin at zero again, so we read its earlier files.
    """
    first = own
    if run.offline:
        first = max([first, *(step + 1 for path in earlier for step in _steps_in(path))])
    journal, rows = _journal(run), dict[int, Any]()
    for path in filter(os.path.exists, [f"{journal}.old", journal] if journal else []):
        for step, row in map(json.loads, Path(path).read_text().split("\n")[:-1]):
            if step >= first:
                rows.setdefault(step, {}).update(row)
    for step in sorted(rows):
        run.log(rows[step], step=step, commit=True)
    if not rows and first > own:
        run.log({}, step=first, commit=False)


def _steps_in(path: str) -> Iterator[int]:
    """Yields the step of each row in an offline run's file."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = Path(path).read_bytes() if os.path.exists(path) else b""
    at, parts = _RECORD_HEADER.size, b""
    while at + _RECORD_HEADER.size <= len(data):
        if (left := -at % _BLOCK_BYTES) and left < _RECORD_HEADER.size:  # the block's padding
            at += left
            continue
        _, length, kind = _RECORD_HEADER.unpack_from(data, at)
        start, at = at + _RECORD_HEADER.size, at + _RECORD_HEADER.size + length
        parts = (b"" if kind in (_WHOLE, _FIRST) else parts) + data[start:at]
        if kind in (_WHOLE, _LAST) and at <= len(data):
            if (record := Record.FromString(parts)).HasField("history"):
                yield record.history.step.num


# Lightning's loggers.

_PACKAGES = "lightning.fabric", "lightning_fabric", "lightning.pytorch", "pytorch_lightning"


@functools.cache
def follow_lightning_logs() -> None:
    """Wraps Lightning's CSV and TensorBoard loggers and its CLI, as each is imported."""
    for package in _PACKAGES:
        for module in "csv_logs", "tensorboard":
            patch.after_import(f"{package}.loggers.{module}", _wrap_lightning)
        patch.after_import(f"{package}.cli", _wrap_command_line)


def _wrap_lightning(module: Any) -> None:
    wrappers: dict[str, Callable[..., Any]] = {
        "_get_next_version": _same_version,
        "_check_log_dir_exists": _same_file,
    }
    for kind in [*vars(module).values()]:
        if isinstance(kind, type) and kind.__module__ == module.__name__:
            for name in wrappers.keys() & vars(kind).keys():
                patch.wrap(kind, name, wrappers[name])


def _wrap_command_line(module: Any) -> None:
    if hasattr(getattr(module, "SaveConfigCallback", None), "setup"):  # if not, the adapter warns
        patch.wrap(module.SaveConfigCallback, "setup", _same_config)


def _same_config(save: Callable[..., None], callback: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps `SaveConfigCallback.setup`, to let it overwrite a `config.yaml` that this job wrote.

    LightningCLI would otherwise refuse the folder after a restart.
    """
    key = key_of_call("config")
    callback.overwrite |= bool(recall(key))
    save(callback, *args, **kwargs)
    remember(key, True)


def _same_version(choose: Callable[[Any], int], logger: Any) -> Any:
    """Wraps a logger's `_get_next_version`, so that a restart logs into the same folder."""
    return as_before(f"version in {logger.root_dir}", lambda: choose(logger))


def _same_file(delete_rows: Callable[[Any], None], writer: Any) -> None:
    """Wraps a CSV writer's `_check_log_dir_exists`, so that a restart appends to the same file.

    A new writer deletes the file that it finds, and after a restart that holds our rows.
    """
    key = key_of_call(writer.metrics_file_path)
    if not recall(key):
        delete_rows(writer)
        remember(key, True)
    elif hasattr(writer, "_fs") and writer._fs.isfile(writer.metrics_file_path):
        with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])


@contextlib.contextmanager
def written_once(trainer: Any, rows: Rows) -> Iterator[None]:
    """Wraps a Lightning trainer's loggers and checkpoint callbacks. This is a collective.

    What a restart repeats then adds no row, and no checkpoint with a `-v1` name.
    """
    key = key_of_call("checkpoints")
    names = recall(key) or {}  # each with the commit after which its file was begun
    again = trainer.strategy.broadcast([name for name in names if names[name] >= rows.step])

    def exists(ask: Callable[..., bool], path: Any, *args: Any, **kwargs: Any) -> bool:
        if str(path) in again:
            again.remove(str(path))
        elif ask(path, *args, **kwargs):
            return True
        names[str(path)] = rows.step
        remember(key, names)
        return False

    def log(logger: Any, own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        def flushed() -> None:
            own(*args, **kwargs)
            logger.save()

        rows.once(flushed)

    with contextlib.ExitStack() as stack:
        for callback in trainer.checkpoint_callbacks:  # only a ModelCheckpoint asks that
            stack.enter_context(patch.wrapped(callback, "file_exists", exists, is_optional=True))
        for each in trainer.loggers:  # Lightning takes any object as a logger
            once = functools.partial(log, each)
            stack.enter_context(patch.wrapped(each, "log_metrics", once, is_optional=True))
        yield
