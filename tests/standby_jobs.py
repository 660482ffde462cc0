"""Pytest's process uses these helpers to start jobs that fail once, when the test says so."""

import re
import textwrap

from harness import until
from runner import python_path

# Most scripts here import no torch, which would only add seconds.
HEAD = (
    "import os, sys, time; ATTEMPT = os.environ['TORCHELASTIC_RESTART_COUNT']; "
    "say = lambda *words: os.write(1, (' '.join(map(str, words)) + '\\n').encode()); "
    # A standby does not notice these two, so a library can use them to keep in step with a test.
    "import posix; mark, has_appeared = posix.mkfifo, lambda path: posix.access(path, 0)\n"
)

TAIL = """
os.write(1, f"attempt {ATTEMPT} in {os.getpid()}\\n".encode())
while ATTEMPT == "0":
    assert not os.path.exists("fail")
    time.sleep(0.02)
"""


def start(run, source="", *flags, library=None, ranks=1, tail=TAIL, env=None, **options):
    """Line N of `source` is line N + 1 of train.py. The first attempt runs until `fail()`."""
    if library is not None:
        run.write(library, "site-packages/library.py", prelude=HEAD)
    name = run.write(textwrap.dedent(source).rstrip() + tail, prelude=HEAD)
    env = {"PYTHONPATH": python_path(run.folder / "site-packages"), **(env or {})}
    return run.launch("--max-restarts=1", *flags, name, ranks=ranks, env=env, **options)


def fail(run, job, status=0):
    """Gives the pids of the second attempt."""
    (run.folder / "fail").touch()
    return {int(pid) for pid in re.findall(r"attempt 1 in (\d+)", job.ends(status).output)}


def paused_at(run, job, location):
    """The standbys that are ready at this line, once there are any."""

    def found():
        assert job.process.poll() is None, job.output
        return [each for each in run.standbys(job) if each.is_ready and each.location == location]

    return until(found, lambda: f"a standby at {location} beside:\n{job.output}")


def pids(standbys):
    return {each.process.pid for each in standbys}
