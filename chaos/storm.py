"""Hit a real job with seeded faults, and check what adjourn makes of each.

After every fault: the blame, the time until the next attempt, and that no process of the last
attempt is left. At the end: that the weights equal those of a run without faults.
"""

import argparse
import atexit
import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

RANKS = 3
HANG_TIMEOUT, CLOSE_TIMEOUT = 3, 4
DEADLINE = HANG_TIMEOUT + 2 * CLOSE_TIMEOUT + 20  # a new process imports torch again
PHASES = ["start-up", "init", "training", "checkpoint", "teardown"]
SIGNALS = {
    "exception": signal.SIGUSR2,
    "SIGKILL": signal.SIGKILL,
    "SIGSEGV": signal.SIGSEGV,
    "SIGSTOP": signal.SIGSTOP,
}
KINDS = {"exception": "exception", "SIGKILL": "signal", "SIGSEGV": "signal", "SIGSTOP": "stall"}
WEIGHTS = {
    "exception": 35,
    "SIGKILL": 25,
    "SIGSEGV": 15,
    "SIGSTOP": 3,
    "pair": 10,
    "recovery": 10,
    "helper": 3,  # the fork server, or a standby
    "keeper": 1,
}


class Job:
    def __init__(self, folder, steps, restarts, options):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        (self.folder / "phases").touch()
        self._phases = open(self.folder / "phases")
        self._unread = ""
        self.seen = collections.defaultdict(list)  # (attempt, rank) -> phases
        self.ranks = {}  # (attempt, rank) -> process
        flags = [f"--nproc-per-node={RANKS}", f"--max-restarts={restarts}", "--report=report"]
        flags += [f"--start-method={options.start_method}", "--restart-wait=0"]
        flags += [f"--hang-timeout={HANG_TIMEOUT}", f"--close-timeout={CLOSE_TIMEOUT}"] * bool(
            restarts
        )
        script = [Path(__file__).with_name("victim.py").resolve(), self.folder, str(steps)]
        script.append(options.backend)
        env = os.environ | {"STORM": str(self.folder), "TORCH_CPP_LOG_LEVEL": "ERROR"}
        with open(self.folder / "log", "w") as log:
            command = [sys.executable, "-m", "adjourn", "run", *flags, *script]
            self.launcher = psutil.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)
        atexit.register(self._stop)

    def _stop(self):
        if self.launcher.poll() is None:
            self.launcher.kill()  # its keeper sees to the rest

    def check(self, holds, complaint):
        if not holds:
            log = (self.folder / "log").read_text(errors="replace")
            if self.launcher.poll() is None:
                subprocess.run([sys.executable, "-m", "adjourn", "status", str(self.launcher.pid)])
            sys.exit(f"{log[-4000:]}\nFAILED: {complaint}")

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STORM") == str(self.folder):
                    found.append(process)
        return found

    def until(self, condition, what):
        due = time.monotonic() + DEADLINE
        while True:
            *lines, self._unread = (self._unread + self._phases.read()).split("\n")
            for attempt, rank, pid, phase in map(str.split, lines):
                key = int(attempt), int(rank)
                self.seen[key].append(phase)
                if key not in self.ranks:
                    with contextlib.suppress(psutil.Error):
                        self.ranks[key] = psutil.Process(int(pid))
            if condition():
                return
            self.check(time.monotonic() < due and self.launcher.poll() is None, f"no {what}")
            time.sleep(0.001)

    def send(self, attempt, rank, number):
        with contextlib.suppress(psutil.Error, KeyError):
            self.ranks[attempt, rank].send_signal(number)

    def finish(self):
        (self.folder / "calm").touch()
        with contextlib.suppress(psutil.TimeoutExpired):
            self.launcher.wait(10 * DEADLINE)
        self.check(self.launcher.poll() == 0, "the job did not end well")
        self.check(not self.processes(), "a process survived the job")
        causes = [
            entry["cause"] for entry in json.loads((self.folder / "report").read_text())["attempts"]
        ]
        return causes, torch.load(self.folder / "checkpoint", map_location="cpu")["net"]


