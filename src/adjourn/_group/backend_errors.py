"""Names the cause when NCCL's watchdog or gloo is about to kill this rank.

Both find some errors on threads of their own, and then abort the process. The user would see only a
SIGABRT, on a rank that is often not the one at fault.

`DeviceErrors` is polled by our watchdog thread, for what NCCL has recorded. `explain_gloo_abort`
runs on gloo's own thread, from the C++ terminate handler of `_os/terminate.py`. Gloo throws there
when a message is larger than the buffer that awaits it.
"""

from collections.abc import Callable
from dataclasses import replace

from adjourn._control.store_client import StoreLog
from adjourn._group import probes
from adjourn._group.agreement import Agreement
from adjourn._group.probes import StatusSource
from adjourn._group.state_machine import StateMachine
from adjourn._model import blame, deadlock, log_entries, render
from adjourn._model.cause import Cause
from adjourn._model.rank_status import RankStatus
from adjourn._model.timeouts import STUCK_SECONDS
from adjourn._os import threads
from adjourn._os.threads import Task
from adjourn._torch import backends, devices, world

_ASYNCHRONOUS_HINT = (
    "The GPU reported this after the call that caused it. CUDA_LAUNCH_BLOCKING=1 finds it."
)

_GLOO_EXCEPTION = "N4gloo13EnforceNotMetE"  # gloo::EnforceNotMet, as C++ mangles it
_EXPLAIN_SECONDS = 4.0


class DeviceErrors:
    """Turns a CUDA error, or a group's timeout or broken connection on a device, into a cause."""

    def __init__(self, log: StoreLog, agreement: Agreement, status_source: StatusSource) -> None:
        self._log, self._agreement, self._status_source = log, agreement, status_source
        self._harmless: set[str] = set()  # groups that the script has aborted itself

    def find(self, waited: float) -> Callable[[], None] | None:
        """Returns a function that proposes the cause, or None if no backend has failed.

        The watchdog runs that function on another thread, since it may block. `waited` is for how
        long the owner has been waiting.
        """
        failures = {}
        for group, name in world.groups().items():
            for backend, native in world.on_device([group]):
                if name not in self._harmless and (failure := backend.failure(native)):
                    failures[failure] = name, world.timeout_of(native).total_seconds()
        if failures or (waited >= STUCK_SECONDS and self._status_source.device_seems_stuck()):
            if error := devices.sticky_error():
                return lambda: self._propose_sticky(error)
        if backends.TIMEOUT in failures:
            return lambda: self._propose_timeout(failures[backends.TIMEOUT][1])
        if backends.BROKEN in failures:
            return lambda: self._propose_broken(failures[backends.BROKEN][0])
        return None

    def _propose_sticky(self, error: RuntimeError) -> None:
        """Proposes an error that has broken the CUDA context, or the owner's own if it has one."""
        first_line = str(error).partition("\n")[0]
        message = f"{type(error).__name__}: {first_line}"
        cause = self._status_source.cause_here("exception", message)
        cause = replace(cause, detail=f"{message}\n{_ASYNCHRONOUS_HINT}")
        self._agreement.propose(self._status_source.brief().error or cause)

    def _propose_timeout(self, seconds: float) -> None:
        """Proposes the deadlock behind a group's timeout, or else the ranks that were absent."""
        statuses = (
            probes.collect(self._log, self._status_source.rank, log_entries.LONG_WAIT_PROBE) or {}
        )
        if proof := deadlock.diagnose(statuses):
            return self._agreement.propose(proof.cause)
        cause = blame.long_wait(statuses, self._log.size, seconds)
        cause = replace(cause, message=f"{cause.message}, which is the group's timeout")
        self._agreement.propose(blame.as_failure(cause))

    def _propose_broken(self, group: str) -> None:
        """Proposes the cause of a broken connection, unless the device still gets its work done."""
        if Task(devices.synchronize).wait(STUCK_SECONDS):
            self._harmless.add(group)
            return
        error = RuntimeError("ncclRemoteError: a peer has gone, or the network has failed")
        if cause := self._agreement.explain(error):
            self._agreement.propose(cause)


def explain_gloo_abort(
    log: StoreLog,
    machine: StateMachine,
    agreement: Agreement,
    status_source: StatusSource,
    thrown: str,
) -> None:
    """Proposes and reports the mismatch over which gloo has thrown, within a few seconds.

    `thrown` is the mangled name of the exception's type. The process aborts when this returns.
    """

    def propose() -> None:
        me = _status_once_waiting(status_source)
        if cause := probes.explain_abort(log, me, machine.decided) or _oversized_message(me):
            agreement.propose(cause)

    if thrown == _GLOO_EXCEPTION and machine.state.outcome is None:
        on_error = threads.warn("explaining an abort", "only the signal is reported")
        threads.background(propose, on_error).wait(_EXPLAIN_SECONDS)
    if machine.state.outcome:
        machine.decided.wait(1.0)  # another thread may have seen it first, and not yet reported it
    agreement.finish_report(1.0)


def _status_once_waiting(status_source: StatusSource) -> RankStatus:
    """Returns this rank's status, after a short wait for it to show a collective or a transfer.

    The message may have come before the main thread has begun to wait for it.
    """
    me: RankStatus

    def shows_a_call() -> bool:
        nonlocal me
        me = status_source.full(exact=True, thorough=True)
        return bool(me.ops or me.transfer)

    threads.poll(shows_a_call, 0.5)
    return me


def _oversized_message(me: RankStatus) -> Cause | None:
    """Returns a cause from this rank's side alone, for when no two sizes can be compared.

    Gloo's own message has both sizes, in bytes.
    """
    if me.transfer and me.transfer.call == "recv":
        shape = me.transfer.shape
    elif me.ops:
        shape = me.ops[0].shape
    else:
        return None
    message = f"gloo aborted rank {me.rank}: a peer sent more than it had room for"
    line = f"rank {me.rank}: {render.position(me)}" + (f" with {shape}" if shape else "")
    cause = Cause("mismatch", (me.rank,), message, me.location or None, me.host, me.pid)
    return replace(cause, detail=f"{line}\n{deadlock.USUAL_ADVICE['tensors']}")
