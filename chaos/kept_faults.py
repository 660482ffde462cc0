"""Each rank of `kept.py`'s job imports this file, which injects the faults and logs the steps."""

import json
import os
import time

import torch
from injector import draw_victim, kill_self, kill_timer, raise_after

RANK, LOCAL_RANK = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
FAULTS = int(os.environ.get("KEPT_FAULTS", 0))
LAST_STEPS, ENDLESS = 5, 10**6

_random, _is_victim = draw_victim(os.environ.get("KEPT_SEED"), ATTEMPT)
_is_victim &= ATTEMPT < FAULTS
_kind = _random.choice(["kill in restore", "kill at commit", *["kill", "exception"] * 3])
if ATTEMPT in json.loads(os.environ.get("KEPT_NODE_LOSSES", "[]")):
    _is_victim = False  # `kept.py` ends a whole node
_commits_left = _random.randint(2, 5)
_last_commit = time.monotonic()


def _log(event, step):
    with open("steps.log", "a") as file:
        file.write(json.dumps([ATTEMPT, event, step]) + "\n")


def before_restore():
    if _is_victim and _kind == "kill in restore":
        kill_timer(_random.uniform(0, 0.06)).start()


def resumed(step, runs_again=False):
    """Gives the step at which this attempt ends. `step` may only run again to reach its commit."""
    step += runs_again and ATTEMPT > 0
    _log("resumed", step)
    return ENDLESS if ATTEMPT < FAULTS else step + LAST_STEPS


def committed(step):
    global _commits_left, _last_commit
    _log("committed", step)
    seconds, _last_commit = time.monotonic() - _last_commit, time.monotonic()
    _commits_left -= 1
    if _is_victim and not _commits_left:
        delay = _random.uniform(1e-4, 2 * seconds)
        if _kind == "kill at commit":
            kill_self()
        elif _kind == "kill":
            kill_timer(delay).start()
        elif _kind == "exception":
            # The type is new each time: `keep()` takes one that recurs regularly for a check.
            raise_after(delay, type(f"Fault{ATTEMPT}", (RuntimeError,), {}))


def finish(tensors):
    """The drill compares all that a job saves."""
    torch.save(tensors, f"final-{RANK}.pt")
