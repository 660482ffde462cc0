"""Run seeded healthy programs with and without adjourn, and compare status, output and files.

Torch is imported once, and every run is a fork of this process. Ranks exit by a SystemExit that
passes through the frames of this file, so no `with` or `finally` may enclose a fork.
"""

import argparse
import collections
import contextlib
import ctypes
import difflib
import hashlib
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil
from launchers import FORKED, FRESH, Launcher, detach, preload, shorten_exits
from programs import PARTS, Program, generate
from runner import GLOO_GREETING, is_alive, kill, send

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
LINES = 12  # shown for each seed
LONGEST_TMPDIR = 32  # multiprocessing makes sockets below it, whose paths are limited to 107 bytes
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # both launchers set it, but too late for our import of torch
    "GLOO_SOCKET_IFNAME": "lo",
    "RES_OPTIONS": "attempts:0",  # torch looks up each store's name, and a lost query costs 5 s
}
ADJOURN_MODULES = "adjourn._cli.run", "adjourn._launch.agent.main", "adjourn._group.guard"
ADVICE = "adjourn: restarts will repeat"  # the one line of ours that a healthy job may get
RANK_LINE = re.compile(r"\[(rank \d+)\] (.*)\n")
# torchrun's own logs, and a cache that only a process with its own import of torch makes.
IGNORED_FILES = re.compile(r"tmp/(torchelastic|torchinductor)_")


@dataclass(frozen=True)
class Result:
    status: int | str
    output: dict[str, list[str]]  # the lines of each rank
    files: list[str]
    survivors: list[str]
    stderr: str


def prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value)):
        raise OSError(ctypes.get_errno(), "prctl failed")


