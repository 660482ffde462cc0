"""Each rank of `loops.py`'s jobs imports this file, which injects faults and judges the outcome.

The last attempt runs the script once more, without `keep()` and in another folder, to compare with.
"""

import os
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from injector import draw_victim, kill_self, kill_timer

import adjourn
from adjourn._keep import budget, snapshots

FAULTS, TOP = int(os.environ["LOOP_FAULTS"]), Path("..").absolute()
ATTEMPT = int(os.environ["LOOP_FIRST_ATTEMPT"]) + int(os.environ["TORCHELASTIC_RESTART_COUNT"])
KINDS = ["kill", "kill", "kill later", "exception", "NaN", "kill all"]
KINDS += ["kill launcher"] * 2 if os.environ["LOOP_HAS_FOLDER"] == "True" else []

_random, _is_victim = draw_victim(os.environ["LOOP_SEED"], ATTEMPT)
_kind = _random.choice(KINDS)
# A step has about seven calls. Some faults come early, while the script is on its way back.
_most_calls = 12 if _random.random() < 0.3 else 4 * int(os.environ["LOOP_TURNS"])
_calls_left = _random.randint(1, _most_calls)
_timer = kill_timer(_random.uniform(0, 0.005))
_outcomes = []
_spoils_next = False

(TOP / f"rank-{ATTEMPT}-{os.getpid()}").touch()
# A script takes under a second, in which 1% would pay for few snapshots and no write of the folder.
budget.SHARE = _random.choice([budget.SHARE, 0.1, 0.5])
snapshots.FIRST_FOLDER_SECONDS = snapshots.FOLDER_SECONDS = _random.choice([0.02, 600])


def fault():
    global _calls_left, _spoils_next
    _calls_left -= 1
    if _calls_left or not _is_victim or ATTEMPT >= FAULTS or _outcomes:
        return
    print(f"fault: {_kind}", flush=True)
    if _kind == "exception":
        raise OSError("a seeded fault")
    if _kind == "NaN":
        _spoils_next = True
    elif _kind in ("kill all", "kill launcher"):  # `loops.py` does that
        (TOP / f"{_kind} {ATTEMPT}").touch()
        time.sleep(60)
    else:
        _timer.start() if _kind == "kill later" else kill_self()


def spoil(loss):
    """After a fault of that kind, this rank's next gradient is NaN, and its loss is not."""
    global _spoils_next
    if _spoils_next and not _outcomes:
        _spoils_next = False
        loss.register_hook(lambda gradient: gradient * float("nan"))
    return loss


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
