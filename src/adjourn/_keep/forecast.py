"""Warns early if the last save to `folder=` will not fit into the job's grace time.

Rank 0 runs this. It times a small trial write after the first step, and later each snapshot and
each periodic write. Only the last is made by all nodes at once, as the last save is.
"""

import os
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

from adjourn._keep import slots
from adjourn._os import debug, threads
from adjourn._os.crc import crc32

_DEFAULT_SECONDS = 30.0
# The variables that show who would stop the job. Each allows 30 s unless it is told otherwise.
_DEFAULTS = {"KUBERNETES_SERVICE_HOST": "Kubernetes", "SLURM_JOB_ID": "Slurm"}
_TRIAL_FILES, _TRIAL_BYTES, _SMALLEST_BYTES = 4, 1 << 27, 1 << 24


class Grace(NamedTuple):
    """The time from a request to stop until the kill."""

    seconds: float
    origin: str  # completes "the N s ..."
    advice: str


def known_grace(has_launcher: bool, shutdown_timeout: float | None) -> Grace | None:
    """Returns the grace time that the user has given, or else the default of whoever runs us."""
    if shutdown_timeout is not None:
        return Grace(shutdown_timeout, "of --shutdown-timeout", "Raise that and the scheduler's")
    if not has_launcher and "TORCHELASTIC_RUN_ID" in os.environ:
        return Grace(_DEFAULT_SECONDS, "that torchrun allows by default", "Allow more")
    for variable, scheduler in _DEFAULTS.items():
        if variable in os.environ:
            advice = "Allow more" + ", and pass it as --shutdown-timeout" * has_launcher
            return Grace(_DEFAULT_SECONDS, f"that {scheduler} allows by default", advice)
    return None


def seconds_a_byte(directory: str, length: int) -> float:
    """Writes about `length` bytes to nameless files as the last save would, and times that."""
    data = os.urandom(slots.CHUNK_BYTES)
    chunks = max(length // _TRIAL_FILES // len(data), 1)

    def write(_: int) -> None:
        with tempfile.TemporaryFile(dir=directory) as file:
            for _ in range(chunks):
                crc32(data)
                file.write(data)
            file.flush()
            os.fsync(file.fileno())

    began = time.monotonic()
    threads.for_each(range(_TRIAL_FILES), write, _TRIAL_FILES)
    return (time.monotonic() - began) / (_TRIAL_FILES * chunks * len(data))


class Forecast:
    """The expected time of the last save, which is a copy into memory and then a write."""

    def __init__(
        self, directory: str, node_bytes: int, grace: Grace, warn: Callable[[str, str], None]
    ) -> None:
        """`node_bytes` is one node's share of what the last save writes."""
        self._directory, self._bytes, self._grace, self._warn = directory, node_bytes, grace, warn
        self._copy_seconds = self._write_seconds = 0.0
        self._began: float | None = None  # the periodic write that is under way

    def try_folder(self) -> None:
        """Times a trial write, unless the state is tiny. Call it on a thread."""
        try:
            if self._bytes >= _SMALLEST_BYTES:
                rate = seconds_a_byte(self._directory, min(self._bytes, _TRIAL_BYTES))
                self._write_seconds = rate * self._bytes
                self._judge()
        except OSError as error:  # the first real write will say so
            debug.log("no trial write in %s: %s", self._directory, error)

    def on_snapshot(self, seconds: float, is_written: bool) -> None:
        """Takes a snapshot's time. `is_written` says that a periodic write of it has begun."""
        self._copy_seconds = min(seconds, self._copy_seconds or seconds)
        if is_written and self._began is None:
            self._began = time.monotonic()
        self._judge()

    def on_commit(self, is_writing: Callable[[], bool]) -> None:
        """Counts the time for which a periodic write has been seen to go on."""
        if self._began is not None and not is_writing():
            self._began = None
        elif self._began is not None:
            self._write_seconds = max(self._write_seconds, time.monotonic() - self._began)
            self._judge()

    def _judge(self) -> None:
        grace, needed = self._grace, self._copy_seconds + self._write_seconds
        if needed > grace.seconds:
            self._warn(
                f"at the measured rates, the last save to {self._directory} takes at least "
                f"{needed:.1f} s, which is more than the {grace.seconds:g} s {grace.origin}. A job "
                "that is killed before that save ends goes back to the folder's last periodic "
                f"state. {grace.advice}.",
                "grace",
            )
