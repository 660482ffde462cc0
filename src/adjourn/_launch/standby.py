"""Keeping a script's third-party imports warm, for one rank, with that rank's environment.

Libraries read RANK as they are imported, so no two ranks can share them. A rank makes the
imports that its script would begin with, and leaves a fork of itself behind as the template for
its next attempt. If the imports did what a fork cannot keep, it just goes on, and nothing is lost.
"""

import collections
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from adjourn._group.link import RANK_VARIABLE
from adjourn._launch.leading import Import
from adjourn._os import frames


def _descriptors() -> set[str]:
    found = set()
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(entry.path))
    return {name for name in found if not name.startswith(("/proc/", "/dev/urandom", "/dev/null"))}


def _has_threads() -> bool:
    def others() -> bool:
        names = []
        for entry in os.scandir("/proc/self/task"):
            with contextlib.suppress(OSError), open(f"{entry.path}/comm") as file:
                names.append(file.read())
        return sum("jemalloc" not in name for name in names) > 1

    if others() and threading.active_count() == 1:
        # OpenBLAS stops its threads at a fork, and starts them again when it needs them.
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
    return others()


@contextlib.contextmanager
def _counting_reads() -> Iterator[collections.Counter[str]]:
    reads: collections.Counter[str] = collections.Counter()
    kind: Any = type(os.environ)
    real = kind.__getitem__

    def counting(self: Any, key: str) -> Any:
        reads[key] += 1
        return real(self, key)

    kind.__getitem__ = counting
    try:
        yield reads
    finally:
        kind.__getitem__ = real


def _temporary_folders() -> int:
    entries = vars(weakref.finalize)["_registry"].values()
    return sum(getattr(entry.func, "__name__", "") == "_cleanup" for entry in entries)


def load(imports: list[Import]) -> tuple[str | None, list[str]]:
    """Make the imports. Gives what a fork could not keep, and the variables that were read."""
    torch = sys.modules["torch"]  # an import would count as the script's first
    modules, descriptors = set(sys.modules), _descriptors()
    seed, folders = torch.initial_seed(), _temporary_folders()
    with _counting_reads() as reads:
        try:
            for module, names in imports:
                __import__(module, fromlist=names)
        except Exception:
            return "an import failed", []  # and will again, in the script, with its traceback
    files = (vars(sys.modules[name]).get("__file__") for name in sys.modules.keys() - modules)
    own = [
        file
        for file in files
        if isinstance(file, str) and os.path.isabs(file) and frames.owner_of(file) == frames.USER
    ]
    opened = _descriptors() - descriptors
    obstacles = {
        f"an import loaded {own and own[0]}": own,
        "an import touched the GPU": torch.cuda.is_initialized(),
        f"an import opened {min(opened, default='')}": opened,
        "an import started a thread": _has_threads(),
        "an import set the seed": torch.initial_seed() != seed,
        "an import made a temporary folder": _temporary_folders() > folders,
    }
    # Only a copy of the whole environment reads our own variable.
    read = [name for name, count in reads.items() if count > reads[RANK_VARIABLE]]
    return next((text for text, applies in obstacles.items() if applies), None), read