def enter(folder: Path) -> None:
    """Give this process the run's own session, folders and output."""
    detach(folder / "work", "../stdout", "../stderr")
    os.environ.update(TMPDIR=str(folder / "tmp"), ADJOURN_RUNTIME_DIR=str(folder / "jobs"))
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` leaves it ignored


def kill_descendants() -> list[str]:
    """Returns the names of the descendants that were still alive."""
    names = {}
    while found := psutil.Process().children(recursive=True):
        for process in filter(is_alive, found):
            with contextlib.suppress(psutil.Error):
                names[process.pid] = process.name()
        kill(found)
        os.wait()
    return [f"{name} (pid {pid})" for pid, name in names.items()]


def supervise(launcher: Launcher, program: Program, folder: Path, seconds: float) -> NoReturn:
    """One run. This process is a subreaper, so whatever survives the launcher is its descendant."""
    for name in "work", "tmp":
        (folder / name).mkdir(parents=True)
    (folder / "program.py").write_text(program.source)
    (folder / "site-packages").mkdir()
    (folder / "site-packages" / "lab.py").write_text(program.library)
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    if (pid := os.fork()) == 0:
        enter(folder)
        launcher(program.ranks, str(folder / "program.py"))
    child, stops = psutil.Process(pid), []

    def stop(number: int, _: object) -> None:
        stops.append(f"not finished in {seconds:g} s" if number == signal.SIGALRM else "stopped")
        send([child], signal.SIGKILL)

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM:
        signal.signal(number, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    survivors = kill_descendants()
    (folder / "ending").write_text(json.dumps([stops[0], []] if stops else [status, survivors]))
    os._exit(0)


def read_result(folder: Path) -> Result:
    status, survivors = json.loads((folder / "ending").read_text())
    stdout, stderr = ((folder / name).read_text(errors="replace") for name in ("stdout", "stderr"))
    output = collections.defaultdict(list)
    for rank, line in RANK_LINE.findall(stdout):
        output[rank].append(line)
    output["no rank"] = GLOO_GREETING.sub("", RANK_LINE.sub("", stdout)).splitlines()
    files = []
    for path in [*folder.glob("work/**/*"), *folder.glob("tmp/**/*")]:
        name = re.sub(r"\w+\.random", "*.random", str(path.relative_to(folder)))
        if not IGNORED_FILES.match(name):
            data = path.read_bytes() if path.is_file() else b""
            files.append(f"{name}, {len(data)} bytes, {hashlib.sha256(data).hexdigest()[:12]}")
    return Result(status, dict(output), sorted(files), survivors, stderr)


def run_side(
    side: str, programs: dict[int, Program], root: Path, finished: int, options: argparse.Namespace
) -> NoReturn:
    """Run every program on one side, and write its seed to `finished` when it has ended."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # DDP imports the compiler, which takes seconds. Once imported, it doubles the cost of a run.
    waiting = sorted(programs, key=lambda seed: "ddp" in programs[seed].parts)
    running: dict[int, int] = {}
    while waiting or running:
        if not waiting or len(running) == options.jobs:
            os.write(finished, b"%d\n" % running.pop(os.wait()[0]))
            continue
        seed = waiting.pop(0)
        launcher = (FRESH if options.fresh or programs[seed].library else FORKED)[side]
        if not options.fresh and side == "adjourn":
            preload(*ADJOURN_MODULES)
        if not options.fresh and "ddp" in programs[seed].parts:
            preload("torch._dynamo")
        if (pid := os.fork()) == 0:
            os.close(finished)
            supervise(launcher, programs[seed], root / str(seed) / side, options.timeout)
        running[pid] = seed
    os._exit(0)


def run_both(
    programs: dict[int, Program], root: Path, options: argparse.Namespace
) -> Iterator[tuple[int, Result, Result]]:
    """Each side has a process of its own, so that adjourn is imported in no plain run."""
    reader, writer = os.pipe()
    for side in FORKED:
        if os.fork() == 0:
            os.close(reader)
            run_side(side, programs, root, writer, options)
    os.close(writer)
    ended = set()
    with open(reader) as finished:
        for seed in map(int, finished):
            if seed in ended:
                folder = root / str(seed)
                yield seed, read_result(folder / "plain"), read_result(folder / "adjourn")
            ended.add(seed)
    if any(os.wait()[1] for _ in FORKED):
        sys.exit("a process that starts the runs has failed")


def _changed(title: str, plain: list[str], guarded: list[str]) -> list[str]:
    lines = list(difflib.unified_diff(plain, guarded, n=0))[2:]
    return [f"{title}: {line[0]} {line[1:]}" for line in lines if not line.startswith("@@")]


def differences(plain: Result, guarded: Result) -> list[str]:
    """Lines with `-` are only in the plain run, and those with `+` only under adjourn."""
    found = _changed("status", [str(plain.status)], [str(guarded.status)])
    ours = [line for line in guarded.stderr.splitlines() if "adjourn:" in line]
    found += [f"stderr: {line}" for line in ours if not line.startswith(ADVICE)]
    found += [f"survivor: {name}" for name in guarded.survivors]
    for rank in sorted(plain.output | guarded.output):
        lines = plain.output.get(rank, []), guarded.output.get(rank, [])
        found += _changed(f"output of {rank}", *lines)
    return found + _changed("files", plain.files, guarded.files)


def compare(programs: dict[int, Program], root: Path, options: argparse.Namespace) -> bool:
    started, faulty, different = time.monotonic(), [], []
    if not options.fresh:
        preload("torch.distributed")
        if not options.full_exit:
            shorten_exits()
    for seed, plain, guarded in run_both(programs, root, options):
        if plain.status != 0 or plain.survivors:
            faulty.append(seed)
            ending = f"status: {plain.status}; survivors: {plain.survivors}"
            verdict, lines = "fails without adjourn", [ending, *plain.stderr.splitlines()[-LINES:]]
        elif found := differences(plain, guarded):
            different.append(seed)
            verdict, lines = "differs", found[:LINES]
            if len(found) > LINES:
                lines.append(f"and {len(found) - LINES} more")
        else:
            continue
        title = f"seed {seed} {verdict}: {', '.join(programs[seed].parts)}"
        print(title, *lines, sep="\n    ", flush=True)
    print(
        f"{len(programs)} programs in {time.monotonic() - started:.0f} s:",
        f"{len(programs) - len(different) - len(faulty)} clean,",
        f"{len(different)} differ {sorted(different)},",
        f"{len(faulty)} fail without adjourn {sorted(faulty)}",
    )
    return not different and not faulty


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--first", type=int, default=0, help="the first seed (0)")
    add("--count", type=int, default=500, help="how many seeds (500)")
    add("--jobs", type=int, default=8, help="how many runs at once on each side (8)")
    add("--timeout", type=float, default=120, help="seconds for one run (120)")
    add("--fresh", action="store_true", help="use the real torchrun and the default adjourn run")
    add("--full-exit", action="store_true", help="let forked ranks unload torch too, which is slow")
    add("--only", nargs="+", choices=PARTS, metavar="PART", help="one of these in each program")
    add("--show", type=int, metavar="SEED", help="print this seed's program, and run nothing")
    add("--keep", action="store_true", help="keep the runs' folders even if all are clean")
    options = parser.parse_args()
    if min(options.count, options.jobs, options.timeout) <= 0:
        parser.error("--count, --jobs and --timeout must be positive")

    def program(seed: int) -> Program:
        return generate(seed, options.only and options.only[seed % len(options.only)])

    if options.show is not None:
        print(program(options.show).source, end="")
        return 0
    if len(tempfile.gettempdir()) > LONGEST_TMPDIR:
        parser.error(f"set TMPDIR to a path of at most {LONGEST_TMPDIR} characters")
    os.environ.update(ENVIRONMENT)
    root = Path(tempfile.mkdtemp(prefix="differential-"))
    seeds = range(options.first, options.first + options.count)
    is_clean = compare({seed: program(seed) for seed in seeds}, root, options)
    if is_clean and not options.keep:
        shutil.rmtree(root)
    else:
        print(f"each run's program, output and files are in {root}")
    return 0 if is_clean else 1


if __name__ == "__main__":
    sys.exit(main())
