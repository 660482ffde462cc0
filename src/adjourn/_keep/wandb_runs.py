"""Makes `wandb.init()` go on in the run that the same call had before a restart.

Weights & Biases buffers rows in a process that ends with a killed rank. So the rank also appends
them to a journal, from which its next attempt logs those that the run lacks.
"""

import contextlib
import functools
import json
import os
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from adjourn._keep import trackers
from adjourn._model.cause import AdjournError
from adjourn._os import console, files, threads
from adjourn._os.errors import is_from_signal_handler
from adjourn._torch import patch

_JOURNAL_BYTES = 1 << 20  # of each of its two files
# An offline run is a log in LevelDB's format, after a header as long as that of a record.
_BLOCK_BYTES, _HEADER = 1 << 15, struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4

_next_steps: dict[tuple[int, str], int] = {}  # by the process and the run that it has begun


@functools.cache
def follow() -> None:
    patch.after_import("wandb", _wrap)


def _wrap(wandb: Any) -> None:
    if runs := sys.modules.get("wandb.sdk.wandb_run"):  # not so for a folder of runs
        patch.wrap(wandb, "init", _init)
        patch.wrap(runs.Run, "log", _log)


def _init(init: Callable[..., Any], *args: Any, **options: Any) -> Any:
    key = trackers.key_of_call("wandb")
    before = trackers.recall(key) or {"id": None, "files": []}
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
    if run.disabled:
        return
    trackers.remember(key, {"id": run.id, "files": [*earlier, run.settings.sync_file]})
    if run.settings.mode != "shared":  # in that mode, rows have no steps
        first = run.step
        if _journal(run):
            _next_steps[os.getpid(), run.id] = first
        if earlier:
            _catch_up(run, first, earlier)


def _log(
    log: Callable[..., Any], run: Any, data: Any, step: Any = None, commit: Any = None, **more: Any
) -> Any:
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
    return trackers.path_for(f"wandb-{run.id}")


def _catch_up(run: Any, own: int, earlier: list[str]) -> None:
    """A server tells a resumed run its next step. An offline run would begin at zero again."""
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
    from wandb.proto.wandb_internal_pb2 import Record

    data = Path(path).read_bytes() if os.path.exists(path) else b""
    at, parts = _HEADER.size, b""
    while at + _HEADER.size <= len(data):
        if (left := -at % _BLOCK_BYTES) and left < _HEADER.size:  # the block's padding
            at += left
            continue
        _, length, kind = _HEADER.unpack_from(data, at)
        start, at = at + _HEADER.size, at + _HEADER.size + length
        parts = (b"" if kind in (_WHOLE, _FIRST) else parts) + data[start:at]
        if kind in (_WHOLE, _LAST) and at <= len(data):
            if (record := Record.FromString(parts)).HasField("history"):
                yield record.history.step.num
