"""Where the ranks' log files go. This is torchrun's layout, but it needs no import of torch."""

import contextlib
import os
import shutil
import uuid
from dataclasses import dataclass, field

from adjourn._launch.config import LogOptions

Environments = dict[int, dict[str, str]]  # by local rank

_BITS = {"stdout": 1, "stderr": 2}


@dataclass
class Places:
    """The fields of torch elastic's `LogsDest` that we use. An empty path is the console."""

    stdouts: dict[int, str] = field(default_factory=dict)
    stderrs: dict[int, str] = field(default_factory=dict)
    tee_stdouts: dict[int, str] = field(default_factory=dict)
    tee_stderrs: dict[int, str] = field(default_factory=dict)


def _streams(setting: str, local_rank: int) -> int:
    """`3` is for every rank, and `0:1,1:3` for some."""
    if ":" not in setting:
        return int(setting)
    pairs = (pair.split(":") for pair in setting.split(","))
    return {int(rank): int(streams) for rank, streams in pairs}.get(local_rank, 0)


class Layout:
    def __init__(self, options: LogOptions, root: str, run_id: str) -> None:
        self._options, self._discards = options, root == os.devnull
        self._run = os.path.join(os.path.abspath(root), f"{run_id}_{uuid.uuid4().hex[:8]}")

    def _attempt(self, environments: Environments) -> str:
        return os.path.join(self._run, f"attempt_{environments[0]['TORCHELASTIC_RESTART_COUNT']}")

    def plan(self, environments: Environments) -> Places:
        """Also adds each rank's error file to its environment. Creates nothing."""
        options, places = self._options, Places()
        for local, variables in environments.items():
            folder = os.path.join(self._attempt(environments), str(local))
            error_file = "" if self._discards else os.path.join(folder, "error.json")
            variables["TORCHELASTIC_ERROR_FILE"] = error_file
            shown = not options.shown_ranks or local in options.shown_ranks
            tee = _streams(options.tee, local)
            for stream, bit in _BITS.items():
                path = "" if shown or self._discards else os.devnull
                if bit & (tee | _streams(options.redirects, local)) and not self._discards:
                    path = os.path.join(folder, f"{stream}.log")
                    if bit & tee and shown:
                        getattr(places, f"tee_{stream}s")[local] = path
                getattr(places, f"{stream}s")[local] = path
        return places

    def remove_empty_folders(self) -> None:
        """Those that earlier attempts had for an error file that was never written."""
        for folder, _, _ in os.walk(self._run, topdown=False):
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir(folder)

    def reify(self, environments: Environments) -> Places:
        places = self.plan(environments)
        if not self._discards:
            os.makedirs(self._run, 0o700, exist_ok=True)
            shutil.rmtree(self._attempt(environments), ignore_errors=True)
            for local in environments:
                os.makedirs(os.path.join(self._attempt(environments), str(local)))
        return places
