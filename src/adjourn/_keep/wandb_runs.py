"""Makes `wandb.init()` go on in the run that the same call had before a restart.

Weights & Biases buffers rows in a process that ends with a killed rank. So the rank also appends
them to a journal, from which its next attempt logs those that the run lacks.
"""

import contextlib
import functools
import json
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from adjourn._keep import trackers
from adjourn._os import files
from adjourn._torch import patch

_JOURNAL_BYTES = 1 << 20  # of each of its two files
# An offline run is a log in LevelDB's format, after a header as long as that of a record.
_BLOCK_BYTES, _HEADER = 1 << 15, struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4


@functools.cache
def follow() -> None:
    patch.after_import("wandb", _wrap)


def _wrap(wandb: Any) -> None:
    if hasattr(wandb, "init") and hasattr(wandb, "Run"):  # not so for a folder of runs
        patch.wrap(wandb, "init", _init)
        patch.wrap(wandb.Run, "log", _log)


def _init(init: Callable[..., Any], *args: Any, **options: Any) -> Any:
    key = trackers.key_of_call("wandb")
    before = trackers.recall(key) or {"id": None, "files": []}
    chosen = options.get("id") or os.environ.get("WANDB_RUN_ID") or before["id"]
    is_same = before["id"] and chosen == before["id"] and not options.get("resume_from")
    if is_same := is_same and not options.get("fork_from") and len(args) <= 3:
        options |= {"id": chosen, "resume": "allow"}
    run = init(*args, **options)
    if not run.disabled:
        earlier = before["files"] if is_same else []
        trackers.remember(key, {"id": run.id, "files": [*earlier, run.settings.sync_file]})
        if is_same:
            _catch_up(run, earlier)
    return run


def _log(log: Callable[..., Any], run: Any, data: Any, *args: Any, **options: Any) -> Any:
    if path := not run.disabled and trackers.path_for(f"wandb-{run.id}"):
        step = (args[0] if args else options.get("step")) or run.step
        result = log(run, data, *args, **options)
        plain = {k: v for k, v in data.items() if isinstance(v, int | float | str)}
        with contextlib.suppress(OSError):  # a kill may then lose this row, as under torchrun
            if os.path.exists(path) and os.path.getsize(path) > _JOURNAL_BYTES:
                os.replace(path, f"{path}.old")
            files.append_line(path, json.dumps([int(step), plain]))
        return result
    return log(run, data, *args, **options)


def _catch_up(run: Any, earlier: list[str]) -> None:
    """A server tells a resumed run its next step. An offline run would begin at zero again."""
    first = run.step
    if run.offline:
        first = max((step + 1 for path in earlier for step in _steps_in(path)), default=0)
    journal, rows = trackers.path_for(f"wandb-{run.id}"), dict[int, Any]()
    for path in filter(os.path.exists, [f"{journal}.old", journal] if journal else []):
        for step, row in map(json.loads, Path(path).read_text().split("\n")[:-1]):
            if step >= first:
                rows.setdefault(step, {}).update(row)
    for step in sorted(rows):
        run.log(rows[step], step=step, commit=True)
    if not rows and first > run.step:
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
