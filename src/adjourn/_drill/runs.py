"""Runs the job behind the fence, follows the ranks' records, and ends it.

This runs in the process of `adjourn drill`. `Runner` starts `adjourn run` as a child, and `_Watch`
decides when that launcher is done. To play a pre-emption, the drill sends SIGTERM to the launcher
and then starts a new one, as a scheduler would. So one run may have several launchers.
"""

import contextlib
import enum
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from adjourn._control.variables import DRILL_VARIABLE
from adjourn._drill import fence, history, scratch
from adjourn._launch.config import run_command
from adjourn._model import codec, events
from adjourn._model.cause import Cause
from adjourn._os import processes
from adjourn._probe import records, uploads
from adjourn._probe.records import DrillConfig, DrillRecord, Strike, Unseen
from adjourn._report.reading import LoggedEvent

_POLL_SECONDS = 0.05
_LAGGING_SECONDS = 10.0  # for a rank that has made no step since another made its last
_OUTPUT_BYTES = 1 << 16
_SPARE_RESTARTS = 2  # a restart that fails this often has not recovered

# The drill must not join the real job's rendezvous, raise its alerts, or give up between faults.
_OVERRIDES = [
    *("--standalone", "--nnodes=1", "--node-rank=0", "--rdzv-backend=static", "--rdzv-conf="),
    *("--on-failure=", "--report=", "--metrics=", "--event-log-handler=null"),
    *("--restart-wait=0", "--stop-after-repeats=1000"),
]


class RunEnding(enum.Enum):
    """How a run ended."""

    STOPPED = enum.auto()  # by the drill, after its last step
    FINISHED = enum.auto()  # by itself
    FAILED = enum.auto()
    SILENT = enum.auto()  # no new record for too long
    UNSEEN = enum.auto()  # it trains, and makes no update that the drill can see


@dataclass
class Run:
    """What the drill has collected from one run. `began` is on the monotonic clock."""

    began: float
    ending: RunEnding = RunEnding.STOPPED
    records: list[DrillRecord] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # the texts of the launchers' events
    cause: Cause | None = None  # of the last failure that was not planned
    output: bytes = b""  # the tail of the job's stdout and stderr


def _end_all() -> None:
    """Ends all descendants of the drill.

    They all get SIGSTOP first, so that no rank sees its launcher die and runs the script's
    handlers.
    """
    for each in processes.descendants(os.getpid()):
        each.send(signal.SIGSTOP)
    processes.end_all(lambda: processes.descendants(os.getpid()), grace=0)


