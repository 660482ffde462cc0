"""Which exception leaves a `with` block, once its group has closed."""

from collections.abc import Callable

from adjourn._group import exceptions
from adjourn._group.monitor.snapshots import Snapshots
from adjourn._model.cause import PeerFailed
from adjourn._model.guard_state import GuardState


def choose(
    error: BaseException | None,
    state: GuardState,
    snapshots: Snapshots,
    for_cause: Callable[[], BaseException],
) -> BaseException | None:
    cause = state.cause
    own = exceptions.own(error, snapshots.earlier_error)
    if cause and cause.kind in ("exception", "exit") and snapshots.rank in cause.ranks:
        own = own or error  # even a broken connection, if nobody else was to blame
    elif own is not error:
        own = None  # it was being handled when the peer's failure struck
    if exceptions.is_interrupt(error):
        pass
    elif own:
        error = own
    elif state.signal_is_deferred and state.signal and not snapshots.has_broken:
        error = exceptions.for_signal(state.signal)
    elif cause and not isinstance(error, PeerFailed):
        error = for_cause()
    if error is not None and cause:
        exceptions.mark_reported(error, cause)
    return error
