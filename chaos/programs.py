"""From a seed to a healthy torch.distributed program, which never imports adjourn.

A part is source text. In it, `<<a|b>>` is a seeded choice, `$one` and `$other` are two different
ranks, `$members` is a list of ranks, `$seconds` is long enough for the deadlock probes to run,
`$number` is a small integer, and `$part` is a name that is unique in the program.
"""

import random
import re
import string
import textwrap
from dataclasses import dataclass

from imports import IMPORTS, LIBRARY_HEAD
from lifecycle import ENDINGS, INITS, OPENINGS, SETTINGS
from steps import STEPS

HEAD = """\
import atexit, concurrent.futures, contextlib, faulthandler, multiprocessing, os, random
import select, signal, socket, subprocess, sys, tempfile, threading, time
from datetime import timedelta

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
beside = os.path.dirname(os.path.abspath(__file__))  # files here are not compared
kept, settings, handled = [], [], []

def say(*words):
    sys.stdout.write(f"[rank {rank}] {' '.join(map(str, words))}\\n")
"""

HELPERS = """\
import torch, torch.distributed as dist

def value(number=1):
    return torch.tensor([rank + 1.0 + number])

def total(group=None):
    dist.all_reduce(x := value(), group=group)
    return x.item()

def pause(slow_rank, seconds):
    time.sleep(seconds if rank == slow_rank else 0)

def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return "RuntimeError" if isinstance(error, RuntimeError) else type(error).__name__

def advance():
    for setting in settings:
        next(setting, None)

def finish():
    advance()
    with open(f"result-{rank}", "w") as file:
        file.write("finished")
    say("finished")
"""

USES_LIBRARY = """\
sys.path.append(os.path.join(beside, "site-packages"))
import lab
lab.begin()
"""
AFTER_STANDBYS = "time.sleep(6)", "say(lab.end())"

PARTS = IMPORTS | OPENINGS | SETTINGS | INITS | STEPS | ENDINGS


@dataclass(frozen=True)
class Program:
    ranks: int
    parts: tuple[str, ...]
    source: str
    library: str = ""  # the installed module `lab`, if the program imports one


def _choose(rng: random.Random) -> list[str]:
    # An exec is rare because it imports torch again, which costs more than all the rest.
    chances = {"fork-before-init": 0.08, "closes-descriptors": 0.08, "execs-itself": 0.02}
    return [
        *(name for name in OPENINGS if rng.random() < chances[name]),
        *rng.sample(list(SETTINGS), rng.randint(0, 2)),
        *rng.choices(list(INITS), [4, 1, 1]),
        *rng.choices(list(STEPS), k=rng.randint(1, 4)),
        rng.choice(list(ENDINGS)),
    ]


def _fill(name: str, unique: str, ranks: int, rng: random.Random) -> str:
    text = textwrap.dedent(PARTS[name]).strip()
    text = re.sub("<<(.*?)>>", lambda match: rng.choice(match[1].split("|")), text)
    one, other = rng.sample(range(ranks), 2)
    return string.Template(text).substitute(
        one=one,
        other=other,
        members=sorted(rng.sample(range(ranks), rng.randint(1, ranks))),
        seconds=rng.randint(20, 30) / 10,
        number=rng.randrange(100),
        part=unique,
    )


def _define(name: str, body: str) -> str:
    return f"def {name}():\n{textwrap.indent(body, '    ')}"


def generate(seed: int, only: str | None = None) -> Program:
    """With `only`, the program has that one part, and the plainest init and ending."""
    rng = random.Random(seed)
    ranks, names = rng.choice([2, 2, 3]), _choose(rng)
    if (own := random.Random(f"imports of {seed}")).random() < 0.06:
        names.insert(0, own.choice(list(IMPORTS)))
    if only:
        init = [] if only in INITS else ["init-from-environment"]
        names = [only, *init, *([] if only in ENDINGS else ["destroy"])]
    top, functions, init, calls, ending = [], [], [], ["say(total())"], []
    library = ""
    for index, name in enumerate(names):
        unique = f"{name.replace('-', '_')}_{index}"
        text = _fill(name, unique, ranks, rng)
        if name in IMPORTS:
            library = f"{LIBRARY_HEAD}{text}\n"
            top.append(USES_LIBRARY)
            calls += AFTER_STANDBYS
        elif name in SETTINGS:
            functions += [_define(unique, text), f"settings.append({unique}())"]
        elif name in STEPS:
            functions.append(_define(unique, text))
            calls.append(f"{unique}()")
        else:
            (top if name in OPENINGS else init if name in INITS else ending).append(text)
    main = _define("main", "\n".join([*calls, "advance()", "dist.barrier()"]))
    blocks = [HEAD, *top, HELPERS, *functions, main, "advance()", *init, "advance()", *ending]
    title = f"# Seed {seed}, for {ranks} ranks: {', '.join(names)}\n"
    source = title + "\n\n".join(map(str.strip, blocks)) + "\n"
    return Program(ranks, tuple(names), source, library)