class Runner:
    """Runs the job as often as asked. The constructor chooses the fence, or raises `UsageError`."""

    def __init__(
        self, flags: Sequence[str], program: Sequence[str], folder: Path, shows_output: bool
    ) -> None:
        self._flags, self._program, self._folder = flags, program, folder
        self._shared, self._shows_output = folder / fence.SHARED, shows_output
        processes.require_own_proc()
        processes.adopt_orphans()
        self.fence = scratch.choose_fence(folder)

    def config(self) -> DrillConfig:
        """Returns the ranks' basic settings, which name only the folder for their records."""
        return DrillConfig(str(self._shared))

    def run(
        self,
        config: DrillConfig,
        more_flags: Sequence[str],
        silence: float,
        on_progress: Callable[[list[DrillRecord]], None],
    ) -> Run:
        """Runs the job once, from the user's files as they are, without those of earlier runs.

        The run counts as hung after `silence` seconds without a record. `on_progress` is called
        with all records after each poll.
        """
        scratch.renew(self._folder)
        run, reader = Run(time.monotonic()), records.Reader(config.folder)
        while True:
            with self._launcher(config, more_flags) as launcher:
                watch = _Watch(run, config, launcher, self._events(config), silence)
                began = time.thread_time()
                while not (ending := watch.poll(reader)):
                    on_progress(run.records)
                    # A poll takes longer as the records grow, and must not slow the job.
                    pause = max(_POLL_SECONDS, 10 * (time.thread_time() - began))
                    self._read_output(run, launcher, pause)
                    began = time.thread_time()
                self._read_output(run, launcher, 0)
            run.notices += watch.notices()
            if not watch.is_preempted:
                run.ending = ending
                return run
            config = replace(config, start=config.start + 1)

    def _events(self, config: DrillConfig) -> Path:
        return self._shared / f"events-{config.start}"

    @contextlib.contextmanager
    def _launcher(
        self, config: DrillConfig, more: Sequence[str]
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Starts `adjourn run` behind the fence, and ends all of its processes after the block."""
        ours = [f"--max-restarts={len(config.faults) + _SPARE_RESTARTS}", *_OVERRIDES, *more]
        ours.append(f"--events={self._events(config)}")
        command = run_command([*self._flags, *ours, "--", *self._program])
        settings = {
            DRILL_VARIABLE: codec.encode(config),
            "ADJOURN_RUNTIME_DIR": str(self._shared / "jobs"),
        }
        launcher = subprocess.Popen(
            [*scratch.fenced(self.fence, self._folder), *command],
            env=os.environ | uploads.variables(self._shared) | settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that Ctrl-C reaches the drill alone
        )
        try:
            yield launcher
        finally:
            _end_all()
            assert launcher.stdout
            launcher.stdout.close()  # without a wait for its end, which a stuck process would hold
            launcher.poll()
            processes.reap()

    def _read_output(self, run: Run, launcher: subprocess.Popen[bytes], seconds: float) -> None:
        """Collects the job's output for about `seconds`, which is also the pause between polls."""
        assert launcher.stdout
        due = time.monotonic() + seconds
        while select.select([launcher.stdout], [], [], max(due - time.monotonic(), 0))[0]:
            if not (data := os.read(launcher.stdout.fileno(), _OUTPUT_BYTES)):
                return time.sleep(max(due - time.monotonic(), 0))
            run.output = (run.output + data)[-_OUTPUT_BYTES:]
            if self._shows_output:
                sys.stderr.buffer.write(data)
                sys.stderr.flush()
            if time.monotonic() > due + _POLL_SECONDS:
                return


class _Watch:
    """Follows one launcher, pre-empts it when the plan says so, and decides when it is done."""

    def __init__(
        self,
        run: Run,
        config: DrillConfig,
        launcher: subprocess.Popen[bytes],
        log: Path,
        silence: float,
    ) -> None:
        self._run, self._config, self._launcher = run, config, launcher
        self._log, self._silence, self._began = log, silence, time.monotonic()
        self.is_preempted = False

    def _events(self) -> list[LoggedEvent]:
        lines = self._log.read_bytes().split(b"\n") if self._log.exists() else []
        return [each for line in lines if (each := codec.decode(LoggedEvent, line))]

    def notices(self) -> list[str]:
        """Returns the text of every event that the launcher has logged."""
        return [each.text for each in self._events()]

    def poll(self, reader: records.Reader) -> RunEnding | None:
        """Reads new records into the run, and returns its ending, or None while it goes on."""
        run, config, status = self._run, self._config, self._launcher.poll()
        run.records = reader.read()
        strikes = [each for each in run.records if isinstance(each, Strike)]
        made = zip(config.faults, strikes, strict=False)
        kinds = [fault.kind for fault, strike in made if strike.life[0] == config.start]
        if records.PREEMPTION in kinds and not self.is_preempted:
            self.is_preempted = True
            self._launcher.terminate()
        quiet = time.monotonic() - max([self._began, *(each.time for each in run.records[-1:])])
        if self.is_preempted:  # a scheduler's grace time ends too
            return RunEnding.STOPPED if status is not None or quiet > self._silence else None
        # The log is read after the records, so a strike may have come in between.
        causes = [each.cause for each in self._events() if each.event == events.FAILURE]
        struck = sum(isinstance(e, Strike) and e.life[0] == config.start for e in reader.read())
        if len(causes) > struck:
            run.cause = causes[-1]
        if status is not None:
            return RunEnding.FAILED if status else RunEnding.FINISHED
        if len(causes) - struck >= (_SPARE_RESTARTS if config.faults else 1):
            return RunEnding.FAILED
        if any(isinstance(each, Unseen) for each in run.records):
            return RunEnding.UNSEEN
        if self._is_at_end(quiet):
            return RunEnding.STOPPED
        return RunEnding.SILENT if quiet > self._silence else None

    def _is_at_end(self, quiet: float) -> bool:
        """True once every rank has made the last step, or one has and the others stay silent."""
        stretches = history.by_fault(self._run.records)
        last, steps = stretches[-1], self._config.steps
        at_end = {each.rank for each in last.updates if each.done + 1 == steps}
        return bool(at_end) and (at_end == last.resumed.keys() or quiet > _LAGGING_SECONDS)
