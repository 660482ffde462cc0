"""A benchmark's own process uses this file to run one job and to read the times that it notes."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).resolve().parents[1] / "chaos"))
from runner import CHAOS, Runner, free_port, poll, python_path, tree

HERE = Path(__file__).resolve().parent
BIN = Path(sys.executable).parent
PEERS = HERE.parent / ".venv-peers" / "bin"
ADJOURN = [BIN / "adjourn", "run", "--restart-wait=0"]  # the same fault comes again and again
LIMIT_SECONDS = 300  # for any one wait
QUIET_SECONDS = 2.5

# Torch's stores look up every peer's name, and one lost query would cost a peer 5 s.
os.environ["RES_OPTIONS"] = "attempts:0"


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*columns):
    print()
    row(*columns)
    print(f"{'|---' * len(columns)}|")


class Run(Runner):
    """A run starts one launcher for each command. Their ranks write events with `job.note`."""

    def __init__(self, *commands, faults=0, env=None):
        super().__init__()
        self._faults = faults
        self._events = self.folder / "events"
        self._events.touch()
        self.env = {
            "BENCH_EVENTS": self._events,
            "BENCH_FAULTS": faults,
            "BENCH_PORT": free_port(),
            "PYTHONPATH": python_path(HERE, CHAOS),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            # Without this and --standalone, torchrun's restart meets stale keys and fails or hangs.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            **(env or {}),
        }
        self.began = time.monotonic()
        self.launchers = [self.start(command, self.env).process for command in commands]

    def processes(self):
        return [process for launcher in self.launchers for process in tree(launcher)]

    def note(self, name, attempt, value):
        with open(self._events, "a") as file:
            file.write(f"{name} {attempt} {value}\n")

    def events(self, name):
        """(attempt, time or value) for each event of that name."""
        rows = (line.split() for line in self._events.read_text().splitlines())
        return [(int(row[1]), float(row[2])) for row in rows if row[0] == name]

    def values(self, name, attempt=None):
        """The times or values of that name, from one attempt or from all."""
        return [value for number, value in self.events(name) if attempt in (None, number)]

    def last(self, name, attempt):
        return max(self.values(name, attempt))

    def wait_for(self, name, count):
        def has_come():
            return len(self.events(name)) >= count

        poll(lambda: has_come() or self.jobs[0].has_ended(), LIMIT_SECONDS, interval=0.05)
        if not has_come():
            raise RuntimeError(f"the job never got to {name}:\n{self.output[-3000:]}")

    def cpu_seconds(self):
        total = 0
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    def wait_until_quiet(self):
        """The job's processes use next to no CPU. That holds alike under every launcher."""
        due = time.monotonic() + LIMIT_SECONDS
        while time.monotonic() < due:
            before = self.cpu_seconds()
            time.sleep(QUIET_SECONDS)
            if abs(self.cpu_seconds() - before) < 0.15 * QUIET_SECONDS:
                return
        raise RuntimeError("the job never went quiet")

    def standbys_are_ready(self):
        command = [BIN / "adjourn", "status", str(self.launchers[0].pid), "--json"]
        answer = subprocess.run(command, capture_output=True, check=True, timeout=60)
        standbys = json.loads(answer.stdout)["standbys"]
        return bool(standbys) and all(each["ready"] for each in standbys)

    def allow_fault(self, attempt):
        """Ends the job's `wait_until_settled`."""
        self._events.with_suffix(f".settled{attempt}").touch()

    def settled_recoveries(self, ranks=4, pause=0):
        """As `recoveries`, with each fault held back until the job has gone quiet."""
        for attempt in range(self._faults):
            self.wait_for("step", ranks * (attempt + 1))
            time.sleep(pause)
            self.wait_until_quiet()
            self.allow_fault(attempt)
        return self.recoveries()

    def finish(self, succeeds=True):
        """Gives the time at which the launchers had gone."""
        self._events.with_suffix(".seen").touch()
        for job in self.jobs:
            status = job.wait(LIMIT_SECONDS)
            if status is None or (status == 0) != succeeds:
                raise RuntimeError(f"the job's status is {status}:\n{self.output[-3000:]}")
        return time.monotonic()

    def recoveries(self):
        """From each fault until the slowest rank has made the next attempt's first step."""
        self.finish()
        return [self.last("step", attempt + 1) - moment for attempt, moment in self.events("fault")]
