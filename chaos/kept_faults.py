"""One seeded fault in each attempt of a job of `kept.py`, and the log from which it is judged."""

import json
import os
import random
import signal
import threading
import time

import torch

RANK, LOCAL_RANK = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
FAULTS = int(os.environ.get("KEPT_FAULTS", 0))
LAST_STEPS, ENDLESS = 5, 10**6

_random = random.Random(f"{os.environ.get('KEPT_SEED')} {ATTEMPT}")
_is_victim = _random.randrange(int(os.environ["WORLD_SIZE"])) == RANK and ATTEMPT < FAULTS
_kind = _random.choice(["kill in restore", "kill at commit", *["kill", "exception"] * 3])
if ATTEMPT in json.loads(os.environ.get("KEPT_NODE_LOSSES", "[]")):
    _is_victim = False  # `kept.py` ends a whole node
_commits_left = _random.randint(2, 5)
_last_commit = time.monotonic()


def _log(event, step):
    with open("steps.log", "a") as file:
        file.write(json.dumps([ATTEMPT, event, step]) + "\n")


def _kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def _raise(*_):
    """Of a new type each time. `keep()` takes one that recurs at equal intervals for a check."""
    raise type(f"Fault{ATTEMPT}", (RuntimeError,), {})("a seeded fault")


def _kill_after(seconds):
    """From another thread, so that it also strikes in native code."""
    threading.Timer(seconds, _kill).start()


def before_restore():
    if _is_victim and _kind == "kill in restore":
        _kill_after(_random.uniform(0, 0.06))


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
            _kill()
        elif _kind == "kill":
            _kill_after(delay)
        elif _kind == "exception":
            signal.signal(signal.SIGALRM, _raise)
            signal.setitimer(signal.ITIMER_REAL, delay, 2.0)  # a destructor would swallow it


def finish(tensors):
    """The drill compares all that a job saves."""
    torch.save(tensors, f"final-{RANK}.pt")