def strike(job, attempt, rng):
    """Gives the kind of blow, and each (kind, ranks) that would be a right account of it."""
    (blow,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
    rank, other = rng.sample(range(RANKS), 2)
    # The longest pauses reach the time when standbys are started.
    phase, pause = rng.choice(PHASES), rng.random() * rng.choice([0.004, 0.004, 0.4, 2])
    first, second = (rng.choice(["exception", "SIGKILL", "SIGSEGV"]) for _ in range(2))
    job.until(
        lambda: phase in job.seen[attempt, rank] and job.seen[attempt, other],
        f"{phase} in attempt {attempt}",
    )
    time.sleep(pause)
    if blow in ("helper", "keeper"):
        job.until(lambda: all("training" in job.seen[attempt, r] for r in range(RANKS)), "training")
        (keeper,) = job.launcher.children()
        if blow == "keeper":
            keeper.kill()
            return blow, [("lost", [])]

        def helpers():
            return [child for child in keeper.children() if child not in job.ranks.values()]

        job.until(helpers, "fork server or standby")
        rng.choice(helpers()).kill()
    fault = blow if blow in SIGNALS else first
    job.send(attempt, rank, SIGNALS[fault])
    right = [(KINDS[fault], [rank])]
    if blow in ("pair", "recovery"):
        time.sleep(rng.random() * 0.05 * (blow == "recovery"))
        job.send(attempt, other, SIGNALS[second])
        right.append((KINDS[second], [other]))  # the first may not have been noticed yet
    return blow, right


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


def storm(folder, faults, options):
    rng, steps = random.Random(options.seed), 4 * faults
    job, expected, times = (
        Job(folder, steps, faults, options),
        [],
        collections.defaultdict(list),
    )
    for attempt in range(faults):
        blow, right = strike(job, attempt, rng)
        struck = time.monotonic()
        job.until(
            lambda a=attempt: any(job.seen[a + 1, r] for r in range(RANKS)),
            f"restart after {blow} in attempt {attempt}",
        )
        times[blow].append(time.monotonic() - struck)
        last = [process for (number, _), process in job.ranks.items() if number == attempt]
        job.check(all(map(is_gone, last)), f"a rank of attempt {attempt} outlived it")
        expected.append((blow, right))
    causes, weights = job.finish()
    job.check(len(causes) == faults + 1, f"{len(causes)} attempts for {faults} faults")
    wrong = [
        f"attempt {attempt}, {blow}: expected {right}, got {cause}"
        for attempt, ((blow, right), cause) in enumerate(zip(expected, causes, strict=False))
        if (cause["kind"], cause["ranks"]) not in right
    ]
    job.check(not wrong, "wrong blame:\n" + "\n".join(wrong))
    _, calm = Job(folder, steps, 0, options).finish()
    job.check(all(torch.equal(calm[name], weights[name]) for name in calm), "the weights differ")
    for blow, values in sorted(times.items()):
        print(f"{blow:10} {len(values):4} faults, the slowest restart after {max(values):.2f} s")
    print(f"{faults} faults: no hang, no survivor, no wrong blame, and equal weights")


def healthy(folder, runs, options):
    """Several at a time, so that the cores are always busy."""
    for first in range(0, runs, 4):
        for job in [Job(folder, 24, 0, options) for _ in range(first, min(first + 4, runs))]:
            job.finish()
            job.check("adjourn:" not in (job.folder / "log").read_text(), "a false alarm")
    print(f"{runs} healthy runs: no false alarm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--healthy", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start-method", default="forkserver", choices=["forkserver", "spawn"])
    parser.add_argument("--backend", default="gloo", choices=["gloo", "nccl"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.faults:
            storm(scratch, given.faults, given)
        healthy(scratch, given.healthy, given)
