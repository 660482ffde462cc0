"""The state machine of the guard, which manages one process group in one rank from init to close.

Nothing here does I/O. The rank's threads and signal handlers send events to
`_group/state_machine.py`, which calls `step`. That takes a state and an event, and returns the next
state and the actions for the guard to carry out. `TRANSITIONS` is the whole table, apart from
signals, which `_on_signal` handles.
"""

import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from adjourn._model.cause import Cause
from adjourn._model.log_entries import Outcome


class Phase(IntEnum):
    """How far a guard has got, in order. A guard may skip phases, but never goes back."""

    OPENING = auto()  # in torch's init
    READY = auto()  # the user's code cannot take an exception yet
    RUNNING = auto()
    RUNNING_HOOKS = auto()
    DRAINING = auto()
    WAITING_FOR_PEERS = auto()
    TEARING_DOWN = auto()
    RELEASING = auto()
    CLOSED = auto()


class BlockExit(Enum):
    """What has made the guard begin to close."""

    END_OF_BLOCK = auto()  # or `close()`, or the end of a script under the launcher
    DESTROY_CALL = auto()  # the script's own destroy; it may yet handle an exception in flight
    INTERPRETER_EXIT = auto()  # the group was left open, and it is too late to call a device


class Action(Enum):
    """Something that `step` asks the guard to do."""

    ARM_DEADLINE = auto()
    REPORT_CAUSE = auto()
    RAISE_CAUSE = auto()  # in the main thread
    START_ABORT = auto()  # on the abort thread
    RAISE_SIGNAL = auto()
    WAKE_WATCHDOG = auto()
    # The steps of closing. They block, and run on the thread that closes.
    PROPOSE_ERROR = auto()
    RUN_HOOKS = auto()
    WAIT_FOR_DEVICE = auto()
    ANNOUNCE_FINISH = auto()
    WAIT_FOR_OUTCOME = auto()
    DESTROY = auto()
    FINISH_ABORT = auto()
    ABORT_ALONE = auto()
    FREE_GROUPS = auto()
    LEAVE_STORE = auto()
    DISOWN_GROUPS = auto()
    REMOVE_HANDLERS = auto()


@dataclass(frozen=True)
class GuardMode:
    """The facts about a guard that are fixed when it is created."""

    # True if the guard is behind an unchanged script's own init and destroy. It then leaves signal
    # handlers alone, a failure ends the processes, and destroy does not wait for the other ranks.
    is_implicit: bool = False
    owns_world: bool = True  # false if the default group existed already
    serves_store: bool = False  # the other ranks may need this process to stay


@dataclass(frozen=True)
class GuardState:
    """Everything on which the guard's next transition depends."""

    mode: GuardMode
    phase: Phase = Phase.OPENING
    outcome: Outcome | None = None  # set once
    exit: BlockExit | None = None  # set once
    has_error: bool = False  # closing began with an exception, or has met one
    signal: int | None = None  # the last signal that must end the block
    signal_is_deferred: bool = False  # its exception has yet to be raised

    @property
    def cause(self) -> Cause | None:
        return self.outcome.cause if self.outcome else None

    @property
    def is_closing(self) -> bool:
        """True from the moment that closing begins, also once it is over."""
        return self.phase > Phase.RUNNING


class GuardEvent:
    """The base of the events that `step` takes."""

    def __repr__(self) -> str:
        return type(self).__name__


class InitReturned(GuardEvent):
    """Torch's `init_process_group` has returned."""

    pass


class BlockEntered(GuardEvent):
    """The user's code is about to run, so an exception may be raised in it."""

    pass


@dataclass(frozen=True)
class CloseRequested(GuardEvent):
    """The group is to be closed. `has_error` says whether an exception is in flight."""

    exit: BlockExit
    has_error: bool


class StepDone(GuardEvent):
    """The closing thread has carried out the actions of its phase."""


class DeviceFailed(GuardEvent):
    """The wait for the device's queued work has raised."""

    pass


class TeardownOver(GuardEvent):
    """The groups are destroyed or aborted, or an exception has cut closing short."""


class Released(GuardEvent):
    """The guard has let go of everything that it held."""

    pass


class Forked(GuardEvent):
    """The rank has forked, and this is the child."""


@dataclass(frozen=True)
class OutcomeKnown(GuardEvent):
    """This rank has learned how the group ends: with a cause, or with success."""

    outcome: Outcome


