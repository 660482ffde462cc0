"""Checks whether this machine is fit to take part in an attempt.

There are three checks: the GPUs' state as NVML reports it, the user's `--health-check` command, and
a count of this node's failures that look like bad hardware. The first two run on threads of the
launcher, at its start, after a failed attempt, and now and then on a spare. A check that cannot run
finds nothing.
"""

import itertools
import math
import os
from collections.abc import Collection, Mapping, Sequence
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
_CONFIRM_SECONDS = 0.25  # for which any other problem of a GPU has to last
_CANNOT_RUN = 0, 126, 127  # it has not exited by itself, or the shell could not start it


def left_out(problem: str) -> Cause:
    """Returns the cause with which a launcher ends when the job leaves its node out."""
    return Cause("lost", (), f"this node is left out of the job: {problem}", status=UNFIT_STATUS)


def visible(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """Returns the GPUs that are known to be the job's.

    CUDA_VISIBLE_DEVICES names each by its number or by the start of its UUID, and ends at the first
    entry that is neither. If it is unset, all are visible. An instance of MIG is not checked.
    """
    allowed = [gpu for gpu in gpus if not gpu.is_denied]  # CUDA numbers only these
    if (setting := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return allowed
    # NVML numbers by the bus. CUDA puts the fastest first, which differs only among unlike GPUs.
    is_alike = len({gpu.model for gpu in allowed if gpu.model}) <= 1
    numbered = allowed if is_alike or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" else []
    chosen: list[Gpu] = []
    names = map(str.strip, setting.split(","))
    for name in itertools.takewhile(lambda n: n.isdecimal() or n.startswith("GPU-"), names):
        if name.isdecimal():
            chosen += numbered[int(name) : int(name) + 1]
        else:  # a GPU that has gone gives no UUID, so it is taken for one that is missing
            named = [gpu for gpu in allowed if gpu.uuid.startswith(name)]
            chosen += named or [gpu for gpu in allowed if gpu.fault and not gpu.uuid]
    return [gpu for gpu in allowed if gpu in chosen]


def _fault(first: Gpu, now: Sequence[Gpu], pids: Collection[int]) -> str:
    """Returns what is wrong with one GPU, as the end of a sentence, or ""."""
    in_its_place = next((gpu for gpu in now if gpu.index == first.index), None)
    if not first.uuid:
        return in_its_place.fault if in_its_place else first.fault
    if (gpu := next((gpu for gpu in now if gpu.uuid == first.uuid), None)) is None:
        return "" if in_its_place and in_its_place.is_denied else nvml.GONE
    if gpu.fault:
        return gpu.fault
    # An A100 or a later GPU contains most errors, and works on. Their count stays until a reset,
    # and so may the advice to drain it. So neither counts if it is older than the job.
    if first.uncorrected_errors is not None and gpu.recovery != nvml.NO_RECOVERY:
        if (new := (gpu.uncorrected_errors or 0) - first.uncorrected_errors) > 0:
            return f"has had {new} uncorrected memory error(s) during this job"
    if gpu.recovery == nvml.DRAIN_AND_RESET and first.recovery == nvml.NO_RECOVERY:
        return "needs to be drained and reset"
    held = sum(gpu.memory_by_pid.get(pid, 0) for pid in pids)
    return f"has not released {held >> 20} MiB of the last attempt" if held else ""


def gpu_problem(first: Sequence[Gpu], now: Sequence[Gpu], pids: Collection[int]) -> str:
    """Returns what is wrong with the job's GPUs, or "" if nothing is.

    `first` are those GPUs as they were at the job's start, and `now` is NVML's latest reading.
    `pids` are the last attempt's ranks, which should hold no memory any more.
    """
    return next(
        (f"GPU {gpu.index} {text}" for gpu in first if (text := _fault(gpu, now, pids))), ""
    )


class Health:
    """Runs this node's health checks in the background, and holds what they have found."""

    def __init__(self, job: Job) -> None:
        self.command = job.health_check
        self._may_shrink = job.rendezvous.min_nodes < job.rendezvous.max_nodes
        self._shell: ShellCommand | None = None
        self._tasks: list[threads.Task[None]] = []
        self._found: dict[str, str] = {}
        self._gpus: list[Gpu] | None = None  # once NVML has answered
        self.strikes = HardwareStrikes()
        self.began_at = -math.inf

    def begin(self, pids: Collection[int] = ()) -> None:
        """Starts the checks. `pids` are those of the ranks that have just ended."""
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
        """Counts the attempt's hardware error, and starts the checks if a restart may follow."""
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
        """Records that a node was left out for that hardware error. 0 stands for no error."""
        self.strikes = replace(self.strikes, excluded_for=error or self.strikes.excluded_for)

    def _check_gpus(self, found: dict[str, str], pids: Collection[int]) -> None:
        try:
            found["gpus"] = self._lasting_gpu_problem(pids)
        except TimeoutError as error:  # a sound driver can be as slow, while it starts its GPUs
            console.say(f"warning: the GPUs are not checked, since their driver gives {error}")

    def _lasting_gpu_problem(self, pids: Collection[int]) -> str:
        """Asks NVML until it shows no problem, or has shown one for long enough to believe it."""
        now = nvml.gpus()
        if self._gpus is None:
            self._gpus = visible(now or (), os.environ)
        began = clock.now()
        while now is not None and (problem := gpu_problem(self._gpus, now, pids)):
            is_held_memory = not gpu_problem(self._gpus, now, ())
            if clock.now() > began + (_RELEASE_SECONDS if is_held_memory else _CONFIRM_SECONDS):
                return problem
            sync.sleep(0.05)
            now = nvml.gpus()
        return ""

    @staticmethod
    def _run_command(found: dict[str, str], shell: ShellCommand) -> None:
        result = shell.run()
        if result.status not in _CANNOT_RUN:
            found["command"] = f"its --health-check command {result.problem}"
        elif result.problem and not shell.is_cancelled:
            console.say(f"warning: the --health-check command {result.problem}. It is ignored.")

    def is_done(self) -> bool:
        """Returns whether the checks have finished, or have taken too long to wait for."""
        is_overdue = clock.now() > self.began_at + CHECK_SECONDS
        return is_overdue or all(task.wait(0) for task in self._tasks)

    @property
    def problem(self) -> str:
        """What the checks have found so far, or "" if they have found nothing."""
        return "; ".join(text for _, text in sorted(self._found.copy().items()) if text)

    @property
    def command_has_failed(self) -> bool:
        return "command" in self._found

    def cancel(self) -> None:
        """Ends the checks that are running, and forgets what they have found."""
        if self._shell:
            self._shell.cancel()
            threads.poll(self.is_done, shell_command.GRACE_SECONDS + 2)
        self._shell, self._tasks, self._found = None, [], {}
