"""This job runner starts, waits for, signals and kills the jobs of tests/, chaos/ and benchmarks/.

It runs in the process that supervises a job; `injector.py` has the faults that a rank inflicts on
itself. It imports neither torch nor adjourn, since `differential.py` forks runs without adjourn.
"""

import contextlib
import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

CHAOS = Path(__file__).resolve().parent
# Without it, jobs on several nodes would make a secret in the home of whoever runs them.
os.environ.setdefault("ADJOURN_SECRET", uuid.uuid4().hex)
KILL_SECONDS = 10  # a process that outlasts SIGKILL by this long hangs in a driver

# Torch 2.9 prints this in pieces, so one rank's last number can end up on a line of its own.
GLOO_GREETING = re.compile(r"^.*(\[Gloo\] Rank|connected peer ranks).*\n(\d*\n)*", re.MULTILINE)

# This script serves a rendezvous apart from all nodes, so that any of them may die.
STORE_SERVER = """
import sys, time, torch.distributed as dist
store = dist.TCPStore(sys.argv[1], int(sys.argv[2]), is_master=True, wait_for_workers=False)
time.sleep(3600)
"""

# The kernel gives ports from 32768 on to any process, so one of those may be taken before a job
# binds it. Each of pytest's workers has a range of its own below that.
_FIRST_PORT = 10_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 19)
_PORTS = itertools.cycle(random.sample(range(_FIRST_PORT, _FIRST_PORT + 1000), 1000))


def free_port():
    for port in itertools.islice(_PORTS, 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def python_path(*folders):
    """Returns a PYTHONPATH with `folders` before our own, which may be where adjourn is."""
    return os.pathsep.join(map(str, filter(None, [*folders, os.environ.get("PYTHONPATH")])))


def events_in(path):
    """Returns each whole line of a JSON log, which may be missing or half written."""
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def poll(condition, seconds, interval=0.02):
    """Returns the first true value of `condition()`, or its last one if the time is up."""
    due = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < due:
        time.sleep(interval)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def tree(process):
    """Returns a living process and its descendants, with parents before their children."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)] if process.is_running() else []
    return []


def send(processes, number):
    """Signals each process. It is known by its pid and start time, so a reused pid is spared."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running():  # psutil stops checking for reuse once it has seen an exit
                process.send_signal(number)


def kill(processes):
    """The processes die together, as when their machine loses power. Parents must come first.

    All are stopped before any is killed. Otherwise a launcher would see its rank die, tell the
    other nodes, and start a new rank that is not in the list.
    """
    send(processes, signal.SIGSTOP)
    send(processes, signal.SIGKILL)


def kill_all(find):
    """Kills the processes of `find()` until it finds none, since one may just have forked."""

    def none_is_left():
        kill(found := find())
        return not found

    if not poll(none_is_left, KILL_SECONDS):
        print(f"These processes have survived SIGKILL: {find()}", file=sys.stderr)


class Job:
    """A job is one command, usually a launcher, and every process that it starts.

    They all inherit a mark in their environment, by which we find them even after their parent has
    died. `env` adds to our own environment, and a value of None removes a variable. The output goes
    to the open file `log`, unless `options`, which are Popen's, say otherwise.
    """

    def __init__(self, command, folder, log, env=None, **options):
        self._mark = uuid.uuid4().hex
        # Our own mark stays, or a test that runs a chaos program would miss that program's jobs.
        marks = os.environ.get("TEST_MARK", "") + self._mark
        env = {**os.environ, **(env or {}), "TEST_MARK": marks}
        self.process = psutil.Popen(
            [str(word) for word in command],
            cwd=folder,
            env={name: str(value) for name, value in env.items() if value is not None},
            **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **options},
        )

    def has_ended(self):
        return self.process.poll() is not None

    def wait(self, seconds):
        """Returns the command's exit status, or None if it still runs after `seconds`."""
        with contextlib.suppress(psutil.TimeoutExpired):
            return self.process.wait(seconds)

    def processes(self):
        """Returns the job's living processes, with parents before their children."""
        parents = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if self._mark in process.environ().get("TEST_MARK", "") and is_alive(process):
                    parents[process] = process.ppid()
        by_pid = {process.pid: parent for process, parent in parents.items()}

        def depth(pid):  # the order of pids would not do, since they wrap around
            return 1 + depth(by_pid[pid]) if pid in by_pid else 0

        return sorted(parents, key=lambda process: depth(process.pid))

    def kill_all(self):
        kill(tree(self.process))  # this also reaches a descendant that has cleared its environment
        kill_all(self.processes)
        self.wait(KILL_SECONDS)


class Runner:
    """A runner starts jobs that share a folder and a log, and kills them at the end of its block.

    Without a `folder` it makes a temporary one. The jobs stay in our process group, so that Ctrl-C
    and `timeout` reach them too.
    """

    def __init__(self, folder=None):
        self._temporary = None if folder else tempfile.TemporaryDirectory()
        self.folder = Path(folder or self._temporary.name).absolute()
        self.log, self.jobs = self.folder / "output", []

    def start(self, command, env=None, cwd=".", **options):
        """Starts a job in `cwd`, which is absolute or below the runner's folder."""
        (self.folder / cwd).mkdir(exist_ok=True)
        with open(self.log, "ab") as log:
            self.jobs.append(Job(command, self.folder / cwd, log, env, **options))
        return self.jobs[-1]

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def survivors(self):
        """Returns the processes that are still alive after their job's command has ended."""
        return [process for job in self.jobs if job.has_ended() for process in job.processes()]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # All jobs die together, or the nodes that are left would restart their ranks.
        kill([process for job in self.jobs for process in tree(job.process)])
        for job in self.jobs:
            job.kill_all()
        if self._temporary:
            self._temporary.cleanup()


def run_command(command, seconds, **options):
    """Returns the command's exit status, which is None if the time was up, and its output."""
    with Runner() as runner:
        return runner.start(command, **options).wait(seconds), runner.output
