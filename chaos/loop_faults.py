"""Stops a rank of a script of `loop_programs.py` at seeded moments, and judges the outcome.

The last attempt runs the script once more, without `keep()` and in another folder, to compare with.
"""

import os
import random
import runpy
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

import adjourn

ATTEMPT, FAULTS = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["LOOP_FAULTS"])

_random = random.Random(f"{os.environ['LOOP_SEED']} {ATTEMPT}")
_is_victim = _random.randrange(int(os.environ["WORLD_SIZE"])) == int(os.environ["RANK"])
_kind = _random.choice(["kill", "kill", "kill later", "exception"])
# A step has about seven calls. Some faults come early, while the script is on its way back.
_most_calls = 12 if _random.random() < 0.3 else 4 * int(os.environ["LOOP_TURNS"])
_calls_left = _random.randint(1, _most_calls)
_timer = threading.Timer(_random.uniform(0, 0.005), os.kill, [os.getpid(), signal.SIGKILL])
_outcomes = []


def fault():
    global _calls_left
    _calls_left -= 1
    if _calls_left or not _is_victim or ATTEMPT >= FAULTS or _outcomes:
        return
    if _kind == "exception":
        raise OSError("a seeded fault")
    _timer.start() if _kind == "kill later" else os.kill(os.getpid(), signal.SIGKILL)


class Unkept:
    step, resume = 0, iter

    def __init__(self, **_):
        pass

    def commit(self):
        self.step += 1


def _plain(tree):
    if isinstance(tree, dict):
        return {key: _plain(each) for key, each in tree.items()}
    if isinstance(tree, list | tuple):
        return [_plain(each) for each in tree]
    return tree.tolist() if isinstance(tree, torch.Tensor) else tree


def finish(results):
    _timer.cancel()
    files = {path.name: path for path in Path().iterdir() if path.name != "undisturbed"}
    outcome = {name: _plain(torch.load(path)) for name, path in files.items()}
    names = "weights", "average", "rate", "best", "history", "done"
    for phase, result in enumerate(_plain(results)):
        outcome |= {
            f"{name} of phase {phase}": each for name, each in zip(names, result, strict=True)
        }
    _outcomes.append(outcome)
    dist.barrier()
    if len(_outcomes) == 1:
        os.makedirs("undisturbed", exist_ok=True)
        os.chdir("undisturbed")
        adjourn.keep = Unkept
        runpy.run_path(sys.argv[0])
        got, wanted = _outcomes
        differing = sorted(name for name in got | wanted if got.get(name) != wanted.get(name))
        print(f"WRONG {differing}" if differing else "RIGHT", flush=True)
        dist.destroy_process_group()
