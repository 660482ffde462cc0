"""Turning what torch's own NCCL watchdog has found into a cause, before it kills this rank."""

from collections.abc import Callable
from dataclasses import replace

from adjourn._control.store_client import StoreLog
from adjourn._group.agreement import Agreement
from adjourn._group.monitor import probe
from adjourn._group.monitor.snapshots import Snapshots
from adjourn._model import blame, deadlock, log_entries
from adjourn._model.timeouts import STUCK_SECONDS
from adjourn._os.threads import Task
from adjourn._torch import backends, devices, world

_ASYNCHRONOUS = (
    "The GPU reported this after the call that caused it. CUDA_LAUNCH_BLOCKING=1 finds it."
)


class DeviceErrors:
    def __init__(self, log: StoreLog, agreement: Agreement, snapshots: Snapshots) -> None:
        self._log, self._agreement, self._snapshots = log, agreement, snapshots
        self._harmless: set[str] = set()  # groups that the script has aborted itself

    def find(self, waited: float) -> Callable[[], None] | None:
        """On the watchdog. Gives what proposes the cause, which may block."""
        failures = {}
        for group, name in world.groups().items():
            for backend, native in world.on_device([group]):
                if name not in self._harmless and (failure := backend.failure(native)):
                    failures[failure] = name, native.options._timeout.total_seconds()
        if failures or (waited >= STUCK_SECONDS and self._snapshots.device_seems_stuck()):
            if error := devices.sticky_error():
                return lambda: self._propose_sticky(error)
        if backends.TIMEOUT in failures:
            return lambda: self._propose_timeout(failures[backends.TIMEOUT][1])
        if backends.BROKEN in failures:
            return lambda: self._propose_broken(failures[backends.BROKEN][0])
        return None

    def _propose_sticky(self, error: RuntimeError) -> None:
        first_line = str(error).partition("\n")[0]
        message = f"{type(error).__name__}: {first_line}"
        cause = self._snapshots.cause_here("exception", message)
        cause = replace(cause, detail=f"{message}\n{_ASYNCHRONOUS}")
        self._agreement.propose(self._snapshots.brief().error or cause)

    def _propose_timeout(self, seconds: float) -> None:
        snapshots = (
            probe.collect(self._log, self._snapshots.rank, log_entries.LONG_WAIT_PROBE) or {}
        )
        if proof := deadlock.diagnose(snapshots):
            return self._agreement.propose(proof.cause)
        cause = blame.long_wait(snapshots, self._log.size, seconds)
        cause = replace(cause, message=f"{cause.message}, which is the group's timeout")
        self._agreement.propose(blame.as_failure(cause))

    def _propose_broken(self, group: str) -> None:
        if Task(devices.synchronize).wait(STUCK_SECONDS):
            self._harmless.add(group)
            return
        error = RuntimeError("ncclRemoteError: a peer has gone, or the network has failed")
        if cause := self._agreement.explain(error):
            self._agreement.propose(cause)
