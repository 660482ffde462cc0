"""The time, the memory and the temporary files that `adjourn report` needs for large logs.

    python benchmarks/report_memory.py [--megabytes 700] [SHAPE ...]

Each made-up log is read under a limit of 256 MiB of address space: once for the text, and once for
--json and --html together.
"""

import argparse
import contextlib
import itertools
import json
import os
import resource
import subprocess
import tempfile
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

from measure import BIN, heading, row

LIMIT_BYTES = 256 << 20
ZERO = datetime(2026, 1, 1, tzinfo=timezone.utc)
FRAME = '  File "/opt/env/lib/python3.11/site-packages/torch/nn/module.py", line 1775, in call\n'
LETTERS = str.maketrans("0123456789", "abcdefghij")  # failures that differ in numbers are alike


def line(second, event, text="", launcher="node0:1", **fields):
    at = (ZERO + timedelta(seconds=second)).isoformat(timespec="milliseconds")
    record = {"time": at, "event": event, "text": text, **fields}
    return json.dumps({**record, "run_id": "7", "launcher": launcher, "format": 1}) + "\n"


def attempt(second, number, message, frames, nodes=1, reports=0, pid=1):
    """Yields an attempt's lines from all nodes, with `reports` of progress ten minutes apart."""
    rank, end = number % (8 * nodes), second + 20 + 600 * reports
    cause = {"kind": "exception", "ranks": [rank], "message": message, "detail": FRAME * frames}
    for at, event, text, fields in [
        (second, "attempt", f"attempt {number} begins", {"world_size": 8 * nodes}),
        (second + 5, "first_step", "the first step is done", {}),
        *((second + 10 + 600 * n, "progress", "0 s ago", {"idle": 0.0}) for n in range(reports)),
        (end, "failure", message, {"cause": cause, "hosts": [f"node{rank // 8}"]}),
    ]:
        for node in range(nodes):
            yield line(at + node / 1000, event, text, f"node{node}:{pid}", attempt=number, **fields)


def shared(nodes=128):
    """All nodes share the log, and an attempt fails after an hour."""
    yield from (line(node / 1000, "start", launcher=f"node{node}:1") for node in range(nodes))
    for number in itertools.count():
        yield from attempt(1 + 3630 * number, number, "ValueError: bad", 60, nodes, reports=6)


def failures(frames, are_alike):
    yield line(0, "start")
    for number in itertools.count():
        name = str(number) if are_alike else str(number).translate(LETTERS)
        yield from attempt(1 + 30 * number, number, f"ValueError: record {name} is bad", frames)


def requeued():
    """Each run has one attempt, and every other run is killed."""
    for run in itertools.count():
        yield line(100 * run, "start", launcher=f"node0:{run}")
        yield from attempt(100 * run + 1, 0, "ValueError: bad", 60, pid=run)
        if run % 2:
            yield line(100 * run + 30, "end", launcher=f"node0:{run}", outcome="failed")


def damaged(character):
    yield line(0, "start")
    yield from itertools.repeat(character * (1 << 16))


SHAPES = {
    "128-nodes": shared,
    "different-failures": lambda: failures(60, are_alike=False),
    "alike-failures": lambda: failures(60, are_alike=True),
    "long-tracebacks": lambda: failures(780, are_alike=False),
    "requeued": requeued,
    "one-line": lambda: damaged("x"),
    "zeros": lambda: damaged("\0"),
    "no-log": lambda: (f'{{"step": {step}, "loss": 0.25}}\n' for step in itertools.count()),
}


def write(path, pieces, size):
    """Writes at least `size` bytes, and returns the numbers of lines and of failure lines."""
    lines = failed = 0
    with open(path, "w") as file:
        while size > 0:
            size -= file.write(piece := next(pieces))
            lines, failed = lines + piece.endswith("\n"), failed + ('"failure"' in piece)
    return lines, failed


def usage_of(pid):
    """Returns a process's peak memory, and the present size of its files that have no name."""
    status = Path(f"/proc/{pid}/status").read_text()
    opened = [each.stat() for each in Path(f"/proc/{pid}/fd").iterdir() if int(each.name) > 2]
    peak = int(status.partition("VmHWM:")[2].split()[0]) << 10
    return peak, sum(each.st_size for each in opened if not each.st_nlink)


def measure(*arguments):
    process = subprocess.Popen(
        [BIN / "adjourn", "report", *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (LIMIT_BYTES, LIMIT_BYTES)),
    )
    peaks, before = (0, 0), sum(os.times()[2:4])
    while process.poll() is None:
        with contextlib.suppress(OSError, IndexError):  # it has just closed a file, or ended
            peaks = tuple(map(max, peaks, usage_of(process.pid)))
        time.sleep(0.05)
    seconds = sum(os.times()[2:4]) - before
    return process.returncode, f"{seconds:.1f} s", *(f"{each / 1e6:.0f} MB" for each in peaks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--megabytes", type=int, default=700)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    given = parser.parse_args()
    heading("Log", "Lines", "Failure lines", "Output", "Status", "CPU", "Memory", "Temporary files")
    with tempfile.TemporaryDirectory() as folder:
        log, page = Path(folder, "log"), Path(folder, "page.html")
        for shape in given.shapes:
            counts = write(log, SHAPES[shape](), given.megabytes * 10**6)
            row(shape, *counts, "text", *measure(log))
            row(shape, *counts, "--json --html", *measure(log, "--json", f"--html={page}"))
