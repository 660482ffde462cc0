"""Whether this machine is fit to take part. A check that cannot run finds nothing."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from adjourn._launch.config import Job
from adjourn._launch.nodes.assignment import Assignment
from adjourn._launch.start import shell_command
from adjourn._launch.start.shell_command import ShellCommand
from adjourn._model import render, restarts
from adjourn._model.cause import Cause
from adjourn._model.restarts import HardwareStrikes
from adjourn._os import clock, console, nvml, sync, threads
from adjourn._os.nvml import Gpu

UNFIT_STATUS = 69  # EX_UNAVAILABLE of sysexits.h

_COMMAND_SECONDS = 30.0
CHECK_SECONDS = _COMMAND_SECONDS + 10  # for all checks, also if the command cannot be killed
_RELEASE_SECONDS = 5.0
_CANNOT_RUN = 0, 126, 127  # it has not exited by itself, or the shell could not start it


def left_out(problem: str) -> Cause:
    return Cause("lost", (), f"this node is left out of the job: {problem}", status=UNFIT_STATUS)


def visible(gpus: Sequence[Gpu], setting: str | None) -> list[Gpu]:
    """Those that `CUDA_VISIBLE_DEVICES` names, by their number or by the start of their UUID."""
    names = [name.strip() for name in (setting or "").split(",")]
    uuids = tuple(name for name in names if name.startswith("GPU-"))
    return [g for g in gpus if setting is None or str(g.index) in names or g.uuid.startswith(uuids)]


def gpu_problem(first: Sequence[Gpu], now: Sequence[Gpu], pids: Collection[int]) -> str:
    """`first` are the job's GPUs as they were at its start, and `pids` its last ranks."""
    by_index = {gpu.index: gpu for gpu in now if not gpu.uuid}
    by_uuid = {gpu.uuid: gpu for gpu in now if gpu.uuid}
    for each in first:
        gpu = by_uuid.get(each.uuid) or by_index.get(each.index)
        if gpu is None or gpu.is_lost:
            return f"GPU {each.index} has gone"
        if gpu.uncorrected_errors:
            return f"GPU {each.index} has {gpu.uncorrected_errors} uncorrected memory error(s)"
        if held := sum(gpu.memory_by_pid.get(pid, 0) for pid in pids):
            return f"GPU {each.index} has not released {held >> 20} MiB of the last attempt"
    return ""


class Health:
    def __init__(self, job: Job) -> None:
        self.command = job.health_check
        self._may_shrink = job.rendezvous.min_nodes < job.rendezvous.max_nodes
        self._shell: ShellCommand | None = None
        self._tasks: list[threads.Task[None]] = []
        self._found: dict[str, str] = {}
        self._gpus: list[Gpu] | None = None  # once NVML has been asked
        self.strikes = HardwareStrikes()
        self.began_at = -math.inf

    def begin(self, pids: Collection[int] = ()) -> None:
        """Start the checks. `pids` are those of ranks that have just ended."""
        self.cancel()
        found, self.began_at = self._found, clock.now()
        on_error = threads.warn("a health check", "it is skipped")
        try:
            if self._gpus != []:
                self._tasks.append(
                    threads.background(lambda: self._check_gpus(found, pids), on_error)
                )
            if self.command:
                shell = self._shell = ShellCommand(self.command, _COMMAND_SECONDS)
                self._tasks.append(
                    threads.background(lambda: self._run_command(found, shell), on_error)
                )
        except threads.ThreadStartError as error:
            console.say(f"warning: the health checks cannot be started: {error}")

    def after_attempt(
        self, assignment: Assignment, cause: Cause | None, seconds: float, pids: Collection[int]
    ) -> None:
        """Start the checks if that attempt has failed, and another may follow."""
        self.cancel()
        is_ours = cause is not None and assignment.nodes_of(cause.ranks) == [assignment.node_rank]
        self.strikes = restarts.record_strike(self.strikes, cause, is_ours, seconds)
        may_go_on = self._may_shrink or assignment.after(cause, seconds).restarts_left > 0
        if cause and cause.kind != "interrupt" and may_go_on:
            self.begin(pids)
        if cause and self.strikes.is_repeated:
            last = render.first_line(cause.message, 200)
            self._found["failures"] = (
                f"it has caused {self.strikes.count} failures that look like hardware ({last})"
            )

    def record_exclusion(self, error: int) -> None:
        """A node has been left out after that error, unless it is 0."""
        self.strikes = replace(self.strikes, excluded_for=error or self.strikes.excluded_for)

    def _check_gpus(self, found: dict[str, str], pids: Collection[int]) -> None:
        now = nvml.gpus()
        if self._gpus is None:
            self._gpus = visible(now or (), os.environ.get("CUDA_VISIBLE_DEVICES"))
        due = clock.now() + _RELEASE_SECONDS
        # Only memory that is still held can pass by itself, and it is what depends on `pids`.
        while now and gpu_problem(self._gpus, now, pids) != gpu_problem(self._gpus, now, ()):
            sync.sleep(0.05)
            if clock.now() > due:
                break
            now = nvml.gpus()
        if now is not None:
            found["gpus"] = gpu_problem(self._gpus, now, pids)

    @staticmethod
    def _run_command(found: dict[str, str], shell: ShellCommand) -> None:
        result = shell.run()
        if result.status not in _CANNOT_RUN:
            found["command"] = f"its --health-check command {result.problem}"
        elif result.problem and not shell.is_cancelled:
            console.say(f"warning: the --health-check command {result.problem}. It is ignored.")

    def is_done(self) -> bool:
        is_overdue = clock.now() > self.began_at + CHECK_SECONDS
        return is_overdue or all(task.wait(0) for task in self._tasks)

    @property
    def problem(self) -> str:
        """What the checks have found so far."""
        return "; ".join(text for _, text in sorted(self._found.copy().items()) if text)

    @property
    def command_has_failed(self) -> bool:
        return "command" in self._found

    def cancel(self) -> None:
        """End the checks that are running, and forget what they have found."""
        if self._shell:
            self._shell.cancel()
            threads.poll(self.is_done, shell_command.GRACE_SECONDS + 2)
        self._shell, self._tasks, self._found = None, [], {}
