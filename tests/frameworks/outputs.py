"""Prints, as JSON, what a training has left in a folder, without times and names made from them.

A job that was kept through faults must give the same as an undisturbed one.
"""

import csv
import json
import re
import struct
import sys
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file

TIMES = re.compile(r"runtime|per_second|_time|_timestamp|timing|profiling")
TOP = Path(sys.argv[1]).resolve()


def plain(thing):
    if isinstance(thing, torch.Tensor):
        data = thing.detach().flatten().contiguous().view(torch.uint8)
        return thing.item() if thing.numel() == 1 else zlib.crc32(data.numpy())
    if isinstance(thing, dict):
        return {plain(str(k)): plain(v) for k, v in thing.items() if not TIMES.search(str(k))}
    if isinstance(thing, list | tuple):
        return list(map(plain, thing))
    if hasattr(thing, "tolist"):
        return thing.tolist()
    return str(thing).replace(str(TOP), "") if not isinstance(thing, int | float) else thing


def tensorboard_rows(folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = sorted(folder.glob("events.out*"), key=lambda path: path.stat().st_mtime_ns)
    events = (event for path in files for event in LegacyEventFileLoader(str(path)).Load())
    rows = ((e.step, each.tag, each.simple_value) for e in events for each in e.summary.value)
    return [row for row in rows if not TIMES.search(row[1]) and row[1] != "hp_metric"]


def wandb_rows(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, record = path.read_bytes(), b""
    for start in range(0, len(data), 1 << 15):
        block, at = data[start : start + (1 << 15)], 0 if start else 7
        while at + 7 <= len(block):
            _, length, kind = struct.unpack_from("<IHB", block, at)
            record, at = record + block[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                items, record = Record.FromString(record).history.item, b""
                if items:
                    yield {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}


def own_rows(path):
    """The script writes these itself, and so twice if a restart repeats a log."""
    rows = (plain(json.loads(line)) for line in path.read_text().splitlines())
    return list({str(row): row for row in rows}.values())


READERS = {
    "**/*.safetensors": load_file,
    "**/*.pt": lambda path: torch.load(path, weights_only=False),
    "**/rng_state*.pth": lambda path: torch.load(path, weights_only=False),
    "**/*.ckpt": lambda path: torch.load(path, weights_only=False),
    "**/trainer_state.json": lambda path: json.loads(path.read_text()),
    "**/rows.jsonl": own_rows,
    "**/metrics.csv": lambda path: list(csv.DictReader(path.read_text().splitlines())),
}
found = {
    str(path.relative_to(TOP)): read(path)
    for pattern, read in READERS.items()
    for path in TOP.glob(pattern)
}
for number, folder in enumerate(sorted({path.parent for path in TOP.glob("**/events.out*")})):
    found[f"tensorboard {number}"] = tensorboard_rows(folder)
runs = {}
for path in sorted(TOP.glob("wandb/offline-run-*/*.wandb")):
    runs.setdefault(path.name, []).extend(wandb_rows(path))
found |= {f"wandb {number}": rows for number, rows in enumerate(runs.values())}
Path(TOP, "outputs.json").write_text(json.dumps(plain(found)))
