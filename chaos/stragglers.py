"""This program counts false stragglers in balanced jobs, and times the naming of real ones."""

import argparse
import os
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from runner import CHAOS, Runner, events_in, poll

JOB = CHAOS / "straggler_job.py"
BALANCED = "code", "compute", "uneven", "loader", "fsdp", "saver", "pipeline"
SLOW = {
    "cpu": ["code", "compute", "uneven", "loader", "fsdp", "code --from-second=60"],
    "cuda": ["code", "gpu", "loader", "gpu --from-second=60"],
}
START_SECONDS = 300


def read(log: Path) -> dict[str, dict]:
    """The first event of each kind."""
    return {event["event"]: event for event in reversed(events_in(log))}


class Result(NamedTuple):
    slowdown: str  # as the job has measured it
    event: dict | None = None  # of the straggler
    seconds: float = 0.0  # from the first step until that


def train(arguments: list[str], ranks: int, seconds: float) -> Result:
    """Until a straggler is named, or for `seconds` from the first step."""
    with Runner() as runner:
        log = runner.folder / "events"
        flags = [f"--nproc-per-node={ranks}", f"--events={log}", "--start-method=forkserver"]
        command = [sys.executable, "-m", "adjourn", "run", *flags, JOB, *arguments]
        timing = {"TORCH_NCCL_ENABLE_TIMING": "1"}  # a slow GPU is not found without it
        job = runner.start(command, timing)
        poll(lambda: "first_step" in read(log) or job.has_ended(), START_SECONDS, interval=0.5)
        poll(lambda: "straggler" in read(log) or job.has_ended(), seconds, interval=0.5)
        (runner.folder / "stop").touch()
        status, events, text = job.wait(START_SECONDS), read(log), runner.output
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SLOW, default="cpu")
    parser.add_argument("--balanced", type=int, default=100, help="how many jobs")
    parser.add_argument("--seconds", type=float, default=60, help="for which each of them trains")
    parser.add_argument("--at-once", type=int, default=6 * (os.cpu_count() or 1))
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 4], help="with a slow one")
    given = parser.parse_args()
    found = [slow(case, n, given.device) for case in SLOW[given.device] for n in given.ranks]
    busy_loop = f"import os\nwhile os.getppid() == {os.getpid()}: pass"  # it ends if we are killed
    with Runner() as runner, ThreadPoolExecutor(given.at_once) as pool:
        for _ in range(os.cpu_count() or 1):
            runner.start([sys.executable, "-c", busy_loop])
        seeds = range(given.balanced)
        clean = list(pool.map(lambda seed: balanced(seed, given.device, given.seconds), seeds))
    print(f"{sum(found)} of {len(found)} stragglers were named within a minute")
    print(f"{sum(clean)} of {len(clean)} balanced jobs named nobody")
    return 0 if all(found + clean) else 1


if __name__ == "__main__":
    sys.exit(main())