@dataclass(frozen=True)
class SignalHandled(GuardEvent):
    """The guard's Python handler for a signal is running on the main thread."""

    number: int
    can_raise: bool  # the main thread is in neither `uninterrupted()` nor our own code
    is_unwinding: bool  # an earlier signal's exception is in flight


@dataclass(frozen=True)
class SignalArrived(GuardEvent):
    """A signal has come, but its handler has not run. The main thread may be in native code."""

    number: int


class HoldEnded(GuardEvent):
    """The outermost `uninterrupted()` block has ended."""


def always(state: GuardState) -> bool:
    return True


def has_cause(state: GuardState) -> bool:
    return state.cause is not None


def succeeded(state: GuardState) -> bool:
    return state.outcome is not None and state.cause is None


def has_error(state: GuardState) -> bool:
    return state.has_error


def has_failed(state: GuardState) -> bool:
    """Returns whether this rank has an error that the script can no longer handle."""
    return state.has_error and state.exit is not BlockExit.DESTROY_CALL


def at_exit(state: GuardState) -> bool:
    return state.exit is BlockExit.INTERPRETER_EXIT


def waits_for_peers(state: GuardState) -> bool:
    """Returns whether closing waits for the group's outcome.

    At the interpreter's exit, only a rank that serves the store waits. A script's own
    `destroy_process_group` does not wait.
    """
    return state.mode.serves_store if at_exit(state) else not state.mode.is_implicit


Condition = Callable[[GuardState], bool]


def both(first: Condition, second: Condition) -> Condition:
    return lambda state: first(state) and second(state)


class Row(NamedTuple):
    """One transition: in these phases, on this event, if the condition holds."""

    phases: Collection[Phase]
    event: type[GuardEvent]
    condition: Condition  # sees the state with the event's data already in it
    next: Phase | None  # None to stay
    actions: tuple[Action, ...] = ()


def _from(first: Phase, last: Phase) -> set[Phase]:
    return {phase for phase in Phase if first <= phase <= last}


P, A = Phase, Action
_OPEN = _from(P.OPENING, P.RUNNING)
_BEFORE_TEARDOWN = _from(P.RUNNING_HOOKS, P.WAITING_FOR_PEERS)
_CLOSING = _from(P.RUNNING_HOOKS, P.TEARING_DOWN)
_FINISHED = _from(P.WAITING_FOR_PEERS, P.RELEASING)
_NOT_CLOSED = _from(P.OPENING, P.RELEASING)

