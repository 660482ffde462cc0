"""Hit a real job with seeded faults, and check what adjourn makes of each.

After every fault: that the job goes on, that each launcher blames the right rank, that no rank of
the last attempt is left, and that no committed step is lost. At the end: that the weights equal
those of a run without faults, and that the launcher has not grown.
"""

import argparse
import collections
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

# Torch reads the first as it is imported. The second spares each store a reverse name lookup.
os.environ |= {"TORCH_CPP_LOG_LEVEL": "ERROR", "RES_OPTIONS": "attempts:0"}

sys.path.append(str(Path(__file__).resolve().parents[1]))
import faults
import psutil
import torch
import usage
from job import Job
from starter import Starter

HEALTHY_STEPS = 12
# Any line of adjourn's, but those with which nodes meet, a spare leaves, and keep() begins.
ALARM = re.compile(
    r"adjourn: (?!waiting|the job has its|the job has ended without this node$|keep\(\): keeping )"
)


def strike(job, fault, rng):
    """Until the job has got over the fault. Gives whether its ranks were started again."""
    job.until(lambda: job.ranks and len(job.members) == job.options.nodes, "first attempt")
    before, members, blame = job.attempt, job.members, fault(job, rng)
    if not blame.may_pass:
        job.until(lambda: job.attempt > before, f"attempt after {fault.__name__}")
        left = [each.pid for each in members if each in job.launchers]
        job.until(lambda: all(job.failures[pid] for pid in left), "named cause")
    if blame.may_pass or len(blame.causes) > 1 or blame.causes[0][0] == "lost":
        faults.until_training(job)
    for launcher in job.members:
        causes = [each for each in job.failures[launcher.pid] if not each["is_late_start"]]
        named = [(each["kind"], each["ranks"]) for each in causes]
        is_right = all(named.count(each) <= blame.causes.count(each) for each in named)
        job.check(is_right, f"{fault.__name__}: {blame}, but {job.failures[launcher.pid]}")
        job.failures[launcher.pid].clear()
    return job.attempt.first > before.first


def storm(starter, options):
    rng, counts, restarts = random.Random(options.seed), collections.Counter(), 0
    steps = 4 * options.faults
    job = Job(starter, options, *([steps] if options.script == "plain" else []))
    late, samples = 4 * options.faults // 5, []
    for number in range(options.faults):
        weights = faults.weights(options, is_late=number >= late)
        (fault,) = rng.choices(list(weights), list(weights.values()))
        restarts += strike(job, fault, rng)
        counts[fault.__name__] += 1
        if restarts and len(samples) < usage.SAMPLES * min(number / late, 1) and number < late:
            faults.until_training(job)
            samples.append(usage.measure(job))
    faults.until_training(job)
    if options.script == "plain":
        (job.folder / "calm").touch()
        job.until_ended(0, steps)
    else:
        faults.stop(job, job.members, signal.SIGTERM, trains=True)
        steps = job.stopped_at[0]
    for text in "not exact", "internal error in":
        job.check(text not in job.output, f"it says: {text}")
    job.check(are_equal(job.weights(), undisturbed(starter, options, steps)), "the weights differ")
    grown = list(usage.growth(samples, late)) if len(samples) >= usage.SAMPLES - 1 else []
    job.check(all(is_flat for *_, is_flat in grown), f"the launcher has grown: {samples}")
    return [
        f"{options.faults} faults: no hang, survivor, wrong blame or lost step, and equal weights",
        f"{restarts} restarts, {steps} steps",
        ", ".join(f"{name} {count}" for name, count in counts.most_common()),
        ", ".join(f"{name} {early} -> {late}" for name, early, late, _ in grown),
    ]


def run_to_end(starter, options, steps, *arguments, **settings):
    job = Job(starter, options, steps, *arguments, **settings)
    (job.folder / "calm").touch()
    job.until_ended(0, steps)
    return job


def undisturbed(starter, options, steps):
    options = argparse.Namespace(**vars(options) | {"nodes": 1, "start_method": "forkserver"})
    return run_to_end(starter, options, steps, "bare").weights()


def are_equal(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return all(torch.equal(one[name], other[name]) for one, other in pairs for name in other)


def healthy(starter, options):
    expected = undisturbed(starter, options, HEALTHY_STEPS)
    psutil.cpu_percent()
    for number in range(options.healthy):
        late = {"STORM_LATE": f"{options.seed} {number}"}
        job = run_to_end(starter, options, HEALTHY_STEPS, variables=late)
        alarms = [line for line in job.output.splitlines() if ALARM.search(line)]
        job.check(not alarms and not any(job.failures.values()), f"a false alarm: {alarms}")
        job.check(are_equal(job.weights(), expected), "the weights differ")
        shutil.rmtree(job.folder)
    return [
        f"{options.healthy} healthy runs: no false alarm, on cores {psutil.cpu_percent():.0f}% busy"
    ]


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("script", choices=["plain", "kept"])
    add("--faults", type=int, default=0)
    add("--healthy", type=int, default=0, help="runs with no fault, in which one rank is late")
    add("--seed", type=int, default=0)
    add("--ranks", type=int, default=3, help="on all nodes together")
    add("--nodes", type=int, default=1, help="with more than one, there is also a spare")
    add("--start-method", default="forkserver", choices=["forkserver", "spawn"])
    add("--backend", default="gloo", choices=["gloo", "nccl"])
    return parser.parse_args()


def main():
    options, began = parse(), time.monotonic()
    title = " ".join(sys.argv[1:])
    options.folder, starter = tempfile.mkdtemp(prefix="storm-"), Starter()
    try:
        lines = storm(starter, options) if options.faults else []
        lines += healthy(starter, options) if options.healthy else []
    finally:
        starter.close()
    shutil.rmtree(options.folder)  # after a failure, the logs stay
    print(f"{title} ({time.monotonic() - began:.0f} s)", *filter(None, lines), sep="\n  ")


main()
