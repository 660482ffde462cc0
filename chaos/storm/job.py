"""The storm's process follows one job here: its launchers, its ranks' phases and its event log."""

import collections
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from runner import is_alive

from adjourn._launch import registry

# Ranks that are new interpreters wait in init for the slowest one's imports.
HANG_TIMEOUTS = {"forkserver": 6, "spawn": 45}
CLOSE_TIMEOUT, NODE_TIMEOUT = 6, 4
LONGEST_WAIT, LONGEST_STEP = 180, 0.5


class Attempt(NamedTuple):
    first: int  # the number of its processes' first attempt
    retries: int


class Lines:
    """Those that have been added to a file."""

    def __init__(self, path):
        path.touch()
        self._file, self._rest = open(path), ""

    def read(self):
        *lines, self._rest = (self._rest + self._file.read()).split("\n")
        return lines


class Job:
    def __init__(self, starter, options, *arguments, variables=None):
        """`arguments` are the script's, after the backend."""
        self.starter, self.options, self._arguments = starter, options, arguments
        self.folder = Path(tempfile.mkdtemp(dir=options.folder))
        self._variables = {"ADJOURN_RUNTIME_DIR": str(self.folder / "jobs"), **(variables or {})}
        self._phases, self._events = Lines(self.folder / "phases"), Lines(self.folder / "events")
        self.committed = 0  # the furthest step of any rank
        self.lost = []  # the ranks of the last node that was lost, which may only be frozen
        self.rendezvous = self.port = None
        if options.nodes > 1:  # as on a host of its own, so that any node may be lost
            listener = socket.create_server(("127.0.0.1", 0))
            self.port, serving = listener.getsockname()[1], {"master_listen_fd": listener.detach()}
            self.rendezvous = torch.distributed.TCPStore(
                "127.0.0.1", self.port, is_master=True, wait_for_workers=False, **serving
            )
        self.submit()

    def submit(self):
        """Also after a pre-emption, as a scheduler would."""
        self._run_id, self.launchers = uuid.uuid4().hex, []
        self.attempt, self.ranks = Attempt(-1, 0), {}
        self.seen = collections.defaultdict(list)  # each rank's phases in this attempt
        self.stopped_at = {}  # the step at which `should_stop()` has turned true, by rank
        self._must_resume_at = self.committed
        self.failures = {}  # of each launcher that has taken part, by its pid
        self._spares = set()  # the pids of the launchers that have stood by
        for _ in range(self.options.nodes + (self.options.nodes > 1)):
            self.add_launcher()

    def add_launcher(self):
        options = self.options
        flags = [f"--nproc-per-node={options.ranks // options.nodes}", "--events=events"]
        flags += [f"--start-method={options.start_method}", f"--close-timeout={CLOSE_TIMEOUT}"]
        flags += [f"--hang-timeout={self.hang_timeout}", "--max-restarts=99999", "--restart-wait=0"]
        if self.rendezvous:
            flags += [f"--nnodes={options.nodes}", f"--node-timeout={NODE_TIMEOUT}"]
            flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.port}"]
            flags += [f"--rdzv-id={self._run_id}", "--rdzv-conf=is_host=0"]
        script = Path(__file__).with_name(f"{options.script}_script.py").absolute()
        arguments = "run", *flags, script, options.backend, *self._arguments
        self.launchers.append(self.starter.start(arguments, self.folder, self._variables))

    @property
    def hang_timeout(self):
        return HANG_TIMEOUTS[self.options.start_method]

    @property
    def members(self):
        """The launchers that are not spares."""
        return [each for each in self.launchers if each.pid in self.failures]

    def has_spare(self):
        return any(each.pid in self._spares for each in self.launchers if each not in self.members)

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def records(self):
        """Each launcher's runtime folder, with its record."""
        found = ((path, registry.read(str(path))) for path in self.folder.glob("jobs/*"))
        return [(path, record) for path, record in found if record]

    def launcher_of(self, rank):
        above = {each.pid for each in self.ranks[rank].parents()}
        return next(each for each in self.launchers if each.pid in above)

    def check(self, holds, complaint):
        if holds:
            return
        print(self.output[-4000:], flush=True)
        for launcher in [each for each in self.members if not each.has_exited()][:1]:
            status = [sys.executable, "-m", "adjourn", "status", str(launcher.pid)]
            subprocess.run(status, env=psutil.Process().environ() | self._variables, timeout=60)
        sys.exit(f"FAILED in {self.folder}: {complaint}")

    def until(self, condition, what, may_end=False, more_seconds=0):
        due = time.monotonic() + LONGEST_WAIT + more_seconds
        while self._read() or not condition():
            self.check(time.monotonic() < due, f"a hang: no {what}")
            for launcher in () if may_end else self.launchers:
                self.check(not launcher.has_exited(), f"a launcher has ended, with no {what}")
            time.sleep(0.002)

    def until_ended(self, status, steps=0):
        """`steps` is how many it may still have to make."""

        def has_ended():
            return all(each.has_exited() for each in self.launchers)

        self.until(has_ended, "end", may_end=True, more_seconds=steps * LONGEST_STEP)
        self._read()
        found = {each.exit_code for each in self.launchers}
        self.check(found == {status}, f"the job has ended with {found}")
        self.check(not (left := self.starter.survivors()), f"{left} survived the job")

    def weights(self):
        return [torch.load(self.folder / f"weights-{n}") for n in range(self.options.ranks)]

    def _read(self):
        for event in map(json.loads, self._events.read()):
            pid = int(event["launcher"].rpartition(":")[2])
            if event["event"] == "attempt":
                self.failures.setdefault(pid, [])
            elif event["event"] == "spare":
                self._spares.add(pid)
            elif event["event"] == "failure" and not event.get("aside"):
                cause = event["cause"] | {"is_late_start": self._is_late_start(event["cause"])}
                self.failures.setdefault(pid, []).append(cause)
        for first, retries, rank, pid, phase, step in map(str.split, self._phases.read()):
            attempt = Attempt(int(first), int(retries))
            if attempt > self.attempt:
                self._begin(attempt)
            if attempt == self.attempt:
                self._note(int(rank), int(pid), phase, int(step))
            elif phase == "training" and attempt.first == self.attempt.first:
                self._must_resume_at = self.committed = max(self.committed, int(step))

    def _is_late_start(self, cause):
        """A true stall that is no fault's: one node has to import torch again, and another not."""
        is_before_init = not any("init" in self.seen[rank] for rank in cause["ranks"])
        return self.options.nodes > 1 and cause["kind"] == "stall" and is_before_init

    def _begin(self, attempt):
        if attempt.first > self.attempt.first:
            left = [each for each in filter(is_alive, self.ranks.values()) if each not in self.lost]
            self.check(not left, f"{left} outlived their attempt")
            self.ranks = {}
        self.attempt, self._must_resume_at = attempt, self.committed
        self.seen.clear()

    def _note(self, rank, pid, phase, step):
        self.seen[rank].append(phase)
        if rank not in self.ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.ranks[rank] = psutil.Process(pid)
        if phase == "resumed":
            lost = self._must_resume_at - step - 1  # that one runs again to reach its commit
            self.check(lost <= 0, f"{lost} committed step(s) lost in {self.attempt}")
        elif phase == "training":
            self.committed = max(self.committed, step)
        elif phase == "stopped":
            self.stopped_at[rank] = step