# The first row that fits is taken. An event that fits none changes nothing.
# fmt: off
TRANSITIONS = (
    Row({P.OPENING}, InitReturned, always, P.READY),
    Row({P.READY}, BlockEntered, has_cause, P.RUNNING, (A.RAISE_CAUSE,)),
    Row({P.READY}, BlockEntered, always, P.RUNNING),

    # The deadline comes first, since printing blocks if stderr is full. The report precedes the
    # abort, which can hang with the GIL held. The exception precedes the abort too: after an abort,
    # NCCL's waits return without raising, and leave garbage in the tensors.
    Row({P.RUNNING}, OutcomeKnown, has_cause, None,
        (A.ARM_DEADLINE, A.REPORT_CAUSE, A.RAISE_CAUSE, A.START_ABORT)),
    Row(_NOT_CLOSED, OutcomeKnown, both(has_cause, at_exit), None,
        (A.ARM_DEADLINE, A.REPORT_CAUSE)),
    Row(_NOT_CLOSED, OutcomeKnown, has_cause, None,
        (A.ARM_DEADLINE, A.REPORT_CAUSE, A.START_ABORT)),
    Row(_FINISHED, OutcomeKnown, succeeded, None, (A.ARM_DEADLINE,)),

    Row(_OPEN, CloseRequested, both(at_exit, has_failed), P.DRAINING,
        (A.DISOWN_GROUPS, A.PROPOSE_ERROR)),
    Row(_OPEN, CloseRequested, at_exit, P.DRAINING, (A.DISOWN_GROUPS,)),
    Row(_OPEN, CloseRequested, has_failed, P.RUNNING_HOOKS, (A.PROPOSE_ERROR, A.RUN_HOOKS)),
    Row(_OPEN, CloseRequested, always, P.RUNNING_HOOKS, (A.RUN_HOOKS,)),
    Row({P.DRAINING}, DeviceFailed, has_failed, None, (A.PROPOSE_ERROR,)),
    Row({P.DRAINING}, DeviceFailed, always, None),

    # After a failure, closing goes straight to the teardown.
    Row(_BEFORE_TEARDOWN, StepDone, both(at_exit, has_cause), P.TEARING_DOWN),
    Row(_BEFORE_TEARDOWN, StepDone, both(at_exit, has_failed), P.TEARING_DOWN),
    Row(_BEFORE_TEARDOWN, StepDone, has_cause, P.TEARING_DOWN, (A.FINISH_ABORT,)),
    Row(_BEFORE_TEARDOWN, StepDone, has_failed, P.TEARING_DOWN, (A.ABORT_ALONE,)),

    # Without a failure, it goes through every phase.
    Row({P.RUNNING_HOOKS}, StepDone, always, P.DRAINING, (A.WAIT_FOR_DEVICE,)),
    Row({P.DRAINING}, StepDone, waits_for_peers, P.WAITING_FOR_PEERS,
        (A.ANNOUNCE_FINISH, A.WAIT_FOR_OUTCOME)),
    Row({P.DRAINING}, StepDone, always, P.WAITING_FOR_PEERS, (A.ANNOUNCE_FINISH,)),
    Row({P.WAITING_FOR_PEERS}, StepDone, at_exit, P.TEARING_DOWN),
    # Destroy would wait for collectives that the peers may never join.
    Row({P.WAITING_FOR_PEERS}, StepDone, has_error, P.TEARING_DOWN, (A.ABORT_ALONE,)),
    Row({P.WAITING_FOR_PEERS}, StepDone, always, P.TEARING_DOWN, (A.DESTROY,)),

    Row(_CLOSING, TeardownOver, at_exit, P.RELEASING, (A.LEAVE_STORE,)),
    Row(_CLOSING, TeardownOver, always, P.RELEASING, (A.FREE_GROUPS, A.LEAVE_STORE)),
    Row({P.RELEASING}, Released, always, P.CLOSED),
    Row(_NOT_CLOSED, Forked, always, P.CLOSED, (A.REMOVE_HANDLERS,)),
)
# fmt: on

Step = tuple[GuardState, tuple[Action, ...]]


def step(state: GuardState, event: GuardEvent) -> Step:
    """Returns the state that follows the event, and the actions to carry out, in order."""
    if isinstance(event, (SignalHandled, SignalArrived, HoldEnded)):
        return _on_signal(state, event)
    if isinstance(event, OutcomeKnown) and state.outcome is not None:
        return state, ()
    updated = _with_data_of(event, state)
    for row in TRANSITIONS:
        if isinstance(event, row.event) and state.phase in row.phases and row.condition(updated):
            return replace(updated, phase=row.next or state.phase), row.actions
    return state, ()


def _with_data_of(event: GuardEvent, state: GuardState) -> GuardState:
    """Returns the state with what the event carries, for the rows' conditions to look at."""
    match event:
        case OutcomeKnown(outcome):
            return replace(state, outcome=outcome)
        case CloseRequested():
            return replace(state, exit=event.exit, has_error=event.has_error)
        case DeviceFailed():
            return replace(state, has_error=True)
    return state


def _on_signal(state: GuardState, event: SignalHandled | SignalArrived | HoldEnded) -> Step:
    """Decides whether a signal's exception is raised at once, deferred or dropped.

    A signal changes no phase. Its exception does, when it leaves the block.
    """
    if isinstance(event, SignalArrived):
        return state if state.signal_is_deferred else replace(state, signal=event.number), ()
    if isinstance(event, HoldEnded):
        actions = (A.RAISE_SIGNAL,) if state.signal_is_deferred else ()
        return replace(state, signal_is_deferred=False), actions
    is_ctrl_c = event.number == signal.SIGINT
    if not is_ctrl_c and (state.cause or event.is_unwinding):
        # This is torchrun's answer to the failure, or a launcher's copy of the scheduler's signal.
        # Raising it would cut the `finally` blocks short.
        return state, ()
    is_second_ctrl_c = is_ctrl_c and state.signal_is_deferred and state.signal == signal.SIGINT
    if event.can_raise or is_second_ctrl_c:
        return replace(state, signal=event.number, signal_is_deferred=False), (A.RAISE_SIGNAL,)
    return replace(state, signal=event.number, signal_is_deferred=True), (A.WAKE_WATCHDOG,)
