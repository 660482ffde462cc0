"""Count the balanced jobs in which a straggler is named, and time the naming of real ones."""

import argparse
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

JOB = Path(__file__).parent / "straggler_job.py"
BALANCED = "code", "compute", "uneven", "loader", "fsdp", "saver", "pipeline"
SLOW = {
    "cpu": ["code", "compute", "uneven", "loader", "fsdp", "code --from-second=60"],
    "cuda": ["code", "gpu", "loader", "gpu --from-second=60"],
}
START_SECONDS = 300


def read(log: Path) -> dict[str, dict]:
    """The first event of each kind."""
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return {event["event"]: event for event in map(json.loads, reversed(lines))}


class Result(NamedTuple):
    slowdown: str  # as the job has measured it
    event: dict | None = None  # of the straggler
    seconds: float = 0.0  # from the first step until that


def train(arguments: list[str], ranks: int, seconds: float) -> Result:
    """Until a straggler is named, or for `seconds` from the first step."""
    with tempfile.TemporaryDirectory() as name:
        log, output = Path(name, "events"), Path(name, "output")
        flags = [f"--nproc-per-node={ranks}", f"--events={log}", "--start-method=forkserver"]
        command = [sys.executable, "-m", "adjourn", "run", *flags, JOB, *arguments]
        timing = {"TORCH_NCCL_ENABLE_TIMING": "1"}  # a slow GPU is not found without it
        with output.open("w") as file:
            job = subprocess.Popen(
                command, cwd=name, env=os.environ | timing, stdout=file, stderr=file
            )
        try:
            for event, limit in ("first_step", START_SECONDS), ("straggler", seconds):
                due = time.monotonic() + limit
                while event not in read(log) and time.monotonic() < due and job.poll() is None:
                    time.sleep(0.5)
            Path(name, "stop").touch()
            status, events = job.wait(START_SECONDS), read(log)
        finally:
            job.kill()
        text = output.read_text()
    assert status == 0 and "first_step" in events and "internal error" not in text, text
    slowdown = "".join(re.findall(r"steps took (\S+) longer", text))
    if found := events.get("straggler"):
        first, named = (datetime.fromisoformat(e["time"]) for e in (events["first_step"], found))
        return Result(slowdown, found, (named - first).total_seconds())
    return Result(slowdown)


def balanced(seed: int, device: str, seconds: float) -> bool:
    form, ranks = BALANCED[seed % len(BALANCED)], random.Random(seed).choice([2, 3, 4])
    named = train([form, f"--device={device}"], ranks, seconds).event
    print(f"{seed}: {form} on {ranks} ranks: {named['text'] if named else 'nobody'}", flush=True)
    return named is None


def slow(case: str, ranks: int, device: str) -> bool:
    onset = float(case.partition("=")[2] or 0)
    arguments = [*case.split(), "--slow=1", f"--device={device}"]
    slowdown, event, seconds = train(arguments, ranks, onset + 90)
    named = "nobody | "
    if event:
        named = f"{event['ranks']} after {seconds - onset:.0f} s | {event['place']}"
    print(f"| {case} | {ranks} | {slowdown} | {named} |", flush=True)
    return event is not None and event["ranks"] == [1] and seconds - onset < 60


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    """A loop for each core, which also ends if we are killed."""
    loop = [sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: pass"]
    loops = [subprocess.Popen(loop) for _ in range(os.cpu_count() or 1)]
    try:
        yield
    finally:
        for each in loops:
            each.kill()
            each.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SLOW, default="cpu")
    parser.add_argument("--balanced", type=int, default=100, help="how many jobs")
    parser.add_argument("--seconds", type=float, default=60, help="for which each of them trains")
    parser.add_argument("--at-once", type=int, default=6 * (os.cpu_count() or 1))
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 4], help="with a slow one")
    given = parser.parse_args()
    found = [slow(case, n, given.device) for case in SLOW[given.device] for n in given.ranks]
    with busy_cores(), ThreadPoolExecutor(given.at_once) as pool:
        seeds = range(given.balanced)
        clean = list(pool.map(lambda seed: balanced(seed, given.device, given.seconds), seeds))
    print(f"{sum(found)} of {len(found)} stragglers were named within a minute")
    print(f"{sum(clean)} of {len(clean)} balanced jobs named nobody")
    return 0 if all(found + clean) else 1


if __name__ == "__main__":
    sys.exit(main())
