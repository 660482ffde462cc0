"""Pytest's process starts real jobs and asserts on them with this layer over `chaos/runner.py`.

Every wait is bounded, and every job ends with a search for survivors.
"""

import json
import os
import re
import signal
import sys
import textwrap
import uuid
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "chaos"))
import runner
from runner import GLOO_GREETING, events_in, free_port, is_alive  # noqa: F401  the tests use these

from adjourn._launch import registry

BIN = Path(sys.executable).parent
# `make test-gpu` runs from the source, with nothing installed.
ADJOURN = [BIN / "adjourn"] if (BIN / "adjourn").exists() else [sys.executable, "-m", "adjourn"]
TESTS = Path(__file__).parent
ROOT = TESTS.parent
SECONDS = int(os.environ.get("TEST_SECONDS", 180))  # far more than any job needs on busy cores

# Torch looks up the name of each store that it connects to, and a lost query costs 5 s.
# With this setting the first lookup fails at once. Torch then warns, and makes no more.
os.environ.setdefault("RES_OPTIONS", "attempts:0")
LOOKUP_WARNING = re.compile(r"\[W[^\]]*\] \[c10d\] The hostname of the client socket .*\n")

CONSOLE_TIME = re.compile(r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\]$", re.MULTILINE)

# One line, so that line N of a test's source is line N + 1 of train.py.
PRELUDE = (
    "import os, signal, sys, time, torch, torch.distributed as dist, adjourn; "
    "rank = int(os.environ.get('RANK', 0)); "
    "say = lambda *words: os.write(1, (' '.join(map(str, words)) + '\\n').encode())\n"
)


def until(condition, what, seconds=SECONDS):
    value = runner.poll(condition, seconds)
    assert value, f"gave up waiting for {what() if callable(what) else what}"
    return value


def as_from_a_terminal():
    """A shell's `&` and `nohup` leave these ignored."""
    for number in signal.SIGINT, signal.SIGQUIT, signal.SIGHUP:
        signal.signal(number, signal.SIG_DFL)


class Job(runner.Job):
    """A test's job has a session and a log of its own, and methods that assert on its outcome."""

    def __init__(self, command, folder, env=None, report=None, **options):
        self._log = folder / f"output-{uuid.uuid4().hex}"
        self._report = report
        ours = {name: None for name in os.environ if name.startswith(("OMP_", "PET_"))}
        ours["ADJOURN_RUNTIME_DIR"] = folder / "jobs"
        ours["PATH"] = os.pathsep.join([str(BIN), os.environ["PATH"]])  # for a wrapper's `python`
        options |= {"start_new_session": True, "preexec_fn": as_from_a_terminal}
        with open(self._log, "wb") as log:
            super().__init__(command, folder, log, ours | (env or {}), **options)

    @property
    def output(self):
        """Without the times that end some of our lines."""
        return CONSOLE_TIME.sub("", self.timed_output)

    @property
    def timed_output(self):
        text = self._log.read_bytes().decode(errors="replace")
        return GLOO_GREETING.sub("", LOOKUP_WARNING.sub("", text))

    @property
    def lines(self):
        """Without the empty one that ends a progress bar before each failure message."""
        return re.sub(r"^\n(?=adjourn: )", "", self.output, flags=re.MULTILINE).splitlines()

    @property
    def report(self):
        """Without its times."""

        def untimed(fields):
            return {key: value for key, value in fields if key not in ("started", "ended")}

        return json.loads(self._report.read_text(), object_pairs_hook=untimed)

    @property
    def timed_report(self):
        return json.loads(self._report.read_text())

    @property
    def cause(self):
        return self.report["attempts"][0]["cause"]

    def wait_for(self, text, count=1):
        def printed():
            over = self.has_ended()
            found = self.output.count(text) >= count
            assert found or not over, f"ended without {text!r}:\n{self.output}"
            return found

        until(printed, lambda: f"{text!r} in:\n{self.output}")
        return self

    def send(self, number):
        runner.send([self.process], number)
        return self

    def ends(self, status, seconds=SECONDS):
        """`status` None stands for any failure."""
        until(self.has_ended, lambda: f"the end of:\n{self.output}", seconds)
        code = self.process.returncode
        assert code == status or (status is None and code != 0), f"status {code}:\n{self.output}"
        if code < 0:  # it had no chance to clean up, so its keeper is doing that now
            until(lambda: not self.processes(), "the keeper's clean-up")
        assert self.processes() == [], self.output
        return self

    def says(self, *texts):
        for text in texts:
            assert text in self.output, f"no {text!r} in:\n{self.output}"
        return self

    def never_says(self, *texts):
        for text in texts:
            assert text not in self.output, f"{text!r} in:\n{self.output}"
        return self


class Bench:
    """Starts jobs in one test's folder."""

    def __init__(self, folder):
        self.folder = folder
        self.jobs = []
        # One import of torch serves all ranks. The `fresh` fixture gives the launcher's default.
        self.start_method = os.environ.get("TEST_START_METHOD", "forkserver")

    def write(self, source, name="train.py", prelude=PRELUDE):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(source).lstrip("\n"))
        return name

    def start(self, *command, **options):
        self.jobs.append(Job(command, self.folder, **options))
        return self.jobs[-1]

    def command(self, *arguments, **options):
        return self.start(*ADJOURN, *arguments, **options)

    def launch(self, *arguments, ranks=2, before=(), **options):
        report = self.folder / f"report-{len(self.jobs)}.json"
        flags = ["--nproc-per-node", ranks, "--report", report]
        if self.start_method != "spawn" and "--no-python" not in arguments:
            flags += ["--start-method", self.start_method]
        return self.start(*before, *ADJOURN, "run", *flags, *arguments, report=report, **options)

    def adjourn(self, source, *flags, **options):
        return self.launch(*flags, self.write(source), **options)

    def standbys(self, job):
        """What `adjourn status` is told of this job's standbys."""
        records = (self.folder / "jobs").glob("*/job.json")
        folders = [str(path.parent) for path in records]
        ours = [each for each in folders if registry.read(each).launcher.pid == job.process.pid]
        return [standby for folder in ours for standby in registry.read_standbys(folder)]

    def ready_standbys(self, job, count):
        def ready():
            assert job.process.poll() is None, job.output
            found = [standby for standby in self.standbys(job) if standby.is_ready]
            return len(found) == count and found

        return until(ready, lambda: f"{count} standbys beside:\n{job.output}")

    def torchrun(self, source, *flags, ranks=2, **options):
        port = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        return self.start(
            BIN / "torchrun",
            "--nproc-per-node",
            ranks,
            *port,
            *flags,
            self.write(source),
            **options,
        )

    def python(self, source, **options):
        return self.start(sys.executable, self.write(source), **options)

    def by_hand(self, source, ranks=2):
        """With no launcher, so that rank 0 serves the store. Gives one job for each rank."""
        env = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(ranks),
        }
        name = self.write(source)
        return [self.start(sys.executable, name, env={**env, "RANK": str(r)}) for r in range(ranks)]
