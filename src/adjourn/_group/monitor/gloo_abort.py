"""Naming the mismatch over which gloo aborts this process, while its recorder can still be read.

Gloo throws on its own thread when a message is larger than the buffer that awaits it.
"""

from dataclasses import replace

from adjourn._control.store_client import StoreLog
from adjourn._group.agreement import Agreement
from adjourn._group.monitor import probe
from adjourn._group.monitor.snapshots import Snapshots
from adjourn._group.state_machine import StateMachine
from adjourn._model import deadlock, render
from adjourn._model.cause import Cause
from adjourn._model.rank_status import RankStatus
from adjourn._os import threads

_EXCEPTION = "N4gloo13EnforceNotMetE"
_SECONDS = 4.0


def explain(
    log: StoreLog, machine: StateMachine, agreement: Agreement, snapshots: Snapshots, thrown: str
) -> None:
    def propose() -> None:
        me = _once_waiting(snapshots)
        if cause := probe.explain_abort(log, me, machine.decided) or _of_receive(me):
            agreement.propose(cause)

    if thrown == _EXCEPTION and machine.state.outcome is None:
        on_error = threads.warn("explaining an abort", "only the signal is reported")
        threads.background(propose, on_error).wait(_SECONDS)
    if machine.state.outcome:
        machine.decided.wait(1.0)  # another thread may have seen it first, and not yet reported it
    agreement.finish_report(1.0)


def _once_waiting(snapshots: Snapshots) -> RankStatus:
    """The message may have come before the main thread has begun to wait for it."""
    me: RankStatus

    def shows_a_call() -> bool:
        nonlocal me
        me = snapshots.full(exact=True, thorough=True)
        return bool(me.ops or me.transfer)

    threads.poll(shows_a_call, 0.5)
    return me


def _of_receive(me: RankStatus) -> Cause | None:
    """Where no two sizes can be compared. Gloo's own message has both, in bytes."""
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
