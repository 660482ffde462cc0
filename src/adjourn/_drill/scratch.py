"""Manages the drill's scratch folder, which takes all that the job writes, and picks the fence.

This runs in the process of `adjourn drill`.
"""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from adjourn._drill import fence
from adjourn._model.cause import UsageError

_PREFIX, _LOCK = "adjourn-drill-", "lock"
_TRIAL_SECONDS = 120


def remove(folder: Path) -> None:
    """Removes a folder, without following links.

    It first makes each subfolder accessible, since an overlay leaves one that even its owner may
    not enter.
    """
    for parent, names, _ in os.walk(folder):
        for each in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):  # the removal below then leaves it
                if not each.is_symlink():
                    each.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _sweep() -> None:
    """Removes the scratch folders that this user's killed drills have left."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), open(folder / _LOCK, "r+") as lock:  # it is in use
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink() and lock.read():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(folder)


@contextlib.contextmanager
def made() -> Iterator[Path]:
    """Yields the path of the scratch folder, and removes it afterwards. `renew` creates it."""
    _sweep()
    top = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    with open(top / _LOCK, "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            print(os.getpid(), file=lock, flush=True)  # `_sweep` spares an empty lock file
            yield top / "run"
        finally:
            remove(top)


def renew(folder: Path) -> None:
    """Replaces the scratch folder with an empty one, so that a run sees no earlier run's files."""
    remove(folder)
    (folder / fence.SHARED).mkdir(parents=True)


def fenced(kind: str, folder: Path) -> list[str]:
    """Returns the words to put before a command to run it behind the fence."""
    return [sys.executable, "-I", "-S", fence.__file__, kind, str(folder)]


def choose_fence(folder: Path) -> str:
    """Returns the first kind of fence that works here. Raises `UsageError` if none does."""
    if sys.platform != "linux":
        raise UsageError("the drill needs Linux, to keep the job from changing your files.")
    problems = []
    for kind in fence.LAYERS, fence.COPY:
        renew(folder)
        try:
            trial = subprocess.run(
                fenced(kind, folder), capture_output=True, text=True, timeout=_TRIAL_SECONDS
            )
        except subprocess.TimeoutExpired:
            problems.append("a file system does not answer")
            continue
        if not trial.returncode:
            return kind
        problems.append(trial.stderr.strip().rpartition("\n")[2])
    raise UsageError(
        "the drill cannot keep the job from changing your files here, so it has not run it. "
        f"It needs either overlays in a namespace ({problems[0]}) or Landlock ({problems[1]}). "
        "Run it on a machine that allows user namespaces, or in a container that is started with "
        "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined`, and set TMPDIR "
        "to a folder on a local disk."
    )
